"""Transposed convolution on XMX, a phase of the stride at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te, tirx

from ...lowering.dpas import ROWS
from ...shapes.sizes import is_open, larger
from ...shapes.symbolic import expression
from ...workloads import Conv2dTranspose
from ..gemm.xmx import XmxConfig, XmxProduct, XmxTile
from ..gemm.xmx_cost import STEP_BYTES
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Weights, ceil_div
from ..output import Finish, tiled_output
from .phases import phase_taps
from .transposed import as_oihw
from .xmx import XmxConvolution
from .xmx_halo import HALO, Halo, HaloAxis, divided, listed, row_and_column


def phases_halo(conv: Conv2dTranspose) -> Halo:
    """The halo that all phases of a transposed convolution read."""
    axes = []
    for axis in range(2):
        shifts = [shift for taps in phase_taps(conv, axis) for _, shift in taps]
        offsets = 0, max(shifts) - min(shifts)
        axes.append(HaloAxis(1, -min(shifts), ceil_div(conv.output[2 + axis], conv.stride[axis]), offsets))
    return Halo(conv, *axes)


def phases_product(conv: Conv2dTranspose, tile: XmxTile) -> XmxProduct:
    """A line is consecutive positions of one phase. Every phase loops over as many taps as the one with most."""
    grid = conv.data[0], tile.tiles(phases_halo(conv).outputs), math.prod(conv.stride)
    rows = math.prod(max(map(len, phase_taps(conv, axis))) for axis in range(2))
    steps = ceil_div(conv.group_inputs, tile.dpas.depth) // tile.depth
    return tile.product(conv, grid, rows=rows, steps=steps, taps=tile.depth, read_lines=tile.depth)


def phase_coordinates(
    conv: Conv2dTranspose, image: Expr, block: Expr, phase: Expr, position: Expr, lane: Expr
) -> list[Expr]:
    """Packed coordinates of an output."""
    (y, x), (down, right) = row_and_column(position, phases_halo(conv).width), divided(phase, conv.stride[1])
    return [image, block, y * conv.stride[0] + down, x * conv.stride[1] + right, lane]


def by_phases(conv: Conv2dTranspose, tile: XmxTile, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
    """The transposed convolution as `phases_product`. A tap that a phase lacks reads rows of zeros below the data."""
    (data, weight), halo, tables = inputs, phases_halo(conv), [phase_taps(conv, axis) for axis in range(2)]
    most, width = [max(map(len, table)) for table in tables], halo.pitch
    empty = larger(halo.down.extent, conv.data[2] + halo.down.padding)
    rows = empty + 1 if is_open(halo.outputs) else max(empty + 1, ceil_div(halo.plane(tile), width))
    down = dataclasses.replace(halo.down, outputs=rows, offsets=(0,))
    copy = dataclasses.replace(halo, down=down).stage(tile, data)

    def tap(phase: Expr, row: Expr) -> list[Expr]:
        """Whether the phase has this tap; its kernel row and column; and its distance."""
        found = []
        for table, count, at, number in zip(
            tables, most, divided(phase, conv.stride[1]), divided(row, most[1]), strict=True
        ):
            entries = [(1, *taps[n]) if n < len(taps) else (0, 0, 0) for taps in table for n in range(count)]
            found.append([listed(at * count + number, values) for values in zip(*entries, strict=True)])
        (has_row, y, below), (has_column, x, right) = found
        return [has_row * has_column, y, x, (below + halo.down.padding) * width + right + halo.across.padding]

    def item(
        tile_index: Sequence[Expr], group: Expr, row: Expr, step: Expr, line: Expr, pixel: Expr, lane: Expr
    ) -> Expr:
        image, position_tile, phase = tile_index
        real, _, _, distance = tap(phase, row)
        fragment = halo.position(position_tile * tile.pixels + pixel // ROWS * ROWS)
        start = tirx.Select(real > 0, fragment + distance, expression(empty * width))
        return copy(image, group, step * tile.depth + line, 0, start + pixel % ROWS, lane)

    def weights(tile_index: Sequence[Expr], block_tile: Expr, step: Expr, row: Expr, line: Expr, *rest: Expr) -> Expr:
        return weight.read(block_tile, step * tile.depth + line, *tap(tile_index[2], row)[1:3], *rest)

    result = phases_product(conv, tile).with_tiles(halo.tiles(tile)).define(item, lambda _, line: line, weights)

    def value(image: Expr, block: Expr, phase: Expr, position: Expr, lane: Expr) -> Expr:
        return result((image, position // tile.pixels, phase), block * BLOCK + lane, 0, position % tile.pixels)

    batch, channels, _, _ = conv.output
    loops = batch, ceil_div(channels, BLOCK), math.prod(conv.stride), halo.stored(tile), BLOCK
    return tiled_output(loops, channels, lambda *index: phase_coordinates(conv, *index), value, finish)


@dataclass(frozen=True)
class PhasesConfig(XmxConfig):
    template = "conv2d_dpas_phases"


@template
class Phases(XmxConvolution[PhasesConfig]):
    """A transposed convolution, a phase of the stride at a time, from a padded copy of its data."""

    config = PhasesConfig
    operators = (Conv2dTranspose,)

    def stages(self, config: PhasesConfig) -> tuple[str, ...]:
        return HALO, "product"

    def most_pixels(self, workload: Conv2dTranspose, config: PhasesConfig) -> int:
        return phases_halo(workload).outputs

    def product(self, workload: Conv2dTranspose, config: PhasesConfig) -> XmxProduct:
        return phases_product(workload, config.tile(workload.dtype))

    def copied(self, workload: Conv2dTranspose, config: PhasesConfig) -> int:
        return math.prod(phases_halo(workload).shape(config.tile(workload.dtype))[:-1]) * STEP_BYTES

    def pack(self, workload: Conv2dTranspose, config: PhasesConfig, slot: str, weight: Weights) -> Weights:
        return super().pack(workload, config, slot, as_oihw(workload, weight))

    def define(
        self, workload: Conv2dTranspose, config: PhasesConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return by_phases(workload, config.tile(workload.dtype), inputs, finish)

    def stored_at(self, workload: Conv2dTranspose, config: PhasesConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return phase_coordinates(workload, *index)
