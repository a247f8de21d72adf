"""A real Dask scheduler and workers on loopback. Import the fixture `cluster` into a test module."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path

import emulators
import pytest

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
UNSHARE = ["unshare", "--map-root-user", "--mount"]


@cache
def can_hide_files():
    command = [*UNSHARE, "mount", "-t", "tmpfs", "none", "/tmp"]
    with contextlib.suppress(OSError):
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
    return False


def wait_until(condition, timeout_s=90):
    return emulators.wait_until(condition, timeout_s)


class DaskCluster:
    """Put the client's files in `client_folder` and name them relative to it.

    The workers run elsewhere, so relative paths fail there. Where mount namespaces are allowed, that folder
    is empty for them too.
    """

    def __init__(self, folder, workers=2):
        self.folder, self.client_folder = Path(folder) / "cluster", Path(folder) / "client"
        self.folder.mkdir()
        self.client_folder.mkdir()
        self.workers, self._wanted, self._stack = [], workers, contextlib.ExitStack()

    def __enter__(self):
        distributed = pytest.importorskip("distributed")
        with self._stack as stack:
            card = self.folder / "scheduler.json"
            self.scheduler = self._start(
                [], ["scheduler", "--port", "0", "--scheduler-file", str(card), "--idle-timeout", "600"]
            )
            wait_until(lambda: card.exists() and card.read_text().rstrip().endswith("}"))
            self.address = json.loads(card.read_text())["address"]
            self.client = stack.enter_context(distributed.Client(self.address, set_as_default=False))
            self.add_workers(self._wanted)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add_workers(self, count, threads=1, **environment):
        """Without a nanny, so that each process in `workers` is the worker, and a killed one stays dead."""
        known = set(self.client.nthreads())
        hide = f'mount -t tmpfs none {shlex.quote(str(self.client_folder))} && exec "$@"'
        prefix = [*UNSHARE, "sh", "-c", hide, "sh"] if can_hide_files() else []
        words = ["worker", self.address, "--no-nanny", "--nthreads", str(threads), "--memory-limit", "0"]
        words += ["--death-timeout", "60"]
        self.workers += [self._start(prefix, words, **environment) for _ in range(count)]
        wait_until(lambda: len(set(self.client.nthreads()) - known) == count)

    def busy(self):
        """The worker processes that are running a task now, a cancelled one included."""
        states = self.client.run(_state, on_error="ignore").values()
        return [worker for worker in self.workers if any(pid == worker.pid and n for pid, n, _ in states)]

    def tasks_run(self):
        """How many tasks each living worker has run so far, by its process id."""
        return {pid: count for pid, _, count in self.client.run(_state, on_error="ignore").values()}

    def _start(self, prefix, words, **environment):
        environment = {
            "PYTHONPATH": str(Path(__file__).parent),
            "DASK_TEMPORARY_DIRECTORY": str(self.folder),
            "OPENBLAS_NUM_THREADS": "1",
            "MALLOC_TRIM_THRESHOLD_": "65536",  # as under a nanny
            **environment,
        }
        with (self.folder / "output.txt").open("ab") as output:
            process = subprocess.Popen(
                [*prefix, sys.executable, "-m", "dask", *words, *LOOPBACK],
                cwd=self.folder,
                env=os.environ | environment,
                stdout=output,
                stderr=output,
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process


def _state(dask_worker):
    return os.getpid(), len(dask_worker.active_threads), dask_worker.state.executed_count


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with DaskCluster(tmp_path_factory.mktemp("dask")) as running:
        yield running
