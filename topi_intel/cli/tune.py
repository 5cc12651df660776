"""Search for a model's fastest schedules, and record them in a tuning log."""

from __future__ import annotations

import argparse
import math
import os

from ..errors import Error
from . import options


def seconds(text: str) -> float:
    try:
        if 0.1 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds, at least 0.1, not {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    add = parser.add_argument
    add("--log", action=options.Once, required=True, metavar="FILE", help="the tuning log to make, or to go on from")
    add("--trials", type=options.positive, metavar="N", help="for each workload, earlier ones included (default: 64)")
    add("--time-limit", type=seconds, metavar="S", help="seconds for the whole run (default: up to 540)")
    add("--timeout", type=seconds, default=10.0, metavar="S", help="seconds until a trial has hung (default: 10)")
    add("--seed", type=int, default=0, help="of the search (default: 0)")
    add("--plot", metavar="FILE", help="draw the search in a .png, .svg or .pdf file")
    add("--tracker", metavar="HOST:PORT", help="measure on the workers of this TVM RPC tracker")
    add("--key", help="the key that those workers serve under")
    options.add_json(parser)


def execute(args: argparse.Namespace) -> None:
    if args.plot:
        options.check_output(args.plot, args.source, args.log)
        if os.path.realpath(args.plot) == os.path.realpath(args.log):
            raise Error(f"the plot would replace the log {args.log!r}; choose another name")
    source = options.source_of(args)
    from ..tuning import tune

    names = ("trials", "time_limit", "timeout", "seed", "plot", "tracker", "key")
    report = tune(source, args.log, **options.compile_options(args), **{name: getattr(args, name) for name in names})
    if args.json:
        options.print_json(report.to_json())
    else:
        print(report)
