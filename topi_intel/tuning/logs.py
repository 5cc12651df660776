"""Showing, merging and pruning tuning logs, with no model and no device.

Records are copied as text, so that what this release cannot read is kept for one that can.
"""

from __future__ import annotations

import collections
import itertools
import json
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from .. import notices
from ..choices.history import DeviceKey, History, Log
from ..choices.log import read_whole
from ..choices.records import WRONG, Record
from ..errors import Error, TuningLogWarning
from ..kernels import lookup
from ..support.files import PathLike, atomic_write, check_writable
from ..support.text import printable
from ..target import FAMILIES, cpu_family
from ..workloads import Workload
from .summary import Standing, Summary

Paths = PathLike | Sequence[PathLike]
Entries = dict[Hashable, tuple[bytes, Record | None]]
_FIELDS = {"topi_intel_log", *Record.__dataclass_fields__}


@dataclass(frozen=True)
class Written:
    """Counts of a new log's lines."""

    records: int
    dropped: int
    unreadable: int
    """Lines that were copied without being understood."""


def _identity(text: bytes, record: Record | None) -> Hashable:
    """Equal for repeats, however they are spelt. Fields of a later release tell records apart."""
    return record if record is not None and json.loads(text.decode(errors="replace")).keys() <= _FIELDS else text


def _read(paths: Paths) -> tuple[Entries, int]:
    """The distinct entries in order, and how many there were with repeats."""
    entries: Entries = {}
    count = 0
    for path in paths if isinstance(paths, Sequence) and not isinstance(paths, str | bytes) else [paths]:
        contents = read_whole(path)  # type: ignore[arg-type]
        for number, cause in contents.skipped[:1]:
            message = f"tuning log {os.fspath(path)!r}: {len(contents.skipped)} of its lines cannot be read, "
            message += f"from line {number} on: {cause[:300]}"
            notices.warn(printable(message), TuningLogWarning, stacklevel=3)
        count += len(contents.entries)
        for entry in contents.entries:
            entries.setdefault(_identity(*entry), entry)
    return entries, count


def _log_of(entries: Entries) -> Log:
    return Log(record for _, record in entries.values() if record is not None)


def _write(output: PathLike, entries: Entries, count: int, kept: Iterable[tuple[bytes, Record | None]]) -> Written:
    check_writable(output)
    if os.path.isfile(output) and any(_identity(*entry) not in entries for entry in read_whole(output).entries):
        raise Error(
            f"{os.fspath(output)!r} holds records that would be lost; merge it in as well, or choose another name"
        )
    lines = list(kept)
    atomic_write(output, b"".join(text + b"\n" for text, _ in lines))
    unreadable = sum(record is None for _, record in lines)
    return Written(len(lines) - unreadable, count - len(lines), unreadable)


def show_log(logs: Paths) -> Summary:
    """What one log, or several together, hold for each device and workload."""
    entries, _ = _read(logs)
    devices: dict[DeviceKey, list[Standing]] = collections.defaultdict(list)
    for workload, histories in _log_of(entries).histories.items():
        for key, history in histories.items():
            devices[key].append(Standing.of(workload, history))
    ordered = {key: tuple(sorted(devices[key], key=lambda each: -(each.seconds or 0))) for key in sorted(devices)}
    return Summary(ordered, sum(record is None for _, record in entries.values()))


def merge_logs(logs: Paths, output: PathLike) -> Written:
    """Write the logs as one, without repeats. `output` may be one of them."""
    entries, count = _read(logs)
    return _write(output, entries, count, entries.values())


def prune_log(log: PathLike, output: PathLike) -> Written:
    """Write only the records that decide a choice, on any target. `output` may be the log itself."""
    entries, count = _read(log)
    needed = {record for pair in _log_of(entries).histories.items() for record in _deciding(*pair)}
    kept = (entry for entry in entries.values() if entry[1] is None or entry[1] in needed)
    return _write(output, entries, count, kept)


def _deciding(workload: Workload, histories: Mapping[DeviceKey, History]) -> list[Record]:
    kept: list[Record] = []
    behind: tuple[int, DeviceKey] | None = None
    for key in sorted(histories, key=lambda key: (-len(histories[key].trials()), key), reverse=True):
        history = histories[key]
        trials = _deciding_trials(workload, history)
        # A device with no records of its own takes those of the device with most trials, so that order must stay.
        least = 0 if behind is None else behind[0] + (key > behind[1])
        spare = [record for record in history.trials().values() if record not in trials]
        trials += spare[: max(0, least - len(trials))]
        kept += [*history.decisions()[:1], *trials]
        behind = len(trials), key
    return kept


def _deciding_trials(workload: Workload, history: History) -> list[Record]:
    """A wrong result stays, so that no merge brings its config back. So does what a target falls back on."""
    kept = [record for record in history.trials().values() if record.failure == WRONG]
    ranked = [*history.decisions()[:1], *history.fastest()]
    # Weights that are no constants rule some templates out.
    plain = [record for record in ranked if not lookup.template_of(record.config).needs_constant_weights]
    kept += ranked[:1]
    if not history.decisions():  # Predictions then hold the fastest trial against the first, which is the table's.
        kept += sorted(history.trials().values(), key=lambda record: record.date)[:1]
    for family in (*FAMILIES.values(), cpu_family(8), cpu_family(16)):
        for records in (ranked, plain):
            legal = (record for record in records if lookup.declines_config(workload, record.config, family) is None)
            kept += itertools.islice(legal, 1)
    return [record for record in dict.fromkeys(kept) if not record.final]
