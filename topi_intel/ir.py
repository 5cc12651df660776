"""Helpers for reading and making Relax, and the limits that the importer and the passes share."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax, te, tirx

from .errors import Error
from .shapes import sizes
from .shapes.symbolic import defining, extents_of, relax_shape, size_arguments, size_of, with_size_params
from .support.mapped import drop_pages, is_mapped

Shape = tuple[int, ...]

LARGEST_TENSOR = 2**31 - 2**16
"""Elements. Kernels index with 32 bits, and a tile's guarded overhang must not overflow them."""

FREE_GROWTH = 1 << 22
"""Elements that a folded constant may have, whatever it is made from.

That holds the mask of 2,048 tokens, or the position bias of twelve heads over 512, which take several operators to
work out. A larger result is nearly always a broadcast, which is cheaper to compute than to store.
"""

RESHAPES = frozenset({"reshape", "flatten", "expand_dims", "squeeze", "nn.batch_flatten"})
"""The operators that move no element, by `op_name`."""

MOVES = RESHAPES | {"concat", "flip", "nn.pad", "permute_dims", "strided_slice"}
"""The operators that only rearrange elements."""

BOUNDS = "topi_intel.bounds"
"""The attribute of a PrimFunc that holds its `bounds_attr`."""

OVERWRITES = "topi_intel.overwrites"
"""Function attribute [position]: that operand is read only where, and just before, the result is stored.

So a plan may give both the same memory."""

JOINS_CHANNELS = "topi_intel.joins_channels"
"""Function attribute: the result is its inputs one after another along the channels."""

CUTS_CHANNELS = "topi_intel.cuts_channels"
"""Function attribute [start, stop]: the result is those channels of its input."""

KEEPS_TYPES = "topi_intel.keeps_types"
"""Attribute of a `main` that is one part of a model: a lower precision must leave its inputs' and outputs' types."""

PADS = "topi_intel.pads"
"""Function attribute: it stores only the inside of its first result, whose buffer must hold zeros around that."""

IN_PLACE = "topi_intel.in_place"
"""Function attribute: for each result, the position of the operand whose memory it continues, or -1.

The kernel writes only a part of such a result. Only a plan can honour this, not TVM's virtual machine.
"""

GUARD = "topi_intel.guard"
"""Function attribute: the JSON of a size. A plan launches the function only where that is not zero."""

STATE = "topi_intel.state"
"""Attribute of `main`: the positions of each parameter that is state, and of the result that replaces it."""

ROUTINE = "topi_intel.routine"
"""Function attribute: made by `kernels.imperative`. Its loops may depend on the data."""

DEQUANTIZES = "topi_intel.dequantizes"
"""Function attribute: cheap enough to compute at each read, where that saves storing floats."""


def check_size(shape: Sequence[int], what: str) -> None:
    """Refuse a tensor that cannot exist, or that 32-bit indices cannot cover."""
    if any(sizes.below(size, 0) for size in shape):
        raise Error(f"{what} would have the shape {tuple(shape)}; the input is too small for this model")
    # An empty tensor's strides must fit too.
    if math.prod(size or 1 for size in shape if not sizes.is_open(size)) > LARGEST_TENSOR:
        raise Error(
            f"{what} has the shape {tuple(shape)}, {sizes.text(math.prod(shape))} elements, "
            f"past the {LARGEST_TENSOR:,} that 32-bit indexing reaches; use a smaller batch or input"
        )


def op_name(value: relax.Expr | None) -> str:
    """`nn.conv2d` for a call of `relax.nn.conv2d`; empty for anything but an operator's call."""
    if isinstance(value, ir.Call) and isinstance(value.op, ir.Op):
        return str(value.op.name).removeprefix("relax.")
    return ""


def shape_of(value: relax.Expr | ir.Type) -> Shape | None:
    """The shape of a tensor, or of a tensor's type, if each extent is a number or an open `Size`."""
    kind = value if isinstance(value, ir.Type) else value.ty
    if not isinstance(kind, relax.TensorType) or not isinstance(kind.shape, relax.ShapeExpr):
        return None
    return _extents(kind.shape)


@functools.lru_cache(maxsize=1024)  # Passes ask again and again, and each element of a TVM array takes two calls.
def _extents(shape: relax.ShapeExpr) -> Shape | None:
    try:
        return tuple(size_of(size, {}) for size in shape.values)
    except sizes.OpenSizeError:
        return None


def fixed_shape_of(value: relax.Expr | ir.Type) -> Shape | None:
    """`shape_of`, if nothing in it is open."""
    shape = shape_of(value)
    return None if shape is None or sizes.is_open(*shape) else shape


def static_shape(value: relax.Expr | ir.Type) -> Shape:
    """`shape_of`, where nothing can be done without one."""
    shape = shape_of(value)
    if shape is None:
        raise Error("it needs a tensor whose shape is known at compile time")
    return shape


def dtype_of(value: relax.Expr | ir.Type) -> str:
    """The element type of a tensor, or of a tensor's type."""
    return str((value if isinstance(value, ir.Type) else value.ty).dtype)


def is_reshape(call: relax.Expr) -> bool:
    """Whether a call only gives a tensor another shape."""
    return op_name(call) in RESHAPES and None not in (shape_of(call), shape_of(call.args[0]))


def array_of(value: relax.Expr) -> np.ndarray | None:
    """A constant's elements, or None for any other value. They are not copied, so they must not be written to."""
    if not isinstance(value, ir.GenericConst) or not isinstance(value.value, tvm.runtime.Tensor):
        return None
    try:
        if str(value.value.dtype) == "bfloat16":  # numpy's DLPack lacks the type.
            return np.from_dlpack(value.value._create_view(value.value.shape, "uint16")).view("bfloat16")
        return np.from_dlpack(value.value)
    except (BufferError, RuntimeError):  # On another device, or of a type that numpy does not share.
        return value.value.numpy()


def constant(array: np.ndarray) -> relax.Expr:
    """An array as a constant. `relax.const` alone would copy it twice, and narrow int64."""
    array = np.asarray(array, order="C")
    stays = is_mapped(array) and array.dtype.isbuiltin == 1
    drop_pages()
    return relax.const(tvm_ffi.from_dlpack(array) if stays else tvm.runtime.tensor(array), str(array.dtype))


class Cut(NamedTuple):
    """A stretch of one axis of a value."""

    data: relax.Expr
    axis: int
    start: int
    stop: int


def cut_of(call: relax.Expr | None) -> Cut | None:
    """What a `strided_slice` takes, if that is one stretch of an axis of fixed size, and not empty."""
    if call is None or op_name(call) != "strided_slice" or not (shape := shape_of(call.args[0])):
        return None
    fields = [field for argument in call.args[1:] for field in getattr(argument, "fields", [None])]
    if len(fields) != len(call.args) - 1 or not all(isinstance(field, tirx.IntImm) for field in fields):
        return None
    axis, *bounds = map(int, fields)
    if not isinstance(shape[axis], int):
        return None
    start, stop, step = slice(*bounds).indices(shape[axis])
    return Cut(call.args[0], axis % len(shape), start, stop) if step == 1 and start < stop else None


def call_te(
    builder: relax.BlockBuilder,
    define: Callable[..., te.Tensor],
    operands: Sequence[relax.Expr],
    name: str,
    attrs: Mapping[str, Any] | None = None,
) -> relax.Call:
    """As `BlockBuilder.call_te`, for a definition that may use open sizes as it would use numbers."""
    operands = [builder.normalize(operand) for operand in operands]
    with defining(*map(static_shape, operands)):
        tensors = [te.placeholder(static_shape(operand), dtype_of(operand)) for operand in operands]
        result = define(*tensors)
        func = with_size_params(te.create_prim_func([*tensors, result]), len(tensors)).with_attr(dict(attrs or {}))
        arguments, shape = [*operands, *size_arguments(func)], extents_of(result)
    symbol = builder.add_func(func.without_attr("global_symbol"), name)
    return relax.call_tir(symbol, arguments, relax.TensorType(relax_shape(shape), str(result.dtype)))


def bindings_of(function: relax.Function) -> Iterator[relax.Binding]:
    """A function's bindings in order, without those inside a branch."""
    return (binding for block in function.body.blocks for binding in block.bindings)


def variables(value: relax.Expr) -> Iterator[relax.Var]:
    """The variables that a binding's value reads, once for each reading."""
    if isinstance(value, relax.Var):
        yield value
    elif isinstance(value, relax.Call | relax.Tuple):
        for part in value.args if isinstance(value, relax.Call) else value.fields:
            yield from variables(part)
    elif isinstance(value, relax.TupleGetItem):
        yield from variables(value.tuple_value)


def leaf_types(kind: ir.Type) -> list[ir.Type]:
    """The types in a nest of tuples, in order; any other type alone."""
    return [leaf for part in kind.fields for leaf in leaf_types(part)] if isinstance(kind, relax.TupleType) else [kind]


def collect(root: Any, kind: Any) -> list[Any]:
    """The nodes of a class, or of a tuple of classes, under `root`, inner ones first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, [(kind, found.append)])
    return found


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The values that the index parameter at `position` of a kernel may hold: `low` and above, below `high`.

    The kernel stays inside its buffers whatever the indices are. A run that gave it another raises `message`.
    """

    position: int
    low: int
    high: int
    message: str

    def hold_for(self, indices: np.ndarray) -> bool:
        """Whether every index is in range."""
        if sizes.is_open(self.low, self.high):
            return indices.size == 0
        return indices.size == 0 or (self.low <= int(indices.min()) and int(indices.max()) < self.high)


def bounds_attr(bounds: Iterable[Bounds]) -> str:
    """The value of a function's `BOUNDS` attribute."""
    return json.dumps([[*map(sizes.to_json, vars(each).values())] for each in bounds])


def bounds_of(func: tirx.PrimFunc) -> list[Bounds]:
    """The bounds that a function declares for its index parameters."""
    return [Bounds(*map(sizes.from_json, each)) for each in json.loads(str((func.attrs or {}).get(BOUNDS, "[]")))]


def binds_threads(func: tirx.PrimFunc) -> bool:
    """Whether a user has scheduled a function, which `Schedule` does not record."""
    loops: list[tirx.For] = []
    skip = tirx.BufferStore, lambda _: tvm_ffi.WalkResult.SKIP
    tvm_ffi.structural_walk(func.body, [(tirx.For, loops.append), skip], order="pre")
    return any(loop.thread_binding is not None for loop in loops)
