"""Dense layers and batched matrix products, as tiled products: a row is a pixel and a column a channel."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tvm import s_tir, te

from ...shapes.sizes import below, is_open
from ...target import Family
from ...workloads import BYTES, Dense, Matmul, NarrowDense
from ..gemm.simd import Nest, SimdProduct, SimdTile, T, TileConfig, Tiled
from ..gemm.tiling import Span, block_depth
from ..gemm.weights import as_words, pack_weights, per_word, weight_words
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Weights, ceil_div, unravel
from ..output import OUTPUT, Finish, finished

MatrixWorkload = Dense | Matmul | NarrowDense


def matrix_product(workload: MatrixWorkload, tile: SimdTile) -> SimdProduct:
    """A tile is consecutive rows of one matrix. A line holds 16 inputs of each."""
    *batch, rows, _ = workload.output
    steps, depth = block_depth(ceil_div(workload.data[-1], per_word(workload.dtype)))
    grid = (math.prod(batch), Span(rows, tile.pixels).count)
    # Other weights come too slowly from memory for one chain of additions to hold a small tile up.
    by_steps = (
        isinstance(workload, NarrowDense)
        and steps > tile.split
        and (tile.pixels == 1 or tile.pixels * tile.blocks == 2)
    )
    line = (tile.pixels - 1) * BLOCK + depth
    return tile.product(workload, grid, steps=steps, depth=depth, line=line, by_steps=by_steps)


def matrix_of(operand: Operand, workload: MatrixWorkload, matrix: Expr) -> list[Expr]:
    """An operand's leading coordinates for one matrix of the result, under broadcasting."""
    pairs = zip(operand.shape[-3::-1], unravel(matrix, workload.output[:-2])[::-1], strict=False)
    return [index if extent != 1 else 0 for extent, index in pairs][::-1]


def multiply(
    workload: MatrixWorkload,
    tile: SimdTile,
    data: Operand,
    weight: Callable[..., Expr],
    finish: Finish,
    zero_points: Operand | None = None,
    factor: Callable[..., Expr] | None = None,
) -> te.Tensor:
    *batch, height, width = workload.output
    rows = Span(height, tile.pixels)

    def line(tile_index: Sequence[Expr], _group: Expr, step: Expr, _row: Expr, position: Expr) -> Expr:
        matrix, row_tile = tile_index
        index = *matrix_of(data, workload, matrix), rows.at(row_tile, position // BLOCK)
        return data.guarded(*index, step * BLOCK + position % BLOCK, inside=range(len(index) * bool(workload.symbols)))

    product = matrix_product(workload, tile)
    result = product.define(line, lambda row, _, k: row * BLOCK + k, weight, zero_points, factor)

    def element(matrix: Expr, row: Expr, column: Expr) -> Expr:
        def total(second: int) -> Expr:
            return rows.find(
                row, lambda at, offset: result((matrix, at), column // BLOCK, offset, column % BLOCK, second)
            )

        return finished([*map(total, range(1 + product.gated))], (*unravel(matrix, batch), row, column), finish)

    return te.compute((math.prod(batch), height, width), element, name=OUTPUT)


def dense(
    workload: Dense,
    tile: SimdTile,
    data: Operand,
    weight: te.Tensor,
    finish: Finish,
    zero_points: Operand | None = None,
) -> te.Tensor:
    """`data @ weight.T`, with packed weights."""
    return multiply(workload, tile, as_words(data), lambda _, *index: weight(*index), finish, zero_points)


def unpacked_weights(workload: Dense, packed: Operand) -> Operand:
    """Packed float weights, read as (outputs, inputs)."""
    *_, depth, blocks, _ = packed.shape

    def read(output: Expr, k: Expr) -> Expr:
        block = output // BLOCK
        return packed.read(block // blocks, k // depth, 0, 0, k % depth, block % blocks, output % BLOCK)

    return Operand(workload.weight, packed.dtype, read, workload.weight)


def matmul(workload: Matmul, tile: SimdTile, data: Operand, weight: Operand, finish: Finish) -> te.Tensor:
    """`data @ weight`, both read in place."""

    def weights(tile_index: Sequence[Expr], block_tile: Expr, step: Expr, *index: Expr) -> Expr:
        _, _, k, block, lane = index
        column = (block_tile * tile.blocks + block) * BLOCK + lane
        return weight.guarded(*matrix_of(weight, workload, tile_index[0]), step * BLOCK + k, column)

    return multiply(workload, tile, data, weights, finish)


M = TypeVar("M", Dense, Matmul, NarrowDense)


@dataclass(frozen=True)
class DenseConfig(TileConfig):
    template = "dense"


@dataclass(frozen=True)
class MatmulConfig(TileConfig):
    template = "matmul"


class Matrices(Tiled[M, T]):
    """Base of the templates in which a row is a pixel, and a column a channel."""

    packed = False
    takes_gates = True

    def most_pixels(self, workload: M, config: T) -> int:
        return workload.output[-2]

    def guarded(self, workload: M) -> bool:
        step = BLOCK * per_word(workload.dtype)
        return not below(workload.data[-1], step + 1) and workload.data[-1] % step != 0

    def layout(self, config: T) -> Hashable:
        return self.name, config.blocks

    def clamps(self, workload: M, config: T) -> bool:
        return is_open(workload.output[-2])

    def product(self, workload: M, config: T) -> SimdProduct:
        return matrix_product(workload, config.tile)

    def schedule(self, sch: s_tir.Schedule, workload: M, config: T, family: Family) -> None:
        matrix, row, column = sch.get_loops(sch.get_sblock(OUTPUT))
        row_tile, row = sch.split(row, [None, config.pixels])
        column_block, lane = sch.split(column, [None, BLOCK])
        self.schedule_tiles(sch, Nest([row_tile], column_block, row, lane, [matrix]), workload, config, family)


@template
class DenseTemplate(Matrices[Dense, DenseConfig]):
    """Weights are packed so that each tile streams its own from start to end."""

    config = DenseConfig
    operators = (Dense,)
    streams = 4  # A core's prefetcher keeps only so many reads in flight for each page.

    def pack(self, workload: Dense, config: DenseConfig, slot: str, weight: Weights) -> Weights:
        return pack_weights(*weight_words(workload, weight.reshape((*workload.weight, 1, 1)), config.blocks))

    def unpacked(self, workload: Dense, config: DenseConfig, slot: str, packed: Operand) -> Operand | None:
        return None if workload.dtype in BYTES else unpacked_weights(workload, packed)

    def define(self, workload: Dense, config: DenseConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return dense(workload, config.tile, inputs[0], inputs[1].read, finish, *inputs[2:])


@template
class MatmulTemplate(Matrices[Matmul, MatmulConfig]):
    """A row of the second matrix is already 16 lanes side by side, so it needs no packing."""

    config = MatmulConfig
    operators = (Matmul,)

    def define(self, workload: Matmul, config: MatmulConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return matmul(workload, config.tile, inputs[0], inputs[1], finish)
