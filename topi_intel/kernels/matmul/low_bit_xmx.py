"""Dense layers of low-bit weights on XMX. Each lane decodes its weights in registers, two halves at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te

from ...target import BLOCK_2D, Family
from ...workloads import Dense, Matmul, NarrowDense
from ..gemm.weights import decoded_pair, in_pairs, pack_rows
from ..gemm.xmx import XmxTemplate
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Weights, round_up
from ..output import Finish
from .xmx import MatrixConfig, XmxMatrices, multiply


@dataclass(frozen=True)
class LowBitXmxConfig(MatrixConfig):
    template = "narrow_dense_dpas"


@template
class LowBitXmx(XmxMatrices[LowBitXmxConfig]):
    """Its weights' layout depends on `blocks` alone, so tiles for one row and for many can share it."""

    config = LowBitXmxConfig
    operators = (NarrowDense,)
    dtypes = ("float16",)

    def declines(self, workload: NarrowDense) -> str | None:
        return "its zero points are not whole numbers" if "float" in workload.zero_dtype else super().declines(workload)

    def misfit(self, workload: Dense | Matmul | NarrowDense, config: LowBitXmxConfig, family: Family) -> str | None:
        if BLOCK_2D not in family.features and config.pixels == 8:  # Decoding outweighs a read for each row.
            return XmxTemplate.misfit(self, workload, config, family)
        return super().misfit(workload, config, family)

    def pack(self, workload: NarrowDense, config: LowBitXmxConfig, slot: str, weight: Weights) -> Weights:
        return pack_rows(in_pairs(weight, workload.bits) if slot == "words" else weight, config.blocks, config.lanes)

    def define(
        self, workload: NarrowDense, config: LowBitXmxConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        (data, packed, *parameters), product = inputs, self.product(workload, config)
        turns, lanes = (product.block_tiles, product.steps), (product.slices, config.lanes)
        in_step, in_block = workload.bits // 2, round_up(workload.block, BLOCK) // BLOCK
        sharing = math.gcd(config.depth, in_block)  # Steps of a turn that have one scale.

        def of_turn(name: str, source: Operand) -> te.Tensor:
            def element(tile: Expr, turn: Expr, number: Expr, *at: Expr) -> Expr:
                return source.read(tile, (turn * config.depth + number * sharing) // in_block, *at)

            return te.compute((*turns, config.depth // sharing, *lanes), element, name)

        count = config.depth * in_step
        words = te.compute(
            (*turns, count, *lanes), lambda tile, turn, n, *at: packed.read(tile, turn * count + n, *at), "words"
        )
        scales, *zero_points = map(of_turn, ("scales", "zero_points"), parameters)

        def weight(_matrix: Expr, tile: Expr, step: Expr, piece: Expr, pair: Expr, lane: Expr) -> Expr:
            turn, tap = step // config.depth, step % config.depth
            word = words(tile, turn, tap * in_step + pair // (16 // workload.bits), piece, lane)
            at = tile, turn, tap // sharing, piece, lane
            return decoded_pair(word, pair, workload.bits, scales(*at), zero_points[0](*at) if zero_points else None)

        return multiply(workload, config.tile(workload.dtype), config.read == "copy", data, weight, finish)
