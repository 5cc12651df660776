"""Tensors as definitions see them: by their plain coordinates, whatever their layout in memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from tvm import te, tirx

from ..shapes.sizes import is_open
from ..shapes.symbolic import extents_of

BLOCK = 16
"""Channels in a block of the packed layout NCHW16c. A template with a lane for each runs on sub-groups of that size."""

Expr = Any
"""A scalar TVM expression, or a Python number that stands for one."""
Shape = tuple[int, ...]


def ceil_div(count: int, size: int) -> int:
    """How many pieces of `size` cover `count`."""
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    """The least multiple of `size` that covers `count`."""
    return ceil_div(count, size) * size


def packed_shape(shape: Sequence[int]) -> Shape:
    """The NCHW16c shape of NCHW data."""
    batch, channels, height, width = shape
    return (batch, ceil_div(channels, BLOCK), height, width, BLOCK)


def unravel(offset: Expr, shape: Sequence[int]) -> list[Expr]:
    """The coordinates of a row-major offset. The first one is not wrapped."""
    if is_open(*shape[1:]):  # One axis at a time, in which form the lowering can join them again.
        return [*unravel(offset // shape[-1], shape[:-1]), offset % shape[-1]]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [offset // step % shape[axis] if axis else offset // step for axis, step in enumerate(strides)]


def ravel(coordinates: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The row-major offset of coordinates."""
    offset = tirx.const(0, "int32")
    for coordinate, extent in zip(coordinates, shape, strict=True):
        offset = offset * extent + coordinate
    return offset


def reshaped(index: Sequence[Expr], shape: Sequence[int], other: Sequence[int]) -> Sequence[Expr]:
    """An element's coordinates in `shape`, as those in another shape of the same size."""
    if tuple(shape) == tuple(other):
        return index
    if is_open(*shape):  # TVM cannot cancel a division by an open size, so runs of axes are taken one by one.
        for own, rest in itertools.product(range(1, len(shape)), range(1, len(other))):
            if math.prod(shape[:own]) == math.prod(other[:rest]):
                first = reshaped(index[:own], shape[:own], other[:rest])
                return (*first, *reshaped(index[own:], shape[own:], other[rest:]))
    # Trailing axes that both shapes have keep their coordinates, which spares a division.
    kept = 0
    while kept < min(len(shape), len(other)) - 1 and shape[-1 - kept] == other[-1 - kept]:
        kept += 1
    own, rest = len(shape) - kept, len(other) - kept
    return (*unravel(ravel(index[:own], shape[:own]), other[:rest]), *index[own:])


def let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """`body(value)`, with the value computed once, ahead of any branch in the body."""
    if isinstance(value, tirx.Var | tirx.IntImm | tirx.FloatImm):
        return body(value)
    var = tirx.Var("value", value.ty)
    return tirx.Let(var, value, body(var))


def choose(index: Expr, options: Sequence[Expr]) -> Expr:
    """`options[index]`. Once the loop over the index is unrolled, only the chosen one is left."""
    chosen = options[-1]
    for position in reversed(range(len(options) - 1)):
        chosen = tirx.Select(index == position, options[position], chosen)
    return chosen


class Layout(Protocol):
    """An order in memory that one template reads its data in. Equal layouts compare equal."""

    @property
    def shape(self) -> Shape: ...

    @property
    def padded(self) -> bool:
        """Whether the elements that no index maps to must hold zero."""

    def index(self, *plain: Expr) -> Sequence[Expr]:
        """Where an element lies."""


@dataclass(frozen=True)
class Operand:
    """A tensor, or a view of one, that is read by plain coordinates."""

    shape: Shape
    dtype: str
    read: Callable[..., Expr]
    limits: Shape
    """How far each coordinate may safely go. Between `shape` and here, memory holds zeros."""
    fill: float = 0
    """What a guarded read gives outside the tensor."""
    laid_out: Operand | None = None
    """The same data in the template's `input_layout`, where its producer has stored it so."""

    @staticmethod
    def of(tensor: te.Tensor, shape: Sequence[int] | None = None) -> Operand:
        """A tensor that stores data of `shape`: as it is, padded with zeros, or packed as NCHW16c."""
        stored = extents_of(tensor)
        shape = stored if shape is None else tuple(shape)
        if len(stored) == len(shape):
            return Operand(shape, str(tensor.dtype), lambda *index: tensor(*index), stored)
        limits = (shape[0], stored[1] * BLOCK, *shape[2:])
        return Operand(shape, str(tensor.dtype), lambda n, c, y, x: tensor(n, c // BLOCK, y, x, c % BLOCK), limits)

    def clamped(self, *index: Expr, inside: Collection[int] = ()) -> Expr:
        """The nearest element that is safe to read. Along the axes `inside`, the caller knows that it is in range."""
        pairs = enumerate(zip(index, self.limits, strict=True))
        return self.read(*(at if axis in inside else tirx.max(tirx.min(at, end - 1), 0) for axis, (at, end) in pairs))

    def guarded(
        self, *index: Expr, fill: float | None = None, where: Sequence[Expr] = (), inside: Collection[int] = ()
    ) -> Expr:
        """The element, or `fill` outside the tensor and where a further condition fails. `inside` is as above."""
        index = tuple(tirx.const(at, "int32") if isinstance(at, int) else at for at in index)
        pairs = enumerate(zip(index, self.limits, strict=True))
        tests = [*where, *(test for axis, (at, end) in pairs if axis not in inside for test in (at >= 0, at < end))]
        value, fill = self.read(*index), self.fill if fill is None else fill
        return tirx.if_then_else(tirx.all(*tests), value, tirx.const(fill, self.dtype)) if tests else value

    def reshape(self, shape: Sequence[int]) -> Operand:
        """The same elements in another shape, as in numpy."""
        shape = tuple(shape)
        if shape == self.shape:
            return self
        return Operand(shape, self.dtype, lambda *index: self.read(*reshaped(index, shape, self.shape)), shape)

    def transpose(self, order: Sequence[int]) -> Operand:
        """The axes in another order, as in numpy."""
        back = np.argsort(order)
        shape, limits = (tuple(sizes[axis] for axis in order) for sizes in (self.shape, self.limits))
        return Operand(shape, self.dtype, lambda *index: self.read(*(index[axis] for axis in back)), limits)


Weights = TypeVar("Weights", np.ndarray, Operand)
"""Constant weights, which numpy packs at compile time, or run-time ones, which a kernel packs."""


def zero_padded(tensor: Weights, shape: Sequence[int]) -> Weights:
    """The tensor with zeros after each axis, up to `shape`."""
    shape = tuple(shape)
    if shape == tensor.shape:
        return tensor
    if isinstance(tensor, Operand):
        return Operand(shape, tensor.dtype, tensor.guarded, shape)
    return np.pad(tensor, [(0, new - old) for new, old in zip(shape, tensor.shape, strict=True)])
