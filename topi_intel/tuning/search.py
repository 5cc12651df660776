"""Which configs to try next: XGBoost's guesses, with some random ones so that it keeps learning."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import xgboost

from ..kernels.base import Config
from ..target import Family
from ..workloads import Workload
from .features import features, matrix

BATCH = 8
"""Trials between two fits of the model."""
_RANDOM_SHARE = 1 / 8
_REPEAT_SHARE = 1 / 3
_TILING = ("sums", "reuse", "traffic", "threads")
_LEAST_RESULTS = 6
_MOST_BORROWED = 2000
_BORROWED_WEIGHT = 48
"""All results of other workloads together count as this many of the workload's own, at most."""
_TREES = 60
# Each fit sees other samples and columns, so successive batches disagree where the model is unsure.
_PARAMETERS = dict(max_depth=5, eta=0.15, subsample=0.8, colsample_bynode=0.6, min_child_weight=0.5, nthread=1)


class Search:
    """One cost model for all the workloads measured on one device."""

    def __init__(self, family: Family, seed: int = 0) -> None:
        self._rng = np.random.default_rng(seed)
        self._features = functools.cache(functools.partial(features, family=family))
        self._results: dict[Workload, dict[Config, float | None]] = {}

    def observe(self, workload: Workload, config: Config, seconds: float | None) -> None:
        """Learn from a trial of a legal config. None is a failure."""
        self._results.setdefault(workload, {})[config] = seconds

    def propose(self, workload: Workload, untried: Sequence[Config], count: int) -> list[Config]:
        """Up to `count` of the untried configs."""
        if len(untried) <= count or count <= 0:
            return list(untried[: max(count, 0)])
        shuffled = [untried[index] for index in self._rng.permutation(len(untried))]
        scores = self._predict(workload, shuffled)
        if scores is None:
            return self._spread(workload, shuffled)[:count]
        ranked = [shuffled[index] for index in np.argsort(-scores, kind="stable")]
        guesses = self._varied(workload, ranked, count - int(count * _RANDOM_SHARE + self._rng.random()))
        return list(dict.fromkeys([*guesses, *shuffled]))[:count]

    def _varied(self, workload: Workload, ranked: Sequence[Config], count: int) -> list[Config]:
        """The first configs, of which only a few may repeat a tiling. Its variants score alike, and teach little."""

        def tiling(config: Config) -> tuple[object, ...]:
            return config.template, *(self._features(workload, config)[name] for name in _TILING)

        seen, repeats = set(map(tiling, self._results.get(workload, ()))), int(count * _REPEAT_SHARE + 0.5)
        picked: list[Config] = []
        for config in ranked:
            if len(picked) < count and (tiling(config) not in seen or (repeats := repeats - 1) >= 0):
                seen.add(tiling(config))
                picked.append(config)
        return list(dict.fromkeys([*picked, *ranked]))[:count]

    def _spread(self, workload: Workload, shuffled: Sequence[Config]) -> list[Config]:
        """With nothing to learn from: the templates in turn, each with the best quarter by cost first."""
        groups = []
        for template in dict.fromkeys(config.template for config in shuffled):
            costs = {c: self._features(workload, c)["cost"] for c in shuffled if c.template == template}
            cut = float(np.quantile(list(costs.values()), 0.25))
            groups.append([c for c, e in costs.items() if e <= cut] + [c for c, e in costs.items() if e > cut])
        return [config for turn in itertools.zip_longest(*groups) for config in turn if config is not None]

    def _examples(self, workload: Workload) -> list[tuple[Workload, Config, float]]:
        """Speed as a share of the workload's best, which compares across workloads and stresses the fast configs."""
        results = self._results.get(workload, {})
        best = min(filter(None, results.values()), default=0.0)
        examples = [(workload, config, best / seconds if seconds else 0.0) for config, seconds in results.items()]
        return examples if len(examples) > 1 else []

    def _predict(self, workload: Workload, configs: Sequence[Config]) -> np.ndarray | None:
        own = self._examples(workload)
        kin = [other for other in self._results if other != workload and other.operator == workload.operator]
        borrowed = [example for other in kin for example in self._examples(other)]
        borrowed = [borrowed[index] for index in self._rng.permutation(len(borrowed))[:_MOST_BORROWED]]
        examples = own + borrowed
        if len(examples) < _LEAST_RESULTS:
            return None
        rows = [self._features(w, c) for w, c, _ in examples] + [self._features(workload, c) for c in configs]
        known, unknown = np.split(matrix(rows), [len(examples)])
        weights = [1.0] * len(own) + [min(0.5, _BORROWED_WEIGHT / max(len(borrowed), 1))] * len(borrowed)
        data = xgboost.DMatrix(known, label=[speed for *_, speed in examples], weight=weights, nthread=1)
        model = xgboost.train({**_PARAMETERS, "seed": int(self._rng.integers(2**31))}, data, _TREES)
        return np.asarray(model.predict(xgboost.DMatrix(unknown, nthread=1)))
