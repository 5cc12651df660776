"""Arithmetic, casts and activations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from tvm import relax, te, tirx

from ....compute import activations
from ....dtypes import FLOAT8S
from ....errors import Error
from ....kernels.arithmetic import round_to_float8
from ....shapes.sizes import broadcast_shape
from ...network import device_dtype
from ..table import Node, Value, broadcast_element, converter

_COMBINE = {
    "Add": relax.op.add,
    "Div": relax.op.divide,
    "Max": relax.op.maximum,
    "Min": relax.op.minimum,
    "Mul": relax.op.multiply,
    "Sub": relax.op.subtract,
    "Sum": relax.op.add,
}
_RELAX = {"Relu": relax.op.nn.relu, "Sigmoid": relax.op.sigmoid, "Tanh": relax.op.tanh}
# A formula, and the attributes that it takes in order, with ONNX's defaults.
_FORMULAS: dict[str, tuple[Callable[..., tirx.Expr], dict[str, float]]] = {
    "Celu": (activations.celu, {"alpha": 1.0}),
    "Elu": (activations.elu, {"alpha": 1.0}),
    "HardSigmoid": (activations.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": (activations.hard_swish, {}),
    "Mish": (activations.mish, {}),
    "Selu": (activations.selu, {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875}),
    "Softsign": (activations.softsign, {}),
    "Swish": (activations.swish, {"alpha": 1.0}),
}


def _pointwise(node: Node, formula: Callable[..., tirx.Expr], *indices: int) -> relax.Expr:
    """`formula` on the elements of some inputs, broadcast together."""
    shape = broadcast_shape(*map(node.shape, indices))

    def element(at: tuple[tirx.Var, ...], *operands: te.Tensor) -> tirx.Expr:
        return formula(*(broadcast_element(operand, at) for operand in operands))

    return node.compute(shape, element, *map(node.tensor, indices))


@converter(*_COMBINE, fold=True)
def _combine(node: Node) -> relax.Expr:
    divisor = node.known(1)
    if node.proto.op_type == "Div" and divisor is not None and divisor.dtype.kind in "iu" and not divisor.all():
        raise Error("it divides an integer by zero")
    return functools.reduce(lambda x, y: node.emit(_COMBINE[node.proto.op_type](x, y)), node.tensors())


@converter("Mean", fold=True)
def _mean(node: Node) -> relax.Expr:
    total = functools.reduce(lambda x, y: node.emit(relax.op.add(x, y)), node.tensors())
    return relax.op.divide(total, node.scalar(len(node.inputs)))


@converter("Where", fold=True)
def _where(node: Node) -> relax.Expr:
    return relax.op.where(*node.tensors())


@converter("Pow", fold=True)
def _power(node: Node) -> relax.Expr:
    base, exponent, dtype = node.tensor(0), node.known(1), node.dtype()
    if exponent is not None and exponent.size == 1 and exponent.ndim <= len(node.shape()):
        if exponent.item() in (1, 2, 3, 4):
            return functools.reduce(lambda x, y: node.emit(relax.op.multiply(x, y)), [base] * int(exponent.item()))
        if exponent.item() == 0.5 and "float" in dtype:
            return relax.op.sqrt(base)
    if "float" not in dtype and "float" not in node.dtype(1):
        return _pointwise(node, _integer_power, 0, 1)
    result = relax.op.power(*(relax.op.astype(x, "float32") for x in node.tensors()))
    if "float" not in dtype:  # OpenCL's pow may fall a few units in the last place short of a whole result.
        result = relax.op.multiply(result, node.scalar(1 + 2**-21, "float32"))
    return relax.op.astype(result, dtype)


def _integer_power(base: Any, exponent: Any) -> tirx.Expr:
    """By squaring, since float32 holds few integers. Past an exponent of 63, only 0, 1 and -1 do not overflow."""
    square, exponent = tirx.convert(base), tirx.convert(exponent).astype("int64")
    zero, one = (tirx.const(number, str(square.ty.dtype)) for number in (0, 1))
    result = tirx.Select(tirx.all(tirx.any(exponent < 0, exponent > 63), (square * square != one)), zero, one)
    for bit in range(6):
        result, square = result * tirx.Select((exponent >> bit) % 2 == 1, square, one), square * square
    return result


@converter("Mod", fold=True)
def _remainder(node: Node) -> relax.Expr:
    dtype = node.dtype()
    # OpenCL widens narrower types in the middle of an expression, which its `select` then rejects.
    wide = "float32" if "float" in dtype else "int32" if np.dtype(dtype).itemsize < 4 else dtype

    def formula(x: Any, y: Any) -> tirx.Expr:
        x, y, zero = x.astype(wide), y.astype(wide), tirx.const(0, wide)
        if wide != "float32":
            return (tirx.truncmod if node.get("fmod") else tirx.floormod)(x, y).astype(dtype)
        rest = tirx.fmod(x, y)
        opposite = tirx.any(tirx.all(rest < zero, zero < y), tirx.all(zero < rest, y < zero))
        return (rest if node.get("fmod") else tirx.Select(opposite, rest + y, rest)).astype(dtype)

    return _pointwise(node, formula, 0, 1)


@converter("BitShift", fold=True)
def _bit_shift(node: Node) -> relax.Expr:
    """OpenCL takes the count modulo the width. In ONNX, a negative or larger one shifts everything out."""
    dtype, direction = node.dtype(), node.get("direction")
    if direction not in ("LEFT", "RIGHT"):
        raise Error(f"its direction {direction!r} is unknown")

    def formula(x: Any, count: Any) -> tirx.Expr:
        zero, most = tirx.const(0, dtype), tirx.const(np.iinfo(dtype).bits - 1, dtype)
        inside = tirx.all(count >= zero, count <= most)
        if direction == "RIGHT" and np.iinfo(dtype).min:  # The sign fills what is shifted out.
            return x >> tirx.Select(inside, count, most)
        return tirx.Select(inside, x << count if direction == "LEFT" else x >> count, zero)

    return _pointwise(node, formula, 0, 1)


@converter("IsInf", fold=True)
def _is_infinite(node: Node) -> relax.Expr:
    x, largest = node.tensor(0), node.scalar(math.inf)
    signs = [node.get("detect_positive", 1), node.get("detect_negative", 1)]
    tests = [relax.op.equal(x, largest), relax.op.equal(x, relax.op.negative(largest))]
    chosen = [test for test, sign in zip(tests, signs, strict=True) if sign]
    return functools.reduce(relax.op.logical_or, chosen) if chosen else relax.op.zeros(node.shape(), "bool")


def _cast(node: Node, dtype: object) -> Value:
    known = node.known(0)
    if known is not None and str(dtype) not in FLOAT8S:
        device_dtype(dtype, "its result")
        return known.astype(str(dtype))
    if str(dtype) in FLOAT8S:
        return _pointwise(node, lambda x: round_to_float8(x, str(dtype), node.get("saturate", 1)), 0)
    dtype = device_dtype(dtype, "its result")
    if dtype == node.dtype():
        return node.tensor(0)
    if dtype == "bool":
        return relax.op.not_equal(node.tensor(0), node.scalar(0))
    return relax.op.astype(node.tensor(0), dtype)


@converter("Cast", fold=True)
def _cast_to(node: Node) -> Value:
    return _cast(node, onnx.helper.tensor_dtype_to_np_dtype(node.get("to")))


@converter("CastLike", fold=True)
def _cast_like(node: Node) -> Value:
    return _cast(node, node.dtype(1))


@converter(*_RELAX)
def _activation(node: Node) -> relax.Expr:
    if node.proto.op_type == "Relu" and "float" not in node.dtype():
        return relax.op.maximum(node.tensor(0), node.scalar(0))
    return _RELAX[node.proto.op_type](node.tensor(0))


@converter(*_FORMULAS)
def _formula(node: Node) -> relax.Expr:
    formula, defaults = _FORMULAS[node.proto.op_type]
    return _pointwise(node, lambda x: formula(x, *(node.get(*entry) for entry in defaults.items())), 0)


@converter("LeakyRelu")
def _leaky_relu(node: Node) -> relax.Expr:
    return relax.op.nn.leakyrelu(node.tensor(0), node.get("alpha", 0.01))


@converter("Softplus")
def _softplus(node: Node) -> relax.Expr:
    return relax.op.nn.softplus(node.tensor(0))


@converter("Gelu")
def _gelu(node: Node) -> relax.Expr:
    forms = {"none": relax.op.nn.gelu, "tanh": relax.op.nn.gelu_tanh}
    if (form := node.get("approximate", "none")) not in forms:
        raise Error(f"its approximation {form!r} is unknown")
    return forms[form](node.tensor(0))


@converter("PRelu")
def _prelu(node: Node) -> relax.Expr:
    if node.opset < 7 and len(node.shape(1)) == 1 and len(node.shape()) > 2:  # The slope then followed the channels.
        return relax.op.nn.prelu(*node.tensors(), axis=1)
    return _pointwise(node, activations.prelu, 0, 1)


@converter("Clip", fold=True)
def _clip(node: Node) -> relax.Expr:
    given = [index for index in (1, 2) if node.has(index)]
    if any(math.prod(node.shape(index)) != 1 for index in given):
        raise Error("its bounds must be scalars")
    if "float" in node.dtype() and all(node.known(index) is not None for index in given):
        low = node.constant(1).item() if node.has(1) else node.get("min", -math.inf)
        high = node.constant(2).item() if node.has(2) else node.get("max", math.inf)
        return relax.op.clip(node.tensor(0), relax.prim_value(float(low)), relax.prim_value(float(high)))

    def element(at: tuple[tirx.Var, ...], x: te.Tensor, *bounds: te.Tensor) -> tirx.Expr:
        scalars = {index: bound(*[0] * len(bound.shape)) for index, bound in zip(given, bounds, strict=True)}
        return activations.clip(x(*at), scalars.get(1), scalars.get(2))

    return node.compute(node.shape(), element, node.tensor(0), *map(node.tensor, given))
