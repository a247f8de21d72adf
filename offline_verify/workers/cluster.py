"""Workers on a Dask cluster. Dask places the tasks, and runs again those of a worker that dies."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import pickle
import time
import warnings
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from typing import Any

from monitor.errors import InputError
from offline_verify.workers import dask_worker
from offline_verify.workers.tasks import Shared, Task

CONNECT_S = 4.0
FIRST_WORKER_S = 3.0
SILENCE_S = 20.0  # with no worker left, or no word from the scheduler; a nanny restarts a worker sooner
_CENSUS_EVERY_S = 1.0


class Cluster:
    def __init__(self, address: str) -> None:
        self.address, self.count = address, 1
        self._client = _connect(address)
        self._futures: dict[Task[Any], Future[bytes]] = {}
        self._sent: dict[tuple[str, str | None], asyncio.Future[Any]] = {}  # by key and worker; None is all
        self._serial = itertools.count()
        self._staffed_at = time.monotonic()
        try:
            self._check_workers()
        except BaseException:
            self.close()
            raise
        self._census = self._in_background(self._keep_count)

    def start(self, task: Task[Any]) -> None:
        packed = task.packed()
        self._futures[task] = self._in_background(lambda: self._run(task, packed))

    def collect(self, tasks: Collection[Task[Any]], timeout_s: float) -> None:
        wait([self._futures[task] for task in tasks], timeout_s, FIRST_COMPLETED)
        for task in [task for task, future in self._futures.items() if future.done()]:
            task.finish(self._result(self._futures.pop(task)))
        if self._census.done():
            self._result(self._census)

    def cancel(self, task: Task[Any]) -> None:
        if future := self._futures.pop(task, None):
            future.cancel()

    def close(self) -> None:
        """The scheduler cancels the tasks of a client that leaves."""
        for task in list(self._futures):
            self.cancel(task)
        if self._client.status == "running" and (keys := list({key for key, _ in self._sent})):
            wait([self._in_background(lambda: self._on_workers(dask_worker.forget, keys))], 1.0)
        with contextlib.suppress(OSError, asyncio.TimeoutError, CancelledError):
            self._client.close(timeout=1.0)

    def _in_background(self, work: Callable[[], Awaitable[Any]]) -> Future[Any]:
        """Within its own event loop a client's calls do not block, and so cannot hold up a time limit."""

        async def run() -> Any:
            return await work()

        return asyncio.run_coroutine_threadsafe(run(), self._client.loop.asyncio_loop)

    def _result(self, future: Future[Any], timeout_s: float | None = None) -> Any:
        from distributed import KilledWorker

        try:
            if wait([future], timeout_s).done:
                return future.result()
        except KilledWorker as error:
            raise self._error(
                f"{error.allowed_failures + 1} workers died on the same task, most likely for lack of memory",
                "Give each worker more",
            ) from None
        except ImportError as error:
            raise self._without_lapproof("a worker", error) from None
        except (OSError, CancelledError, asyncio.TimeoutError):
            pass
        except Exception:
            if self._client.status == "running":
                raise
        raise self._error("the scheduler no longer answers", "Start it and its workers, and run this again")

    def _check_workers(self) -> None:
        deadline = time.monotonic() + FIRST_WORKER_S
        while not self._result(self._in_background(self._count_threads), SILENCE_S):
            if time.monotonic() > deadline:
                raise self._no_workers()
            time.sleep(0.1)
        asked = self._in_background(lambda: self._client.run(dask_worker.version, on_error="return"))
        for worker, version in self._result(asked, SILENCE_S).items():
            if isinstance(version, ImportError | AttributeError):
                raise self._without_lapproof(f"the worker {worker}", version)
            if isinstance(version, str):  # otherwise it has just died
                self._require_version(worker, version)

    async def _count_threads(self) -> int:
        if threads := sum((await self._client.nthreads()).values()):
            self.count, self._staffed_at = threads, time.monotonic()
        return int(threads)

    async def _keep_count(self) -> None:
        while time.monotonic() < self._staffed_at + SILENCE_S:
            await asyncio.sleep(_CENSUS_EVERY_S)
            await asyncio.wait_for(self._count_threads(), SILENCE_S)
        raise self._no_workers()

    async def _run(self, task: Task[Any], packed: bytes) -> bytes:
        """Shared values are no dependencies in Dask's sense: it would keep every task beside their holder."""
        for shared in task.shared:
            await self._send(shared, None)
        while True:
            name = f"{task.function.__name__.strip('_')}-{task.key}{next(self._serial):08x}"
            call = _Call(dask_worker.version(), name, packed, [shared.key for shared in task.shared])
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                future = self._client.submit(pickle.loads, pickle.dumps(call), key=name)
            try:
                worker, version, lacking, answer = await future
            finally:
                future.release()
            self._require_version(worker, version)
            if answer is not None:
                return bytes(answer)
            for shared in task.shared:
                if shared.key in lacking:  # the worker joined later
                    await self._send(shared, worker)

    async def _send(self, shared: Shared[Any], worker: str | None) -> None:
        sending = self._sent.get((shared.key, worker))
        if sending is None or (worker and sending.done()):
            sending = self._sent[shared.key, worker] = asyncio.ensure_future(
                self._on_workers(dask_worker.keep, shared.key, shared.packed(), only=worker)
            )
        await asyncio.shield(sending)

    async def _on_workers(self, function: Callable[..., None], *values: Any, only: str | None = None) -> None:
        await self._client.run(function, *values, workers=only and [only], on_error="ignore")

    def _require_version(self, worker: str, version: str) -> None:
        if version != dask_worker.version():
            raise self._error(
                f"the worker {worker} has lapproof {version}, and this is {dask_worker.version()}",
                "Install the same on every worker, and restart them",
            )

    def _without_lapproof(self, worker: str, error: Exception) -> InputError:
        return self._error(
            f"{worker} lacks lapproof or has an older one ({error})",
            f"Install lapproof {dask_worker.version()} on every worker, and restart them",
        )

    def _no_workers(self) -> InputError:
        return self._error("the scheduler has no workers", f"Start some: dask worker {self.address}")

    def _error(self, cause: str, remedy: str) -> InputError:
        return InputError(f"{self.address}: {cause}. {remedy}.")


class _Call:
    """Loading its pickle makes the call. The scheduler sees only `pickle.loads` and bytes."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return dask_worker.run, self._arguments


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--cluster needs Dask. Install it: pip install 'lapproof[cluster]'.") from None
    try:
        return Client(address, timeout=CONNECT_S, set_as_default=False)  # type: ignore[no-untyped-call, unused-ignore]
    except Exception as error:  # whatever answers at a wrong address can cause any error
        raise InputError(
            f"{address}: no Dask scheduler answers there ({error.__cause__ or error}). "
            "Give the address that 'dask scheduler' prints, such as tcp://HOST:8786."
        ) from None
