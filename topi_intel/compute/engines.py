"""The sum of products on the matrix engines, in tiles.

A tile is some *lines* of pixels by some blocks of output channels. A *fragment* is 8 pixels of a line, and is the rows
of one instruction. A *slice* is as many channels as there are lanes, and is its columns:

    sums[line, pixel, slice] = sum of inputs[row, step, pick(line, tap), pixel] . weights[row, step, tap, slice]

A step is the 32 bytes of input channels that one instruction takes.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te

from ..lowering.engines import ROWS, WORDS, Engine
from ..lowering.words import word
from ..symbolic import opaque
from .operand import BLOCK, Expr, Operand, Shape, Weights, ceil_div, zero_padded


@dataclass(frozen=True)
class EngineProduct:
    """The extents of a product on the engines."""

    engine: Engine
    places: Shape
    """The axes that number the tiles of pixels."""
    channels: int
    blocks: int
    pixels: int
    """In a line."""
    rows: int
    steps: int
    taps: int
    read_lines: int
    """Lines of inputs that a tile needs for one row and step."""
    lines: int = 1
    split: int = 1
    groups: int = 1
    asymmetric: bool = False
    """Whether the weights have zero points. A tile then ends in a slice of ones, which adds up the inputs for them."""

    @property
    def slices(self) -> int:
        return self.blocks * BLOCK // self.engine.lanes + self.asymmetric

    @property
    def block_tiles(self) -> int:
        return ceil_div(self.channels, self.blocks * BLOCK)

    @property
    def fragments(self) -> int:
        """In a line."""
        return self.pixels // ROWS

    def with_tiles(self, count: Expr) -> EngineProduct:
        """With an expression for the count of tiles in an image, which TVM can match with the last stage's loop."""
        return dataclasses.replace(self, places=(self.places[0], count, *self.places[2:]))

    def define(
        self,
        item: Callable[..., Expr],
        pick: Callable[[Expr, Expr], Expr],
        weight: Callable[..., Expr],
        zero_points: Operand | None = None,
    ) -> Callable[[Sequence[Expr], Expr, Expr, Expr], Expr]:
        """The stages, and a reader `(place, channel, line, pixel)` of their result.

        Takes `item(place, group, row, step, line, pixel, lane)`, `pick(line, tap)` and
        `weight(place, block_tile, step, row, tap, slice, word, lane)`; and asymmetric weights' zero points.
        """
        engine, rank, lanes = self.engine, len(self.places), self.engine.lanes
        inputs = te.compute(
            (*self.places, self.groups, self.rows, self.steps, self.read_lines, self.pixels, lanes),
            lambda *index: item(index[:rank], *index[rank:]),
            name="inputs",
        )
        weights = te.compute(
            (*self.places, self.block_tiles, self.steps, self.rows, self.taps, self.slices, WORDS, lanes),
            lambda *index: weight(index[:rank], *index[rank:]),
            name="weights",
        )
        steps = self.steps // self.split

        def add_up(*index: Expr) -> Expr:
            *place, block_tile, part, piece, line, fragment, pixel, lane = index
            axes = dict(step=steps, row=self.rows, tap=self.taps, word=WORDS, k=engine.per_word)
            step, row, tap, at, k = over = [te.reduce_axis((0, extent), name) for name, extent in axes.items()]
            step = part * steps + step
            group = block_tile // (self.block_tiles // self.groups) if self.groups > 1 else 0
            items = functools.partial(inputs, *place, group, row, step, pick(line, tap), fragment * ROWS + pixel)
            column = weights(*place, block_tile, step, row, tap, piece, at, lane)
            return te.sum(engine.term(items, column, at, k), axis=over)

        shape = (*self.places, self.block_tiles, self.split, self.slices, self.lines, self.fragments, ROWS, lanes)
        sums = te.compute(shape, add_up, name="sums")
        parts = te.compute(shape, lambda *index: sums(*index), name="parts") if self.split > 1 else sums

        def result(place: Sequence[Expr], channel: Expr, line: Expr, pixel: Expr) -> Expr:
            block_tile, within = channel // (self.blocks * BLOCK), channel % (self.blocks * BLOCK)

            def added(piece: Expr) -> Expr:
                index = piece, line, pixel // ROWS, pixel % ROWS, channel % lanes
                return functools.reduce(operator.add, (parts(*place, block_tile, p, *index) for p in range(self.split)))

            if zero_points is None:
                return added(within // lanes).astype("float16" if engine.dtype == "float16" else "int32")
            return added(within // lanes) - added(self.slices - 1) * zero_points.clamped(channel).astype("int32")

        return result

    def pack(self, weight: Weights) -> Weights:
        """(outputs, inputs, rows, taps) as (block tile, step, row, tap, slice, word, lane), the order of reading."""
        engine, (_, inputs, rows, taps) = self.engine, weight.shape
        outputs, steps = self.blocks * BLOCK, ceil_div(inputs, engine.depth)
        weight = zero_padded(weight, (self.block_tiles * outputs, inputs, rows, taps))
        weight = weight.reshape((self.block_tiles, outputs, inputs, rows, taps))
        if self.asymmetric:
            weight = _with_ones(weight, engine.lanes)
        weight = zero_padded(weight, (*weight.shape[:2], steps * engine.depth, rows, taps))
        weight = weight.reshape(
            (self.block_tiles, self.slices, engine.lanes, steps, WORDS, engine.per_word, rows, taps)
        )
        weight = weight.transpose((0, 3, 6, 7, 1, 4, 2, 5))
        if isinstance(weight, np.ndarray):
            return np.ascontiguousarray(weight).view("<i4")[..., 0]
        read, shape = weight.read, weight.shape[:-1]
        return Operand(shape, "int32", lambda *at: word([read(*at, k) for k in range(engine.per_word)]), shape)


@dataclass(frozen=True)
class EngineTile:
    """The share of the output that one sub-group accumulates, and the steps in the body of its loop."""

    engine: Engine
    blocks: int
    pixels: int
    split: int = 1
    depth: int = 1
    lines: int = 1

    def product(self, workload: Any, places: Sequence[int], **extents: int) -> EngineProduct:
        """A workload's product in these tiles."""
        rest = dict(lines=self.lines, split=self.split, groups=getattr(workload, "groups", 1)) | extents
        rest["asymmetric"] = getattr(workload, "asymmetric", False)
        channels = workload.output[1 if hasattr(workload, "groups") else -1]
        return EngineProduct(self.engine, tuple(places), channels, self.blocks, self.pixels, **rest)  # type: ignore[arg-type]


def _with_ones(weight: Weights, count: int) -> Weights:
    """More of axis 1, all ones."""
    tiles, outputs, *rest = weight.shape
    if isinstance(weight, np.ndarray):
        return np.concatenate([weight, np.ones((tiles, count, *rest), weight.dtype)], axis=1)
    shape = (tiles, outputs + count, *rest)
    return Operand(shape, weight.dtype, functools.partial(weight.guarded, fill=1), shape)


def joined(values: Sequence[Expr]) -> Expr:
    """The terms of one item."""
    return values[0] if len(values) == 1 else word(values)


def read_item(
    engine: Engine, data: Operand, axis: int, index: Sequence[Expr], span: int | None = None, fill: int = 0
) -> Expr:
    """An item of neighbours along an axis, or `fill` outside the data.

    `index[axis]` counts items. Where the axis is cut into groups of `span` terms, it is (group, item).
    """
    count, (group, at) = engine.per_item, index[axis] if span else (0, index[axis])
    inside = [at * count < span] if span else []

    def term(item: Expr, part: int) -> list[Expr]:
        return [*index[:axis], item * count + part, *index[axis + 1 :]]

    if data.limits[axis] % count or (span or 0) % count:
        first, terms = group * (span or 0), []
        for part in range(count):
            place = term(at, part)
            own = [place[axis] < span] if span else []
            terms.append(data.guarded(*place[:axis], first + place[axis], *place[axis + 1 :], fill=fill, where=own))
        return joined(terms)

    # One guard for the whole item lets its terms be read at once.
    def read(*place: Expr) -> Expr:
        return joined([data.read(*term(place[axis], part)) for part in range(count)])

    limits = (*data.limits[:axis], data.limits[axis] // count, *data.limits[axis + 1 :])
    filled = np.full(count, fill, data.dtype).view(engine.item_dtype)[0].item()
    place = [*index[:axis], group * ((span or 0) // count) + at, *index[axis + 1 :]]
    return Operand(limits, engine.item_dtype, read, limits, filled).guarded(*place, where=inside)


def staged(name: str, shape: Sequence[int], element: Callable[..., Expr]) -> te.Tensor:
    """A stage in global memory, with a launch of its own. Its last axes are rows, in whole fragments, and lanes."""
    *outer, rows, lanes = shape
    return te.compute((*map(opaque, outer), opaque(ceil_div(rows, ROWS)) * ROWS, lanes), element, name=name)
