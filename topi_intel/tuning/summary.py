"""What tuning logs hold, for each device and workload."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..choices.history import DeviceKey, History
from ..errors import Error
from ..kernels.base import Config
from ..support.files import PathLike
from ..support.text import printable, table
from ..workloads import Workload
from .report import config_text, plot_searches, title


@dataclass(frozen=True)
class Standing:
    """One workload's records on one device."""

    workload: Workload
    config: Config | None
    """The one that the log offers; None if every trial failed."""
    seconds: float | None
    gain: float | None
    """Its speed over the hand-written config's in the finals. None until they are held."""
    tried: int
    """Configs, counting those that a decision knew of and the log no longer holds."""
    trials: tuple[float | None, ...]
    """Seconds in the order tried; None for a failure."""
    failures: Mapping[str, int]

    @staticmethod
    def of(workload: Workload, history: History) -> Standing:
        trials = sorted(history.trials().values(), key=lambda record: record.date)
        failures = dict(collections.Counter(record.failure for record in trials if record.failure))
        tried, times = max([len(trials), *(r.trials for r in history.decisions())]), tuple(r.seconds for r in trials)
        best = next(iter([*history.decisions(), *history.fastest()]), None)
        gain = best.baseline / best.seconds if best and best.final and best.baseline and best.seconds else None
        return Standing(
            workload, best.config if best else None, best.seconds if best else None, gain, tried, times, failures
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "workload": self.workload.to_json(),
            "config": self.config and self.config.to_json(),
            "ms": self.seconds and self.seconds * 1e3,
            "gain": self.gain,
            "trials": self.tried,
            "failures": self.failures,
        }

    def row(self) -> list[object]:
        time, gain = f"{self.seconds * 1e3:.3f}" if self.seconds else "-", f"{self.gain:.2f}x" if self.gain else "-"
        failures = ", ".join(f"{count} {kind}" for kind, count in self.failures.items()) or "0"
        config = config_text(self.config) if self.config else "none"
        return [title(self.workload), self.workload.dtype, self.tried, failures, time, gain, config]


@dataclass(frozen=True)
class Summary:
    """Printing it gives a table for each device."""

    places: Mapping[DeviceKey, tuple[Standing, ...]]
    """By device and target, the slowest workload first."""
    unreadable: int
    """Lines that hold no record for this release."""

    def to_json(self) -> dict[str, Any]:
        """What `topi-intel log show --json` prints."""
        devices = [
            {"device": device, "target": target, "workloads": [standing.to_json() for standing in standings]}
            for (device, target), standings in self.places.items()
        ]
        return {"devices": devices, "unreadable": self.unreadable}

    def __str__(self) -> str:
        header = ["workload", "type", "trials", "failed", "best ms", "gain", "config"]
        parts = [
            f"{printable(_heading(key))}\n{table(header, [each.row() for each in standings], '<<>>>>')}"
            for key, standings in self.places.items()
        ] or ["There are no records."]
        if any(each.config and not each.gain for standings in self.places.values() for each in standings):
            parts.append("A workload with no gain has had no finals; tune again to hold them.")
        return "\n\n".join(parts)

    def plot(self, path: PathLike | None = None) -> Any:
        """Draw the slowest workloads' trials and their best so far. Returns the matplotlib figure."""
        searches = {
            _heading(key): {each.workload: each.trials for each in standings}
            for key, standings in self.places.items()
            if any(any(each.trials) for each in standings)
        }
        if not searches:
            raise Error("there is nothing to plot, as no trial in the log has a time; give the log from before pruning")
        return plot_searches(searches, path)


def _heading(key: DeviceKey) -> str:
    device, target = key
    # Only Intel's CPU runtime adds a vector width to a name.
    on_cpu = target == "intel/cpu" or device.endswith(("(AVX-512)", "(AVX2)", "(SSE)"))
    return f"{device}{', a processor' * on_cpu}, target {target}"
