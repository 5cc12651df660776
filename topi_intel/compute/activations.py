"""Activations as scalar functions, from one TVM expression to another. Each serves as an `epilogue`.

NaN passes through all of them. So they test only with a strict comparison whose false side keeps the value: `max` and
`min` drop a NaN, and TVM's simplifier turns `not x < 0` into `x >= 0`.
"""

import math
from collections.abc import Callable

from tvm import tirx
from tvm.tirx import Expr, Select

from ..kernels.arithmetic import maximum, minimum

__all__ = [
    "abs",
    "celu",
    "clip",
    "elu",
    "erf",
    "gelu",
    "gelu_tanh",
    "hard_sigmoid",
    "hard_swish",
    "leaky_relu",
    "maximum",
    "minimum",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "rrelu",
    "selu",
    "sigmoid",
    "softplus",
    "softsign",
    "sqrt",
    "swish",
    "tanh",
]


def _value(x: Expr) -> Expr:
    """A TE tensor's element is not yet an expression."""
    return tirx.convert(x)


def _like(number: Expr | float, x: Expr) -> Expr:
    """`number` in the type of `x`."""
    dtype = str(_value(x).ty.dtype)
    if not isinstance(number, int | float):
        return _value(number).astype(dtype)
    if "float" not in dtype:
        lowest, highest = tirx.min_value(dtype), tirx.max_value(dtype)
        return lowest if number <= lowest.value else highest if number >= 2**63 else tirx.const(int(number), dtype)
    if math.isfinite(number) and math.fabs(number) > tirx.max_value(dtype).value:
        number = math.copysign(math.inf, number)  # TVM refuses a literal past the type's range.
    return tirx.FloatImm(dtype, number)


def _in_float32(formula: Callable[[Expr], Expr], x: Expr) -> Expr:
    """In float16, `exp` overflows from 11 on, and a formula of several steps loses most of its digits."""
    x = _value(x)
    return formula(x.astype("float32")).astype("float16") if str(x.ty.dtype) == "float16" else formula(x)


def relu(x: Expr) -> Expr:
    zero = _like(0, x)
    return Select(x < zero, zero, x)


def clip(x: Expr, low: Expr | float | None = None, high: Expr | float | None = None) -> Expr:
    """`x` held between two bounds, of which either may be absent. Where they cross, `high` wins."""
    x = raised = _value(x)
    if isinstance(high, float) and high == math.inf:
        high = None
    if low is not None and not (isinstance(low, float) and low == -math.inf):
        raised = Select(x < _like(low, x), _like(low, x), x)
    if high is None:
        return raised
    # With the bounds in order the two tests are independent, which keeps the expression short.
    ordered = isinstance(low, int | float) and isinstance(high, int | float) and low <= high
    return Select(_like(high, x) < (x if ordered else raised), _like(high, x), raised)


def relu6(x: Expr) -> Expr:
    return clip(x, 0, 6)


def prelu(x: Expr, slope: Expr | float) -> Expr:
    return Select(x < _like(0, x), x * _like(slope, x), x)


def leaky_relu(x: Expr, alpha: float = 0.01) -> Expr:
    return prelu(x, alpha)


def rrelu(x: Expr, lower: float = 1 / 8, upper: float = 1 / 3) -> Expr:
    """Randomised leaky ReLU as at inference, where the slope is the middle of its range."""
    return prelu(x, (lower + upper) / 2)


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    return _in_float32(lambda x: Select(x < 0.0, (tirx.exp(x) - 1.0) * float(alpha), x), x)


def celu(x: Expr, alpha: float = 1.0) -> Expr:
    return _in_float32(lambda x: Select(x < 0.0, (tirx.exp(x * (1 / alpha)) - 1.0) * float(alpha), x), x)


def selu(x: Expr, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Expr:
    return _in_float32(lambda x: elu(x, alpha) * float(gamma), x)


def sigmoid(x: Expr) -> Expr:
    return _in_float32(lambda x: 1.0 / (1.0 + tirx.exp(-x)), x)


def tanh(x: Expr) -> Expr:
    return _in_float32(tirx.tanh, x)


def erf(x: Expr) -> Expr:
    return _in_float32(tirx.erf, x)


def swish(x: Expr, beta: float = 1.0) -> Expr:
    """x sigmoid(beta x), also called SiLU."""
    return _in_float32(lambda x: x / (1.0 + tirx.exp(x * -float(beta))), x)


def gelu(x: Expr) -> Expr:
    return _in_float32(lambda x: x * (tirx.erf(x * math.sqrt(0.5)) * 0.5 + 0.5), x)


def gelu_tanh(x: Expr) -> Expr:
    """GELU's tanh form. (1 + tanh u) / 2 is sigmoid(2 u), which is cheaper and does not cancel."""
    factor = -2 * math.sqrt(2 / math.pi)
    return _in_float32(lambda x: x / (1.0 + tirx.exp(x * (x * x * (0.044715 * factor) + factor))), x)


def hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return clip(x * _like(alpha, x) + _like(beta, x), 0, 1)


def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x, alpha=1 / 6)


def softplus(x: Expr, beta: float = 1.0, threshold: float = 20.0) -> Expr:
    """log(1 + exp(beta x)) / beta, and `x` itself once `beta x` passes `threshold`."""

    def formula(x: Expr) -> Expr:
        scaled = x * float(beta)
        power = tirx.exp(scaled)
        # 1 + power rounds a small power away, and TVM cannot print log1p for OpenCL: take the series' first terms.
        logarithm = Select(scaled < -5.5, power * (1.0 - power * 0.5), tirx.log(1.0 + power))
        return Select(scaled > min(float(threshold), 20.0), x, logarithm * (1 / beta))

    return _in_float32(formula, x)


def mish(x: Expr) -> Expr:
    """x tanh(softplus x), from a single exponential."""

    def formula(x: Expr) -> Expr:
        growth = tirx.exp(x) * (tirx.exp(x) + 2.0)
        return Select(x > 20.0, x, x * (growth / (growth + 2.0)))

    return _in_float32(formula, x)


def softsign(x: Expr) -> Expr:
    return x / (abs(x) + _like(1, x))


def sqrt(x: Expr) -> Expr:
    return tirx.sqrt(_value(x))


def abs(x: Expr) -> Expr:
    return tirx.abs(_value(x))
