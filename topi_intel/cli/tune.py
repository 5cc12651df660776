"""Search for the fastest schedules of a model, or of a device's common layers, and record them in a tuning log."""

from __future__ import annotations

import argparse
import math
import os
import shlex

from ..errors import Error
from ..support.text import printable
from . import options

_DEVICE_LOG = "device.jsonl"


def seconds(text: str) -> float:
    try:
        if 0.1 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds, at least 0.1, not {text!r}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser, default="a built-in spread of layers, whose log serves any model")
    parser.set_defaults(usage_error=parser.error)
    add = parser.add_argument
    add(
        "--log",
        action=options.Once,
        metavar="FILE",
        help=f"the log to make or add to (no SOURCE: {_DEVICE_LOG})",
    )
    add("--trials", type=options.positive, metavar="N", help="for each workload, earlier ones included (default: 64)")
    add("--time-limit", type=seconds, metavar="S", help="seconds for the whole run (default: up to 540)")
    add("--timeout", type=seconds, default=10.0, metavar="S", help="seconds until a trial has hung (default: 10)")
    add("--seed", type=int, default=0, help="of the search (default: 0)")
    add("--plot", metavar="FILE", help="draw the search in a .png, .svg or .pdf file")
    add("--tracker", metavar="HOST:PORT", help="measure on the workers of this TVM RPC tracker")
    add("--key", help="the key that those workers serve under")
    options.add_json(parser)


def _how_to_apply(args: argparse.Namespace) -> str:
    given = {"--log": args.log, "--device": args.device, "--target": args.target, "--precision": args.precision}
    words = shlex.join(word for pair in given.items() if pair[1] is not None for word in pair)
    lines = [
        "This log predicts the schedules of any model on this device, at this precision. To apply it:",
        f"  topi-intel compile MODEL {words} -o model.tpi",
        f"  topi_intel.compile(model, tuning_log={args.log!r})",
        "To share it with other owners of the device, see CONTRIBUTING.md.",
    ]
    return "\n".join(["", *map(printable, lines)])


def execute(args: argparse.Namespace) -> None:
    if args.source is not None and args.log is None:
        args.usage_error("the following arguments are required: --log")
    if args.source is None and (args.input_shape or args.pretrained):
        args.usage_error("--input-shape and --pretrained need a SOURCE")
    args.log = _DEVICE_LOG if args.log is None else args.log
    if args.plot:
        options.check_output(args.plot, args.source, args.log)
        if os.path.realpath(args.plot) == os.path.realpath(args.log):
            raise Error(f"the plot would replace the log {args.log!r}; choose another name")
    source = None if args.source is None else options.source_of(args)
    from ..tuning import tune

    names = ("trials", "time_limit", "timeout", "seed", "plot", "tracker", "key")
    report = tune(source, args.log, **options.compile_options(args), **{name: getattr(args, name) for name in names})
    if args.json:
        options.print_json(report.to_json())
    else:
        print(report)
        if source is None:
            print(_how_to_apply(args))
