import select
import socket
import threading
from contextlib import ExitStack, contextmanager

import pytest
from browser import OURS, ask

from lapproof.errors import InputError
from lapproof.vehicle.view.server import MAX_CONNECTIONS, TOKEN_VARIABLE, PageServer, open_listener, token_for

TOKEN = "a-token-of-enough-letters"


@pytest.fixture(autouse=True)
def _no_token(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)


@contextmanager
def server():
    listener, presses = open_listener("0", 0), []
    routes = {
        "GET /state": lambda query: {"n": int(query["n"])},
        "POST /stop": lambda _: presses.append(1) or {},
    }
    with PageServer(listener, "the page", routes) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield listener, presses
        running.shutdown()


def test_the_default_is_loopback_with_no_token():
    with server() as (listener, presses):
        assert listener.url == f"http://127.0.0.1:{listener.socket.getsockname()[1]}/"
        assert ask(listener.url, "GET", "/") == (200, "the page")
        assert ask(listener.url, "GET", "/state?n=3", {"Host": "localhost:9000"}) == (200, '{"n": 3}')
        assert ask(listener.url, "GET", "/state?n=x")[0] == 400
        assert ask(listener.url, "POST", "/stop", OURS | {"Origin": listener.url[:-1]})[0] == 200
    assert presses == [1]


@pytest.mark.parametrize("ip", ["0.0.0.0", "::", "192.0.2.7", "2001:db8::7"])
def test_any_other_address_gets_a_token_of_its_own(ip):
    assert len(token_for(ip)) >= 16
    assert token_for(ip) != token_for(ip)


def test_where_there_is_a_token_every_request_needs_it(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    with server() as (listener, presses):
        assert listener.url.endswith(f"/?token={TOKEN}")
        for method, path in (("GET", "/?"), ("GET", "/state?n=1&"), ("POST", "/stop?")):
            for wrong in ("", "token=", f"token={TOKEN[:-1]}", "token=%C3%A9%FF"):
                assert ask(listener.url, method, path + wrong, OURS)[0] == 403
            assert presses == []
            assert ask(listener.url, method, f"{path}token={TOKEN}", OURS | {"Host": "car.test"})[0] == 200


@pytest.mark.parametrize("token", ["", "short"])
def test_a_weak_token_is_refused(monkeypatch, token):
    monkeypatch.setenv(TOKEN_VARIABLE, token)
    with pytest.raises(InputError, match="16 to 200"):
        token_for("0.0.0.0")


@pytest.mark.parametrize(
    ("method", "headers"),
    [
        ("GET", OURS),
        ("POST", {}),
        ("POST", OURS | {"Origin": "http://other.test"}),
        ("POST", OURS | {"Origin": "null"}),
        ("POST", OURS | {"Host": "other.test", "Origin": "http://other.test"}),
        ("POST", OURS | {"Host": "127.0.0.1.other.test"}),
        ("OPTIONS", {"Origin": "http://other.test"}),
    ],
)
def test_only_our_own_page_presses_a_button(method, headers):
    with server() as (listener, presses):
        assert ask(listener.url, method, "/stop", headers)[0] >= 400
    assert presses == []


def test_a_form_s_body_is_not_taken_for_the_next_request():
    body = b"POST /stop HTTP/1.1\r\nHost: localhost\r\nX-Lapproof: 1\r\n\r\n"
    head = b"POST /stop HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
    with (
        server() as (listener, presses),
        socket.create_connection(listener.socket.getsockname()) as connection,
    ):
        connection.sendall(head + body)
        assert connection.makefile("rb").read().count(b"HTTP/1.1") == 1
    assert presses == []


def test_a_bad_or_busy_address_is_named():
    for address in ("127.0.0.1:99999", "127.0.0.1:http", "a:b:c"):
        with pytest.raises(InputError, match="not an address"):
            open_listener(address, 0)
    with server() as (listener, _), pytest.raises(InputError, match="already in use"):
        open_listener(None, listener.socket.getsockname()[1])


def test_idle_connections_are_capped_and_cannot_shut_out_a_stop(monkeypatch):
    monkeypatch.setattr("lapproof.vehicle.view.server._Handler.timeout", 120)
    with server() as (listener, presses), ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(listener.socket.getsockname(), timeout=30))
            for _ in range(3 * MAX_CONNECTIONS)
        ]
        assert ask(listener.url, "POST", "/stop", OURS)[0] == 200
        oldest, newest = idle[: 1 - MAX_CONNECTIONS], idle[1 - MAX_CONNECTIONS :]
        assert {each.recv(1) for each in oldest} == {b""}
        assert select.select(newest, [], [], 0)[0] == []
    assert presses == [1]
