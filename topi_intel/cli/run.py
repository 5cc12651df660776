"""Run a model once, and summarise or save its outputs."""

from __future__ import annotations

import argparse
import math
from typing import Any

import numpy as np

from ..errors import Error
from ..runtime import Model, find_device
from ..runtime.plan import Port
from ..runtime.ports import Inputs, bind, sample_inputs, sizes_of
from ..runtime.sizing import dimensions, sizer
from ..support.images import class_names, read_image
from ..support.text import printable, shape_text, table
from . import arrays, options
from .inputs import InputFiles, add_input

_TOP = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser, saved=True)
    options.add_choices(parser)
    given = parser.add_mutually_exclusive_group()
    add_input(given)
    given.add_argument(
        "--image",
        action=options.Once,
        metavar="FILE",
        help="a picture, prepared as for ImageNet; prints the top classes",
    )
    parser.add_argument(
        "-o", "--output", action=options.Once, metavar="FILE", help="write the outputs to a .npy or .npz file"
    )
    parser.add_argument(
        "--check", action="store_true", help="test each access in the kernels, and compare with a CPU reference"
    )
    options.add_json(parser)


def execute(args: argparse.Namespace) -> None:
    # Mistakes that need no compiler to be found are found first.
    find_device(args.device)
    files = InputFiles(args)
    if args.output:
        arrays.check_output_name(args.output)
        options.check_output(args.output, args.source, *files.paths, args.image, args.log)
    if args.image:
        read_image(args.image, (1, 3, 1, 1))

    shapes = files.open_shapes()
    model = options.open_model(args, shapes, check=args.check)
    if args.output:
        arrays.check_output_name(args.output, len(model.outputs))
    inputs = files.arrays(model) or _inputs(args, model)
    outputs = model.run(inputs)
    errors = _verify(args, shapes, model, inputs, outputs) if args.check else None
    if args.output:
        arrays.write_arrays(args.output, model.outputs, outputs)
    _report(args, model, outputs, errors)


def _verify(
    args: argparse.Namespace, shapes: options.Shapes | None, model: Model, inputs: Inputs, outputs: list[np.ndarray]
) -> list[float]:
    from ..analysis import verify

    settings = options.compile_options(args, shapes)
    ports = sizer(model.inputs)(sizes_of(model.inputs, inputs)) if dimensions(model.inputs) else model.inputs
    fixed = {port.name: port.shape for port in ports} if dimensions(model.inputs) else settings["input_shapes"]
    expected = verify.reference(options.source_of(args), bind(ports, inputs), fixed, settings["dimensions"])
    return verify.compare(model.outputs, outputs, expected, settings["precision"])


def _inputs(args: argparse.Namespace, model: Model) -> Inputs:
    if not args.image:
        return sample_inputs(options.example_inputs(args, model))
    if len(model.inputs) != 1:
        raise Error(f"--image needs a model with one input, and this one has {len(model.inputs)}; use --input")
    return read_image(args.image, options.example_inputs(args, model)[0].shape)


def _summary(port: Port, array: np.ndarray) -> dict[str, Any]:
    finite = array[np.isfinite(array)].astype(np.float64)
    figures = {name: float(getattr(finite, name)()) if finite.size else None for name in ("min", "mean", "max")}
    return {
        "name": port.name,
        "shape": array.shape,
        "dtype": port.dtype,
        **figures,
        "not_finite": array.size - finite.size,
    }


def _top_classes(outputs: list[np.ndarray], named: bool) -> list[dict[str, Any]]:
    """The likeliest classes of the first picture, if the first output is a row of scores for each."""
    if not outputs or outputs[0].ndim < 2 or not 1 < outputs[0].shape[1] == math.prod(outputs[0].shape[1:]):
        return []
    scores = outputs[0][0].astype(np.float64).ravel()
    if not np.isfinite(scores).all():
        return []
    if not (scores.min() >= 0 and math.isclose(scores.sum(), 1, abs_tol=1e-2)):  # The model may end in a softmax.
        scores = np.exp(scores - scores.max())
        scores /= scores.sum()
    # Only for weights that we know is it known what the classes are.
    names = class_names() if named else [f"class {index}" for index in range(scores.size)]
    best = np.argsort(-scores, kind="stable")[:_TOP].tolist()
    return [{"index": index, "name": names[index], "probability": float(scores[index])} for index in best]


def _report(args: argparse.Namespace, model: Model, outputs: list[np.ndarray], errors: list[float] | None) -> None:
    summaries = list(map(_summary, model.outputs, outputs))
    if errors is not None:
        summaries = [summary | {"error": error} for summary, error in zip(summaries, errors, strict=True)]
    classes = _top_classes(outputs, args.pretrained) if args.image else []
    if args.json:
        report = {"device": model.device.report(), "target": model.target, "outputs": summaries}
        options.print_json(report | ({"classes": classes} if classes else {}))
        return
    count = sum(all(kernel.global_size) for kernel in model.prepare().kernels)
    print(printable(f"ran {count} kernels for {model.target} on {model.device.label}"))
    rows = [
        [s["name"], shape_text(s["shape"]), s["dtype"]]
        + ["-" if s[key] is None else f"{s[key]:.5g}" for key in ("min", "mean", "max")]
        + [f"{s['not_finite']} not finite" if s["not_finite"] else ""]
        for s in summaries
    ]
    print(table(["output", "shape", "type", "min", "mean", "max", ""], rows, "<<<>>>"))
    if errors is not None:
        print(f"check passed: no faulty access, and outputs within {max(errors, default=0):.1e} of the CPU reference")
    if classes:
        rows = [[f"{entry['probability']:.1%}", entry["index"], entry["name"]] for entry in classes]
        print("\n" + table(["probability", "index", "class"], rows, ">>"))
