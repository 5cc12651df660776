"""The measured choices: what a workload's records amount to, and which logs apply."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import logging
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .. import notices
from ..errors import TuningLogWarning
from ..kernels import lookup
from ..kernels.base import Config
from ..runtime.detect import same_place
from ..support.files import PathLike
from ..support.paths import data_folder
from ..support.text import printable
from ..support.versions import file_digest
from ..target import Family
from ..workloads import Workload
from .log import read_log
from .records import WRONG, Record

Place = tuple[str, str]
"""A device's identity and a target's name. Times compare only within one."""


@dataclass
class History:
    """The records of one workload in one place. Nothing here depends on their order, so logs merge either way."""

    records: list[Record] = field(default_factory=list)

    def trials(self) -> dict[Config, Record]:
        """Each config's newest trial, unless another gave a wrong result."""
        trials = (record for record in self.records if not record.final)
        return {r.config: r for r in sorted(trials, key=lambda r: (r.failure == WRONG, r.date, -(r.seconds or 0)))}

    def decisions(self) -> list[Record]:
        """The one that holds comes first: that which knew of the most trials, and of those the newest."""
        wrong = {record.config for record in self.records if record.failure == WRONG}
        finals = [record for record in self.records if record.final and record.config not in wrong]
        return sorted(finals, key=lambda r: (-r.trials, -r.date, r.seconds, str(r.config)))

    def fastest(self) -> list[Record]:
        """The trials that succeeded, fastest first."""
        timed = [record for record in self.trials().values() if record.seconds is not None]
        return sorted(timed, key=lambda r: (r.seconds, str(r.config)))

    def ranking(self) -> list[Config]:
        """Configs in order of preference. A decision outranks any trial, which was timed once and on its own."""
        return list(dict.fromkeys(record.config for record in (*self.decisions()[:1], *self.fastest())))


class Log:
    """Records by workload and place."""

    def __init__(self, records: Iterable[Record], name: str = "") -> None:
        self.name = name
        self.digest: str | None = None
        """Of the file that it was read from, if that is sure."""
        self.histories: dict[Workload, dict[Place, History]] = {}
        for record in records:
            self.history(record.workload, (record.device, record.target)).records.append(record)

    @staticmethod
    def read(path: PathLike) -> Log:
        before = file_digest(path) if isinstance(path, str | os.PathLike) else None
        log = Log(read_log(path), os.fspath(path))
        log.digest = before if before == file_digest(path) else None
        return log

    def places(self, workload: Workload) -> dict[Place, History]:
        """A workload's records. For an open one, those of the largest workload that it covers in each place."""
        if not workload.symbols:
            return self.histories.get(workload, {})
        covered = sorted(filter(workload.covers, self.histories), key=lambda each: (each.flops, str(each)))
        return {place: own for each in covered for place, own in self.histories[each].items() if own.ranking()}

    def history(self, workload: Workload, place: Place) -> History:
        """A workload's records in a place, which may be added to."""
        places = self.histories.setdefault(workload, {})
        return places.get(place) or places.setdefault(place, History())

    def seen_from(self, here: Place) -> Log:
        """A copy in which the records that an earlier release made here, under another name, are in this place."""
        log = Log((), self.name)
        for workload, places in self.histories.items():
            for place, history in places.items():
                log.history(workload, here if same_place(place, here) else place).records += history.records
        return log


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
        places = _shipped(data_folder("tuning_logs")).places(workload)
        return places.get((self._device, self._family.name), History()).ranking()

    def _users(self, workload: Workload) -> list[tuple[Place, History]]:
        """The user's records, from the place most like this one to the least."""

        def distance(entry: tuple[Place, History]) -> tuple[bool, bool, int, Place]:
            (device, target), history = entry
            return target != self._family.name, device != self._device, -len(history.trials()), (device, target)

        return sorted(self._log.places(workload).items(), key=distance) if self._log else []

    def _source(self, workload: Workload) -> Place | None:
        for place, history in self._users(workload):
            if any(lookup.declines_config(workload, config, self._family) is None for config in history.ranking()):
                return place
        return None

    def report(self, workloads: Collection[Workload], tuned: Collection[Workload]) -> None:
        """Say how many of a model's workloads the logs covered. `tuned` are those that took a logged config."""
        sources = [place for workload in tuned if (place := self._source(workload))]
        say, total, shipped = functools.partial(notices.log, logging.INFO), len(workloads), len(tuned) - len(sources)
        if self._log is not None:
            name = f"tuning log {self._log.name!r}"
            say("The %s covers %d of %d workloads", name, len(sources), total)
            if total and not sources:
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


def _warn(message: str) -> None:
    notices.warn(printable(message), TuningLogWarning, stacklevel=4)
