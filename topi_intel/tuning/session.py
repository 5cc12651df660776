"""One run of the tuner: profile the untuned plan, search, and hold the finals."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from ..choices import Tuned
from ..choices.history import Log
from ..choices.log import append
from ..choices.predictions import Predictor
from ..choices.records import WRONG, Record
from ..choices.tables import best_fused
from ..kernels import lookup
from ..kernels.base import Config
from ..kernels.composite import PartsConfig
from ..support.files import PathLike
from ..support.processes import Failure
from ..workloads import Composite, Workload
from .bench import Batch, Bench
from .budget import Clock, Task
from .finals import Finals, far_ahead, finalists
from .order import Order
from .ranking import by_estimate
from .report import Report, Result, title
from .search import BATCH, Search
from .subject import Layer, Subject

_MOST_EVICTED = 96 << 20
"""Bytes; past the last-level cache of any device that we target."""
_NETWORK_HEATS, _OPERATOR_HEATS = 4, 6
_PROFILE_SECONDS, _NETWORK_CONTEST_SECONDS, _OPERATOR_CONTEST_SECONDS = 0.3, 8.0, 1.0
_RANKING_SECONDS = 30.0
"""With less time than this for trials, none is spent on estimates."""
logger = logging.getLogger("topi_intel")


class Session:
    """The log's file is the only state: whatever a run knows, the next one reads from there."""

    def __init__(
        self, subject: Subject, bench: Bench, path: PathLike, log: Log, deadline_for: Callable[[int], float]
    ) -> None:
        """`deadline_for` takes the number of workloads."""
        self._subject, self._bench, self._path = subject, bench, path
        self._family = bench.site.family
        self._key = bench.site.identity, self._family.name
        self._log = log.seen_from(self._key)
        self._new_trials = 0

        start = time.monotonic()
        self._baseline = subject.plan(self._family, {})
        lowered = time.monotonic()
        logger.info("Timing the untuned model on %s", bench.site.label)
        (table,) = bench.contest([self._baseline], _PROFILE_SECONDS, 0)
        assert not isinstance(table, Failure)
        now, layers = time.monotonic(), subject.layers(self._baseline)
        deadline = deadline_for(len(layers))
        timing = _NETWORK_CONTEST_SECONDS if subject.is_network else _OPERATOR_CONTEST_SECONDS
        self._clock = Clock(deadline, lowered - start, now - lowered, min(timing, max(deadline - now, 0) / 20))

        self._shipped, self._tasks = Tuned(self._family, bench.site.identity), []
        for workload, layer in layers.items():
            history = self._log.history(workload, self._key)
            chosen = [*(record.config for record in history.decisions()[:1]), *self._shipped.shipped(workload)[:1]]
            if isinstance(workload, Composite):  # The other way to run it is the first thing to try.
                chosen += [PartsConfig(), best_fused(workload, self._family)]
            seeds = list(dict.fromkeys([*layer.configs, *self._usable(workload, chosen)]))
            space = list(dict.fromkeys([*seeds, *lookup.space(workload, self._family)]))
            self._tasks.append(Task(workload, layer, float(np.median(layer.seconds(table))), history, seeds, space))
        self._tasks.sort(key=lambda task: -task.seconds * task.layer.count)
        generic = [kernel.workload is None for kernel in self._baseline.kernels]
        self._other = float(np.median(table[:, generic].sum(axis=1)))
        # An earlier winner takes one place in the finals, so a new one needs a second.
        least = 2 if any(len(task.seeds) > len(task.layer.configs) for task in self._tasks) else 1
        self._heats = self._clock.heats(least, _NETWORK_HEATS if subject.is_network else _OPERATOR_HEATS)

    def _usable(self, workload: Workload, configs: Iterable[Config]) -> list[Config]:
        legal = [config for config in configs if lookup.declines_config(workload, config, self._family) is None]
        return [lookup.template_of(config).fit(workload, config) for config in legal]

    def _write(self, records: list[Record]) -> None:
        append(self._path, records)
        for record in records:
            self._log.history(record.workload, self._key).records.append(record)

    def _date(self, workload: Workload) -> float:
        """Now, but after the workload's other records, whatever the clock of the machine that wrote them."""
        records = self._log.history(workload, self._key).records
        return round(max([time.time(), *(record.date + 0.002 for record in records)]), 3)

    def _spare_seconds(self) -> float:
        """What is left for trials, once the finals of all that has been tried, and of one more layer, are paid for."""
        tried = 1 + sum(bool(task.done()) for task in self._tasks)
        return self._clock.left() - self._clock.finals(self._heats, min(1, tried / len(self._tasks)))

    def _informed_search(self, seed: int) -> Search:
        search = Search(self._family, seed)
        for workload, devices in self._log.histories.items():
            for config, record in devices[self._key].trials().items() if self._key in devices else ():
                for usable in self._usable(workload, [config]):
                    search.observe(workload, usable, record.seconds)
        return search

    def order(self, search: Search) -> Order:
        own = self._log.of_device(self._key)
        histories = own | {w: history for w, history in self._shipped.histories.items() if w not in own}
        rank = functools.partial(by_estimate, family=self._family) if self._spare_seconds() > _RANKING_SECONDS else None
        return Order(self._tasks, search, Predictor(self._family, histories), rank)

    def search(self, trials: int, seed: int, timeout: float) -> None:
        """Try configs until each workload has had `trials`, or the time is up."""
        search, tasks = self._informed_search(seed), {task.workload: task for task in self._tasks}
        total = sum(task.left(trials) for task in self._tasks)
        weights = sum(array.nbytes for array in self._baseline.constants.values())
        evict = min(weights, _MOST_EVICTED) if self._subject.is_network else 0
        pace = 1.0  # Seconds a trial, until one has been seen.
        order = self.order(search)
        while any(task.left(trials) for task in self._tasks):
            size, slots = int(min(BATCH, self._spare_seconds() / pace)), self._bench.slots()
            if size < 1:
                break
            batches: list[Batch] = []
            room = size * slots
            # A first visit needs the table's config and one more, or its decision would rest on no comparison.
            while room >= (2 if batches else 1) and (picked := order.next_trials(trials, min(size, room))):
                task, configs = picked
                task.pending.update(configs)
                batches.append(Batch(task.workload, tuple(configs), task.best(), evict, timeout))
                room -= len(configs)
            start = time.monotonic()
            for workload, config, outcome in self._bench.measure(batches):
                task, date = tasks[workload], self._date(workload)
                if isinstance(outcome, Failure):
                    record = Record(*self._key, workload, config, None, outcome.kind, outcome.detail, date)
                else:
                    record = Record(*self._key, workload, config, float(f"{outcome:.5g}"), date=date)
                self._write([record])
                task.pending.discard(config)
                search.observe(workload, config, record.seconds)
                self._new_trials += 1
                _show(task, record, self._new_trials, total)
            pace = (pace + (time.monotonic() - start) / math.ceil(size - room / slots)) / 2

    def decide(self) -> None:
        """Hold the finals for the workloads with new trials, and log the decisions."""
        tasks = [task for task in self._tasks if task.undecided()]
        standing, contenders = {}, {}
        for task in tasks:
            trials = task.history.trials()
            failed = {config for config, record in trials.items() if record.failure}
            ranked = self._usable(task.workload, finalists(task.history, task.seeds))
            rivals = [config for config in dict.fromkeys(ranked) if config not in {*failed, *task.layer.configs}]
            if any(trials[config].failure == WRONG for config in task.layer.configs if config in trials):
                if not rivals:
                    continue
                standing[task.workload] = rivals.pop(0)
            contenders[task.workload] = rivals[: self._heats]
        if not contenders:
            return
        self._keep_untried_composites()
        logger.info("Timing the finalists in turn with the hand-written configs")
        baseline = self._subject.plan(self._family, standing) if standing else self._baseline
        proven = {task.workload: far_ahead(task.history, task.layer.configs[0]) for task in tasks}
        held = self._logged_parts() | standing
        finals = Finals(self._subject, self._bench, baseline, held, self._clock.timing, proven)
        present = self._subject.layers(baseline)
        contenders = {workload: rivals for workload, rivals in contenders.items() if workload in present}
        share = len(contenders) / len(self._tasks)
        verdicts = finals.decide(contenders, lambda plans: self._clock.left() > self._clock.finals(1, plans * share))
        records = []
        for task in tasks:
            if verdict := verdicts.get(task.workload):
                known = max([task.done(), *(record.trials for record in task.history.decisions())])
                seconds, before = (float(f"{value:.5g}") for value in (verdict.seconds, verdict.baseline))
                record = Record(*self._key, task.workload, verdict.config, seconds, date=self._date(task.workload))
                records.append(dataclasses.replace(record, final=True, baseline=before, trials=known))
        self._write(records)

    def _logged_parts(self) -> dict[Workload, Config]:
        """What the log holds for the layers that the baseline runs inside composites."""
        own, histories = {task.workload for task in self._tasks}, self._log.of_device(self._key)
        parts = {part for each in own if isinstance(each, Composite) for part in each.parts()} & histories.keys() - own
        return {part: config for part in parts for config in self._usable(part, histories[part].ranking())[:1]}

    def _keep_untried_composites(self) -> None:
        """A part's records make a composite with none run apart, even if they were made for an equal layer."""
        tried, records = {task.workload for task in self._tasks if task.history.records}, []
        for task in self._tasks:
            whole, seconds = task.workload, float(f"{task.seconds:.5g}")
            if (
                isinstance(whole, Composite)
                and not task.layer.pieces
                and whole not in tried
                and tried & {*whole.parts()}
            ):
                record = Record(*self._key, whole, task.layer.configs[0], seconds, date=self._date(whole))
                records.append(dataclasses.replace(record, final=True, baseline=seconds))
        self._write(records)

    def report(self, trials: int, elapsed: float) -> Report:
        results = []
        for task in self._tasks:
            config, before, after = task.layer.configs[0], task.seconds, task.seconds
            for decision in task.history.decisions()[:1]:
                if decision.seconds and self._usable(task.workload, [decision.config]):
                    config, before, after = decision.config, decision.baseline or before, decision.seconds
            tried = tuple(record.seconds for record in sorted(task.history.trials().values(), key=lambda r: r.date))
            changed, measured = config not in task.layer.configs, bool(task.history.records)
            results.append(Result(task.workload, task.layer.count, tried, config, changed, before, after, measured))
        results = _in_use(results, {task.workload: task.layer for task in self._tasks})
        where = self._bench.site.label, self._family.name, os.fspath(self._path)
        left = sum(task.left(trials) for task in self._tasks)
        return Report(*where, tuple(results), self._other, self._new_trials, left, elapsed)


def _in_use(results: list[Result], layers: Mapping[Workload, Layer]) -> list[Result]:
    """Of a composite that ran in pieces and those pieces, only what runs now, so that no time counts twice."""
    counts = {result.workload: result.count for result in results}
    for result in results:
        for unused in layers[result.workload].pieces if result.changed else ():
            counts[unused] -= result.count
        counts[result.workload] *= result.changed or not layers[result.workload].pieces
    return [dataclasses.replace(r, count=counts[r.workload]) for r in results if counts[r.workload] > 0]


def _show(task: Task, record: Record, done: int, total: int) -> None:
    name, best = title(task.workload), task.best()
    if record.failure == WRONG:
        logger.warning("%s is rejected for %s, as %s; please report this", record.config, name, record.detail)
    text = f"best {best * 1e3:.3f} ms, {task.workload.flops / best / 1e9:.0f} GFLOP/s" if best else "all failed so far"
    logger.info("%s: %s", name, text, extra={"progress": (done, total)})
