"""`python -m lapproof` in a process that is forked from one that has done the imports.

They are most of a short command's time. The process has its own streams, folder, environment and seeds.
"""

import atexit
import gc
import importlib
import itertools
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOADED_LATE = ("highspy", "jinja2", "numpy.random", "onnxruntime", "scipy.special")  # inside functions
LEFT_OUT = ("distributed", "rosbags", "torch")  # few commands need them, and they would slow every fork
TIMEOUT_S = 600


class ForkServers(ExitStack):
    """Two take turns, so that a command that is run twice gets two seeds for its hashes, as a user's does."""

    def __init__(self):
        super().__init__()
        self._lines, self._turns = {}, itertools.cycle(range(2))

    def run(self, words, cwd=None):
        """As `subprocess.run` does with `capture_output` and `text`. For one thread at a time."""
        turn = next(self._turns)
        # Taken out while in use: if a test is interrupted, the answer to it must not reach the next.
        line = self._lines.pop(turn, None) or self._start()
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        request = json.dumps([words, os.path.abspath(cwd or "."), dict(os.environ)])
        socket.send_fds(line, [request.encode()], writers)
        for writer in writers:
            os.close(writer)
        with ThreadPoolExecutor(2) as pool:
            printed = list(pool.map(_read, readers))
        code = int(line.recv(16))
        self._lines[turn] = line
        return subprocess.CompletedProcess(words, code, *printed)

    def _start(self):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, __file__, str(theirs.fileno())]
            streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
            self.enter_context(subprocess.Popen(command, pass_fds=[theirs.fileno()], **streams))
        return self.enter_context(ours)  # the server ends when this is closed


def _read(descriptor):
    with open(descriptor) as stream:
        return stream.read()


def _serve(line):
    """Fork for each request and answer with the exit code. Returns only in a child."""
    while True:
        request, streams, _, _ = socket.recv_fds(line, 1 << 20, 2)
        if not request:
            os._exit(0)
        child = os.fork()
        for number, stream in enumerate(streams, 1):
            if not child:
                os.dup2(stream, number)
            os.close(stream)
        if not child:
            return json.loads(request)
        line.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _load():
    from lapproof.cli.main import main

    with suppress(SystemExit):
        main(["--version"])  # it sets the variables that libraries read as they are imported
    sys.modules.update(dict.fromkeys(LEFT_OUT))
    for folder in ("monitor", "vehicle", "offline_verify"):
        for file in sorted((ROOT / folder).rglob("[!_]*.py")):
            with suppress(ImportError):
                importlib.import_module(".".join(["lapproof", *file.relative_to(ROOT).with_suffix("").parts]))
    for name in LEFT_OUT:
        del sys.modules[name]
    for name in LOADED_LATE:
        importlib.import_module(name)


def _leave(codes):
    """Once the threads are joined and the exit handlers have run, only the unloading of modules is left."""
    for code in codes:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def _main(descriptor):
    atexit.register(_leave, codes := [])  # the first to be registered runs last
    _load()
    gc.freeze()  # or each child would copy every page, as it collects
    with socket.socket(fileno=int(descriptor)) as line:
        words, folder, environment = _serve(line)
    signal.alarm(TIMEOUT_S)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[0], sys.argv[1:] = os.getcwd(), words
    sys.modules["numpy"].random.seed()
    try:
        runpy.run_module("lapproof", run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        codes.append(ending.code or 0)
        raise


if __name__ == "__main__":
    _main(sys.argv[1])
