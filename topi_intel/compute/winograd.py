"""Winograd's F(m×m, r×r): transform patches of the input, multiply a matrix for each position, transform back.

For m² outputs and a pair of channels, the direct sum takes m² r² multiplications. A patch takes one for each of its
inputs: (m + r - 1)², or (2 m + 1)² for 3×3 at stride 2.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from ..workloads import Conv2d
from .convolution import read_input
from .layout import Finish, tiled_output
from .operand import BLOCK, Expr, Operand, Weights, ceil_div, choose, round_up, unravel
from .product import Product, Tile, block_depth, pack_weights
from .toom_cook import Transforms, transforms


def transforms_of(conv: Conv2d, size: int) -> Transforms:
    """Those of both axes."""
    return transforms(size, conv.kernel[0], conv.stride[0])


def patch_grid(conv: Conv2d, size: int) -> tuple[int, int, int]:
    """Images, rows and columns of patches."""
    batch, _, height, width = conv.output
    return batch, ceil_div(height, size), ceil_div(width, size)


def winograd_product(conv: Conv2d, size: int, tile: Tile) -> Product:
    """For each position in the patch, a tile is consecutive patches, across rows and images."""
    steps, depth = block_depth(conv.data[1])
    places = (transforms_of(conv, size).span ** 2, ceil_div(math.prod(patch_grid(conv, size)), tile.pixels))
    return Product(tile, places, conv.output[1], steps, 1, 1, depth, (tile.pixels - 1) * BLOCK + depth)


_PIECE = 512
"""Filters that are transformed together: few enough for the cache, and for BLAS to start no threads."""


def transform_weights(weight: Weights, matrix: np.ndarray, blocks: int) -> Weights:
    """OIHW as (position, block tile, step, k, block, lane)."""
    span, count = matrix.shape
    packed: Any = pack_weights(weight, blocks).transpose((2, 3, 0, 1, 4, 5, 6))
    shape = (span * span, *packed.shape[2:])
    both = np.kron(matrix, matrix)
    if isinstance(weight, np.ndarray):
        taps = packed.reshape(count**2, -1)
        result = np.empty((len(both), taps.shape[1]), weight.dtype)
        for start in range(0, taps.shape[1], _PIECE):
            result[:, start : start + _PIECE] = both @ taps[:, start : start + _PIECE].astype("float64")
        return result.reshape(shape)

    def element(position: Expr, *index: Expr) -> Expr:
        def factor(row: Expr, tap: int) -> Expr:
            return choose(row, [tirx.const(float(value), "float32") for value in matrix[:, tap]])

        terms = (
            factor(position // span, y) * factor(position % span, x) * packed.read(y, x, *index).astype("float32")
            for y, x in np.ndindex(count, count)
        )
        return functools.reduce(operator.add, terms).astype(weight.dtype)

    return Operand(shape, weight.dtype, element, shape)


def _transform_input(conv: Conv2d, size: int, product: Product, data: Operand) -> te.Tensor:
    own, apart = transforms_of(conv, size), size * conv.stride[0]
    span, grid, pixels = own.span, patch_grid(conv, size), product.tile.pixels
    outer = (product.places[1], product.steps, pixels)

    def patch(patch_tile: Expr, step: Expr, pixel: Expr, y: Expr, x: Expr, lane: Expr) -> Expr:
        # Patches that only fill up the last tile lie in an image past the batch, and read zeros.
        image, row, column = unravel(patch_tile * pixels + pixel, grid)
        value = read_input(conv, data, image, 0, step * BLOCK + lane, row * apart + y, column * apart + x)
        return value.astype("float32")

    patches = te.compute((*outer, span, span, BLOCK), patch, name="patch")
    across = te.compute(
        patches.shape,
        lambda *i: own.forward(i[4], [patches(*i[:4], x, i[5]) for x in range(span)]),
        name="across",
    )

    def down(patch_tile: Expr, y: Expr, x: Expr, step: Expr, pixel: Expr, lane: Expr) -> Expr:
        column = [across(patch_tile, step, pixel, row, x, lane) for row in range(span)]
        return own.forward(y, column).astype(data.dtype)

    return te.compute((outer[0], span, span, *outer[1:], BLOCK), down, name="transformed")


def output_place(conv: Conv2d, size: int, tile: Tile, *index: Expr) -> list[Expr]:
    """Packed coordinates, from a patch's tile, channel block and number in the tile, and the place in the patch."""
    patch_tile, block, pixel, y, x, lane = index
    image, row, column = unravel(patch_tile * tile.pixels + pixel, patch_grid(conv, size))
    return [image, block, row * size + y, column * size + x, lane]


def winograd(
    conv: Conv2d, size: int, tile: Tile, data: Operand, weight: Callable[..., Expr], finish: Finish
) -> te.Tensor:
    """The convolution, with `weight(position, block_tile, step, k, block, lane)` already transformed."""
    own, product = transforms_of(conv, size), winograd_product(conv, size, tile)
    span, distinct = own.span, len(own.weights)
    transformed = _transform_input(conv, size, product, data)

    def line(place: Sequence[Expr], _group: Expr, step: Expr, _row: Expr, at: Expr) -> Expr:
        position, patch_tile = place
        return transformed(patch_tile, position // span, position % span, step, at // BLOCK, at % BLOCK)

    def matrix(position: Expr) -> Expr:
        if distinct == span:
            return position
        return tirx.min(position // span, distinct - 1) * distinct + tirx.min(position % span, distinct - 1)

    result = product.define(
        line,
        pick=lambda pixel, _, k: pixel * BLOCK + k,
        weight=lambda place, block_tile, step, _, __, *rest: weight(matrix(place[0]), block_tile, step, *rest),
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
        lambda *i: own.backward(i[4], [fetched(*i[:4], x, i[5]) for x in range(span)]),
        name="narrowed",
    )

    def value(*index: Expr) -> Expr:
        *patch, y, x, lane = index
        return own.backward(y, [narrowed(*patch, row, x, lane) for row in range(span)]).astype(data.dtype)

    place = functools.partial(output_place, conv, size, tile)
    return tiled_output((*outer, size, size, BLOCK), conv.output[1], place, value, finish)
