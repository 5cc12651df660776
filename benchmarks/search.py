"""What a short tuning run gains, against time, and what its log predicts for other networks.

    python benchmarks/search.py --device portable

It tunes ResNet-18 at 64×64 from empty caches, in the tuner's order and in that of earlier releases. The first log then
serves other networks with no further trial, and its own with each workload left out in turn. Last, the shipped log
of the default device, whose table is fitted to it, is put to the same tests.
"""

from __future__ import annotations

import argparse
import math
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import topi_intel
from topi_intel.choices import Tuned
from topi_intel.choices.history import History
from topi_intel.choices.log import read_log
from topi_intel.choices.predictions import Predictor
from topi_intel.cli.progress import reporting
from topi_intel.cli.tune import seconds
from topi_intel.kernels.base import Config
from topi_intel.support.processes import Failure
from topi_intel.support.text import table
from topi_intel.tuning import Report, session
from topi_intel.tuning.bench import LocalBench
from topi_intel.tuning.budget import Task
from topi_intel.tuning.order import Order
from topi_intel.tuning.subject import Subject
from topi_intel.workloads import Workload

TUNED = "resnet18", 64
OTHERS = ("resnet18", 96), ("resnet50", 80)
FITTED_LOG_COVERS = "resnet50", 224
FITTED_OTHERS = ("resnet18", 96), ("resnet50", 160), ("mobilenet_v2", 160)
MOMENTS = 0.2, 0.3, 0.4, 0.6, 0.8
"""Shares of the time limit."""
TIMING_SECONDS = 2.0


class CostliestFirst(Order):
    """The order of earlier releases: whole batches for the costliest workloads, with no winner carried over."""

    def next_trials(self, trials: int, most: int) -> tuple[Task, list[Config]] | None:
        waiting = [task for task in self._tasks if task.left(trials)]
        if not waiting:
            return None
        task = max(waiting, key=lambda task: math.sqrt(task.seconds * task.layer.count) / (task.done() + 2))
        untried, count = task.untried(), min(most, task.left(trials))
        configs = [config for config in task.seeds if config in untried][:count]
        rest = [config for config in untried if config not in configs]
        return task, configs + self._search.propose(task.workload, rest, count - len(configs))


ORDERS = {"new": Order, "old": CostliestFirst}


def shapes(size: int) -> dict[str, tuple[int, ...]]:
    return {"input": (1, 3, size, size)}


def gain_by(report: Report, date: float) -> float:
    """The network's gain if each workload took its fastest trial up to then."""
    records, total = [record for record in read_log(report.log) if record.date <= date], report.other
    for result in report.results:
        history = History([record for record in records if record.workload == result.workload])
        times = [record.seconds for record in history.trials().values() if record.seconds]
        total += result.count * result.before * (min(times) / times[0] if times else 1)
    return report.before / total


def tune(order: str, folder: Path, args: argparse.Namespace) -> list[object]:
    """One run's row. The drivers' and our own caches start empty, as on a user's first run."""
    os.environ.update({name: str(folder / order / name) for name in ("TOPI_INTEL_CACHE", "POCL_CACHE_DIR")})
    start, (network, size) = time.time(), TUNED
    with mock.patch.object(session, "Order", ORDERS[order]):
        options = dict(device=args.device, time_limit=args.time_limit, seed=args.seed)
        report = topi_intel.tune(network, folder / f"{order}.jsonl", input_shapes=shapes(size), **options)
    tried = f"{sum(result.tried for result in report.results)} of {len(report.results)}"
    gains = [*(gain_by(report, start + share * args.time_limit) for share in MOMENTS), report.before / report.after]
    return [order, report.new_trials, tried, *(f"{gain:.2f}" for gain in gains), f"{report.elapsed:.0f}"]


def compare(
    bench: LocalBench, network: str, size: int, histories: Mapping[Workload, History], left_out: bool = False
) -> list[object]:
    """A network's row. With `left_out`, each workload is predicted from the others, whatever records it has."""
    family, subject = bench.site.family, Subject(network, shapes(size), "float32")
    baseline, predictor = subject.plan(family, {}), Predictor(family, histories)
    layers = subject.layers(baseline)
    own = {} if left_out else {w: config for w in layers if w in histories for config in histories[w].ranking()[:1]}
    predicted = {w: config for w in layers if w not in own and (config := predictor.predict(w))}
    name, choices = f"{network} at {size}" + ", each workload left out" * left_out, own | predicted
    row: list[object] = [name, len(layers), len(own), len(predicted)]
    if not choices:
        return [*row, "the same kernels"]
    before, after = bench.contest(
        [baseline, subject.plan(family, choices)], TIMING_SECONDS, subject.tolerance(baseline)
    )
    if isinstance(before, Failure) or isinstance(after, Failure):
        raise topi_intel.Error(f"{network} failed with its predictions: {after}")
    return [*row, f"{np.median(before.sum(axis=1) / after.sum(axis=1)):.2f}"]


def print_predictions(device: Any, log: Path | None, own: tuple[str, int], others: Any) -> None:
    with closing(LocalBench(device)) as bench:
        histories = Tuned(bench.site.family, bench.site.identity, log).histories
        whose = "that" if log else "the shipped"
        print(f"\nPredicted from {whose} log's {len(histories)} workloads, on {bench.site.label}")
        rows = [*(compare(bench, *each, histories) for each in others), compare(bench, *own, histories, left_out=True)]
        print(table(["network", "workloads", "tuned", "predicted", "gain"], rows, "<>>>>"), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="portable", help="to tune on (default: PoCL, to which no table is fitted)")
    parser.add_argument("--time-limit", type=seconds, default=100.0, help="of each run (default: 100)")
    parser.add_argument("--orders", nargs="+", choices=ORDERS, default=list(ORDERS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, reporting():
        # The first order runs last, and so leaves its caches to the predictions.
        rows = [tune(order, Path(name), args) for order in reversed(dict.fromkeys(args.orders))]
        moments = (f"{share * args.time_limit:.0f} s" for share in MOMENTS)
        print("Gain by the trials so far, and in the network at the end, for {} at {}".format(*TUNED))
        print(table(["order", "trials", "workloads", *moments, "finals", "took s"], rows, "<>>>>>>>>>"), flush=True)
        print_predictions(args.device, Path(name, f"{args.orders[0]}.jsonl"), TUNED, (TUNED, *OTHERS))
        print_predictions(None, None, FITTED_LOG_COVERS, FITTED_OTHERS)


if __name__ == "__main__":
    try:
        main()
    except topi_intel.Error as error:
        sys.exit(f"error: {error}")
