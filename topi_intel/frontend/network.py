"""What the frontend gives the compiler, and the limits that every source is held to."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax

from ..errors import Error
from ..ir import Shape, check_size, constant
from ..text import declared_text, fits

InputShapes = Mapping[str, Sequence[int]]

DTYPES = frozenset(
    {"bool", "float16", "float32", "float64"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)


@dataclass(frozen=True)
class Signature:
    """An input or output under the user's name and type."""

    name: str
    dtype: str
    counted: int | None = None
    """The axis along which an output's size depends on the data."""


@dataclass(frozen=True)
class Network:
    """`module["main"]` has static shapes and one parameter an input, and returns a tensor or a flat tuple.

    After the outputs, it returns an int32 for each that is `counted`: how much of that axis is filled.
    """

    module: tvm.IRModule
    inputs: tuple[Signature, ...]
    outputs: tuple[Signature, ...]

    @property
    def counted(self) -> list[tuple[int, int]]:
        """For each count, its output's position and axis."""
        return [(index, each.counted) for index, each in enumerate(self.outputs) if each.counted is not None]


def device_dtype(dtype: object, what: str) -> str:
    """The type that a tensor has in kernels. Most Intel GPUs have no float64."""
    if str(dtype) not in DTYPES:
        name = "string" if str(dtype) == "object" else dtype
        raise Error(f"{what} has the type {name}; use float32, float16, float64, an integer type or bool")
    return "float32" if str(dtype) == "float64" else str(dtype)


def device_constant(array: np.ndarray, what: str = "a constant") -> relax.Expr:
    """An array of the model's as a constant, in the type that it has in kernels."""
    dtype = device_dtype(array.dtype, what)
    check_size(array.shape, what)
    with np.errstate(over="ignore"):
        return constant(np.asarray(array, dtype))


# A declared size is a number, the name of an open dimension, or None for an open one without a name.
Declared = Sequence[int | str | None] | None


def resolve_shapes(declared: Mapping[str, Declared], given: InputShapes | None) -> dict[str, Shape]:
    """Each input's shape, from what the model declares and what the user gives."""
    if given is not None and not isinstance(given, Mapping):
        raise Error(
            f"input_shapes must map an input's name to its shape, as in {{'input': (1, 3, 224, 224)}}: {given!r}"
        )
    shapes: dict[str, Shape] = {}
    named: dict[str, int] = {}
    for name, sizes in (given or {}).items():
        if name not in declared:
            known = ", ".join(map(repr, declared)) or "none"
            raise Error(f"a shape is given for {name!r}, which is no input of the model; its inputs are {known}")
        shapes[name] = _checked(name, sizes, declared[name])
        for size, own in zip(shapes[name], declared[name] or (), strict=False):
            if isinstance(own, str):
                # Exporters reuse one name, such as "?", for unrelated sizes. Then it tells nothing about other inputs.
                named[own] = size if named.get(own, size) == size else -1
    for name, own_sizes in declared.items():
        if name not in shapes:
            shapes[name] = _completed(name, own_sizes, named)
        check_size(shapes[name], f"the input {name!r}")
    return {name: shapes[name] for name in declared}


def _checked(name: str, sizes: Sequence[int], declared: Declared) -> Shape:
    try:
        shape = tuple(operator.index(size) for size in sizes)
    except TypeError:
        raise Error(f"the shape given for {name!r} must be a sequence of whole numbers, not {sizes!r}") from None
    if min(shape, default=0) < 0:
        raise Error(f"the shape given for {name!r} is {shape}; give each size, with none negative")
    if declared is not None and not fits(shape, declared):
        raise Error(
            f"the shape given for {name!r} is {shape}, but the model's is {declared_text(declared)}; "
            "only its open dimensions can be chosen"
        )
    return shape


def _completed(name: str, declared: Declared, named: Mapping[str, int]) -> Shape:
    sizes = [named.get(size, -1) if isinstance(size, str) else -1 if size is None else size for size in declared or ()]
    if declared and sizes[0] < 0:
        sizes[0] = 1
    if declared is None or min(sizes, default=0) < 0:
        example = ",".join("N" if size < 0 else str(size) for size in sizes) or "N,..."
        raise Error(
            f"the input {name!r} has open dimensions: its shape is {declared_text(declared)}. "
            f"Give it in input_shapes, or with --input-shape {name}={example}"
        )
    return tuple(sizes)
