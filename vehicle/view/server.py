"""A small HTTP server for one page, which other sites can neither read nor operate. Standard library only."""

from __future__ import annotations

import base64
import hashlib
import hmac
import ipaddress
import json
import os
import re
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl

from lapproof.errors import InputError

TOKEN_VARIABLE = "LAPPROOF_TOKEN"
OUR_HEADER = "X-Lapproof"  # a page of another site cannot send it without a preflight, and we grant none
LOOPBACK_HOST = re.compile(r"(localhost|127(\.[0-9]{1,3}){3}|\[::1\])(:[0-9]{1,5})?", re.IGNORECASE)
ADDRESS = re.compile(r"(?:(?P<port_only>[0-9]+)|(?P<host>\[[^\]]+\]|[^:\[\]]*)(?::(?P<port>[0-9]+))?)")
IDLE_S = 5.0
MAX_CONNECTIONS = 32  # each has a thread; a browser opens up to six

# Takes the query and returns a JSON object. A KeyError or ValueError means that the request was bad.
Route = Callable[[Mapping[str, str]], Mapping[str, Any]]


class Conflict(Exception):
    """A route's refusal of a page that is out of date. The page shows the message."""


@dataclass(frozen=True)
class Listener:
    """A bound socket, and the token that every request must bring, if any."""

    socket: socket.socket
    token: str | None

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        if ipaddress.ip_address(host).is_unspecified:
            host = socket.gethostname()
        if ":" in host:
            host = f"[{host}]"
        query = f"?token={self.token}" if self.token else ""
        return f"http://{host}:{port}/{query}"


def open_listener(address: str | None, default_port: int) -> Listener:
    """A listener at PORT, HOST or HOST:PORT. The host is loopback unless it is given."""
    parts = ADDRESS.fullmatch(address or "")
    port = int((parts["port_only"] or parts["port"] or str(default_port))[:9]) if parts else -1
    if not parts or port > 65535:
        raise InputError(f"{address}: not an address. Give a port, a host or both, as in 0.0.0.0:8765.")
    host = (parts["host"] or "127.0.0.1").strip("[]")
    try:
        family, _, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        token = token_for(str(place[0]))
        return Listener(socket.create_server(place, family=family), token)
    except (OSError, UnicodeError) as error:
        raise InputError(f"{host}:{port}: cannot serve there: {error}. Choose another address.") from error


def token_for(ip: str) -> str | None:
    """The token for a page at this address: the user's, or else a random one. Loopback needs none."""
    if (chosen := os.environ.get(TOKEN_VARIABLE)) is None:
        return None if ipaddress.ip_address(ip).is_loopback else secrets.token_urlsafe(12)
    if not re.fullmatch(r"[A-Za-z0-9_-]{16,200}", chosen):
        raise InputError(
            f"{TOKEN_VARIABLE}: a token is 16 to 200 letters, digits, - or _. Change or unset it."
        )
    return chosen


class PageServer(socketserver.ThreadingTCPServer):
    """Serves `page`, which has one script, at /. Routes are named as in "GET /state"."""

    daemon_threads = True

    def __init__(self, listener: Listener, page: str, routes: Mapping[str, Route]) -> None:
        super().__init__(listener.socket.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.token, self.page, self.routes = listener.socket, listener.token, page, routes
        script = page.partition("<script>")[2].partition("</script>")[0]
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        self.policy = (
            "default-src 'none'; img-src data:; style-src 'unsafe-inline'; connect-src 'self'; "
            f"script-src 'sha256-{digest}'; frame-ancestors 'none'"
        )
        self._connections: list[socket.socket] = []  # oldest first
        self._changed = threading.Condition()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Admit a connection. When full, the oldest makes room, so that idle ones cannot shut out a Stop."""
        with self._changed:
            if len(self._connections) == MAX_CONNECTIONS:
                with suppress(OSError):
                    self._connections[0].shutdown(socket.SHUT_RDWR)  # which ends its thread's read or write
            if admitted := self._changed.wait_for(lambda: len(self._connections) < MAX_CONNECTIONS, IDLE_S):
                self._connections.append(request)
        return admitted

    def shutdown_request(self, request: Any) -> None:
        with self._changed:
            super().shutdown_request(request)
            self._connections = [other for other in self._connections if other is not request]
            self._changed.notify()


class _Handler(BaseHTTPRequestHandler):
    server: PageServer
    protocol_version = "HTTP/1.1"
    timeout = IDLE_S
    disable_nagle_algorithm = True

    def handle(self) -> None:
        try:
            super().handle()
        except OSError:
            self.close_connection = True  # the phone has gone

    def do_GET(self) -> None:
        path, _, query_text = self.path.partition("?")
        query = dict(parse_qsl(query_text))
        route = self.server.routes.get(f"{self.command} {path}")
        if refusal := self._refusal(query):
            self._reply(HTTPStatus.FORBIDDEN, refusal)
        elif (self.command, path) == ("GET", "/"):
            self._reply(HTTPStatus.OK, self.server.page, "text/html")
        elif route is None:
            self._reply(HTTPStatus.NOT_FOUND, "There is no such page.")
        else:
            try:
                answer = json.dumps(route(query))
            except (KeyError, ValueError):
                self._reply(HTTPStatus.BAD_REQUEST, "A value is missing or out of range.")
            except Conflict as error:
                self._reply(HTTPStatus.CONFLICT, str(error))
            except OSError as error:
                self._reply(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
            else:
                self._reply(HTTPStatus.OK, answer, "application/json")

    do_POST = do_GET

    def _refusal(self, query: Mapping[str, str]) -> str | None:
        host, token = self.headers.get("Host", ""), self.server.token
        if token and not hmac.compare_digest(query.get("token", "").encode(), token.encode()):
            return "This page needs its token. Open the whole address that lapproof printed."
        # Another site can point its own name at 127.0.0.1, and would then count as this page's origin.
        if not token and not LOOPBACK_HOST.fullmatch(host):
            return "Open this page as localhost."
        ours = OUR_HEADER in self.headers and self.headers.get("Origin", f"http://{host}") == f"http://{host}"
        return None if self.command == "GET" or ours else "Only lapproof's own page can do this."

    def _reply(self, status: HTTPStatus, text: str, kind: str = "text/plain") -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        self.send_header("Content-Type", f"{kind}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", self.server.policy)
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cache-Control", "no-store")
        if self.command != "GET" or self.headers.get("Content-Length") or "Transfer-Encoding" in self.headers:
            # No body is ever read. Left in the stream, another site's would pass for our own next request.
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: the terminal belongs to the drive."""
