"""An open model's first call at each new shape, beside its later calls. The model is saved, and loaded without TVM.

python benchmarks/new_shapes.py minilm.onnx --shapes 1,16 1,17 4,18 1,300
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from typing import Any

import cases
import harness
import onnxruntime

import topi_intel
from topi_intel.runtime import find_device
from topi_intel.support.text import table


def _calls(saved: str, device: int, feeds: list[harness.Arrays], rounds: int) -> list[tuple[list[float], Any]]:
    """In a new process: the seconds of each call at each shape, and the outputs."""
    model, found = topi_intel.load(saved, device), []
    model.prepare()
    for inputs in feeds:
        seconds = []
        for _ in range(1 + rounds):
            start = time.perf_counter()
            outputs = model.run(inputs)
            seconds.append(time.perf_counter() - start)
        found.append((seconds, outputs))
    if "tvm" in sys.modules:
        raise RuntimeError("running a saved model has imported TVM")
    return found


def _feed(case: cases.Case, sizes: list[int]) -> harness.Arrays:
    """The case's inputs, cut or repeated. Each input's open dimensions take the sizes in order."""
    feed = {}
    for name, declared in case.declared.items():
        if declared.count(None) > len(sizes):
            sys.exit(f"{name!r} has {declared.count(None)} open dimensions, and a shape gives only {sizes}")
        given = iter(sizes)
        feed[name] = case.inputs[name]
        for axis, extent in enumerate(declared):
            feed[name] = feed[name].take(range(extent or next(given)), axis, mode="wrap")
    return feed


def measure(case: cases.Case, args: argparse.Namespace) -> list[dict[str, Any]]:
    device, feeds = find_device(args.device), [_feed(case, sizes) for sizes in args.shapes]
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
        topi_intel.compile(case.original, input_shapes=case.declared, device=device).save(saved := f"{folder}/m.tpi")
        found = pool.apply(_calls, (saved, device.index, feeds, args.rounds))
    peer, reports = onnxruntime.InferenceSession(case.original, providers=["CPUExecutionProvider"]), []
    for sizes, inputs, ((first, *later), outputs) in zip(args.shapes, feeds, found, strict=True):
        error = harness.Result("", 0, 0, outputs).error(harness.Result("", 0, 0, peer.run(None, inputs)))
        times = {"first_ms": first * 1e3, "later_ms": statistics.median(later) * 1e3}
        reports.append({"case": case.name, "sizes": sizes, **times, "error": error, "device": device.label})
    return reports


def shape(text: str) -> list[int]:
    return [int(size) for size in text.split(",")]


def main() -> None:
    parser = harness.make_parser(__doc__)
    parser.add_argument("model", help="an ONNX file with open sizes; NAME.npz holds NAME.onnx's inputs")
    parser.add_argument("--shapes", type=shape, nargs="+", required=True, help="the open sizes, with commas between")
    args = parser.parse_args()
    (reports,) = cases.each([(args.model,)], measure, args)
    rows = [[str(r["sizes"]), f"{r['first_ms']:.1f}", f"{r['later_ms']:.1f}", f"{r['error']:.0e}"] for r in reports]
    text = table([reports[0]["case"], "first call, ms", "later, ms", "error"], rows, "<>>>")
    harness.finish(args, reports, f"{text}\n\non {reports[0]['device']}")


if __name__ == "__main__":
    main()
