"""Time topi-intel beside ONNX Runtime, OpenVINO and TVM's generic GPU schedules, host array to host array.

Where the device is a GPU, OpenVINO runs on that GPU too.
"""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

import cases
import engines
import harness

from topi_intel import Error
from topi_intel.runtime import find_device
from topi_intel.support.text import table

PEERS = ("onnxruntime", "openvino")
ENGINES = ("tuned", "untuned", *PEERS, "generic")
TOLERANCES = {"float32": 1e-4, "float16": 2e-2}


def measure(case: cases.Case, args: argparse.Namespace) -> dict[str, Any]:
    device = find_device(args.device)
    gpu = (device.name, device.device_id) if device.kind == "gpu" else None
    ours = {"device": args.device, "precision": args.precision}
    makers = {
        "tuned": partial(engines.topi_intel, case, **ours, tuning_log=args.log),
        "untuned": partial(engines.topi_intel, case, **ours, untuned=True),
        "onnxruntime": partial(engines.onnxruntime, case, args.threads),
        "openvino": partial(engines.openvino, case, args.threads, gpu, args.precision),
        "generic": partial(engines.without, case, args.device, "templates"),
    }
    makers = {name: makers[name] for name in args.engines}
    fixed = "tuned" if "tuned" in makers else "untuned"
    if args.open and any(None in shape for shape in case.declared.values()):
        choices = {"tuning_log": args.log} if fixed == "tuned" else {"untuned": True}
        makers["open"] = partial(engines.left_open, case, **ours, **choices)
    results = harness.race(makers, args, optional=(*PEERS, "generic", "open"))
    peers = [name for name in PEERS if name in results] or list(results)
    # On a GPU, ONNX Runtime is no rival, as it runs on the processor. It still gives the reference outputs.
    rivals = ["openvino"] if gpu and "openvino" in results else peers
    baseline, reference = min(rivals, key=lambda name: results[name].seconds), results[peers[0]]
    reports = {
        name: result.report() | {"ratio": result.seconds / results[baseline].seconds, "error": result.error(reference)}
        for name, result in results.items()
    }
    if {"open", fixed} <= results.keys():
        reports["open"]["over_fixed"] = results["open"].seconds / results[fixed].seconds
    failed = [name for name in makers if name not in results]
    return {"case": case.title, "precision": args.precision, "baseline": baseline, "engines": reports, "failed": failed}


def as_table(case: dict[str, Any]) -> str:
    header = [case["case"], "ms", "rounds", f"/ {case['baseline']}", "error", "ready in", "peak", ""]
    rows = [
        [
            name,
            f"{report['median_ms']:.2f}",
            f"{min(report['rounds_ms']):.2f}-{max(report['rounds_ms']):.2f}",
            f"{report['ratio']:.2f}",
            f"{report['error']:.0e}",
            f"{report['ready_s']:.1f} s",
            f"{report['peak_mb']:.0f} MB",
            report["description"],
        ]
        for name, report in case["engines"].items()
    ]
    lines = [table(header, rows, "<>>>>>>"), *(f"{name} could not run this model" for name in case["failed"])]
    if ratio := case["engines"].get("open", {}).get("over_fixed"):
        lines.append(f"with its sizes left open, it takes {ratio:.2f} of the time with fixed ones")
    return "\n".join(lines)


def main() -> None:
    parser = harness.make_parser(__doc__)
    cases.add_case_options(parser)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES, help="default: all")
    parser.add_argument("--threads", type=int, default=harness.cores(), help="for the peers (default: one a core)")
    parser.add_argument("--log", help="a tuning log for `tuned`, which otherwise has the shipped ones")
    parser.add_argument("--open", action="store_true", help="also time a model that has open sizes with them left open")
    parser.add_argument(
        "--precision", choices=TOLERANCES, default="float32", help="float16 widens the default tolerance to 2e-2"
    )
    parser.set_defaults(tolerance=None)
    args = parser.parse_args()
    args.tolerance = TOLERANCES[args.precision] if args.tolerance is None else args.tolerance
    try:
        find_device(args.device)
    except Error as error:
        parser.error(str(error))
    reports = cases.each(cases.of(args), measure, args)
    harness.finish(args, reports, "\n\n".join(map(as_table, reports)))


if __name__ == "__main__":
    main()
