"""The options that commands share, and the model that they describe."""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..compiling import compile
from ..errors import Error
from ..runtime import Model, load
from ..runtime.archive import is_archive
from ..runtime.plan import Port
from ..runtime.sizing import dimensions, example_ports
from ..support.files import check_writable
from ..target import TARGETS
from .declared import declared_inputs

Shapes = Mapping[str, tuple[int | None, ...]]
_COMPILE_OPTIONS = ("target", "input_shape", "dimension", "precision", "pretrained", "log", "untuned")


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a whole number above zero, not {text!r}")
    return int(text)


class Once(argparse.Action):
    """Stores a file's name. argparse itself would keep the last of several, and drop the others in silence."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, values: Any, option: str | None = None) -> None:
        if getattr(namespace, self.dest) not in (None, values):
            parser.error(f"{option} takes one file, and is given twice")
        setattr(namespace, self.dest, values)


def _named_shape(text: str) -> tuple[str | None, tuple[int | None, ...]]:
    name, equals, extents = text.rpartition("=")  # A name may itself hold "=".
    sizes = extents.strip()
    sizes = sizes[1:-1].strip() if sizes[:1] + sizes[-1:] in ("()", "[]") else sizes
    parts = re.split(r"\s*[,xX×]\s*|\s+", sizes.removesuffix(",")) if sizes else []
    if not (name if equals else extents) or not all(part.isdecimal() or part == "?" for part in parts):
        raise argparse.ArgumentTypeError(f"expected NAME=1,3,224,224, with ? for an open size, not {text!r}")
    return name or None, tuple(None if part == "?" else int(part) for part in parts)


def _named_size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")  # A name may itself hold "=".
    if not (name and size.strip().isdecimal()):
        raise argparse.ArgumentTypeError(f"expected NAME=N, as in batch_size=1, not {text!r}")
    return name, int(size)


def _given_dimensions(args: argparse.Namespace) -> dict[str, int]:
    given: dict[str, int] = {}
    for name, size in args.dimension or ():
        if given.setdefault(name, size) != size:
            raise Error(f"--dimension gives {name!r} both {given[name]} and {size}; drop one")
    return given


def join_shapes(words: Sequence[str]) -> list[str]:
    """The command line, with each shape that the shell has split at its spaces made whole again."""
    joined: list[str] = []
    for word in words:
        in_shape = joined[-2:-1] == ["--input-shape"] or "".join(joined[-1:]).startswith("--input-shape=")
        if in_shape and re.fullmatch(r"=|=?[\d,x?()\[\] ]+", word) and not os.path.isfile(word):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def _given_shapes(args: argparse.Namespace, inputs: Sequence[str] | None = None) -> Shapes:
    shapes: dict[str, tuple[int | None, ...]] = {}
    for name, shape in args.input_shape or ():
        if name is None:
            if (declared := inputs or declared_inputs(args.source)) is None:
                return {"": shape}  # The compiler says what is wrong with the source.
            if len(declared) != 1:
                names = ", ".join(map(repr, declared)) or "none"
                raise Error(f"--input-shape needs a name, as in NAME=1,3,224,224: the model's inputs are {names}")
            (name,) = declared
        elif name != name.strip() and name not in (declared_inputs(args.source) or ()):
            name = name.strip()
        if shapes.setdefault(name, shape) != shape:
            raise Error(f"--input-shape gives {name!r} both {shapes[name]} and {shape}; drop one")
    return shapes


def add_source(parser: argparse.ArgumentParser, *, saved: bool = False, default: str = "") -> None:
    """SOURCE, and what says which kernels it needs. `saved` is for commands that also take a .tpi file.

    With `default`, which says what takes its place, SOURCE may be left out.
    """
    kinds = "an ONNX file, a .tpi file," if saved else "an ONNX file,"
    add = parser.add_argument
    text = f"{kinds} or a built-in network: resnet18, resnet50, mobilenet_v2" + f" (default: {default})" * bool(default)
    add("source", metavar="SOURCE", nargs="?" if default else None, help=text)
    add("--target", help=f"{', '.join(TARGETS)} (default: the device's own)")
    add("--device", help="an index from `topi-intel devices`, or part of a name")
    add(
        "--input-shape",
        action="append",
        type=_named_shape,
        metavar="[NAME=]1,3,224,224",
        help="the shape of an input with open dimensions, in which ? leaves one open; repeat for each",
    )
    add(
        "--dimension",
        action="append",
        type=_named_size,
        metavar="NAME=N",
        help="the size of an open dimension, in every input that has it; repeat for each",
    )
    add("--precision", choices=("float32", "float16", "bfloat16"), help="of the arithmetic (default: float32)")
    add("--pretrained", action="store_true", help="download trained weights for a built-in network")
    parser.epilog = (
        'SOURCE may also be one operator in JSON: \'{"operator": "dense", "data": [8, 64], "weight": [32, 64]}\''
    )


def add_choices(parser: argparse.ArgumentParser) -> None:
    """Where schedules come from."""
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--log", action=Once, metavar="FILE", help="a tuning log to take schedules from")
    group.add_argument("--untuned", action="store_true", help="ignore the shipped tuning logs")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def print_json(value: Any) -> None:
    """JSON has no infinity and no NaN, so those print as null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def is_saved(source: str) -> bool:
    return source.lower().endswith(".tpi") or is_archive(source)


def _workload(text: str) -> Any:
    from ..workloads import Workload

    try:
        return Workload.from_json(json.loads(text))
    except (ValueError, RecursionError) as error:
        raise Error(
            f"SOURCE starts like an operator in JSON, but is not valid JSON ({error}); check its quotes"
        ) from None


def source_of(args: argparse.Namespace) -> Any:
    """SOURCE, as `topi_intel.compile` takes it."""
    if is_saved(args.source):
        raise Error(f"{args.source!r} is already compiled; give the ONNX file that it came from")
    if not args.pretrained:
        is_json = args.source.lstrip().startswith("{") and not os.path.exists(args.source)
        return _workload(args.source) if is_json else args.source
    from ..frontend import networks

    if args.source not in networks.NAMES:
        raise Error(f"--pretrained is for built-in networks, and {args.source!r} is not one; leave it out")
    return networks.build(args.source, pretrained=True)


def compile_options(args: argparse.Namespace, shapes: Shapes | None = None) -> dict[str, Any]:
    """The options of `add_source` as keyword arguments. `shapes` yield to --input-shape."""
    return {
        "target": args.target,
        "device": args.device,
        "input_shapes": {**(shapes or {}), **_given_shapes(args)} or None,
        "dimensions": _given_dimensions(args) or None,
        "precision": args.precision or "float32",
    }


def compile_model(args: argparse.Namespace, shapes: Shapes | None = None, **more: Any) -> Model:
    """Compile by the options of `add_source` and `add_choices`."""
    return compile(source_of(args), **compile_options(args, shapes), tuning_log=args.log, untuned=args.untuned, **more)


def open_model(args: argparse.Namespace, shapes: Shapes | None = None, check: bool = False) -> Model:
    """Load SOURCE if it is a saved model, else compile it."""
    if not is_saved(args.source):
        return compile_model(args, shapes, check=check)
    if check:
        raise Error(f"--check compiles the model anew, and {args.source!r} is already compiled; give its ONNX file")
    given = [f"--{name.replace('_', '-')}" for name in _COMPILE_OPTIONS if getattr(args, name, None)]
    if (
        given and set(given) <= {"--input-shape", "--dimension"} and hasattr(args, "input")
    ):  # They size the inputs that they make up.
        if dimensions((model := load(args.source, args.device)).inputs):
            return model
    if given:
        raise Error(
            f"{args.source!r} is already compiled, so {', '.join(given)} can have no effect; "
            "pass such options to `topi-intel compile`"
        )
    return load(args.source, args.device)


def example_inputs(args: argparse.Namespace, model: Model) -> tuple[Port, ...]:
    """The model's inputs with fixed sizes, for a command that is given no arrays."""
    if not dimensions(model.inputs):
        return model.inputs
    named = _given_dimensions(args) if is_saved(args.source) else {}
    return example_ports(model.inputs, _given_shapes(args, [port.name for port in model.inputs]), named)


def check_output(path: str, *read: str | None) -> None:
    """Refuse, before any work, a path that cannot be written or that names a file that the command reads."""
    check_writable(path)
    if os.path.exists(path) and any(name and os.path.exists(name) and os.path.samefile(name, path) for name in read):
        raise Error(f"writing {path!r} would destroy a file that this command reads; choose another name")
