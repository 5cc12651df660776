"""Rules that bring elementwise operators next to the anchor whose epilogue they can be."""

from __future__ import annotations

import math

from tvm import relax

from ...ir import RESHAPES, array_of, op_name, shape_of, static_shape
from ...kernels.anchor import NAME
from ..rewriter import Rewriter
from ..simplify.layouts import ELEMENTWISE

_FARTHEST = 16


def _follows_anchor(rewriter: Rewriter, value: relax.Expr) -> bool:
    for _ in range(_FARTHEST):
        call = rewriter.producer(value)
        if call is None or op_name(call) not in ELEMENTWISE:
            return op_name(call) == NAME
        value = next((arg for arg in call.args if isinstance(arg, relax.Var)), None)
    return False


def before_reshape(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    """Exporters flatten around each dense layer. 4-D results are left alone: they may be packed."""
    shape = shape_of(call) if op_name(call) in ELEMENTWISE else None
    reshapes = [rewriter.producer(arg) for arg in call.args if shape and shape_of(arg) == shape]
    sources = [each.args[0] for each in reshapes if each is not None and op_name(each) in RESHAPES]
    source = next((x for x in sources if shape_of(x) and x.ty.ndim != 4 and _follows_anchor(rewriter, x)), None)
    if source is None or shape is None:
        return None
    before, shapes = static_shape(source), []
    for own in (shape_of(arg) if isinstance(arg.ty, relax.TensorType) else () for arg in call.args):
        if own is None or (own != shape and math.prod(own) != 1 and not math.prod(own) == own[-1] == before[-1]):
            return None
        shapes.append(before if own == shape else own[-1:])
    args = [
        rewriter.emit(relax.op.reshape(arg, own)) if own else arg for arg, own in zip(call.args, shapes, strict=True)
    ]
    return rewriter.emit(relax.op.reshape(rewriter.emit(rewriter.with_arguments(call, args)), shape))


def drop_neutral(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    """Times one or plus zero after a reshape, as between an exported GroupNorm's two reshapes, which then cancel."""
    neutral = {"multiply": 1, "add": 0}.get(op_name(call))
    if neutral is None or op_name(rewriter.producer(call.args[0])) not in RESHAPES:
        return None
    array, shape = array_of(call.args[1]), shape_of(call)
    return (
        call.args[0]
        if array is not None and (array == neutral).all() and shape and shape == shape_of(call.args[0])
        else None
    )
