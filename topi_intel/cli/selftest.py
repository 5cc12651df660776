"""Check and time every template on a device, and write one file to send in."""

from __future__ import annotations

import argparse

from ..support.text import printable
from ..target import TARGETS
from . import options
from .tune import seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", default="selftest.json", metavar="FILE", help="the file to write (default: selftest.json)")
    add("--device", help="an index from `topi-intel devices`, or part of a name")
    add("--target", help=f"{', '.join(TARGETS)} (default: the device's own)")
    add("--template", action="append", metavar="NAME", help="run this one only; repeat for more")
    add("--timeout", type=seconds, default=30.0, metavar="S", help="seconds until a kernel has hung (default: 30)")
    add("--time-limit", type=seconds, default=285.0, metavar="S", help="seconds for the whole run (default: 285)")
    options.add_json(parser)


def execute(args: argparse.Namespace) -> int:
    from ..tuning.selftest import selftest

    settings = {name: getattr(args, name) for name in ("device", "target", "timeout", "time_limit")}
    test = selftest(args.output, templates=args.template, **settings)
    if args.json:
        options.print_json(test.to_json())
    else:
        print(test, printable(f"wrote {args.output}; CONTRIBUTING.md says how to send it in"), sep="\n")
    return 0 if test.passed else 1
