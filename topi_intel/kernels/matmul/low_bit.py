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
from tvm import relax, s_tir, te

from ...dtypes import FLOATS
from ...errors import Error
from ...ir import DEQUANTIZES, array_of, constant, dtype_of, shape_of
from ...target import Family
from ...workloads import NarrowDense, Workload
from ..anchor import anchor
from ..base import Effort
from ..gemm.simd import SimdTile, TileConfig
from ..gemm.weights import decoded, pack_rows, to_words
from ..matching import Graph, made_by, matcher, template
from ..operand import BLOCK, Expr, Operand, Weights, round_up
from ..output import Finish
from ..steps import Loop, compute_at, stage, unroll
from .simd import Matrices, matrix_product, multiply

LAYER = "topi_intel.low_bit_layer"
"""Function attribute: the JSON of the `NarrowDense` whose weights the function gives as floats."""

DECODING_FLOPS = 8
"""Cost of decoding one weight, in operations at the device's peak."""


@dataclass(frozen=True)
class LowBitWeights:
    """A constant matrix of few bits."""

    layer: NarrowDense
    """For one row."""
    constants: Sequence[relax.Expr]

    @staticmethod
    def of(
        numbers: np.ndarray, bits: int, block: int, scales: np.ndarray, zero_points: np.ndarray, dtype: str
    ) -> LowBitWeights:
        """From unsigned numbers (outputs, inputs), and their blocks' parameters."""
        return LowBitWeights.of_words(
            to_words(numbers, bits), numbers.shape[1], bits, block, scales, zero_points, dtype
        )

    @staticmethod
    def of_words(
        words: np.ndarray, inputs: int, bits: int, block: int, scales: np.ndarray, zero_points: np.ndarray, dtype: str
    ) -> LowBitWeights:
        """From the numbers as a `NarrowDense` takes them."""
        zero_points = np.broadcast_to(zero_points, scales.shape)
        kept = [zero_points.astype(np.uint8) if zero_points.dtype.kind in "iu" else zero_points]
        kept = [] if (zero_points == 2 ** (bits - 1)).all() else kept
        types = str(scales.dtype), str(kept[0].dtype) if kept else ""
        layer = NarrowDense((1, inputs), (len(words), inputs), dtype, bits, block, *types)
        return LowBitWeights(layer, list(map(constant, (words, scales, *kept))))

    def product(self, data: relax.Expr) -> relax.Call | None:
        """`data @ weights.T`, if the templates take that data."""
        if not (shape := shape_of(data)) or dtype_of(data) != self.layer.dtype:
            return None
        try:
            layer = dataclasses.replace(self.layer, data=(math.prod(shape[:-1]), shape[-1]))
        except Error:
            return None
        return anchor(layer, data, *self.constants, shape=(*shape[:-1], layer.weight[0]))

    def dequantized(self, builder: relax.BlockBuilder) -> relax.Expr:
        """As floats, (outputs, inputs). Neither a product with their transpose nor a gather ever stores those."""
        layer = self.layer

        def define(words: te.Tensor, scales: te.Tensor, zero_points: te.Tensor | None = None) -> te.Tensor:
            def weight(output: Expr, k: Expr) -> Expr:
                at, word = (output, k // layer.block), words(output, k // (32 // layer.bits))
                zero_point = None if zero_points is None else zero_points(*at)
                return (decoded(word, k, layer.bits, zero_point) * scales(*at).astype("float32")).astype(layer.dtype)

            return te.compute(layer.weight, weight, "dequantized")

        attrs = {DEQUANTIZES: True, LAYER: json.dumps(layer.to_json())}
        return builder.emit_te(define, *self.constants, primfunc_name_hint="dequantize", primfunc_attrs=attrs)


def _by_blocks(graph: Graph, weight: relax.Expr) -> LowBitWeights | None:
    """The inverse of `dequantized`, transposed."""
    swap = made_by(graph, weight, "permute_dims")
    source = None if swap is None else made_by(graph, swap.args[0], "call_tir")
    func = None if source is None else graph.function(source)
    if source is None or func is None or LAYER not in func.attrs:
        return None
    layer = Workload.from_json(json.loads(str(func.attrs[LAYER])))
    assert isinstance(layer, NarrowDense)
    return LowBitWeights(layer, source.args[1].fields)


def _by_outputs(graph: Graph, weight: relax.Expr) -> LowBitWeights | None:
    """A constant matrix of integers that is dequantised with one scale, or with one for each output."""
    source = made_by(graph, weight, "dequantize")
    numbers, scale, zero_point = (None,) * 3 if source is None else map(array_of, source.args)
    if source is None or numbers is None or scale is None or zero_point is None or numbers.ndim != 2:
        return None
    if not numbers.size or numbers.dtype.kind not in "iu" or (scale.size > 1 and int(source.attrs.axis) % 2 == 0):
        return None
    lowest = min(int(numbers.min()), int(zero_point.min()))
    reach = max(int(numbers.max()), int(zero_point.max())) - lowest
    if reach > 255 or dtype_of(weight) not in FLOATS:
        return None
    parameters = scale.astype(np.float32), zero_point.astype(np.int32) - lowest
    scale, zero_point = (np.broadcast_to(each.reshape(-1, 1), (numbers.shape[1], 1)) for each in parameters)
    numbers, bits = numbers.T.astype(np.int32) - lowest, 4 if reach < 16 else 8
    return LowBitWeights.of(numbers, bits, numbers.shape[1], scale, zero_point, dtype_of(weight))


@matcher("matmul")
def _of_dequantized(graph: Graph, call: relax.Call) -> relax.Expr | None:
    weights = _by_blocks(graph, call.args[1]) or _by_outputs(graph, call.args[1])
    return weights.product(call.args[0]) if weights and dtype_of(call) == weights.layer.dtype else None


def _define(workload: NarrowDense, tile: SimdTile, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
    """Each step of 16 inputs brings its words, its scale and its zero point to registers once.

    Where each step has a sum of its own, the scale multiplies that sum, and not each weight.
    """
    (data, packed, scales, *zero_points), product = inputs, matrix_product(workload, tile)
    steps, count = (product.block_tiles, product.steps), workload.bits // 2

    def parameter(source: Operand, tile: Expr, step: Expr, *at: Expr) -> Expr:
        return source.read(tile, step * BLOCK // round_up(workload.block, BLOCK), *at).astype("float32")

    def of_step(name: str, source: Operand) -> te.Tensor:
        return te.compute((*steps, tile.blocks, BLOCK), lambda *index: parameter(source, *index), name)

    words = te.compute(
        (*steps, count, tile.blocks, BLOCK),
        lambda tile, step, n, *at: packed.read(tile, step * count + n, *at),
        "words",
    )
    scale, zeros = of_step("scale", scales), [of_step("zero", each) for each in zero_points]

    def weight(_place: Sequence[Expr], tile: Expr, step: Expr, _row: Expr, _tap: Expr, k: Expr, *at: Expr) -> Expr:
        # In float32, as is the sum: the outliers of language models overflow a partial sum in float16.
        word, zero_point = (
            words(tile, step, k // (32 // workload.bits), *at),
            zeros[0](tile, step, *at) if zeros else None,
        )
        number = decoded(word, k, workload.bits, zero_point)
        return number if product.by_steps else number * scale(tile, step, *at)

    return multiply(workload, tile, data, weight, finish, factor=functools.partial(parameter, scales))


@dataclass(frozen=True)
class LowBitConfig(TileConfig):
    template = "narrow_dense"


@template
class LowBitTemplate(Matrices[NarrowDense, LowBitConfig]):
    """As `dense`, where each lane decodes its weights as it needs them."""

    config = LowBitConfig
    operators = (NarrowDense,)

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return {name: values for name, values in super().knobs(family).items() if name != "unroll"}

    def fit(self, workload: NarrowDense, config: LowBitConfig) -> LowBitConfig:
        # The words are in registers, so the loop that picks among them must be unrolled.
        return super().fit(workload, dataclasses.replace(config, unroll=BLOCK))

    def effort(self, workload: NarrowDense, config: LowBitConfig) -> Effort:
        effort, kept = super().effort(workload, config), 2 + bool(workload.zero_dtype)
        flops = effort.flops * (1 + DECODING_FLOPS / (2 * config.pixels))
        traffic = effort.traffic * workload.bits / (8 * np.dtype(workload.dtype).itemsize)
        return Effort(flops, effort.threads, traffic, effort.registers + config.blocks * kept)

    def pack(self, workload: NarrowDense, config: LowBitConfig, slot: str, weight: Weights) -> Weights:
        return pack_rows(weight, config.blocks)

    def define(
        self, workload: NarrowDense, config: LowBitConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return _define(workload, config.tile, inputs, finish)

    def stage_weights(self, sch: s_tir.Schedule, step: Loop) -> None:
        for name in ("words", "scale", "zero"):
            if (block := stage(sch, name)) is not None:
                unroll(sch, *compute_at(sch, block, step))
