"""Arithmetic whose last bit matters."""

from __future__ import annotations

import math

from tvm import tirx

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
