"""Dense layers whose weights stay int2, int4 or int8 in memory, with a scale and a zero point for each block."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, s_tir, te, tirx

from ...errors import Error
from ...ir import WIDENS, constant, dtype_of, shape_of
from ...target import Family
from ...workloads import NarrowDense, Workload
from ..anchor import anchor
from ..base import Effort
from ..gemm.simd import SimdTile, TileConfig
from ..matching import Graph, made_by, matcher, template
from ..operand import BLOCK, Expr, Operand, Weights, round_up, zero_padded
from ..output import Finish
from ..steps import Loop, compute_at, stage, unroll
from .simd import Matrices, matrix_product, multiply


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


def narrow_dense(workload: NarrowDense, tile: SimdTile, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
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


WIDENING_FLOPS = 8
"""What widening one weight costs, counted in operations at the device's peak."""


def narrow_weights(
    numbers: np.ndarray, bits: int, block: int, scales: np.ndarray, zero_points: np.ndarray, dtype: str
) -> tuple[NarrowDense, list[relax.Expr]]:
    """A layer of one row, and its constants, from unsigned numbers (outputs, inputs) and their blocks' parameters."""
    zero_points = np.broadcast_to(zero_points, scales.shape)
    kept = [zero_points.astype(np.uint8) if zero_points.dtype.kind in "iu" else zero_points]
    kept = [] if (zero_points == 2 ** (bits - 1)).all() else kept
    types = str(scales.dtype), str(kept[0].dtype) if kept else ""
    layer = NarrowDense((1, numbers.shape[1]), numbers.shape, dtype, bits, block, *types)
    return layer, list(map(constant, (to_words(numbers, bits), scales, *kept)))


def widen(builder: relax.BlockBuilder, layer: NarrowDense, constants: Sequence[relax.Expr]) -> relax.Expr:
    """The layer's weights as floats. A matrix product with their transpose never computes them."""
    define, attrs = functools.partial(widened, layer), {WIDENS: json.dumps(layer.to_json())}
    return builder.emit_te(define, *constants, primfunc_name_hint="widen", primfunc_attrs=attrs)


def narrow_product(call: relax.Call, layer: NarrowDense, constants: Sequence[relax.Expr]) -> relax.Expr | None:
    """The anchor in the place of a `matmul`."""
    shape = shape_of(call.args[0])
    if not shape or not dtype_of(call) == dtype_of(call.args[0]) == layer.dtype:
        return None
    try:
        layer = dataclasses.replace(layer, data=(math.prod(shape[:-1]), shape[-1]))
    except Error:
        return None
    return anchor(layer, call.args[0], *constants, shape=shape_of(call))


@matcher("matmul")
def _on_widened(graph: Graph, call: relax.Call) -> relax.Expr | None:
    swap = made_by(graph, call.args[1], "permute_dims")
    source = None if swap is None else made_by(graph, swap.args[0], "call_tir")
    func = None if source is None else graph.function(source)
    if source is None or func is None or WIDENS not in func.attrs:
        return None
    layer = Workload.from_json(json.loads(str(func.attrs[WIDENS])))
    assert isinstance(layer, NarrowDense)
    return narrow_product(call, layer, source.args[1].fields)


@dataclass(frozen=True)
class NarrowConfig(TileConfig):
    template = "narrow_dense"


@template
class NarrowTemplate(Matrices[NarrowDense, NarrowConfig]):
    """As `dense`, where each lane widens its weights as it needs them."""

    config = NarrowConfig
    operators = (NarrowDense,)

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return {name: values for name, values in super().knobs(family).items() if name != "unroll"}

    def fit(self, workload: NarrowDense, config: NarrowConfig) -> NarrowConfig:
        # The words are in registers, so the loop that picks among them must be unrolled.
        return super().fit(workload, dataclasses.replace(config, unroll=BLOCK))

    def effort(self, workload: NarrowDense, config: NarrowConfig) -> Effort:
        effort, kept = super().effort(workload, config), 2 + bool(workload.zero_dtype)
        flops = effort.flops * (1 + WIDENING_FLOPS / (2 * config.pixels))
        traffic = effort.traffic * workload.bits / (8 * np.dtype(workload.dtype).itemsize)
        return Effort(flops, effort.threads, traffic, effort.registers + config.blocks * kept)

    def pack(self, workload: NarrowDense, config: NarrowConfig, slot: str, weight: Weights) -> Weights:
        return pack_rows(weight, config.blocks)

    def define(
        self, workload: NarrowDense, config: NarrowConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return narrow_dense(workload, config.tile, inputs, finish)

    def stage_weights(self, sch: s_tir.Schedule, step: Loop) -> None:
        for name in ("words", "scale", "zero"):
            if (block := stage(sch, name)) is not None:
                unroll(sch, *compute_at(sch, block, step))
