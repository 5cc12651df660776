"""Convolutions on the matrix engines that first copy their data, padding and all, into the order of reading."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te, tirx

from ..lowering.engines import ROWS
from ..sizes import is_open, larger
from ..symbolic import expression, opaque
from ..workloads import Conv2d, Conv2dTranspose
from .engine_convolution import WIDEST_LINE, group_item
from .engines import EngineProduct, EngineTile, joined, staged
from .layout import Finish, tiled_output
from .operand import BLOCK, Expr, Operand, Weights, ceil_div, choose, round_up, unravel

HALO = "halo"


@dataclass(frozen=True)
class _Axis:
    """Rows or columns of a halo. Position p of the plane for `phase` holds input `p * stride + phase - padding`."""

    stride: int
    padding: int
    outputs: int
    offsets: tuple[int, ...]
    """Of each tap that the product loops over."""
    folded: tuple[int, ...] = (0,)
    """Offsets of the taps that the halo holds as further channels instead."""

    @property
    def phases(self) -> list[int]:
        return sorted({offset % self.stride for offset in self.offsets})

    @property
    def extent(self) -> int:
        return self.outputs + max(self.offsets) // self.stride


@dataclass(frozen=True)
class Halo:
    """A padded copy of the data, with a plane for each phase of the stride and 32 bytes of channels to a pixel.

    In it a tap is a constant distance, and 8 neighbouring outputs read consecutive memory. Rows of outputs are
    rounded up to whole fragments, and what that adds is dropped.
    """

    conv: Conv2d | Conv2dTranspose
    down: _Axis
    across: _Axis

    @staticmethod
    def of(conv: Conv2d, fold: int) -> Halo:
        """`fold` is 1 to hold the kernel's columns as channels, and 2 for its rows too."""
        axes = []
        for axis in range(2):
            taps = tuple(tap * conv.dilation[axis] for tap in range(conv.kernel[axis]))
            offsets, folded = ((0,), taps) if fold >= 2 - axis else (taps, (0,))
            axes.append(_Axis(conv.stride[axis], conv.padding[axis], conv.output[2 + axis], offsets, folded))
        return Halo(conv, *axes)

    @property
    def channels(self) -> int:
        return self.conv.group_inputs * len(self.down.folded) * len(self.across.folded)

    @property
    def _flat(self) -> bool:
        """Whether fragments may run across rows, since positions follow each other just as outputs do."""
        return self.across.extent == self.across.outputs and isinstance(self.conv, Conv2d)

    @property
    def width(self) -> int:
        """Outputs in a row."""
        return self.across.outputs if self._flat else round_up(self.across.outputs, ROWS)

    @property
    def pitch(self) -> int:
        """Positions in a row."""
        return self.across.extent if self._flat else round_up(self.across.extent, ROWS)

    @property
    def outputs(self) -> int:
        return self.down.outputs * self.width

    def tiles(self, tile: EngineTile) -> Expr:
        """In an image."""
        return opaque(ceil_div(self.outputs, tile.pixels))

    def stored(self, tile: EngineTile) -> Expr:
        """Outputs that the last stage loops over: whole tiles, where their number is open."""
        return self.tiles(tile) * tile.pixels if is_open(self.outputs) else self.outputs

    def position(self, output: Expr) -> Expr:
        """What an output's first tap reads."""
        y, x = _row_and_column(output, self.width)
        return output if self.width == self.pitch else y * self.pitch + x

    def plane(self, tile: EngineTile) -> int:
        """Positions in a plane. The last tile reads on past the data."""
        further = self.across.extent - self.across.outputs
        if is_open(self.outputs):  # Each fragment past the data may start a new row, and skip the end of the last.
            skipped = (tile.pixels // ROWS + 1) * round_up(further, ROWS)
            return round_up(self.down.extent * self.pitch + tile.pixels + skipped, ROWS)
        reach = (self.down.extent - self.down.outputs) * self.pitch + further
        return round_up(self.position(round_up(self.outputs, tile.pixels) - 1) + 1 + reach, ROWS)

    def shape(self, tile: EngineTile) -> tuple[int, ...]:
        planes, steps = len(self.down.phases) * len(self.across.phases), ceil_div(self.channels, tile.engine.depth)
        return self.conv.data[0], self.conv.groups, steps, planes, self.plane(tile), tile.engine.lanes

    def stage(self, tile: EngineTile, data: Operand) -> te.Tensor:
        """The copy."""
        conv, engine, axes = self.conv, tile.engine, (self.down, self.across)

        def element(image: Expr, group: Expr, step: Expr, plane: Expr, position: Expr, lane: Expr) -> Expr:
            phases = unravel(plane, [len(axis.phases) for axis in axes])
            y, x = (
                at * axis.stride + _listed(phase, axis.phases) - axis.padding
                for axis, at, phase in zip(axes, _row_and_column(position, self.pitch), phases, strict=True)
            )
            item = step * engine.lanes + lane
            if self.channels == conv.group_inputs:
                return group_item(conv, engine, data, image, group, item, y, x)

            def term(k: Expr) -> Expr:
                channel, *taps = unravel(k, [conv.group_inputs, *(len(axis.folded) for axis in axes)])
                down, right = (_listed(tap, axis.folded) for axis, tap in zip(axes, taps, strict=True))
                place = image, group * conv.group_inputs + channel, y + down, x + right
                return data.guarded(*place, fill=getattr(conv, "pad_value", 0), where=[k < self.channels])

            return joined([term(item * engine.per_item + part) for part in range(engine.per_item)])

        return staged(HALO, self.shape(tile), element)

    def tap(self, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        """The plane that a tap reads, and how far on."""
        planes, distances = [], []
        for axis, tap in ((self.down, row), (self.across, column)):
            planes.append(_listed(tap, [axis.phases.index(offset % axis.stride) for offset in axis.offsets]))
            distances.append(_listed(tap, [offset // axis.stride for offset in axis.offsets]))
        return planes[0] * len(self.across.phases) + planes[1], distances[0] * self.pitch + distances[1]

    def arranged(self, weight: Weights) -> Weights:
        """OIHW with the folded taps among its inputs."""
        return weight.reshape((weight.shape[0], self.channels, *self._taps)) if self._in_order else self._moved(weight)

    @property
    def _taps(self) -> tuple[int, int]:
        return len(self.down.offsets), len(self.across.offsets)

    @property
    def _in_order(self) -> bool:
        return len(self.across.folded) == 1 or self._taps[0] == 1

    def _moved(self, weight: Weights) -> Weights:
        return weight.transpose((0, 1, 3, 2)).reshape((weight.shape[0], self.channels, *self._taps))

    def product(self, tile: EngineTile) -> EngineProduct:
        """A line is consecutive positions. The loop's body is a kernel row, or `depth` steps of a narrow kernel."""
        rows, columns = self._taps
        taps = tile.depth if columns == 1 else columns if columns <= WIDEST_LINE else 1
        steps = ceil_div(self.channels, tile.engine.depth) // tile.depth
        places = self.conv.data[0], ceil_div(self.outputs, tile.pixels)
        rows = rows * columns * tile.depth // taps
        return tile.product(self.conv, places, rows=rows, steps=steps, taps=taps, read_lines=taps)

    def place(self, image: Expr, block: Expr, position: Expr, lane: Expr) -> list[Expr]:
        """Packed coordinates of an output."""
        return [image, block, *_row_and_column(position, self.width), lane]

    def define(self, tile: EngineTile, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        """The convolution as `product`."""
        (data, weight, *zero_points), product = inputs, self.product(tile)
        halo, columns = self.stage(tile, data), self._taps[1]

        def term(row: Expr, step: Expr, tap: Expr) -> tuple[Expr, Expr, Expr]:
            if columns == 1:
                return step * tile.depth + tap, row, 0
            return (step, row, tap) if product.taps > 1 else (step, *_divided(row, columns))

        def item(place: Sequence[Expr], group: Expr, row: Expr, step: Expr, tap: Expr, pixel: Expr, lane: Expr) -> Expr:
            step, *taps = term(row, step, tap)
            plane, distance = self.tap(*taps)
            return halo(place[0], group, step, plane, self.position(place[1] * tile.pixels + pixel) + distance, lane)

        def weights(_: Sequence[Expr], block_tile: Expr, step: Expr, row: Expr, tap: Expr, *rest: Expr) -> Expr:
            return weight.read(block_tile, *term(row, step, tap), *rest)

        result = product.with_tiles(self.tiles(tile)).define(item, lambda _, tap: tap, weights, *zero_points)

        def value(image: Expr, block: Expr, position: Expr, lane: Expr) -> Expr:
            return result((image, position // tile.pixels), block * BLOCK + lane, 0, position % tile.pixels)

        batch, channels, _, _ = self.conv.output
        loops = batch, ceil_div(channels, BLOCK), self.stored(tile), BLOCK
        return tiled_output(loops, channels, self.place, value, finish)


def _divided(index: Expr, size: int) -> tuple[Expr, Expr]:
    return index // size, index % size


def _row_and_column(index: Expr, width: int) -> tuple[Expr, Expr]:
    """With one division for a whole fragment, where rows are made of them."""
    if width % ROWS:
        return _divided(index, width)
    row, fragment = _divided(index // ROWS, width // ROWS)
    return row, fragment * ROWS + index % ROWS


def _listed(index: Expr, values: Sequence[int]) -> Expr:
    """`values[index]`, by arithmetic if they are evenly spaced."""
    gaps = {after - before for before, after in itertools.pairwise(values)}
    if len(gaps) > 1:
        return choose(index, [tirx.const(value, "int32") for value in values])
    return values[0] + index * sum(gaps)


def _phase_taps(conv: Conv2dTranspose, axis: int) -> list[list[tuple[int, int]]]:
    """For each phase of the output, its taps, each with how far its input is from `output // stride`."""
    stride, reach = conv.stride[axis], [conv.padding[axis] - t * conv.dilation[axis] for t in range(conv.kernel[axis])]
    return [[(t, (p + r) // stride) for t, r in enumerate(reach) if (p + r) % stride == 0] for p in range(stride)]


def phases_halo(conv: Conv2dTranspose) -> Halo:
    """The halo that all phases of a transposed convolution read."""
    axes = []
    for axis in range(2):
        shifts = [shift for taps in _phase_taps(conv, axis) for _, shift in taps]
        offsets = 0, max(shifts) - min(shifts)
        axes.append(_Axis(1, -min(shifts), ceil_div(conv.output[2 + axis], conv.stride[axis]), offsets))
    return Halo(conv, *axes)


def phases_product(conv: Conv2dTranspose, tile: EngineTile) -> EngineProduct:
    """A line is consecutive positions of one phase. Every phase loops over as many taps as the one with most."""
    places = conv.data[0], ceil_div(phases_halo(conv).outputs, tile.pixels), math.prod(conv.stride)
    rows = math.prod(max(map(len, _phase_taps(conv, axis))) for axis in range(2))
    steps = ceil_div(conv.group_inputs, tile.engine.depth) // tile.depth
    return tile.product(conv, places, rows=rows, steps=steps, taps=tile.depth, read_lines=tile.depth)


def phase_place(conv: Conv2dTranspose, image: Expr, block: Expr, phase: Expr, position: Expr, lane: Expr) -> list[Expr]:
    """Packed coordinates of an output."""
    (y, x), (down, right) = _row_and_column(position, phases_halo(conv).width), _divided(phase, conv.stride[1])
    return [image, block, y * conv.stride[0] + down, x * conv.stride[1] + right, lane]


def by_phases(conv: Conv2dTranspose, tile: EngineTile, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
    """The transposed convolution as `phases_product`. A tap that a phase lacks reads rows of zeros below the data."""
    (data, weight), halo, tables = inputs, phases_halo(conv), [_phase_taps(conv, axis) for axis in range(2)]
    most, width = [max(map(len, table)) for table in tables], halo.pitch
    empty = larger(halo.down.extent, conv.data[2] + halo.down.padding)
    rows = empty + 1 if is_open(halo.outputs) else max(empty + 1, ceil_div(halo.plane(tile), width))
    down = dataclasses.replace(halo.down, outputs=rows, offsets=(0,))
    copy = dataclasses.replace(halo, down=down).stage(tile, data)

    def tap(phase: Expr, row: Expr) -> list[Expr]:
        """Whether the phase has this tap; its kernel row and column; and its distance."""
        found = []
        for table, count, at, number in zip(
            tables, most, _divided(phase, conv.stride[1]), _divided(row, most[1]), strict=True
        ):
            entries = [(1, *taps[n]) if n < len(taps) else (0, 0, 0) for taps in table for n in range(count)]
            found.append([_listed(at * count + number, values) for values in zip(*entries, strict=True)])
        (has_row, y, below), (has_column, x, right) = found
        return [has_row * has_column, y, x, (below + halo.down.padding) * width + right + halo.across.padding]

    def item(place: Sequence[Expr], group: Expr, row: Expr, step: Expr, line: Expr, pixel: Expr, lane: Expr) -> Expr:
        image, position_tile, phase = place
        real, _, _, distance = tap(phase, row)
        fragment = halo.position(position_tile * tile.pixels + pixel // ROWS * ROWS)
        start = tirx.Select(real > 0, fragment + distance, expression(empty * width))
        return copy(image, group, step * tile.depth + line, 0, start + pixel % ROWS, lane)

    def weights(place: Sequence[Expr], block_tile: Expr, step: Expr, row: Expr, line: Expr, *rest: Expr) -> Expr:
        return weight.read(block_tile, step * tile.depth + line, *tap(place[2], row)[1:3], *rest)

    result = phases_product(conv, tile).with_tiles(halo.tiles(tile)).define(item, lambda _, line: line, weights)

    def value(image: Expr, block: Expr, phase: Expr, position: Expr, lane: Expr) -> Expr:
        return result((image, position // tile.pixels, phase), block * BLOCK + lane, 0, position % tile.pixels)

    batch, channels, _, _ = conv.output
    loops = batch, ceil_div(channels, BLOCK), math.prod(conv.stride), halo.stored(tile), BLOCK
    return tiled_output(loops, channels, lambda *index: phase_place(conv, *index), value, finish)
