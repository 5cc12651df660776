"""Finds norms, by name or spelt out: a tensor over a size that comes from the sum of its own squares or magnitudes."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from tvm import relax

from ...errors import Error
from ...ir import RESHAPES, dtype_of, op_name, shape_of, static_shape
from ...shapes.sizes import is_open
from ...workloads import FLOATS, Norm
from ..anchor import anchor, anchored
from ..matching import Graph, axes_of, made_by, matcher, number_of, uncast, with_number


def _same(graph: Graph, first: relax.Expr, second: relax.Expr) -> bool:
    return bool(uncast(graph, first).same_as(uncast(graph, second)))


def _plain(graph: Graph, size: relax.Expr) -> relax.Expr:
    """A size past its casts and broadcasts."""
    spread = made_by(graph, size := uncast(graph, size), "broadcast_to")
    return size if spread is None else _plain(graph, spread.args[0])


def _squared(graph: Graph, value: relax.Expr) -> relax.Expr | None:
    call = made_by(graph, uncast(graph, value), "square", "multiply", "power")
    if call is None or (op_name(call) == "multiply" and not call.args[0].same_as(call.args[1])):
        return None
    return None if op_name(call) == "power" and number_of(call.args[1]) != 2 else call.args[0]


def _reduction(graph: Graph, value: relax.Expr, *names: str) -> relax.Call | None:
    """The reduction behind a value that broadcasts back along the reduced axes."""
    value = _plain(graph, value)
    reshape = made_by(graph, value, *RESHAPES)
    call = made_by(graph, value if reshape is None else uncast(graph, reshape.args[0]), *names)
    if call is None or not (shape := shape_of(call.args[0])):
        return None
    return call if shape_of(value) == tuple(1 if a in axes_of(call) else n for a, n in enumerate(shape)) else None


def _uncentred(graph: Graph, value: relax.Expr, axes: tuple[int, ...]) -> relax.Expr | None:
    """The data, where a value is that less its mean."""
    call = made_by(graph, uncast(graph, value), "subtract")
    mean = None if call is None else _reduction(graph, call.args[1], "mean")
    if call is None or mean is None or axes_of(mean) != axes or not _same(graph, mean.args[0], call.args[0]):
        return None
    return call.args[0]


def _norm(graph: Graph, data: relax.Expr, size: relax.Expr, rooted: bool, **fields: Any) -> relax.Expr | None:
    """`data / size`, or `data / sqrt(size)` if `rooted`. It goes from the size back to the data."""
    size = _plain(graph, size)
    clip = made_by(graph, size, "clip")
    if clip is not None and not rooted and all(hasattr(bound, "value") for bound in clip.args[1:]):
        if float(clip.args[2].value) >= np.finfo(dtype_of(size)).max:
            size, fields["floor"] = _plain(graph, clip.args[0]), float(clip.args[1].value)
    elif not rooted and (floored := with_number(graph, size, "maximum")):
        size, fields["floor"] = _plain(graph, floored[0]), floored[1]
    if not rooted and (root := made_by(graph, size, "sqrt")) is not None:
        size, rooted = _plain(graph, root.args[0]), True
    size, epsilon = with_number(graph, size, "add") or (size, 0.0)
    if (reduction := _reduction(graph, size, "mean", "sum")) is None or shape_of(reduction.args[0]) != shape_of(data):
        return None
    axes, averaged = axes_of(reduction), op_name(reduction) == "mean"
    if not rooted:
        magnitude = made_by(graph, uncast(graph, reduction.args[0]), "abs")
        kind = "l1" if magnitude is not None and not averaged and _same(graph, magnitude.args[0], data) else None
    elif (base := _squared(graph, reduction.args[0])) is None:
        return None
    elif averaged and (raw := _uncentred(graph, data, axes)) is not None:
        other = _uncentred(graph, base, axes)
        kind, data = "layer" if other is not None and _same(graph, raw, other) else None, raw
    else:
        kind = ("rms" if averaged else "l2") if _same(graph, base, data) else None
    return None if kind is None else emit_norm(graph, data, axes, kind=kind, epsilon=epsilon, **fields)


def emit_norm(graph: Graph, data: relax.Expr, axes: tuple[int, ...], **fields: Any) -> relax.Expr | None:
    """The anchor of a `Norm`, for matchers and converters alike; None if no template takes it.

    A reshape that splits the channels into groups goes into the workload, so that packed data stays packed.
    """
    shape, reshape = static_shape(data), made_by(graph, data, *RESHAPES)
    image = None if reshape is None else shape_of(reshape.args[0])
    if reshape is not None and image and len(image) == 4 and axes == tuple(range(2, len(shape))):
        if image[0] == shape[0] and not is_open(image[1], shape[1]) and shape[1] and image[1] % shape[1] == 0:
            data, axes, fields["groups"] = reshape.args[0], (1, 2, 3), shape[1]
    try:
        result = graph.emit(anchor(Norm(static_shape(data), axes, dtype=dtype_of(data), **fields), data))
    except Error:
        return None
    return graph.emit(relax.op.reshape(result, shape))


def _typed(graph: Graph, found: relax.Expr | None, call: relax.Call) -> relax.Expr | None:
    if found is None or shape_of(found) != shape_of(call):
        return None
    return graph.emit(relax.op.astype(found, dtype_of(call)))


def _inverted(graph: Graph, value: relax.Expr) -> tuple[relax.Expr, bool] | None:
    """What a value is one over, and whether it is one over the root of that."""
    call = made_by(graph, _plain(graph, value), "rsqrt", "divide", "power")
    if call is None:
        return None
    if op_name(call) == "divide":
        return (call.args[1], False) if number_of(call.args[0]) == 1 else None
    return (call.args[0], True) if op_name(call) == "rsqrt" or number_of(call.args[1]) == -0.5 else None


@matcher("divide", "multiply")
def _spelt_out(graph: Graph, call: relax.Call) -> relax.Expr | None:
    if dtype_of(call) not in FLOATS or shape_of(call) is None:
        return None
    if op_name(call) == "divide":
        return _typed(graph, _norm(graph, call.args[0], call.args[1], rooted=False), call)
    for data, factor in itertools.permutations(call.args):
        if (inverse := _inverted(graph, factor)) and (found := _norm(graph, data, *inverse)) is not None:
            return _typed(graph, found, call)
    return None


@matcher("where")
def _zero_where_empty(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """`where(size == 0, 0, data / size)`, whose last operand is a norm by now."""
    test, result = made_by(graph, call.args[0], "equal"), anchored(graph.producer(uncast(graph, call.args[2])))
    if test is None or result is None or (number_of(test.args[1]), number_of(call.args[1])) != (0, 0):
        return None
    again = _norm(graph, result.args[0], test.args[0], rooted=False, keeps_zeros=True)
    same = None if again is None else anchored(graph.producer(again))
    if same is None or vars(same.workload) != vars(result.workload) | {"keeps_zeros": True}:
        return None
    return _typed(graph, again, call)


@matcher("nn.layer_norm", "nn.rms_norm", "nn.group_norm", "nn.instance_norm")
def _named(graph: Graph, call: relax.Call) -> relax.Expr | None:
    emit, op, attrs, (data, *vectors) = graph.emit, relax.op, call.attrs, call.args
    shape, kind = shape_of(data), "rms" if op_name(call) == "nn.rms_norm" else "layer"
    if not shape or any(dtype_of(each) not in FLOATS for each in call.args):
        return None
    rank = len(shape)
    axes = along = tuple(int(axis) % rank for axis in attrs.axes)
    if hasattr(attrs, "channel_axis"):
        along = (int(attrs.channel_axis) % rank,)
    if list(along) != sorted(along):
        return None
    if groups := int(getattr(attrs, "num_groups", 0)):
        (channel,) = along
        data = emit(op.reshape(data, (*shape[:channel], groups, shape[channel] // groups, *shape[channel + 1 :])))
        axes = (channel + 1, *(axis + (axis > channel) for axis in axes))
    result = emit_norm(graph, data, tuple(sorted(axes)), kind=kind, epsilon=float(attrs.epsilon))
    if result is None:
        return None
    result, sizes = emit(op.reshape(result, shape)), [size if axis in along else 1 for axis, size in enumerate(shape)]
    # TVM's own definitions scale and shift whatever `scale` and `center` say.
    for vector, apply in zip(vectors, (op.multiply, op.add), strict=False):
        result = emit(apply(result, emit(op.reshape(emit(op.astype(vector, dtype_of(call))), sizes))))
    return result
