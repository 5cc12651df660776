"""Show what Intel's GPU compiler makes of each kernel, and estimate each launch's time. Needs no GPU."""

from __future__ import annotations

import argparse

from ..analysis import gpu_compiler
from ..runtime import find_device
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser, saved=True)
    options.add_choices(parser)
    parser.add_argument(
        "--gpu", metavar="GPU", help="the GPU to build for, such as intel/arc-b580 or lnl (default: the target)"
    )
    parser.add_argument("--dump", metavar="DIR", help="write each kernel's TIR, OpenCL and assembly there")
    options.add_json(parser)


def execute(args: argparse.Namespace) -> None:
    if args.dump:
        gpu_compiler.make_folder(args.dump)
    if options.is_saved(args.source):
        report = gpu_compiler.report(options.open_model(args), gpu=args.gpu)
    else:
        settings = options.compile_options(args) | {"tuning_log": args.log, "untuned": args.untuned}
        if args.target is None and args.device is not None:
            settings["target"] = find_device(args.device).family
        report = gpu_compiler.report(options.source_of(args), gpu=args.gpu, **settings)
    if args.dump:
        report.dump(args.dump)
    if args.json:
        options.print_json({"source": args.source, **report.to_json()})
    else:
        print(report)
