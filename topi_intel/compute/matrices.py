"""Dense layers and batched matrix products, as tiled products: a row is a pixel and a column a channel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tvm import te

from ..workloads import Dense, Matmul, NarrowDense
from .layout import OUTPUT, Finish
from .operand import BLOCK, Expr, Operand, ceil_div, unravel
from .product import Product, Span, Tile, block_depth
from .words import Dot, as_words, per_word

Matrices = Dense | Matmul | NarrowDense


def matrix_product(workload: Matrices, tile: Tile) -> Product:
    """A tile is consecutive rows of one matrix. A line holds 16 inputs of each."""
    *batch, rows, columns = workload.output
    steps, depth = block_depth(ceil_div(workload.data[-1], per_word(workload.dtype)))
    places = (math.prod(batch), Span(rows, tile.pixels).count)
    return Product(tile, places, columns, steps, 1, 1, depth, (tile.pixels - 1) * BLOCK + depth, dot=Dot.of(workload))


def matrix_of(operand: Operand, workload: Matrices, matrix: Expr) -> list[Expr]:
    """An operand's leading coordinates for one matrix of the result, under broadcasting."""
    pairs = zip(operand.shape[-3::-1], unravel(matrix, workload.output[:-2])[::-1], strict=False)
    return [index if extent != 1 else 0 for extent, index in pairs][::-1]


def multiply(
    workload: Matrices,
    tile: Tile,
    data: Operand,
    weight: Callable[..., Expr],
    finish: Finish,
    zero_points: Operand | None = None,
) -> te.Tensor:
    *batch, height, width = workload.output
    rows = Span(height, tile.pixels)

    def line(place: Sequence[Expr], _group: Expr, step: Expr, _row: Expr, position: Expr) -> Expr:
        matrix, row_tile = place
        index = *matrix_of(data, workload, matrix), rows.at(row_tile, position // BLOCK)
        return data.guarded(*index, step * BLOCK + position % BLOCK, inside=range(len(index) * bool(workload.symbols)))

    result = matrix_product(workload, tile).define(line, lambda row, _, k: row * BLOCK + k, weight, zero_points)

    def element(matrix: Expr, row: Expr, column: Expr) -> Expr:
        value = rows.find(row, lambda index, offset: result((matrix, index), column // BLOCK, offset, column % BLOCK))
        return finish(value, (*unravel(matrix, batch), row, column))

    return te.compute((math.prod(batch), height, width), element, name=OUTPUT)


def dense(
    workload: Dense, tile: Tile, data: Operand, weight: te.Tensor, finish: Finish, zero_points: Operand | None = None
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


def matmul(workload: Matmul, tile: Tile, data: Operand, weight: Operand, finish: Finish) -> te.Tensor:
    """`data @ weight`, both read in place."""

    def weights(place: Sequence[Expr], block_tile: Expr, step: Expr, *index: Expr) -> Expr:
        _, _, k, block, lane = index
        column = (block_tile * tile.blocks + block) * BLOCK + lane
        return weight.guarded(*matrix_of(weight, workload, place[0]), step * BLOCK + k, column)

    return multiply(workload, tile, data, weights, finish)
