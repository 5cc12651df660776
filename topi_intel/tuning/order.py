"""The order of a run's trials: first across the workloads, and then deep where the network gains most."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..choices.predictions import Predictor, Transfer
from ..kernels.base import Config
from ..workloads import Workload
from .budget import Task
from .search import BATCH, Search

_LEAST_SHARE = 0.008
"""Of the network's time so far, for a workload to be visited before any is searched in depth."""
_LEADING_SHARE = 0.1
"""From this share on, a workload with nothing to borrow gets a whole batch, to find winners for the others."""
_FIRST_TRIALS, _LATER_TRIALS = 3, 4
_WORTH_BORROWING = 1.05

Ranking = Callable[[Workload, Sequence[Config]], Sequence[Config]]


class Order:
    """Hands out trials. `rank` sorts a few configs by promise, without measuring them."""

    def __init__(self, tasks: Sequence[Task], search: Search, predictor: Predictor, rank: Ranking | None) -> None:
        self._tasks, self._search, self._predictor, self._rank = tasks, search, predictor, rank

    def next_trials(self, trials: int, most: int) -> tuple[Task, list[Config]] | None:
        """A workload that has had fewer than `trials`, and up to `most` configs for it."""
        waiting = [task for task in self._tasks if task.left(trials)]
        if not waiting:
            return None
        total = sum(task.remaining() for task in self._tasks)
        unvisited = [t for t in waiting if t.done() < _FIRST_TRIALS and t.remaining() >= _LEAST_SHARE * total]
        task = max(unvisited, key=Task.remaining) if unvisited else max(waiting, key=self._expected_saving)
        untried, borrowed = task.untried(), self._borrowed(task)
        configs = [config for config in task.seeds if config in untried]
        configs += [each.config for each in borrowed[:1] if each.config not in configs]

        pioneer = task.done() < _FIRST_TRIALS and not self._predictor.transfers(task.workload)
        if len(waiting) == 1 or (pioneer and task.remaining() >= _LEADING_SHARE * total):
            count = BATCH
        else:
            count = _FIRST_TRIALS if task.done() < _FIRST_TRIALS else _LATER_TRIALS
        count = min(count, most, task.left(trials))
        rest, wanted = [config for config in untried if config not in configs], max(0, count - len(configs))
        if pioneer and self._rank and 0 < wanted < len(rest):
            ranked = self._rank(task.workload, self._search.propose(task.workload, rest, 2 * wanted))
            # An estimate compares the configs of one template better than it does two templates.
            leaders = {config.template: config for config in reversed(ranked)}.values()
            configs += sorted(ranked, key=lambda config: config not in leaders)
        else:
            configs += self._search.propose(task.workload, rest, wanted)
        return task, configs[:count]

    def _borrowed(self, task: Task) -> list[Transfer]:
        """Similar workloads' winners that it has not tried, and that promise more than it has reached."""
        best, known = task.best() or math.inf, {*task.history.trials(), *task.pending}
        untried = (each for each in self._predictor.transfers(task.workload) if each.config not in known)
        return [each for each in untried if each.gain > _WORTH_BORROWING and each.seconds < best]

    def _expected_saving(self, task: Task) -> float:
        """Of the next trial, in seconds. A search's n-th trial is its best with a chance of 1 in n."""
        best = task.best() or task.seconds
        borrowing = [each.weight * (1 - each.seconds / best) for each in self._borrowed(task)[:1]]
        return task.remaining() * max([1 / (task.done() + 2), *borrowing])
