"""What the measured workloads of one device say about a workload that it has not measured."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..kernels import lookup
from ..kernels.base import Config
from ..target import Family
from ..workloads import Workload
from .history import History
from .records import WRONG
from .tables import best_entry, cost

_NEIGHBOURS = 6
_HALVING_DISTANCE = 1.0
"""A neighbour counts half as much for each such distance. Twice the size along one axis is a distance of about 1."""
_DOUBT = 0.1
"""The weight of a vote for the table that is always cast, so that distant evidence must be strong."""
_CLEAR_GAIN = 1.15
"""On a device that its table is fitted to, tuning gains less than this on nearly all layers, and by chance."""
_DISTANCE_PENALTY = 0.1
"""Between two neighbours' winners, the share of time that a unit of distance is taken to cost."""


@dataclass(frozen=True)
class Transfer:
    """The winner of a similar workload, fitted to this one."""

    config: Config
    gain: float
    """Its expected speed over the table's choice; 1 where the neighbour kept its own table's."""
    weight: float
    """From 1 for a neighbour with the same sizes, down to 0."""
    seconds: float
    """Its expected time, raised for the neighbour's distance."""


@dataclass(frozen=True)
class _Neighbour:
    """A measured workload's winner, with its seconds and those of the table's choice."""

    workload: Workload
    distance: float
    winner: Config
    seconds: float
    baseline: float

    @property
    def weight(self) -> float:
        return float(0.5 ** (self.distance / _HALVING_DISTANCE))


def _is_clear(votes: Sequence[tuple[float, float]]) -> bool:
    """Whether gains, each after its weight, are clear by their geometric mean."""
    total = sum(weight * math.log(gain) for weight, gain in votes)
    return total >= math.log(_CLEAR_GAIN) * (_DOUBT + sum(weight for weight, _ in votes))


def _sizes(workload: Workload) -> tuple[tuple[object, ...], tuple[float, ...]]:
    """The fields that must be equal in a similar workload, and the logarithms of the others."""
    kind: list[object] = [type(workload)]
    sizes: list[float] = []
    for value in vars(workload.typical()).values():
        for part in value if isinstance(value, tuple) else [value]:
            if type(part) is int:
                sizes.append(math.log2(1 + abs(part)))
            elif not isinstance(part, float):  # A scale or an epsilon changes no schedule.
                kind.append(part)
    return (*kind, len(sizes)), tuple(sizes)


def with_known_threads(family: Family) -> Family:
    """For carrying a measurement over. The portable family's threads are a guess, which would only mislead."""
    return family if family.sub_groups else dataclasses.replace(family, threads=1)


class Predictor:
    """Carries winners over between the workloads of one device. The histories may grow while it is in use."""

    def __init__(self, family: Family, histories: Mapping[Workload, History]) -> None:
        self._family, self._histories = family, histories
        self._sizes = functools.cache(_sizes)
        self._entry = functools.cache(functools.partial(best_entry, family=family))
        self._cost = functools.cache(functools.partial(cost, family=with_known_threads(family)))

    def predict(self, workload: Workload, constant_weights: bool = True) -> Config | None:
        """The config that the neighbours favour, if they agree that it clearly beats the table's."""
        neighbours = self._neighbours(workload, constant_weights)
        # Carrying a gain over can only lessen it, and takes the longer time.
        if not _is_clear([(each.weight, each.baseline / each.seconds) for each in neighbours]):
            return None
        transfers = self.transfers(workload, constant_weights)
        if not _is_clear([(each.weight, each.gain) for each in transfers]):
            return None
        return next(each.config for each in transfers if each.gain >= _CLEAR_GAIN)

    def transfers(self, workload: Workload, constant_weights: bool = True) -> list[Transfer]:
        """The nearest workloads' winners, the most promising first."""
        neighbours = self._neighbours(workload, constant_weights)
        return sorted(
            (self._transfer(workload, each, constant_weights) for each in neighbours), key=lambda t: t.seconds
        )

    def _neighbours(self, workload: Workload, constant_weights: bool) -> list[_Neighbour]:
        """The nearest measured workloads whose winners may be used for this one."""
        kind, sizes = self._sizes(workload)
        others = [other for other in self._histories if type(other) is type(workload) and other != workload]
        distances = {o: math.dist(sizes, self._sizes(o)[1]) for o in others if self._sizes(o)[0] == kind}
        wrong = {r.config for other in distances for r in self._histories[other].records if r.failure == WRONG}
        found: list[_Neighbour] = []
        for other in sorted(distances, key=lambda other: (distances[other], repr(other))):
            if len(found) == _NEIGHBOURS:
                break
            if (outcome := self._outcome(other)) is None:
                continue
            winner, template = outcome[0], lookup.template_of(outcome[0])
            if any(lookup.declines_config(each, winner, self._family) for each in (workload, other)):
                continue
            usable = constant_weights or not template.needs_constant_weights
            if usable and wrong.isdisjoint([winner, template.fit(workload, winner)]):
                found.append(_Neighbour(other, distances[other], *outcome))
        return found

    def _outcome(self, workload: Workload) -> tuple[Config, float, float] | None:
        """The winner's and the table's seconds: in the finals, or until those are held, in the trials."""
        history = self._histories[workload]
        for decision in history.decisions()[:1]:
            if decision.seconds and decision.baseline:
                return decision.config, decision.seconds, decision.baseline
        if len(fastest := history.fastest()) < 2 or history.decisions():
            return None
        if lookup.declines_config(workload, fastest[0].config, self._family):  # The table may have nothing for it.
            return None
        table = history.trials().get(self._entry(workload).config)
        return (fastest[0].config, fastest[0].seconds or 0, table.seconds) if table and table.seconds else None

    def _transfer(self, workload: Workload, neighbour: _Neighbour, constant_weights: bool) -> Transfer:
        other, template = neighbour.workload, lookup.template_of(neighbour.winner)
        winner, config = template.fit(other, neighbour.winner), template.fit(workload, neighbour.winner)
        if neighbour.baseline <= neighbour.seconds:
            return Transfer(config, 1.0, neighbour.weight, math.inf)
        # The cost model supplies what differs between the two: overhang, idle threads and the table's choice.
        here, there = self._entry(workload, constant_weights=constant_weights), self._entry(other)
        growth = self._cost(workload, config, there.rate) / self._cost(other, winner, there.rate)
        table_growth = self._cost(workload, here.config, here.rate) / self._cost(other, there.config, there.rate)
        gain = 1.0 if config == here.config else neighbour.baseline / neighbour.seconds * min(1, table_growth / growth)
        seconds = neighbour.seconds * growth * (1 + _DISTANCE_PENALTY * neighbour.distance)
        return Transfer(config, gain, neighbour.weight, seconds)
