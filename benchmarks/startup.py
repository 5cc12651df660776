"""Time from a new process to the first result, and peak memory, against ONNX Runtime and another checkout.

python benchmarks/startup.py resnet50 yolo.onnx --against ../older-checkout
"""

from __future__ import annotations

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from cases import Case, add_case_options, make_case
from harness import Result, cores, finish, make_parser

import topi_intel
from topi_intel.runtime import find_device
from topi_intel.support.text import table

HERE = Path(topi_intel.__file__).resolve().parent.parent
# Each program says when it has its result, and then saves it and reports its peak memory.
_PROGRAM = """
import sys, time, numpy
path, folder, device = sys.argv[1:]
inputs = dict(numpy.load(folder + "/inputs.npz"))
{}
print(time.time())
print(next((line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")), 0))
numpy.savez(folder + "/outputs.npz", *outputs)
"""
_COMPILE = "import topi_intel; outputs = topi_intel.compile(path, device=device).run(inputs)"
_LOAD = "import topi_intel; outputs = topi_intel.load(path, device).run(inputs)"
_PEER = f"""import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = {cores()}, 3
outputs = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, inputs)"""
PEER, FIRST, SECOND, LOADED = "ONNX Runtime", "first start", "second start", "saved model"
OTHER_FIRST, OTHER_SECOND = "other checkout, first start", "other checkout, second start"


def start(program: str, path: str, folder: str, device: int, checkout: Path, cache: str) -> Result:
    """One new process."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "TOPI_INTEL_CACHE": cache}
    command = [sys.executable, "-P", "-c", _PROGRAM.format(program), path, folder, str(device)]
    began = time.time()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"a process on {path} failed:\n{done.stderr[-2000:]}")
    ready, kilobytes = done.stdout.split()[-2:]
    with np.load(f"{folder}/outputs.npz") as outputs:
        return Result("", float(ready) - began, 1024 * int(kilobytes), list(outputs.values()))


def measure(case: Case, folder: str, device: int, args: argparse.Namespace) -> dict[str, Any]:
    """Each round has empty caches once for each checkout, and full ones three times."""
    np.savez(f"{folder}/inputs.npz", **case.inputs)
    runs: dict[str, list[Result]] = {}

    def run(name: str, program: str, checkout: Path, cache: str, path: str = case.path) -> None:
        print(f"{case.title}: {name}", file=sys.stderr)
        runs.setdefault(name, []).append(start(program, path, folder, device, checkout, cache))

    saved = f"{folder}/model.tpi"
    topi_intel.compile(case.path, device=device).save(saved)
    buffers = sum(topi_intel.load(saved).plan.buffers)
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            if args.against:
                run(OTHER_FIRST, _COMPILE, args.against, theirs)
                run(OTHER_SECOND, _COMPILE, args.against, theirs)
            run(FIRST, _COMPILE, HERE, ours)
            for _ in range(3):
                run(PEER, _PEER, HERE, ours)
                run(SECOND, _COMPILE, HERE, ours)
            run(LOADED, _LOAD, HERE, ours, saved)

    def summary(results: list[Result]) -> dict[str, Any]:
        seconds = [result.ready_seconds for result in results]
        peak = max(result.peak_bytes for result in results)
        error = max(result.error(runs[PEER][0]) for result in results)
        return {"seconds": statistics.median(seconds), "all_seconds": seconds, "peak_mb": peak / 1e6, "error": error}

    starts = {name: summary(results) for name, results in runs.items()}
    return {
        "case": case.title,
        "starts": starts,
        "first_over_other": starts[FIRST]["seconds"] / starts[OTHER_FIRST]["seconds"] if args.against else None,
        "second_over_peer": starts[SECOND]["seconds"] / starts[PEER]["seconds"],
        "buffers_mb": buffers / 1e6,
        "beyond_buffers_mb": starts[LOADED]["peak_mb"] - buffers / 1e6,
    }


def describe(report: dict[str, Any]) -> str:
    rows = [[name, f"{each['seconds']:.2f}", f"{each['peak_mb']:.0f}"] for name, each in report["starts"].items()]
    lines = [table([report["case"], "seconds", "peak MB"], rows, "<>>")]
    if report["first_over_other"]:
        lines.append(f"the first start takes {report['first_over_other']:.2f} of the other checkout's")
    lines.append(f"the second takes {report['second_over_peer']:.2f} times ONNX Runtime's")
    beyond, buffers = report["beyond_buffers_mb"], report["buffers_mb"]
    return "\n".join(
        [*lines, f"a saved model peaks {beyond:.0f} MB above its {buffers:.0f} MB of weights and activations"]
    )


def main() -> None:
    parser = make_parser(__doc__)
    add_case_options(parser, ("resnet50",))
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another checkout, which runs in this Python")
    parser.set_defaults(rounds=3)
    args = parser.parse_args()
    if sys.platform != "linux":
        parser.error("peak memory is read from /proc, so this needs Linux")
    if args.against and not (args.against / "topi_intel/__init__.py").is_file():
        parser.error(f"{args.against} is not a checkout of topi-intel")
    for checkout in filter(None, (HERE, args.against)):  # As pip leaves an installed package.
        compileall.compile_dir(checkout / "topi_intel", quiet=2)
    device = find_device(args.device)
    with tempfile.TemporaryDirectory() as folder:
        cases = (make_case(source, folder, args.batch, size) for source in args.networks for size in args.size)
        reports = [measure(case, folder, device.index, args) | {"device": device.label} for case in cases]
    finish(args, reports, "\n\n".join([*map(describe, reports), f"on {device.label}; memory is the main process's"]))


if __name__ == "__main__":
    main()
