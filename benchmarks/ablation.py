"""What each technique is worth: the network's time with that one switched off.

Tuned configs were chosen with every technique on, so the others are switched off from the untuned network.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import cases
import engines
import harness

from topi_intel.support.text import table

SWITCHES = {"sub-group I/O": "block_io", "fusion": "fusion", "Winograd": "winograd"}


def measure(case: cases.Case, args: Any) -> dict[str, Any]:
    makers = {
        "nothing": partial(engines.topi_intel, case, device=args.device, tuning_log=args.log),
        "tuning": partial(engines.topi_intel, case, device=args.device, untuned=True),
    }
    makers |= {name: partial(engines.without, case, args.device, off) for name, off in SWITCHES.items()}
    results, reports = harness.race(makers, args), {}
    for name, result in results.items():
        baseline = results["tuning" if name in SWITCHES else "nothing"]
        reports[name] = result.report() | {"ratio": result.seconds / baseline.seconds, "error": result.error(baseline)}
    return {"case": case.title, "without": reports}


def as_table(case: dict[str, Any]) -> str:
    rows = [
        [f"tuning and {name}" if name in SWITCHES else name, f"{report['median_ms']:.2f}", f"{report['ratio']:.2f}"]
        + ["untuned" if name in SWITCHES else "tuned", f"{report['error']:.0e}", report["description"]]
        for name, report in case["without"].items()
    ]
    return table([f"{case['case']} without", "ms", "ratio", "to", "error", ""], rows, "<>><>")


def main() -> None:
    parser = harness.make_parser(__doc__)
    cases.add_case_options(parser)
    parser.add_argument("--log", help="a tuning log to use before the shipped ones")
    args = parser.parse_args()
    reports = cases.each(cases.of(args), measure, args)
    harness.finish(args, reports, "\n\n".join(map(as_table, reports)))


if __name__ == "__main__":
    main()
