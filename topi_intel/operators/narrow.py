"""Dense layers whose weights stay int4 or int8 in memory."""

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

from ..compute import narrow
from ..compute.layout import Finish
from ..compute.operand import BLOCK, Operand, Weights
from ..errors import Error
from ..ir import WIDENS, constant, dtype_of, shape_of
from ..target import Family
from ..templates.base import Effort
from ..templates.steps import Loop, place, stage, unroll
from ..templates.tiled import TileConfig
from ..workloads import NarrowDense, Workload
from .anchors import anchor
from .matching import Graph, made_by, matcher, template
from .matrices import Matrices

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
    return layer, list(map(constant, (narrow.to_words(numbers, bits), scales, *kept)))


def widen(builder: relax.BlockBuilder, layer: NarrowDense, constants: Sequence[relax.Expr]) -> relax.Expr:
    """The layer's weights as floats. A matrix product with their transpose never computes them."""
    define, attrs = functools.partial(narrow.widened, layer), {WIDENS: json.dumps(layer.to_json())}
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
        return narrow.pack_rows(weight, config.blocks)

    def define(
        self, workload: NarrowDense, config: NarrowConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return narrow.narrow_dense(workload, config.tile, inputs, finish)

    def stage_weights(self, sch: s_tir.Schedule, step: Loop) -> None:
        for name in ("words", "scale", "zero"):
            if (block := stage(sch, name)) is not None:
                unroll(sch, *place(sch, block, step))
