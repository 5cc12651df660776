"""Reductions over any axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import relax, te

from ..compute import folds
from ..compute.folds import Sweep
from ..compute.layout import Finish
from ..compute.operand import Expr, Operand
from ..compute.product import largest_divisor
from ..errors import Error
from ..ir import dtype_of, op_name, shape_of
from ..templates.sweeps import SweepConfig, Swept
from ..workloads import ByteRange, Reduce
from ..workloads.base import FLOATS
from ..workloads.folds import REDUCTIONS
from .anchors import anchor
from .matching import Graph, axes_of, matcher, template

LONGEST_FOLD = 1 << 17
"""Elements of one result, past which a second launch costs less than the threads that one work-group leaves idle."""


@matcher(*REDUCTIONS, last=True)
def _reduce(graph: Graph, call: relax.Call) -> relax.Expr | None:
    data, kind, shape, result = call.args[0], op_name(call), shape_of(call.args[0]), shape_of(call)
    if not shape or result is None:
        return None
    axes = axes_of(call)
    if kind.startswith("arg") and len(axes) > 1:
        shape, axes = (math.prod(shape),), (0,)
    try:
        whole = Reduce(shape, axes, kind, dtype=dtype_of(data))
    except Error:
        return None
    if whole.output_dtype != dtype_of(call):
        return None
    outputs, trailing = math.prod(result), axes == tuple(range(axes[0], len(shape)))
    parts = 1 if whole.symbols else largest_divisor(whole.count, 256 // outputs)
    if parts > 1 and whole.count > LONGEST_FOLD and trailing and not whole.finds and whole.dtype != "float16":
        data = graph.emit(anchor(Reduce((outputs * parts, whole.count // parts), 1, kind, dtype=whole.dtype), data))
        whole = Reduce((outputs, parts), 1, kind, dtype=whole.dtype)
    return anchor(whole, data, shape=result)


@matcher("variance", "std")
def _variance(graph: Graph, call: relax.Call) -> relax.Expr | None:
    if shape_of(call.args[0]) is None or dtype_of(call) not in ("float16", "float32") or not axes_of(call):
        return None
    emit, op, axes = graph.emit, relax.op, list(axes_of(call))
    data = emit(op.astype(call.args[0], "float32"))
    centred = emit(op.subtract(data, emit(op.mean(data, axes, keepdims=True))))
    variance = emit(op.mean(emit(op.multiply(centred, centred)), axes, bool(call.attrs.keepdims)))
    return emit(op.astype(emit(op.sqrt(variance)) if op_name(call) == "std" else variance, dtype_of(call)))


@matcher("nn.log_softmax")
def _log_softmax(graph: Graph, call: relax.Call) -> relax.Expr | None:
    if shape_of(call) is None or dtype_of(call) not in FLOATS:
        return None
    emit, op, axes = graph.emit, relax.op, [int(call.attrs.axis)]
    data = emit(op.astype(call.args[0], "float32"))
    peak = emit(op.max(data, axes, keepdims=True))
    total = emit(op.log(emit(op.sum(emit(op.exp(emit(op.subtract(data, peak)))), axes, keepdims=True))))
    return emit(op.astype(emit(op.subtract(emit(op.subtract(data, peak)), total)), dtype_of(call)))


@dataclass(frozen=True)
class ReduceConfig(SweepConfig):
    template = "reduce"


@template
class ReduceTemplate(Swept[Reduce, ReduceConfig]):
    """It reads either layout, and writes the plain one."""

    config = ReduceConfig
    operators = (Reduce,)

    def sweep(self, workload: Reduce, split: int) -> Sweep:
        return Sweep(workload.data, workload.axes, workload.packed, split)

    def define(self, workload: Reduce, config: ReduceConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return folds.reduce(workload, config.split, inputs[0], finish)

    def stored_at(self, workload: Reduce, config: ReduceConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return folds.reduced_at(self.sweep(workload, config.split), *index)


@dataclass(frozen=True)
class ByteRangeConfig(SweepConfig):
    template = "byte_range"


@template
class ByteRangeTemplate(Swept[ByteRange, ByteRangeConfig]):
    """Both extremes, and the arithmetic on them, in one launch."""

    config = ByteRangeConfig
    operators = (ByteRange,)

    def sweep(self, workload: ByteRange, split: int) -> Sweep:
        return Sweep(workload.data, tuple(range(len(workload.data))), False, split)

    def define(
        self, workload: ByteRange, config: ByteRangeConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return folds.byte_range(self.sweep(workload, config.split), inputs[0], finish)

    def stored_at(self, workload: ByteRange, config: ByteRangeConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return [2 * index[1] + index[2]]
