"""Estimated times on Intel GPUs, from the compiler's assembly. Nothing is run, and no figure is a measurement.

With networks, each one's total. With --choices, how near the untuned config of some layers is to the best of a
sample of its space: half of the sample is what the table ranks next, and half is random.
"""

from __future__ import annotations

import argparse
import random
import statistics
from pathlib import Path

import topi_intel
from topi_intel.analysis.estimate import estimate
from topi_intel.choices.tables import cost
from topi_intel.support.text import table
from topi_intel.target import GPUS, family_of
from topi_intel.tuning.ranking import estimated_times
from topi_intel.workloads import Conv2d, Dense, Norm, Workload

# No network that the tables were fitted on has these.
LAYERS: list[Workload] = [
    Conv2d((1, 192, 35, 35), (96, 192, 1, 1)),
    Conv2d((1, 768, 17, 17), (192, 768, 1, 1)),
    Conv2d((1, 96, 36, 36), (96, 96, 3, 3), padding=1),
    Conv2d((1, 160, 18, 18), (320, 160, 3, 3), stride=2, padding=1),
    Dense((197, 768), (768, 768)),
    Dense((77, 512), (2048, 512)),
    Norm((1, 197, 768)),
]


def totals(networks: list[str], gpus: list[str]) -> str:
    rows = []
    for name in networks:
        models = (topi_intel.compile(name, target=gpu, precision="float16") for gpu in gpus)
        times = (estimate(model.launches(), GPUS[gpu]) for model, gpu in zip(models, gpus, strict=True))
        rows.append([Path(name).stem, *(f"{time.microseconds:.0f} ({len(time.launches)})" for time in times)])
    return table(["estimated us (launches)", *gpus], rows, "<" + ">" * len(gpus))


def choices(gpu: str, sample: int) -> str:
    family, rows, ratios = family_of(gpu), [], []
    for layer in (layer.at_precision("float16") for layer in LAYERS):
        chosen, *others = topi_intel.configs(layer, gpu)
        others = [config for config in others if ("dpas" in config.template) == ("dpas" in chosen.template)]
        others.sort(key=lambda config: cost(layer, config, 1, family))
        rest = others[sample // 2 :]
        tried = [chosen, *others[: sample // 2], *random.Random(0).sample(rest, min(len(rest), sample // 2))]
        times = estimated_times(layer, tried, family)
        ratios.append(times[chosen] / times[best := min(times, key=times.__getitem__)])
        rows.append([f"{layer.operator} {layer.data}", f"{times[chosen]:.2f}", f"{times[best]:.2f}", str(best)])
    header = [f"layer on {gpu}", "chosen, estimated us", "best", "best config"]
    return f"{table(header, rows, '<>><')}\nchosen over best, geometric mean: {statistics.geometric_mean(ratios):.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["resnet50"], help="ONNX files, or built-in networks")
    parser.add_argument("--gpus", nargs="+", default=["intel/arc-140v", "intel/arc-b580", "intel/arc-a770"])
    parser.add_argument("--choices", type=int, metavar="SAMPLE", help="configs of each layer to compare with")
    args = parser.parse_args()
    for text in (
        (choices(gpu, args.choices) for gpu in args.gpus) if args.choices else [totals(args.networks, args.gpus)]
    ):
        print(text, flush=True)
    print("These are estimates in float16. Nothing was run on a GPU.")


if __name__ == "__main__":
    main()
