"""Dense layers and batched matrix products on XMX: a row is a pixel and a column a channel."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from tvm import s_tir, te

from ...dtypes import BYTES
from ...lowering.dpas import WORDS
from ...lowering.words import word
from ...shapes.sizes import is_open
from ...shapes.symbolic import opaque
from ...target import BLOCK_2D, Family
from ...workloads import Dense, Matmul
from ..gemm.xmx import XmxConfig, XmxNest, XmxProduct, XmxTemplate, XmxTile, read_item, staged
from ..gemm.xmx_cost import STEP_BYTES
from ..matching import template
from ..operand import BLOCK, Expr, Layout, Operand, Shape, Weights, ceil_div, ravel, round_up, unravel
from ..output import OUTPUT, Finish, finished
from .simd import MatrixWorkload, matrix_of

ROWS_COPY, COLUMNS_COPY = "rows", "columns"


def matrix_product(workload: MatrixWorkload, tile: XmxTile) -> XmxProduct:
    """A line is consecutive rows of one matrix."""
    *batch, rows, _ = workload.output
    steps = ceil_div(workload.data[-1], tile.dpas.depth) // tile.depth
    grid = math.prod(batch), tile.tiles(rows)
    bits = getattr(workload, "bits", 16)
    return tile.product(workload, grid, steps=steps, taps=tile.depth, read_lines=tile.depth, bits=bits)


@dataclass(frozen=True)
class _Rows:
    """A matrix as (step, row, 16): a step of all rows, and then the next. Rows past the last reach no result."""

    shape: Shape
    padded = False

    def index(self, row: Expr, column: Expr) -> Sequence[Expr]:
        return column // BLOCK, row, column % BLOCK


def _own(operand: Operand, matrix: Expr) -> list[Expr]:
    """The leading coordinates of an operand's nth matrix."""
    return unravel(matrix, operand.shape[:-2])


def multiply(
    workload: MatrixWorkload,
    tile: XmxTile,
    copies: bool,
    data: Operand,
    weight: Callable[..., Expr],
    finish: Finish,
    zero_points: Operand | None = None,
) -> te.Tensor:
    """With `copies`, a launch first puts the data in the order of reading."""
    (*batch, height, width), lanes, product = workload.output, tile.dpas.lanes, matrix_product(workload, tile)
    rows = opaque(height)
    data = dataclasses.replace(data, limits=(*data.limits[:-2], opaque(data.limits[-2]), data.limits[-1]))

    def read(leading: Sequence[Expr], step: Expr, row: Expr, lane: Expr) -> Expr:
        return read_item(tile.dpas, data, len(data.shape) - 1, (*leading, row, step * lanes + lane))

    if (laid_out := data.laid_out) is not None:

        def copy(_matrix: Expr, *index: Expr) -> Expr:
            return read_item(tile.dpas, laid_out, 2, index)

    elif copies:
        shape = math.prod(data.shape[:-2]), product.steps * tile.depth, round_up(height, tile.pixels * tile.team), lanes
        copy = staged(ROWS_COPY, shape, lambda matrix, step, row, lane: read(_own(data, matrix), step, row, lane))

    def item(
        tile_index: Sequence[Expr], _group: Expr, _row: Expr, step: Expr, tap: Expr, row: Expr, lane: Expr
    ) -> Expr:
        leading, index = (
            matrix_of(data, workload, tile_index[0]),
            (step * tile.depth + tap, tile_index[1] * tile.pixels + row, lane),
        )
        return copy(ravel(leading, data.shape[:-2]), *index) if copies else read(leading, *index)

    def weights(tile_index: Sequence[Expr], block_tile: Expr, step: Expr, _row: Expr, tap: Expr, *rest: Expr) -> Expr:
        return weight(tile_index[0], block_tile, step * tile.depth + tap, *rest)

    result = product.with_tiles(((rows - 1) // (tile.pixels * tile.team) + 1) * tile.team).define(
        item, lambda _, tap: tap, weights, zero_points
    )

    def element(matrix: Expr, row: Expr, column: Expr) -> Expr:
        sums = [result((matrix, row // tile.pixels), column, 0, row % tile.pixels, n) for n in range(1 + product.gated)]
        return finished(sums, (*unravel(matrix, batch), row, column), finish)

    return te.compute((math.prod(batch), rows, width), element, name=OUTPUT)


def dense(workload: Dense, tile: XmxTile, copies: bool, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
    """`data @ weight.T`, with packed weights."""
    data, weight, *zero_points = inputs

    def weights(_: Expr, block_tile: Expr, step: Expr, *rest: Expr) -> Expr:
        return weight.read(block_tile, step, 0, 0, *rest)

    return multiply(workload, tile, copies, data, weights, finish, *zero_points)


def matmul(workload: Matmul, tile: XmxTile, copies: bool, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
    """`data @ weight`. A launch first pairs the second matrix's rows, as dpas takes them."""
    (data, weight), product, dpas = inputs, matrix_product(workload, tile), tile.dpas

    def pair(matrix: Expr, block_tile: Expr, step: Expr, piece: Expr, at: Expr, lane: Expr) -> Expr:
        row, column = (step * WORDS + at) * 2, (block_tile * product.slices + piece) * dpas.lanes + lane
        return word([weight.guarded(*_own(weight, matrix), row + part, column) for part in range(2)])

    shape = math.prod(weight.shape[:-2]), product.block_tiles, product.steps * tile.depth, product.slices
    copy = staged(COLUMNS_COPY, (*shape, WORDS, dpas.lanes), pair)

    def weights(matrix: Expr, *index: Expr) -> Expr:
        return copy(ravel(matrix_of(weight, workload, matrix), weight.shape[:-2]), *index)

    return multiply(workload, tile, copies, data, weights, finish)


@dataclass(frozen=True)
class MatrixConfig(XmxConfig):
    read: str = field(default="direct", metadata={"choices": ("direct", "copy")})
    """Whether the data is read where it lies, or from a copy in the order of reading."""


@dataclass(frozen=True)
class DenseConfig(MatrixConfig):
    template = "dense_dpas"


@dataclass(frozen=True)
class MatmulConfig(MatrixConfig):
    template = "matmul_dpas"


M = TypeVar("M", bound=MatrixConfig)


class XmxMatrices(XmxTemplate[Any, M]):
    takes_gates = True

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return {**super().knobs(family), "read": ("direct", "copy")}

    def stages(self, config: M) -> tuple[str, ...]:
        copies: list[str] = [ROWS_COPY] * (config.read == "copy")
        copies += [COLUMNS_COPY] * isinstance(config, MatmulConfig)
        return (*copies, "product") if copies else ()

    def layout(self, config: M) -> Hashable:
        return self.name, config.blocks, config.lanes

    def reads_stored(self, config: M) -> bool:
        return config.read == "direct"

    def most_pixels(self, workload: MatrixWorkload, config: M) -> int:
        return workload.output[-2]

    def misfit(self, workload: MatrixWorkload, config: M, family: Family) -> str | None:
        row = workload.data[-1] * np.dtype(workload.dtype).itemsize
        whole = not is_open(row) and row % STEP_BYTES == 0 and row >= 2 * STEP_BYTES
        if config.read == "direct" and not (whole and BLOCK_2D in family.features):
            return "read=direct needs 2-D block reads, and rows of a fixed number of whole steps, two or more"
        return super().misfit(workload, config, family)

    def product(self, workload: MatrixWorkload, config: M) -> XmxProduct:
        return matrix_product(workload, config.tile(workload.dtype))

    def copied(self, workload: MatrixWorkload, config: M) -> int:
        count = math.prod(workload.data) * (config.read == "copy")
        count += math.prod(workload.weight) * isinstance(workload, Matmul)
        return count * np.dtype(workload.dtype).itemsize

    def schedule(self, sch: s_tir.Schedule, workload: MatrixWorkload, config: M, family: Family) -> None:
        matrix, row, column = sch.get_loops(sch.get_sblock(OUTPUT))
        row_tile, row = sch.split(row, [None, config.pixels])
        column_block, column = sch.split(column, [None, BLOCK])
        self.schedule_tiles(sch, XmxNest([matrix], [row_tile], column_block, [row], column), workload, config, family)


@template
class XmxDense(XmxMatrices[DenseConfig]):
    """Weights are packed so that each tile streams its own from start to end."""

    config = DenseConfig
    operators = (Dense,)

    def input_layout(self, workload: Dense, config: DenseConfig) -> Layout | None:
        rows, inputs = workload.data
        if config.read != "copy" or workload.dtype in BYTES or workload.symbols or inputs % BLOCK:
            return None
        return _Rows((inputs // BLOCK, round_up(rows, config.pixels * config.team), BLOCK))

    def pack(self, workload: Dense, config: DenseConfig, slot: str, weight: Weights) -> Weights:
        return self.product(workload, config).pack(weight.reshape((*workload.weight, 1, 1)))

    def define(self, workload: Dense, config: DenseConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return dense(workload, config.tile(workload.dtype), config.read == "copy", inputs, finish)


@template
class XmxMatmul(XmxMatrices[MatmulConfig]):
    """The second matrix is packed on every run."""

    config = MatmulConfig
    operators = (Matmul,)

    def define(self, workload: Matmul, config: MatmulConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return matmul(workload, config.tile(workload.dtype), config.read == "copy", inputs, finish)
