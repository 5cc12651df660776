"""Rules that leave one way to write each thing, so that later passes match few operators."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from tvm import relax, tirx

from ...ir import RESHAPES, array_of, constant, op_name, shape_of
from ..rewriter import Rewriter, Rule

_RULES: dict[str, Rule] = {}


def canonical(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    rule = _RULES.get(op_name(call))
    return rule(rewriter, call) if rule else None


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@_rule("nn.dropout")
def _dropout(rewriter: Rewriter, call: relax.Call) -> relax.Expr:
    return rewriter.emit(relax.Tuple([call.args[0], rewriter.emit(relax.op.ones_like(call.args[0]))]))


@_rule("astype", "broadcast_to")
def _copy(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    source, shape = call.args[0], shape_of(call)
    same = shape is not None and shape == shape_of(source) and str(call.ty.dtype) == str(source.ty.dtype)
    return source if same else None


@_rule(*RESHAPES)
def _reshape(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    source, shape = call.args[0], shape_of(call)
    if shape is None or 0 in shape:
        return None
    if shape == shape_of(source):
        return source
    earlier = rewriter.producer(source)
    if earlier is not None and op_name(earlier) in RESHAPES:
        return rewriter.emit(relax.op.reshape(earlier.args[0], shape))
    return None


def _order(call: relax.Call) -> list[int]:
    rank = call.ty.ndim
    return list(reversed(range(rank))) if call.attrs.axes is None else [int(axis) % rank for axis in call.attrs.axes]


@_rule("permute_dims")
def _permute(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    if call.ty.ndim < 0:
        return None
    order, earlier = _order(call), rewriter.producer(call.args[0])
    if order == sorted(order):
        return call.args[0]
    if earlier is not None and op_name(earlier) == "permute_dims":
        return rewriter.emit(relax.op.permute_dims(earlier.args[0], [_order(earlier)[axis] for axis in order]))
    return None


@_rule("nn.batch_norm")
def _batch_norm(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    data, attrs = call.args[0], call.attrs
    if attrs.training or data.ty.ndim < 1:
        return None
    emit, op, dtype = rewriter.emit, relax.op, str(data.ty.dtype)
    wide = "float32" if dtype == "float16" else dtype
    gamma, beta, mean, variance = (emit(op.astype(value, wide)) for value in call.args[1:])
    scale = emit(op.rsqrt(emit(op.add(variance, constant(np.array(attrs.epsilon, wide))))))
    if attrs.scale:
        scale = emit(op.multiply(scale, gamma))
    shift = emit(op.multiply(mean, scale))
    shift = emit(op.subtract(beta, shift) if attrs.center else op.negative(shift))
    shape = [-1 if axis == attrs.axis % data.ty.ndim else 1 for axis in range(data.ty.ndim)]
    scale, shift = (emit(op.reshape(emit(op.astype(value, dtype)), shape)) for value in (scale, shift))
    return emit(relax.Tuple([emit(op.add(emit(op.multiply(data, scale)), shift)), *call.args[3:]]))


@_rule("nn.adaptive_avg_pool2d")
def _adaptive_pool(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    data = call.args[0]
    before, after = shape_of(data), shape_of(call)
    if before is None or after is None or (call.attrs.layout, call.attrs.out_layout) != ("NCHW", "NCHW"):
        return None
    if before == after:
        return data
    if after[2:] == (1, 1):
        return rewriter.emit(relax.op.mean(data, [2, 3], keepdims=True))
    if 0 in after or before[2] % after[2] or before[3] % after[3]:
        return None
    window = (before[2] // after[2], before[3] // after[3])
    return rewriter.emit(relax.op.nn.avg_pool2d(data, window, window))


@_rule("mean", "max")
def _global_pool(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    data, shape = call.args[0], shape_of(call)
    if data.ty.ndim != 4 or call.attrs.axis is None or shape is None:
        return None
    axes = [int(axis) for axis in call.attrs.axis]
    spatial = [2, 3]
    if data in rewriter.views:  # Channels last, made from NCHW: pool that.
        data, order = rewriter.views[data]
        spatial = [axis for axis in order[2:] if axis is not None] if order == (0, 3, 1, 2) else []
    elif axes == spatial and call.attrs.keepdims:
        return None
    if not spatial or sorted(axis % 4 for axis in axes) != spatial:
        return None
    pooled = rewriter.emit(getattr(relax.op, op_name(call))(data, [2, 3], keepdims=True))
    return rewriter.emit(relax.op.reshape(pooled, shape))


@_rule("split")
def _split(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    data, shape, cuts = call.args[0], shape_of(call.args[0]), call.attrs.indices_or_sections
    if shape is None:
        return None
    if not isinstance(call.ty, relax.TupleType):  # A split into one part.
        return data
    axis = call.attrs.axis % len(shape)
    if isinstance(cuts, int | tirx.IntImm):
        cuts = [part * -(-shape[axis] // int(cuts)) for part in range(1, int(cuts))]
    edges = [0, *(min(max(int(cut), 0), shape[axis]) for cut in cuts), shape[axis]]
    parts = [rewriter.emit(relax.op.strided_slice(data, [axis], [start], [stop])) for start, stop in pairwise(edges)]
    return rewriter.emit(relax.Tuple(parts))


@_rule("nn.conv1d", "nn.conv2d")
def _pad_into_conv(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    pad, attrs = rewriter.producer(call.args[0]), call.attrs
    if pad is None or op_name(pad) != "nn.pad" or pad.attrs.pad_mode != "constant" or pad.attrs.pad_value != 0:
        return None
    widths = [int(width) for width in pad.attrs.pad_width]
    spatial = [attrs.data_layout.index(letter) for letter in "HW" if letter in attrs.data_layout]
    extra = [widths[2 * axis + side] for side in (0, 1) for axis in spatial]
    if (
        min(widths) < 0
        or sum(extra) != sum(widths)
        or not attrs.data_layout.isupper()
        or not attrs.data_layout.isalpha()
    ):
        return None
    # A template skips its padding, where a stored zero times an infinite weight is NaN.
    weight = array_of(call.args[1])
    if weight is not None and not np.isfinite(weight).all():
        return None
    padding = [int(own) + more for own, more in zip(attrs.padding, extra, strict=True)]
    conv = relax.op.nn.conv1d if len(spatial) == 1 else relax.op.nn.conv2d
    layouts = (attrs.data_layout, attrs.kernel_layout, attrs.out_layout)
    window = (list(attrs.strides), padding, list(attrs.dilation))
    return rewriter.emit(conv(pad.args[0], call.args[1], *window, attrs.groups, *layouts, str(call.ty.dtype)))
