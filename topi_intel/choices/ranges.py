"""Configs by size. Where a workload's rows are open, each range of them may get a config of its own.

All of a workload's configs read one copy of its weights, so they are chosen together, among those of one layout.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Hashable
from typing import NamedTuple

from ..errors import Error
from ..kernels import lookup
from ..kernels.function import Choice
from ..shapes import sizes
from ..workloads import Norm, Workload
from .lookup import Chooser
from .tables import cost, entries
from .tuned import Tuned

FEW_ROWS = ((64, 32), (8, 4), (1, 1))
"""The ranges below the general one: the most rows in each, and the rows that its config is chosen for."""
_GAIN, _BOUND_GAIN = 1.3, 1.05
"""How much faster a range's own config must be to be worth compiling. With few rows on a GPU, or one of a large layer
on a processor, memory bounds the estimate for any config, and hides what a tall tile wastes."""
_LAUNCH_FLOPS = 4e5
"""Cost of any launch, which makes a small layer's configs all alike."""
_GENERAL_WEIGHT = 3
"""How much more the general range counts than another, where they favour different layouts."""
_MEASURED = -100.0
"""Stands for the slowdown of a config from a log, so that it goes before every estimate."""


class Ranged(NamedTuple):
    """A choice, and the rows that it runs for."""

    choice: Choice
    least: int = 0
    most: int | None = None

    @property
    def guard(self) -> int:
        """A size that is 1 where it runs, and else 0."""
        rows = self.choice.workload.varying_rows
        above = sizes.smaller(sizes.larger(rows + 1 - self.least, 0), 1) if self.least else 1
        return above if self.most is None else above * sizes.smaller(sizes.larger(self.most + 1 - rows, 0), 1)


class _Range:
    """The choices for one range of rows."""

    def __init__(self, chooser: Chooser, workload: Workload, least: int, most: int | None, example: Workload) -> None:
        self.most, self._example, self._family = most, example, chooser.family
        self._rates, slowdowns = dict[Hashable, float](), dict[Choice, float]()
        for entry in entries(example, chooser.family):
            if lookup.declines_config(workload, entry.config, chooser.family) is None:
                choice = Choice(workload, lookup.template_of(entry.config).fit(workload, entry.config))
                self._rates.setdefault(choice.config, entry.rate)
                slowdowns[choice] = self.cost(choice, entry.rate)
        best = min(slowdowns.values(), default=1)
        slowdowns = {choice: own / best for choice, own in slowdowns.items()}
        recorded = chooser.tuned.covered(workload) if isinstance(chooser.tuned, Tuned) else []
        recorded = [each for each in recorded if least <= each.varying_rows <= (most or each.varying_rows)]
        configs = (config for each in reversed(recorded) for config in chooser.tuned(each))
        for rank, config in enumerate(c for c in configs if not lookup.declines_config(workload, c, chooser.family)):
            choice = Choice(workload, lookup.template_of(config).fit(workload, config), "tuned")
            slowdowns.setdefault(choice, _MEASURED / (1 + rank / 100))
        if most is None and (general := chooser.choose(workload)).origin == "predicted":
            slowdowns[general] = 0
        self.best: dict[Hashable, tuple[float, Choice]] = {}
        """By layout of the weights: the best choice, after its time over that of the best of any layout."""
        has_weights = any(slot.role == "weight" for slot in workload.slots)
        for choice, slowdown in sorted(slowdowns.items(), key=lambda pair: pair[1]):
            layout = lookup.template_of(choice.config).layout(choice.config) if has_weights else None
            self.best.setdefault(layout, (slowdown, choice))

    @property
    def least_gain(self) -> float:
        rows, large = self.most or math.inf, self._example.typical().flops > _LAUNCH_FLOPS
        return _BOUND_GAIN if (rows <= 8 if self._family.gpu else rows == 1 and large) else _GAIN

    def cost(self, choice: Choice, rate: float) -> float:
        return cost(self._example, choice.config, rate, self._family) + _LAUNCH_FLOPS

    def gain(self, own: Choice, other: Choice, above: _Range) -> float:
        """The time of the choice of a range above, over that of its own."""
        rate = self._rates[own.config]
        return self.cost(other, above._rates.get(other.config, rate)) / self.cost(own, rate)


def _ranges(chooser: Chooser, workload: Workload) -> list[_Range]:
    """From the most rows to the fewest, without those that no sizes come to."""
    examples: list[tuple[int | None, Workload]] = [(None, workload)]
    for most, rows in FEW_ROWS:
        with contextlib.suppress(Error):
            if (example := workload.with_rows(rows)).typical().varying_rows <= most:
                examples.append((most, example))
    below = [most or 0 for most, _ in examples[1:]] + [0]
    return [_Range(chooser, workload, least + 1, *each) for least, each in zip(below, examples, strict=True)]


def choose_by_size(chooser: Chooser, workload: Workload) -> list[Ranged]:
    """For a workload whose weights are constants. The ranges cover all rows, and the general one comes first."""
    matters = chooser.family.gpu or not isinstance(workload, Norm)  # A processor has no threads for few rows to fill.
    varies = matters and sizes.is_open(workload.varying_rows) and workload not in chooser.given
    ranges = _ranges(chooser, workload) if varies else []
    totals: dict[Hashable, float] = collections.defaultdict(float)
    for each in ranges:
        for layout in (layout for layout in each.best if all(layout in other.best for other in ranges)):
            totals[layout] += each.best[layout][0] * (_GENERAL_WEIGHT if each.most is None else 1)
    if not totals:
        return [Ranged(chooser.choose(workload))]
    layout = min(totals, key=totals.__getitem__)
    above, chosen = ranges[0], [Ranged(ranges[0].best[layout][1])]
    for each in ranges[1:]:
        own, other = each.best[layout][1], chosen[-1].choice
        if own.config == other.config:
            chosen[-1] = chosen[-1]._replace(choice=own if own.origin == "tuned" else other)
        elif own.origin == "tuned" or each.gain(own, other, above) > each.least_gain:
            above, chosen[-1] = each, chosen[-1]._replace(least=(each.most or 0) + 1)
            chosen.append(Ranged(own, most=each.most))
    return chosen if len(chosen) > 1 else [Ranged(chooser.choose(workload))]
