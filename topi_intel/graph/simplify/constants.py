"""Operators on constants, worked out in numpy. TVM's `FoldConstant` compiles a kernel for each, which takes seconds."""

import math
from collections.abc import Callable

import numpy as np
import tvm_ffi
from tvm import ir, relax, tirx

from ...ir import FREE_GROWTH, RESHAPES, array_of, constant, fixed_shape_of, op_name
from ..rewriter import Rewriter

_ANY_TYPE: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "add": np.add,
    "equal": np.equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "isfinite": np.isfinite,
    "isinf": np.isinf,
    "isnan": np.isnan,
    "less": np.less,
    "less_equal": np.less_equal,
    "logical_and": np.logical_and,
    "logical_not": np.logical_not,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": np.multiply,
    "negative": np.negative,
    "square": np.square,
    "subtract": np.subtract,
    "where": np.where,
}
_FLOAT_ONLY: dict[str, Callable[..., np.ndarray]] = {
    "divide": np.divide,
    "exp": np.exp,
    "log": np.log,
    "power": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sqrt": np.sqrt,
    "tanh": np.tanh,
}


def fold_constants(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    shape = fixed_shape_of(call)
    if shape is None or not call.args:
        return None
    if op_name(call) == "shape_to_tensor":
        sizes = _integers(getattr(call.args[0].ty, "values", None))
        return None if sizes is None else constant(np.array(sizes, np.int64))
    if op_name(call) == "arange" and (bounds := _integers(list(call.args))) and math.prod(shape) <= FREE_GROWTH:
        return constant(np.arange(bounds[0], bounds[1], bounds[2]).astype(str(call.ty.dtype)))
    operands = call.args[0].fields if isinstance(call.args[0], relax.Tuple) else call.args
    found = [array_of(operand) for operand in operands if isinstance(operand.ty, relax.TensorType)]
    arrays = [array for array in found if array is not None]
    if not arrays or len(arrays) < len(found):
        return None
    if math.prod(shape) > max(FREE_GROWTH, sum(array.size for array in arrays)):
        return None
    # A weight that many layers transpose stays one constant.
    earlier = rewriter.folded.setdefault(operands[0], [])
    for other, value in earlier:
        if tvm_ffi.structural_equal(other, call):
            return value
    with np.errstate(all="ignore"):
        result = _evaluate(call, arrays, shape)
        if result is None:
            return None
        value = constant(np.asarray(result).astype(str(call.ty.dtype), copy=False))
    if isinstance(operands[0], ir.GenericConst) and op_name(call) in (*RESHAPES, "permute_dims", "astype"):
        earlier.append((call, value))
    return value


def _evaluate(call: relax.Call, arrays: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray | None:
    name, first = op_name(call), arrays[0]
    if name in _ANY_TYPE:
        return _ANY_TYPE[name](*arrays)
    if name in _FLOAT_ONLY and first.dtype.kind == "f":
        return _FLOAT_ONLY[name](*arrays)
    if name in RESHAPES:
        return first.reshape(shape)
    if name in ("astype", "broadcast_to", "full"):
        return np.broadcast_to(first, shape)
    if name == "permute_dims":
        return first.transpose(_integers(call.attrs.axes))
    if name == "flip":
        return np.flip(first, call.attrs.axis)
    if name == "concat":
        return np.concatenate(arrays, call.attrs.axis)
    if name == "take" and call.attrs.mode != "nan" and first.size:
        return np.take(first, arrays[1], call.attrs.axis, mode="clip" if call.attrs.mode == "clip" else "wrap")
    if name == "strided_slice":
        return _slice(first, [_integers(getattr(argument, "fields", None)) for argument in call.args[1:]], shape)
    return None


def _slice(array: np.ndarray, arguments: list[list[int] | None], shape: tuple[int, ...]) -> np.ndarray | None:
    known = [argument for argument in arguments if argument is not None]
    if len(known) < len(arguments):
        return None
    index = [slice(None)] * array.ndim
    for axis, *bounds in zip(*known, strict=True):
        index[axis] = slice(*bounds)
    result = array[tuple(index)]
    return result if result.shape == shape else None


def _integers(values: list[tirx.Expr] | None) -> list[int] | None:
    if values is None or not all(isinstance(value, int | tirx.IntImm) for value in values):
        return None
    return [int(value) for value in values]
