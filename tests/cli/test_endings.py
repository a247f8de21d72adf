"""Commands whose streams fail, whose writes fail, or that are ended from outside."""

import glob
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from default_signals import default_signals
from emulators import wait_until
from tiny_drives import log_of, proved_model

from lapproof.monitor.log.summary import summarise

# Says where it is after every frame, where a user would wait five seconds.
TALKATIVE = (
    "import sys, lapproof.cli.main, lapproof.cli.terminal; lapproof.cli.terminal.LINE_EVERY_S = 0; "
    "sys.exit(lapproof.cli.main.main())"
)


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    place = tmp_path_factory.mktemp("endings")
    log_of(proved_model(place / "model"), place / "log", 300, record="all")
    proved_model(place / "violated", at_least=0.5)
    return place


def run(redirection, *words):
    """Standard input is a pipe's writing end that has no reader, for `2>&0` and the like."""
    reader, writer = os.pipe()
    os.close(reader)
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-c", TALKATIVE, *words]
    with open(writer, "wb") as broken:
        return subprocess.run(command, stdin=broken, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("redirection", ["2>&-", "2>&0", "2>/dev/full", ">&0 2>&0", "<&- >&- 2>&-"])
def test_streams_that_fail_cost_no_work_and_change_no_exit_code(place, tmp_path, redirection):
    words = "replay", place / "model", place / "log", "--out", tmp_path / "log"
    assert run(redirection, *words).returncode == 0
    summary = summarise(tmp_path / "log")
    assert (summary.frames, summary.complete) == (300, True)
    refused = run(redirection, *words)
    assert (refused.returncode, refused.stdout) == (2, "")


def test_a_full_standard_output_is_named_and_keeps_the_verdict_s_code(place):
    done = run(">/dev/full", "audit", place / "violated")
    assert done.returncode == 10
    assert done.stderr.endswith("lapproof: standard output is incomplete: No space left on device.\n")
    assert run(">/dev/full", "--help").returncode == 0


@pytest.mark.parametrize(
    "words",
    [
        "export log --out {}/a.csv",
        "export log --out {}/a.npz",
        "export log --out {}/a.mcap",
        "report log --out {}/a.html",
        "replay model log --out {}/again",
    ],
)
def test_a_failed_write_gets_one_message_and_leaves_nothing(cli, place, tmp_path, words):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    done = cli(*words.format(tmp_path).split(), cwd=place, preexec_fn=limit, env=environment)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith(f"lapproof: {tmp_path}")
    assert "File too large" in done.stderr
    assert list(tmp_path.iterdir()) == []


@contextmanager
def endless_replay(place, out, *before):
    """Yields the process once it is writing. Its frames come from a list, so it cannot end in a crash."""
    picture = place / "0.ppm"
    picture.write_bytes(b"P6 1 1 255 abc")
    (place / "long.csv").write_text("0.ppm\n" * 25_000)
    words = "replay", "model", "long.csv", "--out", out, "--record", "none", "--video", f"{out}.mp4"
    command = [*before, sys.executable, "-m", "lapproof", *words]
    with subprocess.Popen(
        command, cwd=place, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=default_signals
    ) as process:
        try:
            # Unlike Path.glob, this passes over a folder that goes while it is read.
            wait_until(lambda: glob.glob(f".{out.name}.*.partial/segment-*", root_dir=out.parent), 120)
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_terminated_command_leaves_no_draft_and_dies_of_its_signal(place, tmp_path, number):
    with endless_replay(place, tmp_path / "a") as process:
        process.send_signal(number)
        process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert (process.returncode, list(tmp_path.iterdir())) == (-number, [])


def test_a_hang_up_is_ignored_under_nohup(place, tmp_path):
    with endless_replay(place, tmp_path / "a", "nohup") as process:
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == -signal.SIGTERM


def test_a_later_run_removes_a_killed_one_s_drafts_and_no_other(cli, place, tmp_path):
    def hidden():
        return {path.name.split(".")[1] for path in tmp_path.glob(".*")}

    for name in ("unlocked", "remote"):
        (tmp_path / f".{name}.0123abcd.partial").mkdir()
    (tmp_path / ".remote.0123abcd.lock").write_text("another-computer\n")
    (tmp_path / ".theirs.partial").touch()
    with endless_replay(place, tmp_path / "live") as live:
        live.send_signal(signal.SIGSTOP)
        with endless_replay(place, tmp_path / "killed"):
            pass
        assert hidden() == {"unlocked", "remote", "theirs", "live", "killed"}
        done = cli("export", place / "log", "--out", tmp_path / "a.csv")
        assert hidden() == {"unlocked", "remote", "theirs", "live"}
        assert any(tmp_path.glob(".live.*.partial/segment-*"))
    named = [line.partition(": ")[0] for line in done.stderr.splitlines() if "unfinished" in line]
    assert named == [str(tmp_path / f".{name}.0123abcd.partial") for name in ("remote", "unlocked")]
