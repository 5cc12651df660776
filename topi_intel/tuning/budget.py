"""Each workload's search so far, and how much time to keep for the finals."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from ..choices.history import History
from ..kernels.base import Config
from ..workloads import Workload
from .subject import Layer

_SAFETY = 1.4
"""A finalist may take longer to build than the hand-written config: Winograd has three kernels."""
_FINALS_SHARE = 0.35


@dataclass
class Task:
    """One workload's search."""

    workload: Workload
    layer: Layer
    seconds: float
    """Of one use in the untuned network."""
    history: History
    seeds: list[Config]
    """To try first: the hand-written choice, then what logs have chosen."""
    space: list[Config]
    """The seeds included."""
    pending: set[Config] = field(default_factory=set)

    def done(self) -> int:
        return len(self.history.trials()) + len(self.pending)

    def untried(self) -> list[Config]:
        tried = self.history.trials()
        return [config for config in self.space if config not in tried and config not in self.pending]

    def left(self, trials: int) -> int:
        return max(0, min(trials - self.done(), len(self.untried())))

    def best(self) -> float | None:
        return next((record.seconds for record in self.history.fastest()), None)

    def gain(self) -> float:
        """The speed of its best trial over that of the hand-written config."""
        table, best = self.history.trials().get(self.layer.configs[0]), self.best()
        return table.seconds / best if table and table.seconds and best else 1.0

    def remaining(self) -> float:
        """The seconds of all its uses in the network, with its best config so far."""
        return self.seconds * self.layer.count / self.gain()

    def undecided(self) -> bool:
        """Whether it has trials that the decision in force knew nothing of."""
        trials, decisions = self.history.trials(), self.history.decisions()
        if not (trials and decisions):
            return bool(trials)
        return len(trials) > decisions[0].trials or max(r.date for r in trials.values()) > decisions[0].date


@dataclass(frozen=True)
class Clock:
    """The time limit, and what the untuned plan showed that a plan costs."""

    deadline: float
    lowering: float
    building: float
    timing: float
    """Of one contest."""

    def left(self) -> float:
        return self.deadline - time.monotonic()

    def finals(self, heats: int, share: float = 1.0) -> float:
        """Seconds for finals with this many plans, of which `share` of the kernels are new.

        With more than one plan, the winners meet the baseline once more.
        """
        again = heats > 1
        return _SAFETY * ((heats + again) * self.lowering + heats * share * self.building + (1 + again) * self.timing)

    def heats(self, least: int, most: int) -> int:
        """As many plans as leave most of the time to the search."""
        return next((n for n in range(most, least, -1) if self.finals(n) <= _FINALS_SHARE * self.left()), least)
