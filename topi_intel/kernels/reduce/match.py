"""Finds reductions, pools and softmax."""

from __future__ import annotations

import math
from typing import Any

from tvm import relax

from ...errors import Error
from ...ir import dtype_of, op_name, shape_of
from ...workloads import GlobalPool, Pool2d, Reduce, Softmax, Workload
from ...workloads.base import FLOATS
from ...workloads.reduce import REDUCTIONS
from ..anchor import anchor
from ..gemm.tiling import largest_divisor
from ..matching import Graph, axes_of, described, matcher, window_of
from ..operand import Shape

LONGEST_REDUCTION = 1 << 17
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
    if parts > 1 and whole.count > LONGEST_REDUCTION and trailing and not whole.finds and whole.dtype != "float16":
        data = graph.emit(anchor(Reduce((outputs * parts, whole.count // parts), 1, kind, dtype=whole.dtype), data))
        whole = Reduce((outputs, parts), 1, kind, dtype=whole.dtype)
    return anchor(whole, data, shape=result)


@matcher("variance", "std")
def _variance(graph: Graph, call: relax.Call) -> relax.Expr | None:
    if shape_of(call.args[0]) is None or dtype_of(call) not in FLOATS or not axes_of(call):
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


@matcher("nn.max_pool2d", "nn.avg_pool2d", last=True)
def _pool2d(graph: Graph, call: relax.Call) -> relax.Expr | None:
    kind = "max" if op_name(call) == "nn.max_pool2d" else "avg"

    def describe(attrs: Any, dtype: str, data: Shape) -> Workload | None:
        if (attrs.layout, attrs.out_layout) != ("NCHW", "NCHW"):
            return None
        flags = dict(ceil_mode=bool(attrs.ceil_mode), count_include_pad=kind == "avg" and bool(attrs.count_include_pad))
        return Pool2d(data, tuple(map(int, attrs.pool_size)), kind, dtype=dtype, **flags, **window_of(attrs))

    return described(graph, call, describe)


@matcher("mean", "max", "sum", last=True)
def _global_pool(graph: Graph, call: relax.Call) -> relax.Expr | None:
    def describe(attrs: Any, dtype: str, data: Shape) -> Workload | None:
        spatial = len(data) == 4 and attrs.axis is not None and sorted(int(a) % 4 for a in attrs.axis) == [2, 3]
        return GlobalPool(data, op_name(call).replace("mean", "avg"), dtype) if spatial and attrs.keepdims else None

    return described(graph, call, describe)


@matcher("nn.softmax", last=True)
def _softmax(graph: Graph, call: relax.Call) -> relax.Expr | None:
    return described(graph, call, lambda attrs, dtype, data: Softmax(data, int(attrs.axis), dtype=dtype))
