"""What a log's records amount to, for each workload and device."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..kernels.base import Config
from ..runtime.detect import same_device
from ..support.files import PathLike
from ..support.versions import file_digest
from ..workloads import Workload
from .log import read_log
from .records import WRONG, Record

DeviceKey = tuple[str, str]
"""A device's identity and a target's name. Times compare only within one."""


@dataclass
class History:
    """The records of one workload on one device. Nothing here depends on their order, so logs merge either way."""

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
    """Records by workload and device."""

    def __init__(self, records: Iterable[Record], name: str = "") -> None:
        self.name = name
        self.digest: str | None = None
        """Of the file that it was read from, if that is sure."""
        self.histories: dict[Workload, dict[DeviceKey, History]] = {}
        for record in records:
            self.history(record.workload, (record.device, record.target)).records.append(record)

    @staticmethod
    def read(path: PathLike) -> Log:
        before = file_digest(path) if isinstance(path, str | os.PathLike) else None
        log = Log(read_log(path), os.fspath(path))
        log.digest = before if before == file_digest(path) else None
        return log

    def by_device(self, workload: Workload) -> dict[DeviceKey, History]:
        """A workload's records. For an open one, those of the largest workload that it covers on each device."""
        if not workload.symbols:
            return self.histories.get(workload, {})
        covered = sorted(filter(workload.covers, self.histories), key=lambda each: (each.flops, str(each)))
        return {key: own for each in covered for key, own in self.histories[each].items() if own.ranking()}

    def history(self, workload: Workload, key: DeviceKey) -> History:
        """A workload's records on a device, which may be added to."""
        devices = self.histories.setdefault(workload, {})
        return devices.get(key) or devices.setdefault(key, History())

    def of_device(self, key: DeviceKey) -> dict[Workload, History]:
        return {workload: devices[key] for workload, devices in self.histories.items() if key in devices}

    def seen_from(self, here: DeviceKey) -> Log:
        """A copy in which the records that an earlier release made here, under another name, are this device's."""
        log = Log((), self.name)
        for workload, devices in self.histories.items():
            for key, history in devices.items():
                log.history(workload, here if same_device(key, here) else key).records += history.records
        return log
