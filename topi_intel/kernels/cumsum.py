"""Running sums along an axis."""

from __future__ import annotations

import math

from tvm import relax, tirx

from ..ir import static_shape
from ..shapes.sizes import is_open
from .imperative import Array, Routine, call_routine
from .operand import ceil_div
from .sort import around_axis

_SHORT_SUM = 1024
"""Up to here, one work-item takes a running sum from end to end."""


def running_sum(
    builder: relax.BlockBuilder,
    x: relax.Expr,
    axis: int,
    dtype: str,
    exclusive: bool = False,
    reverse: bool = False,
    long: bool = False,
) -> relax.Expr:
    """In `dtype`, with floats added in float32. A long axis is cut in pieces, whose totals are summed first.

    An open axis counts as one only if the caller says that it may be `long`.
    """
    shape, wide = static_shape(x), "float32" if "float" in dtype else dtype
    outer, size, inner = around_axis(shape, axis)
    is_cut = long if is_open(size) else size > _SHORT_SUM
    length = size if not is_cut else _SHORT_SUM // 4 if is_open(size) else math.isqrt(size)
    pieces = ceil_div(size, length) if is_cut else 1

    def walk(code: Routine, data: Array, starts: Array | None, sums: Array | None, totals: Array | None) -> None:
        with code.items(outer, pieces, inner) as (row, piece, column):
            own = (row * pieces + piece) * inner + column
            total = code.variable(0 if starts is None else starts[own], "total", wide)
            with code.loop(tirx.min(size - piece * length, length), "step") as step:
                position = piece * length + step
                at = (row * size + (size - 1 - position if reverse else position)) * inner + column
                before = code.let(total.value, "before")
                total.value += data[at].astype(wide)
                if sums is not None:
                    sums[at] = before if exclusive else total.value
            if totals is not None:
                totals[own] = total.value

    def piece_totals(code: Routine, data: Array, totals: Array) -> None:
        walk(code, data, None, None, totals)

    def running_sums(code: Routine, data: Array, *rest: Array) -> None:
        walk(code, data, rest[0] if is_cut else None, rest[-1], None)

    operands = [x]
    if is_cut:
        (totals,) = call_routine(builder, piece_totals, [x], [((outer, pieces, inner), wide)])
        operands.append(running_sum(builder, totals, 1, wide, exclusive=True))
    return call_routine(builder, running_sums, operands, [(shape, dtype)])[0]
