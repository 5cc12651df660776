"""Dense layers and batched matrix products on the matrix engines: a row is a pixel and a column a channel."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

from tvm import te

from ..lowering.engines import WORDS
from ..lowering.words import word
from ..symbolic import opaque
from ..workloads import Dense, Matmul
from .engines import EngineProduct, EngineTile, read_item, staged
from .layout import OUTPUT, Finish
from .matrices import matrix_of
from .operand import Expr, Operand, ceil_div, ravel, round_up, unravel

ROWS_COPY, COLUMNS_COPY = "rows", "columns"


def matrix_product(workload: Dense | Matmul, tile: EngineTile) -> EngineProduct:
    """A line is consecutive rows of one matrix."""
    *batch, rows, _ = workload.output
    steps = ceil_div(workload.data[-1], tile.engine.depth) // tile.depth
    places = math.prod(batch), ceil_div(rows, tile.pixels)
    return tile.product(workload, places, rows=1, steps=steps, taps=tile.depth, read_lines=tile.depth)


def _own(operand: Operand, matrix: Expr) -> list[Expr]:
    """The leading coordinates of an operand's nth matrix."""
    return unravel(matrix, operand.shape[:-2])


def _multiply(
    workload: Dense | Matmul,
    tile: EngineTile,
    copies: bool,
    data: Operand,
    weight: Callable[..., Expr],
    finish: Finish,
    zero_points: Operand | None = None,
) -> te.Tensor:
    """With `copies`, a launch first puts the data in the order of reading."""
    (*batch, height, width), lanes, product = workload.output, tile.engine.lanes, matrix_product(workload, tile)
    rows = opaque(height)
    data = dataclasses.replace(data, limits=(*data.limits[:-2], opaque(data.limits[-2]), data.limits[-1]))

    def read(leading: Sequence[Expr], step: Expr, row: Expr, lane: Expr) -> Expr:
        return read_item(tile.engine, data, len(data.shape) - 1, (*leading, row, step * lanes + lane))

    if copies:
        shape = math.prod(data.shape[:-2]), product.steps * tile.depth, round_up(height, tile.pixels), lanes
        copy = staged(ROWS_COPY, shape, lambda matrix, step, row, lane: read(_own(data, matrix), step, row, lane))

    def item(place: Sequence[Expr], _group: Expr, _row: Expr, step: Expr, tap: Expr, row: Expr, lane: Expr) -> Expr:
        leading, index = (
            matrix_of(data, workload, place[0]),
            (step * tile.depth + tap, place[1] * tile.pixels + row, lane),
        )
        return copy(ravel(leading, data.shape[:-2]), *index) if copies else read(leading, *index)

    def weights(place: Sequence[Expr], block_tile: Expr, step: Expr, _row: Expr, tap: Expr, *rest: Expr) -> Expr:
        return weight(place[0], block_tile, step * tile.depth + tap, *rest)

    result = product.with_tiles((rows - 1) // tile.pixels + 1).define(item, lambda _, tap: tap, weights, zero_points)

    def element(matrix: Expr, row: Expr, column: Expr) -> Expr:
        value = result((matrix, row // tile.pixels), column, 0, row % tile.pixels)
        return finish(value, (*unravel(matrix, batch), row, column))

    return te.compute((math.prod(batch), rows, width), element, name=OUTPUT)


def dense(workload: Dense, tile: EngineTile, copies: bool, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
    """`data @ weight.T`, with packed weights."""
    data, weight, *zero_points = inputs

    def weights(_: Expr, block_tile: Expr, step: Expr, *rest: Expr) -> Expr:
        return weight.read(block_tile, step, 0, 0, *rest)

    return _multiply(workload, tile, copies, data, weights, finish, *zero_points)


def matmul(workload: Matmul, tile: EngineTile, copies: bool, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
    """`data @ weight`. A launch first pairs the second matrix's rows, as the engines take them."""
    (data, weight), product, engine = inputs, matrix_product(workload, tile), tile.engine

    def pair(matrix: Expr, block_tile: Expr, step: Expr, piece: Expr, at: Expr, lane: Expr) -> Expr:
        row, column = (step * WORDS + at) * 2, (block_tile * product.slices + piece) * engine.lanes + lane
        return word([weight.guarded(*_own(weight, matrix), row + part, column) for part in range(2)])

    shape = math.prod(weight.shape[:-2]), product.block_tiles, product.steps * tile.depth, product.slices
    copy = staged(COLUMNS_COPY, (*shape, WORDS, engine.lanes), pair)

    def weights(matrix: Expr, *index: Expr) -> Expr:
        return copy(ravel(matrix_of(weight, workload, matrix), weight.shape[:-2]), *index)

    return _multiply(workload, tile, copies, data, weights, finish)
