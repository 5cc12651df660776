"""Rules that bring elementwise operators next to the anchor whose epilogue they can be."""

from __future__ import annotations

import functools
import math

from tvm import relax

from ...ir import RESHAPES, array_of, op_name, shape_of, static_shape, variables
from ...kernels.anchor import NAME
from ..elementwise import is_elementwise, tensors_of, with_tensors
from ..rewriter import Rewriter

_FARTHEST = 16


def _last_anchor(rewriter: Rewriter, value: relax.Expr) -> int:
    """The position of the anchor that a value follows by elementwise operators, or -1 if there is none."""
    for _ in range(_FARTHEST):
        call = rewriter.producer(value)
        if not is_elementwise(rewriter, call):
            return rewriter.position(value) if op_name(call) == NAME else -1
        value = next(variables(call), None)
    return -1


def before_reshape(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    """Moves an elementwise call above a reshape, as exporters put around each dense layer.

    It goes only towards the latest anchor among its operands, since only that one can take it as an epilogue. So it
    never moves back. 4-D results are left alone: they may be packed.
    """
    shape = shape_of(call)
    operands = [arg for arg in variables(call) if shape and shape_of(arg) == shape]
    reshapes = [each for each in map(rewriter.producer, operands) if each is not None and op_name(each) in RESHAPES]
    sources = [each.args[0] for each in reshapes if shape_of(each.args[0]) and each.args[0].ty.ndim != 4]
    if not sources or shape is None or not is_elementwise(rewriter, call):
        return None
    position = functools.partial(_last_anchor, rewriter)
    if position(source := max(sources, key=position)) <= max(map(position, operands)):
        return None
    before, shapes = static_shape(source), []
    for own in map(static_shape, tensors := tensors_of(call)):
        if own != shape and math.prod(own) != 1 and not math.prod(own) == own[-1] == before[-1]:
            return None
        shapes.append(before if own == shape else own[-1:])
    args = [rewriter.emit(relax.op.reshape(x, own)) if own else x for x, own in zip(tensors, shapes, strict=True)]
    return rewriter.emit(relax.op.reshape(with_tensors(rewriter, call, args), shape))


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
