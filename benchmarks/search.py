"""How near the best config the search comes, beside random search.

    python benchmarks/search.py --log spaces.jsonl

Every config of each layer is measured once into the log, which a second run goes on from. The searches are then
replayed on those times, so that they differ in nothing but their choices.
"""

from __future__ import annotations

import argparse
import json
import logging
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing

import numpy as np

from topi_intel import Error
from topi_intel.choices.log import append, resume_log
from topi_intel.choices.records import Record
from topi_intel.choices.tables import hand_written
from topi_intel.choices.tuned import Log
from topi_intel.cli.options import positive
from topi_intel.cli.progress import reporting
from topi_intel.kernels import lookup
from topi_intel.kernels.base import Config
from topi_intel.support.processes import Failure
from topi_intel.support.text import table
from topi_intel.target import Family
from topi_intel.tuning.bench import Batch, LocalBench
from topi_intel.tuning.search import BATCH, Search
from topi_intel.workloads import Conv2d, Dense, Workload

LAYERS = {
    "3x3-at-56": Conv2d((1, 64, 56, 56), (64, 64, 3, 3), padding=1),
    "3x3-at-28": Conv2d((1, 128, 28, 28), (128, 128, 3, 3), padding=1),
    "3x3-at-14": Conv2d((1, 256, 14, 14), (256, 256, 3, 3), padding=1),
    "3x3-at-7": Conv2d((1, 512, 7, 7), (512, 512, 3, 3), padding=1),
    "3x3-narrowing": Conv2d((1, 96, 40, 40), (48, 96, 3, 3), padding=1),
    "3x3-stride-2": Conv2d((1, 128, 28, 28), (256, 128, 3, 3), stride=2, padding=1),
    "1x1": Conv2d((1, 1024, 14, 14), (256, 1024, 1, 1)),
    "dense": Dense((64, 1024), (1024, 1024)),
}
BUDGETS = (16, 32, 64)
METHODS = ("random", "XGBoost", "XGBoost, informed")
Times = dict[Config, float | None]
"""A whole space, the hand-written config first. None is a failure."""


def layer(text: str) -> tuple[str, Workload]:
    try:
        return text, LAYERS.get(text) or Workload.from_json(json.loads(text))
    except (Error, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"expected {', '.join(LAYERS)} or a workload in JSON ({error})") from None


def measure(bench: LocalBench, workload: Workload, path: str, log: Log) -> Times:
    family = bench.site.family
    place = bench.site.identity, family.name
    space = list(dict.fromkeys([hand_written(workload, family), *lookup.space(workload, family)]))
    times = {config: record.seconds for config, record in log.history(workload, place).trials().items()}
    missing = [config for config in space if config not in times]
    # In the space's own order, a slow minute of the machine would look like the effect of a knob.
    missing = [missing[index] for index in np.random.default_rng(0).permutation(len(missing))]
    batches = [Batch(workload, tuple(missing[start : start + BATCH])) for start in range(0, len(missing), BATCH)]
    for done, (_, config, result) in enumerate(bench.measure(batches), 1):
        outcome = (None, result.kind, result.detail) if isinstance(result, Failure) else (result, None, None)
        append(path, [Record(*place, workload, config, *outcome, time.time())])
        times[config] = outcome[0]
        logging.getLogger("topi_intel").info("%s", workload, extra={"progress": (done, len(missing))})
    return {config: times[config] for config in space}


def replay(
    method: str, workload: Workload, spaces: Mapping[Workload, Times], family: Family, seed: int
) -> list[Config]:
    """The configs in the order tried. An informed search has seen 32 random trials of each other layer."""
    rng, times, search = np.random.default_rng(seed), spaces[workload], Search(family, seed)
    first, *untried = times
    if method == "random":
        return [first, *(untried[index] for index in rng.permutation(len(untried)))]
    for other in [other for other in spaces if other != workload and method.endswith("informed")]:
        configs = list(spaces[other])
        for index in rng.permutation(len(configs))[:32]:
            search.observe(other, configs[index], spaces[other][configs[index]])
    tried, batch = [], [first, *search.propose(workload, untried, BATCH - 1)]
    while batch and len(tried) < max(BUDGETS):
        for config in batch:
            search.observe(workload, config, times[config])
        tried += batch
        untried = [config for config in untried if config not in batch]
        batch = search.propose(workload, untried, BATCH)
    return tried


def ratio(times: Times, configs: Sequence[Config]) -> float:
    """The best time among the configs, over the best of the space."""
    found = min(filter(None, (times[config] for config in configs)), default=np.inf)
    return found / min(filter(None, times.values()), default=np.nan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--log", required=True, help="where the measured spaces are kept")
    parser.add_argument("--layers", nargs="+", type=layer, help=f"of {', '.join(LAYERS)}, or workloads in JSON")
    parser.add_argument("--seeds", type=positive, default=10)
    parser.add_argument("--device")
    args = parser.parse_args()
    layers = dict(args.layers or LAYERS)

    with reporting(), closing(LocalBench(args.device)) as bench:
        log = Log(resume_log(args.log))
        spaces = {workload: measure(bench, workload, args.log, log) for workload in layers.values()}

    rows = []
    for name, workload in layers.items():
        times = spaces[workload]
        heading = [name, len(times), f"{ratio(times, list(times)[:1]):.3f}"]
        for method in METHODS:
            orders = [replay(method, workload, spaces, bench.site.family, seed) for seed in range(args.seeds)]
            ratios = np.array([[ratio(times, order[:budget]) for budget in BUDGETS] for order in orders])
            cells = [f"{column.mean():.3f} ({column.max():.3f})" for column in ratios.T]
            rows.append([*heading, method, *cells, f"{np.count_nonzero(ratios[:, -1] <= 1.05)}/{args.seeds}"])
            heading = [""] * len(heading)
    header = ["layer", "configs", "hand-written", "search", *(f"{budget} trials" for budget in BUDGETS), "within 5%"]
    print(table(header, rows, "<>><>>>>"))
    print(f"\nBest time found over the best in the space: the mean, and the worst, of {args.seeds} seeds.")
    print("A space with no more configs than trials is searched in full, whatever the method.")
    print(f"Measured on {bench.site.label}.")


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"error: {error}")
