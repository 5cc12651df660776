"""The last stage of every definition: the epilogue, and the store in plain or packed layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import te, tirx

from .operand import BLOCK, Expr, Operand, let, packed_shape

OUTPUT = "output"
"""The name of the last stage."""

Finish = Callable[[Expr, Sequence[Expr]], Expr]
"""An epilogue that is also given the element's plain coordinates, so that it can read other tensors."""


def unchanged(value: Expr, _index: Sequence[Expr]) -> Expr:
    """The empty epilogue."""
    return value


@dataclass(frozen=True)
class Epilogues:
    """A `Finish` that also holds the epilogues of the kernel's other layers: a composite's first ones, or a gate."""

    inner: Sequence[Finish]
    last: Finish

    def __call__(self, value: Expr, index: Sequence[Expr]) -> Expr:
        return self.last(value, index)


def finished(sums: Sequence[Expr], index: Sequence[Expr], finish: Finish) -> Expr:
    """A sum after its epilogue; or a gated layer's two. In a network, the epilogue says what becomes of them."""
    if len(sums) == 1:
        return finish(sums[0], index)
    return finish(tuple(sums) if isinstance(finish, Epilogues) and finish.inner else sums[0] * sums[1], index)


def masked(value: Expr, index: Sequence[Expr], channels: int, finish: Finish) -> Expr:
    """Lanes past the channel count hold zero in memory, whatever the epilogue makes of them."""
    value = finish(value, index)
    if channels % BLOCK == 0:
        return value
    return let(value, lambda known: tirx.Select(index[1] < channels, known, tirx.const(0, known.ty.dtype)))


def packed_output(shape: Sequence[int], value: Callable[..., Expr], finish: Finish) -> te.Tensor:
    """NCHW16c, from `value(image, channel_block, row, column, lane)`."""

    def element(image: Expr, channel_block: Expr, row: Expr, column: Expr, lane: Expr) -> Expr:
        index = (image, channel_block * BLOCK + lane, row, column)
        return masked(value(image, channel_block, row, column, lane), index, shape[1], finish)

    return te.compute(packed_shape(shape), element, name=OUTPUT)


def flat_output(shape: Sequence[int], value: Callable[..., Expr], finish: Finish) -> te.Tensor:
    """NCHW16c with rows and columns as one axis, from `value(image, channel_block, pixel, lane)`."""
    batch, blocks, height, width, _ = packed_shape(shape)

    def element(image: Expr, channel_block: Expr, pixel: Expr, lane: Expr) -> Expr:
        index = (image, channel_block * BLOCK + lane, pixel // width, pixel % width)
        return masked(value(image, channel_block, pixel, lane), index, shape[1], finish)

    return te.compute((batch, blocks, height * width, BLOCK), element, name=OUTPUT)


def tiled_output(
    loops: Sequence[int],
    channels: int,
    coordinates: Callable[..., Sequence[Expr]],
    value: Callable[..., Expr],
    finish: Finish,
) -> te.Tensor:
    """NCHW16c in the order of its tiles: `value(*index)` belongs at the packed coordinates `coordinates(*index)`."""

    def element(*index: Expr) -> Expr:
        image, channel_block, row, column, lane = coordinates(*index)
        return masked(value(*index), (image, channel_block * BLOCK + lane, row, column), channels, finish)

    return te.compute(tuple(loops), element, name=OUTPUT)


def plain_output(data: Operand, finish: Finish) -> te.Tensor:
    """The plain layout."""
    return te.compute(data.shape, lambda *index: finish(data.read(*index), index), name=OUTPUT)
