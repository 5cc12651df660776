"""Rotary position embedding (RoPE), as a formula that the fuser can join to its neighbours."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import te, tirx

from ..shapes.symbolic import extents_of
from .operand import Expr


@dataclass(frozen=True)
class Rotation:
    """Rotates pairs of each head's elements by an angle that depends on the token's position.

    The data is (batch, heads, length, depth) or (batch, length, heads × depth). The tables are (batch or 1, length,
    angles).
    """

    depth: int
    rotated: int
    """The leading elements of each head that are rotated. The rest pass through."""
    interleaved: bool
    """Whether a pair is two neighbours, or else one element from each half of the rotated part."""

    def element(self, at: Sequence[Expr], data: te.Tensor, cosines: te.Tensor, sines: te.Tensor) -> Expr:
        """The result at an index of the data."""
        batch = 0 if extents_of(cosines)[0] == 1 else at[0]
        tables = (functools.partial(table, batch, at[-2]) for table in (cosines, sines))
        return self.in_row(at[-1], functools.partial(data, *at[:-1]), *tables).astype(str(data.dtype))

    def in_row(self, column: Expr, row: Callable[[Expr], Expr], *tables: Callable[[Expr], Expr]) -> Expr:
        """An element of one token's row, in float32. `tables` give that token's cosines and sines."""
        half, in_head = self.rotated // 2, tirx.min(column % self.depth, self.rotated - 1)
        is_second, angle = (in_head % 2, in_head // 2) if self.interleaved else (in_head // half, in_head % half)
        partner = column // self.depth * self.depth + in_head + (1 - 2 * is_second) * (1 if self.interleaved else half)
        cosine, sine = (table(angle).astype("float32") for table in tables)
        own, other = row(column).astype("float32"), row(partner).astype("float32")
        result = own * cosine + (2 * is_second - 1).astype("float32") * other * sine
        if self.rotated != self.depth:
            result = tirx.Select(column % self.depth < self.rotated, result, own)
        return result
