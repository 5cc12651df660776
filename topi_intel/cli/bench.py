"""Time a model, and each of its kernels against the device's peak."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import Any

from ..analysis.estimate import estimate_on
from ..analysis.profile import new_figure, plot_format, plot_roofline, profile_model
from ..errors import Error
from ..runtime import Model, find_device
from ..runtime.ports import sample_inputs
from ..runtime.sizing import values_of
from . import options
from .inputs import InputFiles, add_input


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser, saved=True)
    options.add_choices(parser)
    add_input(parser)
    parser.add_argument("--repeats", type=options.positive, default=30, help="calls to time (default: 30)")
    parser.add_argument("--roofline", metavar="FILE", help="draw the kernels' roofline in a .png, .svg or .pdf file")
    options.add_json(parser)


def _estimate(model: Model, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """What `inspect` estimates, beside the measured times that can calibrate it; or why there is none."""
    try:
        launches = model.launches(values_of(model.inputs, list(shapes.values())))
        return {"estimate": estimate_on(model.device, launches).to_json()}
    except Error as error:
        return {"estimate": None, "no_estimate": str(error)}


def execute(args: argparse.Namespace) -> None:
    find_device(args.device)
    files = InputFiles(args)
    if args.roofline:  # Whatever can go wrong with the plot should do so before the long part.
        plot_format(args.roofline)
        options.check_output(args.roofline, args.source, args.log, *files.paths)
        new_figure()
    model = options.open_model(args, files.open_shapes())
    inputs = files.arrays(model) or sample_inputs(options.example_inputs(args, model))
    profile = profile_model(model, inputs, repeats=args.repeats)
    if args.json:
        shapes = {port.name: inputs[port.name].shape for port in model.inputs}
        options.print_json(
            {"source": args.source, "input_shapes": shapes, **profile.report(), **_estimate(model, shapes)}
        )
    else:
        print(profile)
    if args.roofline:
        plot_roofline(profile, args.roofline)
