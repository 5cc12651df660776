"""Rules for `quantize` and `dequantize`: they move outwards past what only moves data, cancel, and fold."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax, te

from ...ir import DEQUANTIZES, RESHAPES, array_of, constant, dtype_of, op_name, shape_of
from ...kernels.arithmetic import dequantize, quantize
from ...workloads import BYTES
from ..rewriter import Rewriter


def _per_tensor(call: relax.Call) -> bool:
    return all(shape_of(each) in ((), (1,)) for each in call.args[1:])


def _again(rewriter: Rewriter, call: relax.Call, value: relax.Expr, axis: int = 0) -> relax.Expr:
    """A `quantize` or `dequantize` of another value."""
    operator = getattr(relax.op, op_name(call))
    return rewriter.emit(operator(rewriter.emit(value), *call.args[1:], axis, dtype_of(call)))


def _dequantize_of(rewriter: Rewriter, value: relax.Expr) -> relax.Call | None:
    source = rewriter.producer(value)
    return source if op_name(source) == "dequantize" else None


def _moved_axis(move: relax.Call, axis: int) -> int | None:
    """The axis of the result that is one whole axis of the source."""
    before, after = shape_of(move.args[0]), shape_of(move)
    if before is None or after is None:
        return None
    axis %= len(before)
    if op_name(move) == "permute_dims":
        order = reversed(range(len(before))) if move.attrs.axes is None else move.attrs.axes
        return [int(each) % len(before) for each in order].index(axis)
    wanted = before[axis], math.prod(before[:axis])
    found = (index for index, size in enumerate(after) if (size, math.prod(after[:index])) == wanted)
    return next(found, None) if op_name(move) in RESHAPES else None


def move_integers(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    """Move the integers, and dequantise afterwards."""
    if op_name(call) not in RESHAPES | {"permute_dims", "strided_slice"}:
        return None
    source = _dequantize_of(rewriter, call.args[0])
    axis = None if source is None else 0 if _per_tensor(source) else _moved_axis(call, int(source.attrs.axis))
    if source is None or axis is None:
        return None
    return _again(rewriter, source, relax.Call(call.op, [source.args[0], *call.args[1:]], call.attrs), axis)


def quantize_early(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    """Quantise ahead of a reshape or a concatenation, in the kernel that computes the values; or not at all."""
    source = rewriter.producer(call.args[0]) if op_name(call) == "quantize" and _per_tensor(call) else None
    if source is None:
        return None
    if op_name(source) == "dequantize" and dtype_of(source.args[0]) == dtype_of(call) and dtype_of(call) in BYTES:
        arrays = [array_of(each) for each in (*source.args[1:], *call.args[1:])]
        numbers = [array.item() for array in arrays if array is not None and array.size == 1]
        return source.args[0] if len(numbers) == 4 and numbers[:2] == numbers[2:] and numbers[0] else None
    if op_name(source) in RESHAPES and (shape := shape_of(call)):
        return rewriter.emit(relax.op.reshape(_again(rewriter, call, source.args[0]), shape))
    parts = getattr(source.args[0], "fields", ()) if op_name(source) == "concat" else ()
    if any(_dequantize_of(rewriter, part) is not None for part in parts):
        return rewriter.emit(relax.op.concat([_again(rewriter, call, part) for part in parts], source.attrs.axis))
    return None


def pool_bytes(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    """The pool's template takes the maximum of bytes too, read as floats, which hold them exactly."""
    if op_name(call) != "nn.max_pool2d" or dtype_of(call) not in BYTES:
        return None
    unit = constant(np.ones((), np.float32)), constant(np.zeros((), dtype_of(call)))
    floats = rewriter.emit(relax.op.dequantize(call.args[0], *unit, 0, "float32"))
    pooled = rewriter.emit(relax.Call(call.op, [floats], call.attrs))
    return rewriter.emit(relax.op.quantize(pooled, *unit, 0, dtype_of(call)))


def _constant_operands(call: relax.Call) -> list[np.ndarray] | None:
    arrays = [array for array in map(array_of, call.args) if array is not None]
    if len(arrays) < 3 or "float8" in dtype_of(call) + dtype_of(call.args[0]):
        return None
    rank = arrays[0].ndim
    shape = [-1 if axis == int(call.attrs.axis) % rank else 1 for axis in range(rank)]
    return [arrays[0], arrays[1].astype(np.float32).reshape(shape), arrays[2].astype(np.int32).reshape(shape)]


def fold_quantize(_rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    """Training with quantisation leaves float weights, each followed by a `quantize`."""
    if op_name(call) != "quantize" or (operands := _constant_operands(call)) is None:
        return None
    (x, scale, zero_point), limits = operands, np.iinfo(dtype_of(call))
    with np.errstate(all="ignore"):
        steps = np.rint(x.astype(np.float32) / scale) + zero_point
    return constant(np.asarray(np.fmin(np.fmax(steps, limits.min), limits.max)).astype(limits.dtype))


def fold_dequantize(_rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    """For biases, and the weights of products that run in float."""
    if op_name(call) != "dequantize" or (operands := _constant_operands(call)) is None:
        return None
    q, scale, zero_point = operands
    with np.errstate(all="ignore"):
        return constant(np.asarray((q.astype(np.int32) - zero_point).astype(np.float32) * scale).astype(dtype_of(call)))


def _legalizer(formula: Callable[..., Any], attrs: dict[str, bool]) -> Callable[..., relax.Expr]:
    def rule(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        integers = call if op_name(call) == "quantize" else call.args[0]
        if "int" not in dtype_of(integers) or "int" not in dtype_of(call.args[2]):
            return call.op.get_attr("FLegalize")(builder, call)
        shared = [shape_of(each) in ((), (1,)) for each in call.args[1:]]

        def define(x: te.Tensor, *parameters: te.Tensor) -> te.Tensor:
            def element(*at: Any) -> Any:
                pairs = zip(parameters, shared, strict=True)
                own = (each(*[0] * each.ndim) if one else each(at[int(call.attrs.axis)]) for each, one in pairs)
                return formula(x(*at), *own, dtype_of(call))

            return te.compute(x.shape, element, name=formula.__name__)

        return builder.call_te(define, *call.args, primfunc_name_hint=formula.__name__, primfunc_attrs=attrs)

    return rule


LEGALIZERS = {
    "relax.quantize": _legalizer(quantize, {}),
    "relax.dequantize": _legalizer(dequantize, {DEQUANTIZES: True}),
}
