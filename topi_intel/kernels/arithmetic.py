"""Scalar arithmetic whose last bit, or whose treatment of NaN and infinity, matters."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np
from tvm import te, tirx

from .operand import Expr, let


def quotient(x: Expr, y: Expr) -> Expr:
    """`x / y` in float32, exact wherever float32 holds it.

    Intel's GPU compiler multiplies by the reciprocal, and so does TVM for a constant. 41 / 41 then falls short of 1,
    and rounds down to 0. A fused multiply-add gives what the estimate leaves over, which corrects it.
    """

    def corrected(a: Expr, b: Expr, estimate: Expr) -> Expr:
        def add(rest: Expr) -> Expr:
            return tirx.Select(tirx.all(tirx.abs(rest) > 0.0, tirx.abs(rest) < math.inf), estimate + rest, estimate)

        return let(tirx.call_pure_extern("float32", "fmaf", estimate, -b, a) / b, add)

    y = tirx.const(y, "float32") if isinstance(y, int) else y
    return let(
        x.astype("float32"), lambda a: let(y.astype("float32"), lambda b: let(a / b, lambda q: corrected(a, b, q)))
    )


def quantize(x: Expr, scale: Expr, zero_point: Expr, dtype: str) -> Expr:
    """`x / scale`, rounded to the nearest even integer, plus the zero point, saturated. NaN gives the lowest value."""
    low, high = (tirx.const(float(bound), "float32") for bound in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    steps = tirx.nearbyint(quotient(x, scale)) + zero_point.astype("float32")
    return let(steps, lambda v: tirx.Select(v > low, tirx.Select(v < high, v, high), low)).astype(dtype)


def round_to_float8(x: Expr, dtype: str, saturate: bool) -> Expr:
    """The nearest value of a float8 type, ties to even, as a float32."""
    limits = ml_dtypes.finfo(dtype)
    highest, units = float(limits.max), float(2**limits.nmant)
    past = highest if saturate else math.inf if dtype == "float8_e5m2" else math.nan

    def within(value: Expr, below: float, above: float, bound: float) -> Expr:
        low, high = tirx.const(below, "float32"), tirx.const(above, "float32")
        return let(value, lambda v: tirx.Select(v < -bound, low, tirx.Select(v > bound, high, v)))

    def nearest(v: Expr) -> Expr:
        # The powers of two at and below the value, and their reciprocals, come from the exponent's bits.
        exponent = tirx.max(tirx.reinterpret("int32", v) & 0x7F800000, (127 + limits.minexp) << 23)
        power, inverse = (tirx.reinterpret("float32", bits) for bits in (exponent, 0x7F000000 - exponent))
        return tirx.nearbyint(v * inverse * units) * (power / units)

    finite = within(x.astype("float32"), -2 * highest, 2 * highest, 2 * highest)
    return within(let(finite, nearest), -past, past, highest)


def dequantize(q: Expr, scale: Expr, zero_point: Expr, dtype: str) -> Expr:
    """`(q - zero_point) * scale`."""
    return ((q.astype("int32") - zero_point.astype("int32")).astype("float32") * scale.astype("float32")).astype(dtype)


Join = Callable[[Expr, Expr], Expr]


def larger(best: Expr, new: Expr) -> Expr:
    """NaN in `new` is passed over. OpenCL leaves `max` undefined for infinities."""
    return _chosen(best, new, operator.lt)


def smaller(best: Expr, new: Expr) -> Expr:
    """NaN in `new` is passed over."""
    return _chosen(best, new, operator.gt)


def _chosen(best: Expr, new: Expr, yields: Join) -> Expr:
    # Bound first: a read that stood in the branch would be repeated, by only some of the lanes.
    a, b = tirx.Var("best", best.ty), tirx.Var("candidate", new.ty)
    return tirx.Let(a, best, tirx.Let(b, new, tirx.Select(yields(a, b), b, a)))


def reduced(join: Join, start: Expr, value: Expr, axis: Sequence[Expr]) -> Expr:
    """A TE reduction."""
    return te.comm_reducer(lambda a, b: join(a, b), lambda _: start)(value, axis=list(axis))


def tree(join: Join, values: Sequence[Expr]) -> Expr:
    """Joined in pairs, so that few steps wait for each other."""
    half = len(values) // 2
    return join(tree(join, values[:half]), tree(join, values[half:])) if half else values[0]


def reduce_max(value: Expr, axis: Sequence[Expr]) -> Expr:
    """The largest value; NaN is passed over, as in ONNX."""
    return reduced(larger, tirx.const(-math.inf, value.ty.dtype), value, axis)


def maximum(x: Expr, y: Expr) -> Expr:
    """NaN in either operand gives NaN."""
    x, y = tirx.convert(x), tirx.convert(y)
    return tirx.Select(tirx.any(x < y, tirx.isnan(y)), y, x) if "float" in str(x.ty.dtype) else tirx.max(x, y)


def minimum(x: Expr, y: Expr) -> Expr:
    """NaN in either operand gives NaN."""
    x, y = tirx.convert(x), tirx.convert(y)
    return tirx.Select(tirx.any(y < x, tirx.isnan(y)), y, x) if "float" in str(x.ty.dtype) else tirx.min(x, y)
