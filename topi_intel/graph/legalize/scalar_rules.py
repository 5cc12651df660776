"""`LegalizeOps` rules with our own formulas, where TVM's turn NaN into a number, overflow or fail."""

from collections.abc import Callable
from typing import Any

from tvm import ir, relax, te, tirx

from ...compute import activations
from ...dtypes import FLOATS
from ...ir import call_te, static_shape
from ...kernels.arithmetic import quotient

__all__ = ["RULES"]

Rule = Callable[[relax.BlockBuilder, relax.Call], relax.Expr]


def _number(value: Any) -> Any:
    return value.value if isinstance(value, tirx.IntImm | tirx.FloatImm) else value


def _unary(formula: Callable[..., tirx.Expr], *attributes: str) -> Rule:
    """A rule for `formula(x, *the call's further arguments, *its named attributes)`."""

    def rule(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        def define(x: te.Tensor, *parameters: Any) -> te.Tensor:
            return te.compute(x.shape, lambda *at: formula(x(*at), *parameters), name=formula.__name__)

        parameters = [*call.args[1:], *(getattr(call.attrs, name) for name in attributes)]
        return builder.call_te(define, call.args[0], *map(_number, parameters), primfunc_name_hint=formula.__name__)

    return rule


def _widened(name: str) -> Rule:
    """TVM can print these functions for float32 only."""

    def formula(x: tirx.Expr) -> tirx.Expr:
        return getattr(tirx, name)(x.astype("float32")).astype(str(tirx.convert(x).ty.dtype))

    formula.__name__ = name
    return _unary(formula)


def _prelu(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    def prelu(x: te.Tensor, slope: te.Tensor) -> te.Tensor:
        shared = _number(slope.shape[0]) == 1
        axis = int(call.attrs.axis)
        return te.compute(x.shape, lambda *at: activations.prelu(x(*at), slope(0 if shared else at[axis])), "prelu")

    return builder.call_te(prelu, *call.args)


def _broadcast(
    builder: relax.BlockBuilder, call: relax.Call, formula: Callable[..., tirx.Expr], *args: Any
) -> relax.Expr:
    def element(operand: Any, at: tuple[tirx.Expr, ...]) -> tirx.Expr:
        if not isinstance(operand, te.Tensor):
            return operand
        trailing = at[len(at) - len(operand.shape) :]
        return operand(*(0 if _number(size) == 1 else i for i, size in zip(trailing, operand.shape, strict=True)))

    def define(shape: list[tirx.Expr], *operands: Any) -> te.Tensor:
        return te.compute(shape, lambda *at: formula(*(element(x, at) for x in operands)), name=formula.__name__)

    return builder.call_te(define, call.ty.shape, *args, primfunc_name_hint=formula.__name__)


def _binary(formula: Callable[[tirx.Expr, tirx.Expr], tirx.Expr]) -> Rule:
    def rule(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        # Both formulas are symmetric, and need no test for NaN on a literal second operand.
        x, y = reversed(call.args) if isinstance(call.args[0], ir.GenericConst) else call.args
        if isinstance(y, ir.GenericConst) and y.ty.ndim == 0:
            y = tirx.const(y.value.numpy().item(), str(y.ty.dtype))
        return _broadcast(builder, call, formula, x, y)

    return rule


def _exactly(rounding: Callable[[tirx.Expr, tirx.Expr, tirx.Expr], tirx.Expr]) -> Rule:
    """A rule for `rounding(x / y, x, y)` on floats, with the exact quotient: it may be on its way to an integer."""

    def rule(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
        dtype = str(call.ty.dtype)
        if dtype not in FLOATS or not all(isinstance(x.ty, relax.TensorType) for x in call.args):
            return call.op.get_attr("FLegalize")(builder, call)

        def divide(x: tirx.Expr, y: tirx.Expr) -> tirx.Expr:
            return rounding(quotient(x, y), x.astype("float32"), y.astype("float32")).astype(dtype)

        return _broadcast(builder, call, divide, *call.args)

    return rule


def _pixel_shuffle(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """TVM's rule calls a function that it does not have."""
    factor = int(call.attrs.upscale_factor)

    def define(data: te.Tensor) -> te.Tensor:
        def element(*index: tirx.Expr) -> tirx.Expr:
            *images, channel, y, x = index
            return data(*images, (channel * factor + y % factor) * factor + x % factor, y // factor, x // factor)

        return te.compute(static_shape(call), element, name="pixel_shuffle")

    return call_te(builder, define, call.args, "pixel_shuffle")


RULES: dict[str, Rule] = {
    "relax.clip": _unary(activations.clip),
    "relax.divide": _exactly(lambda ratio, _x, _y: ratio),
    "relax.floor_divide": _exactly(lambda ratio, _x, _y: tirx.floor(ratio)),
    "relax.floor_mod": _exactly(lambda ratio, x, y: x - tirx.floor(ratio) * y),
    "relax.erf": _unary(activations.erf),
    "relax.maximum": _binary(activations.maximum),
    "relax.minimum": _binary(activations.minimum),
    "relax.nn.gelu": _unary(activations.gelu),
    "relax.nn.gelu_tanh": _unary(activations.gelu_tanh),
    "relax.nn.leakyrelu": _unary(activations.leaky_relu, "alpha"),
    "relax.nn.pixel_shuffle": _pixel_shuffle,
    "relax.nn.prelu": _prelu,
    "relax.nn.relu": _unary(activations.relu),
    "relax.nn.selu": _unary(activations.selu),
    "relax.nn.silu": _unary(activations.swish),
    "relax.nn.softplus": _unary(activations.softplus, "beta", "threshold"),
    "relax.sigmoid": _unary(activations.sigmoid),
    "relax.tanh": _unary(activations.tanh),
    **{f"relax.{name}": _widened(name) for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "tan")},
}
