"""Time a model, and each of its kernels against the device's peak."""

from __future__ import annotations

import argparse

from ..analysis.profile import new_figure, plot_format, plot_roofline, profile_model
from ..runtime import find_device
from . import arrays, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser, saved=True)
    options.add_choices(parser)
    parser.add_argument("--input", metavar="FILE", help=arrays.INPUT_HELP)
    parser.add_argument("--repeats", type=options.positive, default=30, help="calls to time (default: 30)")
    parser.add_argument("--roofline", metavar="FILE", help="draw the kernels' roofline in a .png, .svg or .pdf file")
    options.add_json(parser)


def execute(args: argparse.Namespace) -> None:
    find_device(args.device)
    if args.roofline:  # Whatever can go wrong with the plot should do so before the long part.
        plot_format(args.roofline)
        options.check_output(args.roofline, args.source, args.log, args.input)
        new_figure()
    inputs = arrays.read_arrays(args.input) if args.input else None
    model = options.open_model(args, arrays.open_shapes(args.source, inputs))
    profile = profile_model(model, inputs, repeats=args.repeats)
    if args.json:
        shapes = {port.name: port.shape for port in model.inputs}
        options.print_json({"source": args.source, "input_shapes": shapes, **profile.report()})
    else:
        print(profile)
    if args.roofline:
        plot_roofline(profile, args.roofline)
