"""What tuning achieved: the before-and-after table, and the plot of the search."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..analysis.profile import new_figure, plot_format
from ..kernels.base import Config
from ..support.files import PathLike, atomic_write
from ..support.text import printable, shape_text, table
from ..workloads import Workload

_MOST_CURVES = 8


def title(workload: Workload) -> str:
    """A workload in a few words."""
    words = [workload.operator, *map(shape_text, workload.inputs.values())]
    if max(stride := getattr(workload, "stride", (1,))) > 1:
        words.append(f"/{stride[0]}" if len(set(stride)) == 1 else f"/{shape_text(stride)}")
    return " ".join(words)


@dataclass(frozen=True)
class Result:
    """One workload's outcome. Times are the seconds of one use, in its place in the network."""

    workload: Workload
    count: int
    trials: tuple[float | None, ...]
    """In the order tried, earlier runs included; None for a failure."""
    config: Config
    changed: bool
    """Whether the config is another than the hand-written one."""
    before: float
    after: float
    tried: bool = True
    """Whether the log has any record of it. A pruned log keeps decisions, and no trials."""


@dataclass(frozen=True)
class Report:
    """Printing it gives the table."""

    device: str
    target: str
    log: str
    results: tuple[Result, ...]
    """The costliest first."""
    other: float
    """Seconds of the kernels that have no template."""
    new_trials: int
    trials_left: int
    """Those that the time limit cut off."""
    elapsed: float

    @property
    def before(self) -> float:
        """Seconds of all kernels with the hand-written configs."""
        return self.other + sum(result.count * result.before for result in self.results)

    @property
    def after(self) -> float:
        """Seconds of all kernels with the log."""
        return self.other + sum(result.count * result.after for result in self.results)

    def to_json(self) -> dict[str, Any]:
        """What `topi-intel tune --json` prints."""
        workloads = [
            {
                "workload": result.workload.to_json(),
                "count": result.count,
                "trials": len(result.trials),
                "failed": result.trials.count(None),
                "config": result.config.to_json(),
                "tried": result.tried,
                "changed": result.changed,
                "before_ms": result.before * 1e3,
                "after_ms": result.after * 1e3,
            }
            for result in self.results
        ]
        plain = {name: getattr(self, name) for name in ("device", "target", "log", "new_trials", "trials_left")}
        times = {"elapsed_seconds": self.elapsed, "before_ms": self.before * 1e3, "after_ms": self.after * 1e3}
        return plain | times | {"workloads": workloads}

    def __str__(self) -> str:
        def times(before: float, after: float) -> list[str]:
            return [f"{before * 1e3:.3f}", f"{after * 1e3:.3f}", f"{before / after if after else 1:.2f}x"]

        rows: list[list[object]] = []
        for r in self.results:
            config = config_text(r.config) if r.changed else "hand-written"
            counts = r.count, len(r.trials), r.trials.count(None)
            cells = [*times(r.count * r.before, r.count * r.after), config]
            rows.append([title(r.workload), *counts, *(cells if r.tried else [cells[0], "-", "not tried", ""])])
        if self.other:
            rows.append(["generic kernels", "", "", "", *times(self.other, self.other), ""])
        rows.append(["all kernels", "", "", "", *times(self.before, self.after), ""])
        header = ["workload", "uses", "trials", "failed", "before ms", "after ms", "speed-up", "config"]
        lines = [f"Measured on {self.device}, target {self.target}"]
        lines.append(f"{self.new_trials} new trials in {self.elapsed:.0f} s, logged in {self.log}")
        if self.trials_left:
            lines.append(f"The time limit left {self.trials_left} trials undone; tune again to go on")
        return "\n".join([table(header, rows, "<>>>>>>"), "", *map(printable, lines)])

    def plot(self, path: PathLike | None = None) -> Any:
        """Draw the costliest workloads' trials and their best so far. Returns the matplotlib figure."""
        return plot_searches({self.device: {result.workload: result.trials for result in self.results}}, path)


def config_text(config: Config) -> str:
    return " ".join([config.template, *(f"{name}={value}" for name, value in vars(config).items())])


def plot_searches(searches: Mapping[str, Mapping[Workload, Sequence[float | None]]], path: PathLike | None) -> Any:
    """A chart for each device, of its first workloads' trials."""
    figure = new_figure()
    figure.set_figheight(figure.get_figheight() * len(searches))
    for axes, (device, search) in zip(
        figure.subplots(len(searches), squeeze=False)[:, 0], searches.items(), strict=True
    ):
        for workload, trials in [pair for pair in search.items() if any(pair[1])][:_MOST_CURVES]:
            speeds = next(filter(None, trials)) / np.array([seconds or np.inf for seconds in trials])
            numbers = np.arange(1, len(speeds) + 1)
            (line,) = axes.step(numbers, np.maximum.accumulate(speeds), where="post", label=title(workload))
            axes.scatter(numbers, speeds, 8, color=line.get_color(), alpha=0.35, linewidths=0)
        axes.set_title(printable(device), fontsize="medium", parse_math=False)
        axes.set(xlabel="trial", ylabel="speed over that of the first trial", ylim=(0, None))
        axes.grid(alpha=0.2)
        if axes.lines:
            axes.legend(loc="lower right", fontsize="small", title="a dot is a trial; a line, the best so far")
    if path is not None:
        picture = io.BytesIO()
        figure.savefig(picture, format=plot_format(path), dpi=120)
        atomic_write(path, picture.getvalue())
    return figure
