"""Winograd's F(m×m, 3×3): transform patches of the input, multiply a matrix for each position, transform back.

A patch of (m + 2)² inputs gives m² outputs for (m + 2)² multiplications a pair of channels, where the direct sum
takes 9 m². The transforms come from evaluating polynomials at 0, at pairs ±p and at infinity (Toom-Cook).
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from ..workloads import Conv2d
from .convolution import read_input
from .layout import Finish, tiled_output
from .operand import BLOCK, Expr, Operand, Weights, ceil_div, choose, round_up, unravel
from .product import Product, Tile, block_depth, pack_weights

# Points whose magnitudes straddle 1 keep the transforms well scaled: these give F(4×4) a quarter of the rounding
# error of the usual ±1, ±2, and are exact in binary.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


@dataclass(frozen=True)
class Transforms:
    """outputs = back @ ((weights @ g) * (data @ d)), in one dimension."""

    data: np.ndarray
    weights: np.ndarray
    back: np.ndarray


@functools.cache
def transforms(size: int) -> Transforms:
    """The matrices of F(size, 3)."""
    points = np.array(POINTS[size], float)
    others = [np.delete(points, index) for index in range(len(points))]

    def evaluation(degree: int) -> np.ndarray:
        return np.vstack([np.vander(points, degree, increasing=True), np.eye(degree)[-1]])

    data = np.array([*(np.append(np.poly(roots)[::-1], 0) for roots in others), np.poly(points)[::-1]])
    scales = [*(np.prod(point - roots) for point, roots in zip(points, others, strict=True)), 1]
    return Transforms(data, evaluation(3) / np.array(scales)[:, None], evaluation(size).T)


def _combine(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
    """A dot product without its zeros and ones, with the ones first so that the rest become multiply-adds."""
    terms = sorted(((c, v) for c, v in zip(coefficients, values, strict=True) if c), key=lambda term: term[0] != 1)
    return functools.reduce(operator.add, (v if c == 1 else v * tirx.const(float(c), v.ty.dtype) for c, v in terms))


def _forward(size: int, position: Expr, values: Sequence[Expr]) -> Expr:
    """One row of the data transform. The rows of ±p share their even and their odd terms."""
    matrix = transforms(size).data
    rows = [_combine(matrix[0], values)]
    for row in matrix[1:-1:2]:
        even, odd = _combine(row[0::2], values[0::2]), _combine(row[1::2], values[1::2])
        rows += [even + odd, even - odd]
    return choose(position, [*rows, _combine(matrix[-1], values)])


def _backward(size: int, position: Expr, values: Sequence[Expr]) -> Expr:
    """One row of the output transform. Even rows need only the sums over ±p, and odd rows the differences."""
    rows = []
    for power, row in enumerate(transforms(size).back):
        pairs = [a - b if power % 2 else a + b for a, b in zip(values[1:-1:2], values[2:-1:2], strict=True)]
        rows.append(_combine([row[0], *row[1:-1:2], row[-1]], [values[0], *pairs, values[-1]]))
    return choose(position, rows)


def patch_grid(conv: Conv2d, size: int) -> tuple[int, int, int]:
    """Images, rows and columns of patches."""
    batch, _, height, width = conv.output
    return batch, ceil_div(height, size), ceil_div(width, size)


def winograd_product(conv: Conv2d, size: int, tile: Tile) -> Product:
    """For each position in the patch, a tile is consecutive patches, across rows and images."""
    steps, depth = block_depth(conv.data[1])
    places = ((size + 2) ** 2, ceil_div(math.prod(patch_grid(conv, size)), tile.pixels))
    return Product(tile, places, conv.output[1], steps, 1, 1, depth, (tile.pixels - 1) * BLOCK + depth)


_PIECE = 512
"""Filters that are transformed together: few enough for the cache, and for BLAS to start no threads."""


def transform_weights(weight: Weights, size: int, blocks: int) -> Weights:
    """OIHW as (position, block tile, step, k, block, lane)."""
    matrix, span = transforms(size).weights, size + 2
    packed: Any = pack_weights(weight, blocks).transpose((2, 3, 0, 1, 4, 5, 6))
    shape = (span * span, *packed.shape[2:])
    both = np.kron(matrix, matrix)
    if isinstance(weight, np.ndarray):
        taps = packed.reshape(9, -1)
        result = np.empty((len(both), taps.shape[1]), weight.dtype)
        for start in range(0, taps.shape[1], _PIECE):
            result[:, start : start + _PIECE] = both @ taps[:, start : start + _PIECE].astype("float64")
        return result.reshape(shape)

    def element(position: Expr, *index: Expr) -> Expr:
        def factor(row: Expr, tap: int) -> Expr:
            return choose(row, [tirx.const(float(value), "float32") for value in matrix[:, tap]])

        terms = (
            factor(position // span, y) * factor(position % span, x) * packed.read(y, x, *index).astype("float32")
            for y, x in np.ndindex(3, 3)
        )
        return functools.reduce(operator.add, terms).astype(weight.dtype)

    return Operand(shape, weight.dtype, element, shape)


def _transform_input(conv: Conv2d, size: int, product: Product, data: Operand) -> te.Tensor:
    span, grid, pixels = size + 2, patch_grid(conv, size), product.tile.pixels
    outer = (product.places[1], product.steps, pixels)

    def patch(patch_tile: Expr, step: Expr, pixel: Expr, y: Expr, x: Expr, lane: Expr) -> Expr:
        # Patches that only fill up the last tile lie in an image past the batch, and read zeros.
        image, row, column = unravel(patch_tile * pixels + pixel, grid)
        value = read_input(conv, data, image, 0, step * BLOCK + lane, row * size + y, column * size + x)
        return value.astype("float32")

    patches = te.compute((*outer, span, span, BLOCK), patch, name="patch")
    across = te.compute(
        patches.shape,
        lambda *i: _forward(size, i[4], [patches(*i[:4], x, i[5]) for x in range(span)]),
        name="across",
    )

    def down(patch_tile: Expr, y: Expr, x: Expr, step: Expr, pixel: Expr, lane: Expr) -> Expr:
        column = [across(patch_tile, step, pixel, row, x, lane) for row in range(span)]
        return _forward(size, y, column).astype(data.dtype)

    return te.compute((outer[0], span, span, *outer[1:], BLOCK), down, name="transformed")


def output_place(conv: Conv2d, size: int, tile: Tile, *index: Expr) -> list[Expr]:
    """Packed coordinates, from a patch's tile, channel block and number in the tile, and the place in the patch."""
    patch_tile, block, pixel, y, x, lane = index
    image, row, column = unravel(patch_tile * tile.pixels + pixel, patch_grid(conv, size))
    return [image, block, row * size + y, column * size + x, lane]


def winograd(
    conv: Conv2d, size: int, tile: Tile, data: Operand, weight: Callable[..., Expr], finish: Finish
) -> te.Tensor:
    """A 3×3 convolution of stride 1, with `weight(position, block_tile, step, k, block, lane)` already transformed."""
    span, product = size + 2, winograd_product(conv, size, tile)
    transformed = _transform_input(conv, size, product, data)

    def line(place: Sequence[Expr], _group: Expr, step: Expr, _row: Expr, at: Expr) -> Expr:
        position, patch_tile = place
        return transformed(patch_tile, position // span, position % span, step, at // BLOCK, at % BLOCK)

    result = product.define(
        line,
        pick=lambda pixel, _, k: pixel * BLOCK + k,
        weight=lambda place, block_tile, step, _, __, *rest: weight(place[0], block_tile, step, *rest),
    )
    blocks = round_up(ceil_div(conv.output[1], BLOCK), tile.blocks)
    products = te.compute(
        (product.places[1], blocks, span * span, tile.pixels, BLOCK),
        lambda patch_tile, block, position, pixel, lane: result((position, patch_tile), block, pixel, lane),
        name="products",
    )

    outer = (product.places[1], blocks, tile.pixels)

    def fetch(patch_tile: Expr, block: Expr, pixel: Expr, y: Expr, x: Expr, lane: Expr) -> Expr:
        return products(patch_tile, block, y * span + x, pixel, lane).astype("float32")

    fetched = te.compute((*outer, span, span, BLOCK), fetch, name="fetched")
    narrowed = te.compute(
        (*outer, span, size, BLOCK),
        lambda *i: _backward(size, i[4], [fetched(*i[:4], x, i[5]) for x in range(span)]),
        name="narrowed",
    )

    def value(*index: Expr) -> Expr:
        *patch, y, x, lane = index
        return _backward(size, y, [narrowed(*patch, row, x, lane) for row in range(span)]).astype(data.dtype)

    place = functools.partial(output_place, conv, size, tile)
    return tiled_output((*outer, size, size, BLOCK), conv.output[1], place, value, finish)
