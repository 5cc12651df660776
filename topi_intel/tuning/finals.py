"""The final decision, made inside the whole network.

A trial sees a layer alone, once, and without its epilogue. Here each workload's k-th finalist goes into the k-th
plan, and the plans are timed in turn with the hand-written one, launch by launch.
"""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..choices.history import History
from ..errors import Error
from ..kernels.base import Config
from ..runtime import Plan
from ..support.processes import Failure
from ..workloads import Workload
from .bench import Bench
from .subject import Layer, Subject, in_pieces

_MARGIN = 0.02
"""Two copies of one plan differ by about this much however long they are timed, as their buffers lie elsewhere."""
_WITHIN_REACH = 1.5
"""A trial does not get so many times faster by luck."""
logger = logging.getLogger("topi_intel")


@dataclass(frozen=True)
class Verdict:
    """A workload's config, with its seconds and those of the hand-written one in the same contest."""

    config: Config
    seconds: float
    baseline: float


def finalists(history: History, favourites: Iterable[Config]) -> list[Config]:
    """In order of their claim to a place. `favourites` have won before, and must be beaten rather than forgotten."""
    trials = history.fastest()
    near = [r.config for r in trials if (r.seconds or 0) <= _WITHIN_REACH * (trials[0].seconds or 0)]
    # The network may judge a whole template otherwise than its trials did.
    leaders = [next(c for c in near if c.template == name) for name in dict.fromkeys(c.template for c in near)]
    return list(dict.fromkeys([*favourites, *leaders[:2], *near]))


def far_ahead(history: History, table: Config) -> set[Config]:
    """The configs whose trials beat that of the table's by more than luck explains."""
    trials = history.trials()
    limit = ((trials[table].seconds or 0) if table in trials else 0) / _WITHIN_REACH
    return {record.config for record in history.fastest() if (record.seconds or 0) < limit}


def _faster(seconds: np.ndarray, baseline: np.ndarray) -> bool:
    return bool(np.median(seconds / baseline) < 1)


def beats(seconds: np.ndarray, baseline: np.ndarray) -> bool:
    """Whether times paired by round are lower beyond noise: by the margin, and by three standard errors."""
    low, middle, high = np.quantile(np.log(seconds / baseline), [0.25, 0.5, 0.75])
    # For normal noise, the median's standard error is 0.93 times the distance between the quartiles over root n.
    return bool(-middle > max(_MARGIN, 3 * 0.93 * (high - low) / math.sqrt(len(seconds))))


@dataclass(frozen=True)
class Finals:
    """Contests against one baseline plan."""

    subject: Subject
    bench: Bench
    baseline: Plan
    standing: Mapping[Workload, Config]
    """Configs that every plan holds: for hand-written ones that gave wrong results, and for composites' parts."""
    seconds: float
    """For each contest's timing."""
    proven: Mapping[Workload, Collection[Config]]
    """Those `far_ahead`, which need only be faster. On a busy machine, few rounds would show nothing beyond noise."""

    def decide(
        self, contenders: Mapping[Workload, Sequence[Config]], has_time: Callable[[int], bool]
    ) -> dict[Workload, Verdict]:
        """A verdict for each workload.

        `has_time(n)` says whether one more plan can be made, and the new kernels of `n` plans be built and timed.
        """
        layers = self.subject.layers(self.baseline)
        heats = [
            {workload: config for workload, config in zip(contenders, row, strict=True) if config is not None}
            for row in itertools.zip_longest(*contenders.values())
        ]
        base, entries = self._contest(heats, has_time)
        kept = {}
        for workload in contenders:
            seconds = float(np.median(layers[workload].seconds(base)))
            kept[workload] = Verdict(layers[workload].configs[0], seconds, seconds)
        winners = self._winners(base, entries, beats)
        if winners and self.subject.is_network and has_time(0):
            # Each winner is the luckiest of several, and has run among other neighbours. This is a fresh look.
            base, entries = self._contest([{w: verdict.config for w, verdict in winners.items()}], has_time)
            entries = [entry for entry in entries if not beats(base.sum(axis=1), entry[2].sum(axis=1))]
            winners = self._winners(base, entries, _faster)
        return kept | winners

    def _contest(
        self, heats: Sequence[Mapping[Workload, Config]], has_time: Callable[[int], bool]
    ) -> tuple[np.ndarray, list[tuple[Mapping[Workload, Config], Plan, np.ndarray]]]:
        """The baseline's times, and each heat that ran right with its plan and times."""
        made: list[tuple[Mapping[Workload, Config], Plan]] = []
        for heat in heats:
            if made and not has_time(len(made) + 1):
                break
            try:
                made.append((heat, self.subject.plan(self.bench.site.family, {**self.standing, **heat})))
            except Error as error:
                logger.warning("A set of finalists is left out, as it does not compile: %s", error)
        plans = [self.baseline, *(plan for _, plan in made)]
        base, *tables = self.bench.contest(plans, self.seconds, self.subject.tolerance(self.baseline))
        assert not isinstance(base, Failure)
        entries = []
        for (heat, plan), table in zip(made, tables, strict=True):
            if isinstance(table, Failure):
                logger.warning("A set of finalists is left out, as it failed in the whole model (%s)", table)
            else:
                entries.append((heat, plan, table))
        return base, entries

    def _winners(
        self,
        base: np.ndarray,
        entries: Iterable[tuple[Mapping[Workload, Config], Plan, np.ndarray]],
        wins: Callable[[np.ndarray, np.ndarray], bool],
    ) -> dict[Workload, Verdict]:
        winners: dict[Workload, Verdict] = {}
        before = self.subject.layers(self.baseline)
        for heat, plan, table in entries:
            for workload, layer in self.subject.layers(plan).items():
                if heat.get(workload) not in layer.configs:
                    continue
                new, old = layer.seconds(table), before[workload].seconds(base)
                # Rounds are paired, so their ratio is free of the machine's drift.
                verdict = Verdict(heat[workload], float(np.median(new / old) * np.median(old)), float(np.median(old)))
                won = (_faster if verdict.config in self.proven[workload] else wins)(new, old)
                if won and (workload not in winners or verdict.seconds < winners[workload].seconds):
                    winners[workload] = verdict

        def best(piece: Workload, layer: Layer) -> float:
            return winners[piece].seconds if piece in winners else float(np.median(layer.seconds(base)))

        # A composite that ran in pieces must beat those pieces' own winners too.
        bars = {w: in_pieces([*itertools.starmap(best, own.pieces.items())]) for w, own in before.items() if own.pieces}
        return {w: verdict for w, verdict in winners.items() if verdict.seconds < bars.get(w, math.inf)}
