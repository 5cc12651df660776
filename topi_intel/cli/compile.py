"""Compile a model into a file that runs without TVM."""

from __future__ import annotations

import argparse
import collections
import os

from ..support.text import printable
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    options.add_choices(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE.tpi", help="the file to write")
    options.add_json(parser)


def execute(args: argparse.Namespace) -> None:
    options.check_output(args.output, args.source, args.log)
    model = options.compile_model(args)
    model.save(args.output)
    origins, size = collections.Counter(kernel.origin for kernel in model.kernels), os.path.getsize(args.output)
    if args.json:
        options.print_json({"file": args.output, "bytes": size, "target": model.target, "kernels": origins})
        return
    kernels = ", ".join(f"{count} {origin}" for origin, count in origins.most_common()) or "none"
    print(printable(f"wrote {args.output} for {model.target}, {size / 1e6:.1f} MB; kernels: {kernels}"))
