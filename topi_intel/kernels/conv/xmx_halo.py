"""Convolutions on XMX that first copy their data, padding and all, into the order of reading."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvm import te, tirx

from ...dtypes import BYTES
from ...lowering.dpas import ROWS
from ...shapes.sizes import is_open
from ...shapes.symbolic import opaque
from ...target import Family
from ...workloads import Conv2d, Conv2dTranspose
from ..gemm.xmx import XmxConfig, XmxProduct, XmxTile, joined, read_item, staged
from ..gemm.xmx_cost import STEP_BYTES
from ..matching import template
from ..operand import BLOCK, Expr, Layout, Operand, Shape, Weights, ceil_div, choose, round_up, unravel
from ..output import Finish, tiled_output
from .match import is_first_layer
from .xmx import WIDEST_LINE, XmxConvolution, group_item

HALO = "halo"


@dataclass(frozen=True)
class HaloAxis:
    """Rows or columns of a halo. Position p of the plane for `phase` holds input `p * stride + phase - padding`."""

    stride: int
    padding: int
    outputs: int
    offsets: tuple[int, ...]
    """Of each tap that the product loops over."""
    im2col: tuple[int, ...] = (0,)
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
    down: HaloAxis
    across: HaloAxis

    @staticmethod
    def of(conv: Conv2d, fold: int) -> Halo:
        """`fold` is 1 to hold the kernel's columns as channels, and 2 for its rows too."""
        axes = []
        for axis in range(2):
            taps = tuple(tap * conv.dilation[axis] for tap in range(conv.kernel[axis]))
            offsets, im2col = ((0,), taps) if fold >= 2 - axis else (taps, (0,))
            axes.append(HaloAxis(conv.stride[axis], conv.padding[axis], conv.output[2 + axis], offsets, im2col))
        return Halo(conv, *axes)

    @property
    def channels(self) -> int:
        return self.conv.group_inputs * len(self.down.im2col) * len(self.across.im2col)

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

    def tiles(self, tile: XmxTile) -> Expr:
        """In an image. TVM must see that they fill whole teams, or it would put a condition on each `dpas`."""
        return opaque(tile.tiles(self.outputs) // tile.team) * tile.team

    def stored(self, tile: XmxTile) -> Expr:
        """Outputs that the last stage loops over: whole tiles, where their number is open."""
        return self.tiles(tile) * tile.pixels if is_open(self.outputs) else self.outputs

    def position(self, output: Expr) -> Expr:
        """What an output's first tap reads."""
        y, x = row_and_column(output, self.width)
        return output if self.width == self.pitch else y * self.pitch + x

    def plane(self, tile: XmxTile) -> int:
        """Positions in a plane. The last team of tiles reads on past the data."""
        further = self.across.extent - self.across.outputs
        if is_open(self.outputs):  # Each fragment past the data may start a new row, and skip the end of the last.
            overhang = tile.pixels * tile.team
            skipped = (overhang // ROWS + 1) * round_up(further, ROWS)
            return round_up(self.down.extent * self.pitch + overhang + skipped, ROWS)
        reach = (self.down.extent - self.down.outputs) * self.pitch + further
        return round_up(self.position(tile.tiles(self.outputs) * tile.pixels - 1) + 1 + reach, ROWS)

    def shape(self, tile: XmxTile) -> tuple[int, ...]:
        planes, steps = len(self.down.phases) * len(self.across.phases), ceil_div(self.channels, tile.dpas.depth)
        return self.conv.data[0], self.conv.groups, steps, planes, self.plane(tile), tile.dpas.lanes

    def stage(self, tile: XmxTile, data: Operand) -> Callable[..., Expr]:
        """The copy, unless the data has come in its layout."""
        conv, dpas, axes = self.conv, tile.dpas, (self.down, self.across)
        if (laid_out := data.laid_out) is not None:
            return lambda image, _group, *index: read_item(dpas, laid_out, 4, (image, *index))

        def element(image: Expr, group: Expr, step: Expr, plane: Expr, position: Expr, lane: Expr) -> Expr:
            phases = unravel(plane, [len(axis.phases) for axis in axes])
            y, x = (
                at * axis.stride + listed(phase, axis.phases) - axis.padding
                for axis, at, phase in zip(axes, row_and_column(position, self.pitch), phases, strict=True)
            )
            item = step * dpas.lanes + lane
            if self.channels == conv.group_inputs:
                return group_item(conv, dpas, data, image, group, item, y, x)

            def term(k: Expr) -> Expr:
                channel, *taps = unravel(k, [conv.group_inputs, *(len(axis.im2col) for axis in axes)])
                down, right = (listed(tap, axis.im2col) for axis, tap in zip(axes, taps, strict=True))
                at = image, group * conv.group_inputs + channel, y + down, x + right
                return data.guarded(*at, fill=getattr(conv, "pad_value", 0), where=[k < self.channels])

            return joined([term(item * dpas.per_item + part) for part in range(dpas.per_item)])

        return staged(HALO, self.shape(tile), element)

    def tap(self, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        """The plane that a tap reads, and how far on."""
        planes, distances = [], []
        for axis, tap in ((self.down, row), (self.across, column)):
            planes.append(listed(tap, [axis.phases.index(offset % axis.stride) for offset in axis.offsets]))
            distances.append(listed(tap, [offset // axis.stride for offset in axis.offsets]))
        return planes[0] * len(self.across.phases) + planes[1], distances[0] * self.pitch + distances[1]

    def arranged(self, weight: Weights) -> Weights:
        """OIHW with the im2col taps among its inputs."""
        return weight.reshape((weight.shape[0], self.channels, *self._taps)) if self._in_order else self._moved(weight)

    @property
    def _taps(self) -> tuple[int, int]:
        return len(self.down.offsets), len(self.across.offsets)

    @property
    def _in_order(self) -> bool:
        return len(self.across.im2col) == 1 or self._taps[0] == 1

    def _moved(self, weight: Weights) -> Weights:
        return weight.transpose((0, 1, 3, 2)).reshape((weight.shape[0], self.channels, *self._taps))

    def product(self, tile: XmxTile) -> XmxProduct:
        """A line is consecutive positions. The loop's body is a kernel row, or `depth` steps if that has one tap."""
        rows, columns = self._taps
        taps = tile.depth if columns == 1 else columns if columns <= WIDEST_LINE else 1
        steps = ceil_div(self.channels, tile.dpas.depth) // tile.depth
        grid = self.conv.data[0], tile.tiles(self.outputs)
        rows = rows * columns * tile.depth // taps
        return tile.product(self.conv, grid, rows=rows, steps=steps, taps=taps, read_lines=taps)

    def coordinates(self, image: Expr, block: Expr, position: Expr, lane: Expr) -> list[Expr]:
        """Packed coordinates of an output."""
        return [image, block, *row_and_column(position, self.width), lane]

    def define(self, tile: XmxTile, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        """The convolution as `product`."""
        (data, weight, *zero_points), product = inputs, self.product(tile)
        halo, columns = self.stage(tile, data), self._taps[1]

        def term(row: Expr, step: Expr, tap: Expr) -> tuple[Expr, Expr, Expr]:
            if columns == 1:
                return step * tile.depth + tap, row, 0
            return (step, row, tap) if product.taps > 1 else (step, *divided(row, columns))

        def item(
            tile_index: Sequence[Expr], group: Expr, row: Expr, step: Expr, tap: Expr, pixel: Expr, lane: Expr
        ) -> Expr:
            step, *taps = term(row, step, tap)
            plane, distance = self.tap(*taps)
            return halo(
                tile_index[0], group, step, plane, self.position(tile_index[1] * tile.pixels + pixel) + distance, lane
            )

        def weights(_: Sequence[Expr], block_tile: Expr, step: Expr, row: Expr, tap: Expr, *rest: Expr) -> Expr:
            return weight.read(block_tile, *term(row, step, tap), *rest)

        result = product.with_tiles(self.tiles(tile)).define(item, lambda _, tap: tap, weights, *zero_points)

        def value(image: Expr, block: Expr, position: Expr, lane: Expr) -> Expr:
            return result((image, position // tile.pixels), block * BLOCK + lane, 0, position % tile.pixels)

        batch, channels, _, _ = self.conv.output
        loops = batch, ceil_div(channels, BLOCK), self.stored(tile), BLOCK
        return tiled_output(loops, channels, self.coordinates, value, finish)


@dataclass(frozen=True)
class _Padded:
    """A halo that holds every element of the data once, as (image, step, plane, position, 16)."""

    shape: Shape
    strides: Shape
    padding: Shape
    pitch: int
    padded = True

    def index(self, image: Expr, channel: Expr, y: Expr, x: Expr) -> Sequence[Expr]:
        (y, down), (x, right) = (
            divided(at + pad, n) for at, pad, n in zip((y, x), self.padding, self.strides, strict=True)
        )
        return image, channel // BLOCK, down * self.strides[1] + right, y * self.pitch + x, channel % BLOCK


def divided(index: Expr, size: int) -> tuple[Expr, Expr]:
    return index // size, index % size


def row_and_column(index: Expr, width: int) -> tuple[Expr, Expr]:
    """With one division for a whole fragment, where rows are made of them."""
    if width % ROWS:
        return divided(index, width)
    row, fragment = divided(index // ROWS, width // ROWS)
    return row, fragment * ROWS + index % ROWS


def listed(index: Expr, values: Sequence[int]) -> Expr:
    """`values[index]`, by arithmetic if they are evenly spaced."""
    gaps = {after - before for before, after in itertools.pairwise(values)}
    if len(gaps) > 1:
        return choose(index, [tirx.const(value, "int32") for value in values])
    return values[0] + index * sum(gaps)


@dataclass(frozen=True)
class HaloConfig(XmxConfig):
    template = "conv2d_dpas_halo"
    fold: int = field(default=0, metadata={"choices": (0, 1, 2), "least": 0})
    """For few input channels: 1 counts the kernel's columns among them, and 2 its rows too."""


@template
class Haloed(XmxConvolution[HaloConfig]):
    """Any convolution, from a padded copy of its data."""

    config = HaloConfig

    def stages(self, config: HaloConfig) -> tuple[str, ...]:
        return HALO, "product"

    def reads_packed(self, workload: Conv2d) -> bool:
        return not is_first_layer(workload)

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return {**super().knobs(family), "fold": (0, 1, 2)}

    def most_pixels(self, workload: Conv2d, config: HaloConfig) -> int:
        return Halo.of(workload, config.fold).outputs

    def fit(self, workload: Conv2d, config: HaloConfig) -> HaloConfig:
        # im2col only fills steps that the channels leave partly empty.
        fold = config.fold if workload.group_inputs < config.tile(workload.dtype).dpas.depth else 0
        halo = Halo.of(workload, fold)
        fold = next(less for less in range(3) if Halo.of(workload, less) == halo)
        depth = config.depth if len(halo.across.offsets) == 1 else 1
        return super().fit(workload, dataclasses.replace(config, fold=fold, depth=depth))

    def product(self, workload: Conv2d, config: HaloConfig) -> XmxProduct:
        return Halo.of(workload, config.fold).product(config.tile(workload.dtype))

    def input_layout(self, workload: Conv2d, config: HaloConfig) -> Layout | None:
        if (
            config.fold
            or workload.groups > 1
            or workload.dtype in BYTES
            or workload.symbols
            or is_first_layer(workload)
        ):
            return None
        halo = Halo.of(workload, 0)
        batch, _, steps, planes, positions, _ = halo.shape(config.tile(workload.dtype))
        y, x = (
            (size - 1 + axis.padding) // axis.stride
            for size, axis in zip(workload.data[2:], (halo.down, halo.across), strict=True)
        )
        whole = planes == math.prod(workload.stride) and x < halo.pitch and y * halo.pitch + x < positions
        shape = batch, steps, planes, positions, BLOCK
        return _Padded(shape, workload.stride, workload.padding[:2], halo.pitch) if whole else None

    def copied(self, workload: Conv2d, config: HaloConfig) -> int:
        return math.prod(Halo.of(workload, config.fold).shape(config.tile(workload.dtype))[:-1]) * STEP_BYTES

    def pack(self, workload: Conv2d, config: HaloConfig, slot: str, weight: Weights) -> Weights:
        return super().pack(workload, config, slot, Halo.of(workload, config.fold).arranged(weight))

    def define(self, workload: Conv2d, config: HaloConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return Halo.of(workload, config.fold).define(config.tile(workload.dtype), inputs, finish)

    def stored_at(self, workload: Conv2d, config: HaloConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return Halo.of(workload, config.fold).coordinates(*index)
