"""Finds attention, by name or spelt out: a product, scales and masks in any order, a softmax, and a second product."""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass

import numpy as np
from tvm import relax

from ...errors import Error
from ...ir import RESHAPES, Shape, constant, dtype_of, op_name, shape_of, static_shape
from ...shapes import sizes
from ...workloads import FLOATS
from ..matching import Graph, made_by, matcher, number_of, uncast, with_number
from .emit import emit_attention, heads_first


@dataclass(frozen=True)
class _Scores:
    """`where(mask, scale * query @ key, fill) + bias`. The key is transposed, and all broadcast as they stand."""

    query: relax.Expr
    key: relax.Expr
    scale: float = 1.0
    mask: relax.Expr | None = None
    fill: float = -math.inf
    bias: relax.Expr | None = None
    causal: int | None = None


def _scaled(graph: Graph, value: relax.Expr) -> tuple[relax.Expr, float] | None:
    """The tensor and the positive number that a value is the product of."""
    found = with_number(graph, value, "multiply")
    quotient = made_by(graph, value, "divide")
    if quotient is not None and (divisor := number_of(quotient.args[1])):
        found = (quotient.args[0], 1 / divisor) if shape_of(quotient.args[0]) == shape_of(value) else None
    return found if found is not None and 0 < found[1] < math.inf else None


def _as_float32(graph: Graph, value: relax.Expr) -> relax.Expr:
    return graph.shared(relax.op.astype(value, "float32"))


def _number(value: float) -> relax.Expr:
    return constant(np.array(value, np.float32))


def _regrouped(graph: Graph, value: relax.Expr) -> relax.Expr | None:
    """A value before a reshape of its leading axes alone, which PyTorch puts around each `bmm`."""
    call, shape = made_by(graph, value, *RESHAPES), shape_of(value) or ()
    before = () if call is None else shape_of(call.args[0]) or ()
    return call.args[0] if call is not None and len(shape) > 1 and before[-2:] == shape[-2:] else None


def _with_leading(graph: Graph, value: relax.Expr, leading: Shape) -> relax.Expr:
    return graph.shared(relax.op.reshape(value, (*leading, *static_shape(value)[-2:])))


def _is_batched(product: relax.Call) -> bool:
    """Whether neither operand of a `matmul` is broadcast."""
    shapes = [shape_of(each) or () for each in (product, *product.args)]
    return all(len(shape) > 1 and shape[:-2] == shapes[0][:-2] for shape in shapes)


def _hides_all(graph: Graph, test: relax.Expr, scores: relax.Expr) -> bool:
    """Whether a test is `not any(scores != -inf)` along the keys, as PyTorch's safe softmax spells it."""
    for name in ("logical_not", "astype", "max", "astype", "logical_not", "equal"):
        if (call := made_by(graph, test, name)) is None:
            return False
        if name == "max" and (
            [int(axis) % scores.ty.ndim for axis in call.attrs.axis or ()] != [scores.ty.ndim - 1]
            or not call.attrs.keepdims
        ):
            return False
        test = call.args[0]
    return call is not None and test.same_as(scores) and number_of(call.args[1]) == -math.inf


def _unguarded(graph: Graph, value: relax.Expr) -> relax.Expr | None:
    """The probabilities, before a `where` that gives zeros to the queries that see no key."""
    if (choice := made_by(graph, value, "where")) is None:
        return None
    test, zero, probabilities = choice.args
    filled = made_by(graph, zero, "full_like")
    if number_of(zero if filled is None else filled.args[1]) != 0 or shape_of(probabilities) != shape_of(value):
        return None
    nan, softmax = made_by(graph, test, "isnan"), made_by(graph, probabilities, "nn.softmax")
    if nan is not None:
        return uncast(graph, probabilities) if nan.args[0].same_as(probabilities) else None
    return probabilities if softmax is not None and _hides_all(graph, test, softmax.args[0]) else None


def _scores(graph: Graph, value: relax.Expr) -> _Scores | None:
    """Goes back from the softmax to the first product."""
    op, shape = relax.op, shape_of(value)
    call = graph.producer(value := uncast(graph, value))
    if call is None or shape is None:
        return None
    factors = call.args if op_name(call) == "matmul" else ()
    if (before := _regrouped(graph, value)) is not None:
        if (product := made_by(graph, before, "matmul")) is not None and _is_batched(product):
            factors = [_with_leading(graph, arg, shape[:-2]) for arg in product.args]
    if factors and len(shape) > 1 and all(arg.ty.ndim == len(shape) for arg in factors):
        (query, first), (key, second) = (_scaled(graph, arg) or (arg, 1.0) for arg in factors)
        return _Scores(query, key, first * second)
    if (scaled := _scaled(graph, value)) and (inner := _scores(graph, scaled[0])):
        bias = None if inner.bias is None else graph.shared(op.multiply(inner.bias, _number(scaled[1])))
        return dataclasses.replace(inner, scale=inner.scale * scaled[1], fill=inner.fill * scaled[1], bias=bias)
    operands = call.args[-2:] if op_name(call) in ("add", "where") else ()
    for own, other in itertools.permutations(operands) if operands else ():
        fill = number_of(other) if op_name(call) == "where" else 0.0
        if fill is None or shape_of(own) != shape or shape_of(other) is None or not (inner := _scores(graph, own)):
            continue
        if op_name(call) == "add":
            bias = _as_float32(graph, other)
            return dataclasses.replace(
                inner, bias=bias if inner.bias is None else graph.shared(op.add(inner.bias, bias))
            )
        if not fill < math.inf or (inner.mask is not None and inner.fill != fill):
            return None
        order = 1 if own.same_as(call.args[1]) else -1
        mask = call.args[0] if order == 1 else graph.shared(op.logical_not(call.args[0]))
        bias = None if inner.bias is None else graph.shared(op.where(call.args[0], *[inner.bias, _number(0)][::order]))
        mask = mask if inner.mask is None else graph.shared(op.logical_and(inner.mask, mask))
        return dataclasses.replace(inner, mask=mask, fill=fill, bias=bias)
    return None


def _as_4d(graph: Graph, value: relax.Expr, leading: Shape) -> relax.Expr:
    """As (batch, heads, ., .), where the scores' axes before the last two are `leading`."""
    shape = (1,) * (len(leading) + 2 - value.ty.ndim) + static_shape(value)
    if len(leading) > 2 and math.prod(shape[:-3]) != 1:
        value = graph.shared(relax.op.broadcast_to(value, (*leading[:-1], *shape[-3:])))
        shape = static_shape(value)
    return graph.shared(relax.op.reshape(value, (math.prod(shape[:-3]), math.prod(shape[-3:-2]), *shape[-2:])))


def _transposed(graph: Graph, value: relax.Expr) -> relax.Expr:
    """The last two axes swapped. It goes below a reshape of the other axes, to cancel an exporter's own transpose."""
    *leading, rows, columns = static_shape(value)
    reshape = made_by(graph, value, *RESHAPES)
    if reshape is not None and (shape_of(reshape.args[0]) or ())[-2:] == (rows, columns):
        return graph.shared(relax.op.reshape(_transposed(graph, reshape.args[0]), (*leading, columns, rows)))
    if 1 in (rows, columns):
        return graph.shared(relax.op.reshape(value, (*leading, columns, rows)))
    return graph.shared(relax.op.permute_dims(value, [*range(len(leading)), len(leading) + 1, len(leading)]))


def _attention(graph: Graph, scores: _Scores, value: relax.Expr, keeps_zeros: bool = False) -> relax.Expr | None:
    """The result as (batch, queries, heads, depth)."""
    *leading, _, _ = static_shape(scores.query)
    for shape in map(static_shape, (scores.key, value)):
        if shape[:-3] != tuple(leading[:-1]) or len(shape) != len(leading) + 2:
            return None
    query, key, value = (
        _as_4d(graph, x, tuple(leading)) for x in (scores.query, _transposed(graph, scores.key), value)
    )
    given = {"bias": scores.bias, "mask": scores.mask}
    masks = {name: _transposed(graph, _as_4d(graph, x, tuple(leading))) for name, x in given.items() if x is not None}
    fill = scores.fill if math.isfinite(scores.fill) else None
    fields = dict(scale=scores.scale, causal=scores.causal, fill=fill, keeps_zeros=keeps_zeros)
    try:
        return emit_attention(graph, query, key, value, **masks, **fields)
    except Error:
        return None


@matcher("matmul")
def _spelt_out(graph: Graph, call: relax.Call) -> relax.Expr | None:
    probabilities, value, shape = uncast(graph, call.args[0]), call.args[1], shape_of(call)
    before = _regrouped(graph, probabilities) if _is_batched(call) else None
    if before is not None:
        probabilities, shape = uncast(graph, before), (*static_shape(before)[:-1], static_shape(call)[-1])
    unguarded = _unguarded(graph, probabilities)
    softmax = made_by(graph, probabilities if unguarded is None else unguarded, "nn.softmax")
    if softmax is None or not shape or dtype_of(call) not in FLOATS or softmax.attrs.axis not in (-1, len(shape) - 1):
        return None
    scores = _scores(graph, softmax.args[0])
    if scores is None or any(shape_of(each) is None for each in (scores.query, scores.key, call.args[1])):
        return None
    if static_shape(scores.query)[:-1] != shape[:-1] or 0 in (*shape, *static_shape(scores.key)):
        return None
    value = value if before is None else _with_leading(graph, value, shape[:-2])
    if (result := _attention(graph, scores, value, keeps_zeros=unguarded is not None)) is None:
        return None
    result = heads_first(graph, graph.emit(relax.op.astype(result, dtype_of(call))))
    return graph.emit(relax.op.reshape(result, static_shape(call)))


@matcher("nn.attention", "nn.attention_bias")
def _named(graph: Graph, call: relax.Call) -> relax.Expr | None:
    if any(not shape_of(arg) or 0 in static_shape(arg) for arg in call.args) or call.attrs.window_size is not None:
        return None
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    query, key, value = (graph.emit(relax.op.permute_dims(*pair)) for pair in zip(call.args, orders, strict=False))
    (*_, queries, depth), keys, attrs = static_shape(query), static_shape(key)[3], call.attrs
    offsets = {None: None, "TopLeft": 0, "BottomRight": sizes.larger(keys - queries, queries - keys)}
    scale = depth**-0.5 if attrs.scale is None else float(attrs.scale.value)
    bias = _as_float32(graph, call.args[3]) if len(call.args) > 3 else None
    return _attention(graph, _Scores(query, key, scale, bias=bias, causal=offsets[attrs.causal_mask]), value)
