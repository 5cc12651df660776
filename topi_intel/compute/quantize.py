"""Between real numbers and their integers, as ONNX defines it."""

from __future__ import annotations

import numpy as np
from tvm import tirx

from .arithmetic import quotient
from .operand import Expr, let


def quantize(x: Expr, scale: Expr, zero_point: Expr, dtype: str) -> Expr:
    """`x / scale`, rounded to the nearest even integer, plus the zero point, saturated. NaN gives the lowest value."""
    low, high = (tirx.const(float(bound), "float32") for bound in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    steps = tirx.nearbyint(quotient(x, scale)) + zero_point.astype("float32")
    return let(steps, lambda v: tirx.Select(v > low, tirx.Select(v < high, v, high), low)).astype(dtype)


def dequantize(q: Expr, scale: Expr, zero_point: Expr, dtype: str) -> Expr:
    """`(q - zero_point) * scale`."""
    return ((q.astype("int32") - zero_point.astype("int32")).astype("float32") * scale.astype("float32")).astype(dtype)
