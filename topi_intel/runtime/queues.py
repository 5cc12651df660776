"""Runs that nobody has waited for yet, and the waits that report what their kernels found."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array

from ..errors import Error
from .plan import Check

MOST_IN_FLIGHT = 32
"""Runs that may be unfinished. Each holds its inputs, so a caller who never waits would fill the memory."""


class Run:
    """One call's commands. It keeps what they use until they have finished."""

    def __init__(self, done: cl.Event, flags: Sequence[tuple[Check, np.ndarray]], kept: Sequence[Any]) -> None:
        self.done, self._flags, self._kept = done, flags, kept
        self.fault: str | None = None
        self.reported = False
        self._finished = False

    @property
    def has_checks(self) -> bool:
        """Whether its kernels may find an input invalid."""
        return bool(self._flags)

    def has_finished(self) -> bool:
        """Once it has, `fault` is known."""
        if not self._finished and self.done.command_execution_status <= cl.command_execution_status.COMPLETE:
            # A command that the driver aborted, as after a GPU reset, shows in its event and not always in `finish`.
            events = [self.done, *(each for each in self._kept if isinstance(each, cl.Event))]
            status = min(event.command_execution_status for event in events)
            faults = [f"OpenCL aborted the run, with status {status}"] if status < 0 else []
            faults += [check.describe(int(flag[0])) for check, flag in self._flags if flag[0]]
            self.fault = self.fault or next(iter(faults), None)
            self._finished, self._kept = True, ()
        return self._finished


def doubtful(runs: Iterable[Run]) -> tuple[Run, ...]:
    """Those that may yet fail, after the first that has."""
    finished = {run: run.has_finished() for run in runs}
    failed = [run for run, over in finished.items() if over and run.fault]
    return (*failed[:1], *(run for run, over in finished.items() if not over))


def raise_fault(runs: Iterable[Run], preface: str = "") -> None:
    for run in runs:
        if run.has_finished() and run.fault:
            run.reported = True
            raise Error(preface + run.fault)


class Queue(cl.CommandQueue):
    """A model's queue. `finish` raises the error of a run that has not been reported yet."""

    def __init__(self, context: cl.Context) -> None:
        super().__init__(context)
        self._runs: tuple[Run, ...] = ()
        self._lock = threading.Lock()

    def finish(self) -> None:
        super().finish()
        self.report()

    def report(self) -> None:
        """Raise the first error that is known by now, once."""
        with self._lock:
            raise_fault(self._pruned(), "an earlier run with on_device=True failed: ")

    def watch(self, runs: Iterable[Run]) -> None:
        with self._lock:
            self._runs = (*self._runs, *runs)

    def make_room(self) -> None:
        """Let go of finished runs, and wait if too many are left."""
        with self._lock:
            unfinished = [run for run in self._pruned() if not run.fault]
        if len(unfinished) >= MOST_IN_FLIGHT:
            unfinished[0].done.wait()

    def _pruned(self) -> tuple[Run, ...]:
        self._runs = doubtful(run for run in self._runs if not run.reported)
        return self._runs


class Result(pyopencl.array.Array):
    """An output on the device. Waiting for it raises the error of its run, or of a run that made its inputs."""

    runs: tuple[Run, ...] = ()

    def get(self, *args: Any, **options: Any) -> np.ndarray:
        return self._after_wait(super().get(*args, **options))

    def map_to_host(self, *args: Any, **options: Any) -> Any:
        return self._after_wait(super().map_to_host(*args, **options))

    def finish(self) -> None:
        self._after_wait(super().finish())

    # pyopencl makes every view, copy and elementwise result of an array through one of these two.
    def _new_with_changes(self, *args: Any, **options: Any) -> Any:
        return self._passing_runs_to(super()._new_with_changes(*args, **options))

    def _new_like_me(self, *args: Any, **options: Any) -> Any:
        return self._passing_runs_to(super()._new_like_me(*args, **options))

    def _passing_runs_to(self, derived: Result) -> Result:
        derived.runs = self.runs
        return derived

    def _after_wait(self, value: Any) -> Any:
        raise_fault(self.runs)
        if isinstance(self.queue, Queue):  # A reduction of a result knows only its queue.
            self.queue.report()
        return value
