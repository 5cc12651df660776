"""Weights of few bits in words, with a scale and a zero point for each block of inputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import te, tirx

from ..workloads import NarrowDense
from .layout import Finish
from .matrices import matrix_product, multiply
from .operand import BLOCK, Expr, Operand, Weights, round_up, zero_padded
from .product import Tile


def to_words(numbers: np.ndarray, bits: int) -> np.ndarray:
    """Unsigned numbers (outputs, inputs) as the `words` of a `NarrowDense`."""
    numbers = zero_padded(numbers.astype(np.uint8), (len(numbers), round_up(numbers.shape[1], BLOCK)))
    in_bytes = numbers.reshape(len(numbers), -1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
    return np.ascontiguousarray(np.bitwise_or.reduce(in_bytes, 2)).view("<i4")


def _number(word: Expr, k: Expr, bits: int) -> Expr:
    return ((word >> (k % (32 // bits) * bits).astype("int32")) & (2**bits - 1)).astype("float32")


def widened(workload: NarrowDense, words: te.Tensor, scales: te.Tensor, *zero_points: te.Tensor) -> te.Tensor:
    """The weights as floats, (outputs, inputs)."""

    def weight(output: Expr, k: Expr) -> Expr:
        at = output, k // workload.block
        zero = zero_points[0](*at).astype("float32") if zero_points else 2 ** (workload.bits - 1)
        number = _number(words(output, k // (32 // workload.bits)), k, workload.bits)
        return ((number - zero) * scales(*at).astype("float32")).astype(workload.dtype)

    return te.compute(workload.weight, weight, "widened")


def pack_rows(rows: Weights, blocks: int) -> Weights:
    """(outputs, n) as (block tile, n, block, lane)."""
    outputs, count = round_up(rows.shape[0], blocks * BLOCK), rows.shape[1]
    tiled = zero_padded(rows, (outputs, count)).reshape((outputs // (blocks * BLOCK), blocks, BLOCK, count))
    return tiled.transpose((0, 3, 1, 2))


def narrow_dense(workload: NarrowDense, tile: Tile, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
    """Each step of 16 inputs brings its words, its scale and its zero point to registers once."""
    (data, packed, scales, *zero_points), product = inputs, matrix_product(workload, tile)
    steps, count = (product.block_tiles, product.steps), workload.bits // 2

    def of_step(name: str, source: Operand) -> te.Tensor:
        def element(tile: Expr, step: Expr, *at: Expr) -> Expr:
            return source.read(tile, step * BLOCK // round_up(workload.block, BLOCK), *at).astype("float32")

        return te.compute((*steps, tile.blocks, BLOCK), element, name)

    words = te.compute(
        (*steps, count, tile.blocks, BLOCK),
        lambda tile, step, n, *at: packed.read(tile, step * count + n, *at),
        "words",
    )
    scale, zeros = of_step("scale", scales), [of_step("zero", each) for each in zero_points]

    def weight(_place: Sequence[Expr], tile: Expr, step: Expr, _row: Expr, _tap: Expr, k: Expr, *at: Expr) -> Expr:
        zero = zeros[0](tile, step, *at) if zeros else tirx.const(2 ** (workload.bits - 1), "float32")
        number = _number(words(tile, step, k // (32 // workload.bits), *at), k, workload.bits)
        return ((number - zero) * scale(tile, step, *at)).astype(workload.dtype)

    return multiply(workload, tile, data, weight, finish)
