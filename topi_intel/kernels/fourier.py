"""The Fourier transform by its definition, for a length that no constant matrix serves: open, or a large prime."""

from __future__ import annotations

import math

from tvm import relax, tirx

from ..ir import static_shape
from ..shapes.symbolic import expression
from .imperative import Array, Routine, call_routine


def summed_transform(builder: relax.BlockBuilder, x: relax.Expr, bins: int, sign: int) -> relax.Expr:
    """From float32 (rows, length, 1 or 2) to (rows, bins, 2). `sign` is that of the exponent."""
    rows, length, parts = static_shape(x)

    def unit_roots(code: Routine, roots: Array) -> None:
        with code.items(length) as (power,):
            angle = code.let(
                power.astype("float32") / expression(length).astype("float32") * (sign * 2 * math.pi), "angle"
            )
            roots[2 * power], roots[2 * power + 1] = tirx.cos(angle), tirx.sin(angle)

    def fourier_sums(code: Routine, x: Array, roots: Array, result: Array) -> None:
        with code.items(rows, bins) as (row, frequency):
            real, imaginary = (code.variable(0.0, name, "float32") for name in ("real", "imaginary"))
            power = code.variable(0, "power")
            with code.loop(length, "time") as time:
                at, cos, sin = (row * length + time) * parts, roots[2 * power.value], roots[2 * power.value + 1]
                real.value += x[at] * cos - x[at + 1] * sin if parts == 2 else x[at] * cos
                imaginary.value += x[at] * sin + x[at + 1] * cos if parts == 2 else x[at] * sin
                power.value += frequency - tirx.Select(power.value + frequency < length, 0, expression(length))
            result[(row * bins + frequency) * 2], result[(row * bins + frequency) * 2 + 1] = real.value, imaginary.value

    (roots,) = call_routine(builder, unit_roots, [], [((length, 2), "float32")])
    return call_routine(builder, fourier_sums, [x, roots], [((rows, bins, 2), "float32")])[0]
