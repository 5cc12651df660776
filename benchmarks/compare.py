"""Time topi-intel beside ONNX Runtime, OpenVINO and TVM's generic GPU schedules, host array to host array."""

from __future__ import annotations

import argparse
from functools import partial
from typing import Any

import cases
import engines
import harness

from topi_intel.text import table

PEERS = ("onnxruntime", "openvino")
ENGINES = ("tuned", "untuned", *PEERS, "generic")


def measure(case: engines.Case, args: argparse.Namespace) -> dict[str, Any]:
    makers = {
        "tuned": partial(engines.topi_intel, case, device=args.device, tuning_log=args.log),
        "untuned": partial(engines.topi_intel, case, device=args.device, untuned=True),
        "onnxruntime": partial(engines.onnxruntime, case, args.threads),
        "openvino": partial(engines.openvino, case, args.threads),
        "generic": partial(engines.without, case, args.device, "templates"),
    }
    results = harness.race({name: makers[name] for name in args.engines}, args)
    peers = [name for name in PEERS if name in results] or list(results)
    baseline, reference = min(peers, key=lambda name: results[name].seconds), results[peers[0]]
    reports = {
        name: result.report() | {"ratio": result.seconds / results[baseline].seconds, "error": result.error(reference)}
        for name, result in results.items()
    }
    return {"case": case.title, "baseline": baseline, "engines": reports}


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
    return table(header, rows, "<>>>>>>")


def main() -> None:
    parser = harness.make_parser(__doc__)
    engines.add_case_options(parser)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES, help="default: all")
    parser.add_argument("--threads", type=int, default=harness.cores(), help="for the peers (default: one a core)")
    parser.add_argument("--log", help="a tuning log for `tuned`, which otherwise has the shipped ones")
    args = parser.parse_args()
    reports = cases.each(cases.of(args), measure, args)
    harness.finish(args, reports, "\n\n".join(map(as_table, reports)))


if __name__ == "__main__":
    main()
