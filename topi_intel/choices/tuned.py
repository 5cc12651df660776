"""The measured choices: which logs apply, and what they offer for a workload."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
from collections.abc import Collection, Iterator
from pathlib import Path

from .. import notices
from ..errors import TuningLogWarning
from ..kernels import lookup
from ..kernels.base import Config
from ..support.files import PathLike
from ..support.paths import data_folder
from ..support.text import printable
from ..target import Family
from ..workloads import Workload
from .history import DeviceKey, History, Log
from .log import read_log
from .predictions import Predictor


@functools.cache
def _shipped(folder: Path) -> Log:
    return Log(record for path in sorted(folder.glob("*.jsonl")) for record in read_log(path))


_IN_USE: contextvars.ContextVar[Log | None] = contextvars.ContextVar("tuning log", default=None)


def log_in_use() -> Log | None:
    """The log of the innermost `use_log`."""
    return _IN_USE.get()


@contextlib.contextmanager
def use_log(path: PathLike) -> Iterator[None]:
    """Take schedules from a tuning log within a `with` block: in `tvm.compile`, and where no `tuning_log` is given."""
    token = _IN_USE.set(Log.read(path))
    try:
        yield
    finally:
        _IN_USE.reset(token)


class Tuned:
    """The configs that logs offer: the user's log first, then the shipped ones.

    `device` is the identity of the device in use. Without one, no shipped log applies.
    """

    def __init__(
        self, family: Family, device: str | None = None, log: PathLike | None = None, *, shipped: bool = True
    ) -> None:
        self._family, self._device = family, device
        self._log = _IN_USE.get() if log is None else Log.read(log)
        if self._log is not None and device is not None:
            self._log = self._log.seen_from((device, family.name))
        self._use_shipped = shipped

    def __call__(self, workload: Workload) -> Iterator[Config]:
        for _, history in self._users(workload):
            yield from history.ranking()
        yield from self.shipped(workload)

    def shipped(self, workload: Workload) -> list[Config]:
        """What the shipped logs offer for this very device and target."""
        if not self._use_shipped or self._device is None:
            return []
        devices = _shipped(data_folder("tuning_logs")).by_device(workload)
        return devices.get((self._device, self._family.name), History()).ranking()

    def has_own(self, workload: Workload) -> bool:
        """Whether the user's log has a config that the workload can take."""
        return self._source(workload) is not None

    def covered(self, workload: Workload) -> list[Workload]:
        """The recorded workloads that an open one is at some sizes, the largest last."""
        recorded = dict.fromkeys([*self.histories, *(self._log.histories if self._log else ())])
        return sorted((each for each in recorded if workload.covers(each) and not each.symbols), key=lambda w: w.flops)

    def predicted(self, workload: Workload, constant_weights: bool = True) -> Config | None:
        """For a workload that this device has no record of: what its records of similar ones clearly favour."""
        return None if workload in self.histories else self._predictor.predict(workload, constant_weights)

    @functools.cached_property
    def histories(self) -> dict[Workload, History]:
        """This device's records. With no device, the user's records of the one that has most for this target."""
        found: dict[Workload, History] = {}
        if self._device is not None and self._use_shipped:
            found = _shipped(data_folder("tuning_logs")).of_device((self._device, self._family.name))
        if self._log is None:
            return found
        keys = {key for devices in self._log.histories.values() for key in devices if key[1] == self._family.name}
        own = [self._log.of_device(key) for key in sorted(keys) if self._device in (None, key[0])]
        return found | max(own, key=len, default={})

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._family, self.histories)

    def _users(self, workload: Workload) -> list[tuple[DeviceKey, History]]:
        """The user's records, from the device most like this one to the least."""

        def distance(entry: tuple[DeviceKey, History]) -> tuple[bool, bool, int, DeviceKey]:
            (device, target), history = entry
            return target != self._family.name, device != self._device, -len(history.trials()), (device, target)

        return sorted(self._log.by_device(workload).items(), key=distance) if self._log else []

    def _source(self, workload: Workload) -> DeviceKey | None:
        for key, history in self._users(workload):
            if any(lookup.declines_config(workload, config, self._family) is None for config in history.ranking()):
                return key
        return None

    def report(self, workloads: Collection[Workload], tuned: Collection[Workload], predicted: int = 0) -> None:
        """Say how many of a model's workloads the logs covered. `tuned` are those that took a logged config."""
        sources = [key for workload in tuned if (key := self._source(workload))]
        say, total, shipped = functools.partial(notices.log, logging.INFO), len(workloads), len(tuned) - len(sources)
        if self._log is not None:
            name = f"tuning log {self._log.name!r}"
            say("The %s covers %d of %d workloads", name, len(sources), total)
            if total and not sources and not predicted:
                _warn(f"{name} covers none of this model's {total} workloads; tune with the same shapes and precision")
            here = self._family.name
            for device, target in sorted(set(sources)):
                if target != here or self._device not in (None, device):
                    _warn(
                        f"{name} was made on another device or target, {device} ({target}), and this is "
                        f"{self._device or 'a model for any device'} ({here}); it applies to "
                        f"{sources.count((device, target))} workloads, but tuning here may find faster schedules"
                    )
                elif self._device is None:
                    say("It was made on %s", printable(device))
        if shipped:
            say("The shipped tuning logs cover %d of %d workloads", shipped, total)
        if predicted:
            say("The configs of %d of %d workloads are predicted from similar ones", predicted, total)


def _warn(message: str) -> None:
    notices.warn(printable(message), TuningLogWarning, stacklevel=4)
