"""Measuring on the workers of a tracker."""

from __future__ import annotations

import contextlib
import json
import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from tvm import rpc

from .. import __version__
from ..errors import Error
from ..runtime import Plan
from ..runtime.archive import write_plan
from ..runtime.launches import example_launches
from ..support.processes import Child, Failure
from ..target import Family
from .bench import Batch, Trial
from .running import Site
from .tracker import Queue
from .worker import FUNCTION

A = TypeVar("A")
B = TypeVar("B")
WAIT_SECONDS = 30.0
"""How long to do without any worker."""
_CONNECT_SECONDS = 10.0
_SLACK_SECONDS = 180.0
"""Beyond the time that a worker allows its own trials: for building, and for the network."""
_MOST_WORKERS = 64
_MOST_ROUNDS = 5
logger = logging.getLogger("topi_intel")

_session: list[Any] = []


def _prepare() -> None:
    """Having this to call makes a new process import TVM before its first job is on the clock."""


def _connect(queue: Queue) -> None:
    session = rpc.connect_tracker(queue.host, queue.port).request(queue.key, max_retry=1)
    _session[:] = session, session.get_function(FUNCTION)


def _send(request: str, data: bytes) -> str:
    return str(_session[1](request, data))


class _Worker:
    """A session with one worker. A child process holds it, since a call of TVM's RPC cannot be given a deadline."""

    def __init__(self, queue: Queue, target: str | None) -> None:
        self.link = Child(_prepare)
        try:
            self.link.call(_CONNECT_SECONDS, _connect, queue)
            site = self._ask(0, "open", version=__version__, target=target)
        except BaseException:
            self.link.close()
            raise
        self.site = Site(**site | {"family": Family(**site["family"])})

    def _ask(self, patience: float, action: str, data: bytes = b"", **arguments: Any) -> Any:
        answer = json.loads(self.link.call(patience + _SLACK_SECONDS, _send, json.dumps([action, arguments]), data))
        if "error" in answer:
            raise Error(answer["error"])
        return answer["result"]

    def measure(self, batch: Batch) -> list[Trial]:
        arguments: dict[str, Any] = vars(batch) | {
            "workload": batch.workload.to_json(),
            "configs": [c.to_json() for c in batch.configs],
        }
        results = self._ask(batch.patience * len(batch.configs), "measure", **arguments)
        results = [Failure(**result) if isinstance(result, dict) else float(result) for result in results]
        return [(batch.workload, config, result) for config, result in zip(batch.configs, results, strict=True)]

    def contest(self, plans: Sequence[Plan], seconds: float, share: float) -> list[np.ndarray | Failure]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "plan.tpi")
            for plan in plans:
                write_plan(plan, path)
                self._ask(path.stat().st_size / 1e6, "upload", path.read_bytes())
        # Ten seconds to build each kernel, and some twenty runs at a gigaflop a second.
        patience = seconds + sum(10 + 20 * kernel.flops / 1e9 for plan in plans for kernel in example_launches(plan))
        results = self._ask(patience, "contest", seconds=seconds, share=share)
        return [Failure(**result) if isinstance(result, dict) else np.array(result) for result in results]


class RemoteBench:
    """Takes every free worker under a key, those that come later too. A lost worker's job goes to another."""

    site: Site

    def __init__(self, queue: Queue, target: str | None = None) -> None:
        self._queue, self._target = queue, target
        self._workers: list[_Worker] = []
        self._held: list[_Worker] = []
        """Those of another kind as well, which the tracker would otherwise offer again and again."""
        self._threads = ThreadPoolExecutor(_MOST_WORKERS)
        try:
            queue.free_workers()  # A wrong address is worth no wait.
            self.slots()
        except BaseException:
            self.close()
            raise

    def _recruit(self) -> str:
        """Take the free workers. Returns what might explain having none."""
        try:
            free = self._queue.free_workers()
        except Error as error:
            return str(error)
        others = ", ".join(repr(key) for key, count in free.items() if count and key != self._queue.key)
        problem = f"free workers have the keys {others}" if others else "none is running, or all serve other tuners"
        count = min(free.get(self._queue.key, 0), _MOST_WORKERS - len(self._workers))
        joining = [self._threads.submit(_Worker, self._queue, self._target) for _ in range(count)]
        for future in joining:
            try:
                self._admit(future.result())
            except Failure as failure:
                problem = f"one is listed, but is out of reach or is not `topi-intel serve` ({failure})"
            except Error as error:
                if not hasattr(self, "site") and future is joining[-1]:
                    raise
                problem = str(error)
        return problem

    def _admit(self, worker: _Worker) -> None:
        self._held.append(worker)
        if not hasattr(self, "site"):
            self.site = worker.site
        if (worker.site.identity, worker.site.family) == (self.site.identity, self.site.family):
            self._workers.append(worker)
            logger.info("Worker %d has joined: %s", len(self._workers), worker.site.label)
        else:
            message = (
                "A worker with %s is not used, as its times would not compare with those of %s; give it its own key"
            )
            logger.warning(message, worker.site.identity, self.site.identity)

    def slots(self) -> int:
        deadline = time.monotonic() + WAIT_SECONDS
        problem = self._recruit()
        if not self._workers:
            logger.info("Waiting up to %g s for a worker with the key %r", WAIT_SECONDS, self._queue.key)
        while not self._workers:
            if time.monotonic() > deadline:
                raise Error(
                    f"no worker with the key {self._queue.key!r} came within {WAIT_SECONDS:g} s: {problem}. Start "
                    f"`topi-intel serve --tracker {self._queue.address} --key {self._queue.key}` beside a device "
                    "and tune again; the log keeps all that has been measured"
                )
            time.sleep(0.25)
            problem = self._recruit()
        return len(self._workers)

    def _share(self, job: Callable[[_Worker, A], B], items: Sequence[A]) -> Iterator[B]:
        waiting, setbacks = list(items), 0
        while waiting:
            if not self._workers:
                self.slots()
            pairs = list(zip(self._workers, waiting, strict=False))
            running = {self._threads.submit(job, *pair): pair for pair in pairs}
            waiting, lost = waiting[len(pairs) :], False
            for future in as_completed(running):
                try:
                    yield future.result()
                except Failure as failure:
                    worker, item = running[future]
                    logger.warning("A worker is lost (%s); its work goes to another", failure.kind)
                    worker.link.close()
                    self._workers.remove(worker)
                    waiting.append(item)
                    lost = True
            setbacks += lost
            if waiting and setbacks >= _MOST_ROUNDS:
                raise Error(
                    f"workers were lost {setbacks} times over the same job; see what `topi-intel serve` printed"
                )

    def measure(self, batches: Sequence[Batch]) -> Iterator[Trial]:
        for trials in self._share(_Worker.measure, batches):
            yield from trials

    def contest(self, plans: Sequence[Plan], seconds: float, share: float) -> list[np.ndarray | Failure]:
        (results,) = self._share(lambda worker, entrants: worker.contest(entrants, seconds, share), [plans])
        return results

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._held:
            with contextlib.suppress(OSError):
                worker.link.close()
