"""Axes cut into tiles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from ...shapes.sizes import capped, is_open
from ..operand import BLOCK, Expr, ceil_div


def largest_divisor(count: int, limit: int) -> int:
    """The largest divisor of `count` that is at most `limit`, and at least 1."""
    return next(size for size in range(max(1, capped(limit, count)), 0, -1) if count % size == 0)


@dataclass(frozen=True)
class Span:
    """An axis in tiles that need not divide it. The last tile starts early, so that it reads nothing past the end.

    An open axis may be shorter than a tile. Its last tile overhangs instead, and `at` repeats the last position.
    """

    extent: int
    size: int

    @property
    def count(self) -> int:
        return ceil_div(self.extent, self.size)

    def start(self, tile: Expr) -> Expr:
        """Where a tile begins."""
        return tirx.min(tile * self.size, self.extent - self.size) if self._early else tile * self.size

    def at(self, tile: Expr, offset: Expr) -> Expr:
        """A position in a tile."""
        position = self.start(tile) + offset
        return tirx.min(position, self.extent - 1) if is_open(-self.extent % self.size) else position

    @property
    def _early(self) -> int:
        return 0 if is_open(self.extent) else -self.extent % self.size

    def find(self, position: Expr, read: Callable[[Expr, Expr], Expr]) -> Expr:
        """The result at a position, from `read(tile, offset)`. Offsets stay constant, as registers need."""
        tile, offset = position // self.size, position % self.size
        if not (early := self._early):
            return read(tile, offset)
        return tirx.Select(
            tile < self.count - 1, read(tile, offset), read(tile, tirx.min(offset + early, self.size - 1))
        )


def block_depth(channels: int, pitch: int = BLOCK) -> tuple[int, int]:
    """Input channels as (steps, depth): blocks of `pitch`, or one shorter block."""
    return ceil_div(channels, pitch), capped(pitch, channels)
