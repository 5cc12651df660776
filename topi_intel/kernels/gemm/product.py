"""What the products on the vector units and on XMX share: tiles, operands, split sums and zero points.

A tile is some pixels by some blocks of 16 output channels. Its sum runs over *steps* of input channels, and over a
kernel's *rows* and *taps*. The *grid* numbers the tiles of pixels.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from ...shapes.sizes import capped
from ..operand import BLOCK, Expr, Operand, Shape, ceil_div
from .tiling import largest_divisor


@dataclass(frozen=True)
class Tile:
    """The share of the output that one sub-group accumulates."""

    blocks: int
    pixels: int
    split: int
    """Sub-groups that each take a part of the sum."""

    def extents(self, workload: Any, grid: Sequence[int]) -> dict[str, Any]:
        """The fields of a `Product` that follow from the tile and the workload."""
        own: dict[str, Any] = {name: getattr(workload, name, False) for name in ("asymmetric", "gated")}
        channels = workload.output[1 if hasattr(workload, "groups") else -1] * (1 + own["gated"])
        own["groups"] = getattr(workload, "groups", 1)
        return dict(own, grid=tuple(grid), channels=channels, blocks=self.blocks, pixels=self.pixels, split=self.split)


@dataclass(frozen=True, kw_only=True)
class Product:
    """The extents of a tiled product."""

    grid: Shape
    channels: int
    blocks: int
    pixels: int
    split: int
    groups: int
    asymmetric: bool
    """Whether int8 weights have zero points. A tile's weights then end in ones, which yield the sum of its inputs."""
    gated: bool
    """Whether each two neighbouring blocks of sums make one of the result."""
    steps: int
    rows: int = 1
    taps: int = 1

    @property
    def block_tiles(self) -> int:
        """Tiles along the output channels."""
        return ceil_div(self.channels, self.blocks * BLOCK)

    @property
    def stored_blocks(self) -> int:
        """Blocks of the result in a tile."""
        return self.blocks // (1 + self.gated)

    def find(self, stored_block: Expr, second: int) -> tuple[Expr, Expr]:
        """The tile and the block in it of the sums for a block of the result; `second` is 1 for a gate's partner."""
        block = stored_block % self.stored_blocks
        return stored_block // self.stored_blocks, 2 * block + second if self.gated else block

    def fitting_blocks(self, wanted: int) -> int:
        """The most blocks, up to `wanted`, that a tile can have. None may straddle two groups, or part a gated pair."""
        if self.gated:
            wanted = max(wanted // 2, 1) * 2
        blocks = ceil_div(self.channels // self.groups, BLOCK)
        return capped(wanted, blocks) if self.groups == 1 else largest_divisor(blocks, wanted)

    def group_of(self, block_tile: Expr) -> Expr:
        """The group whose inputs a tile reads."""
        return block_tile // (self.block_tiles // self.groups) if self.groups > 1 else 0

    def operand(self, name: str, shape: Sequence[int], element: Callable[..., Expr]) -> te.Tensor:
        """A stage with `element(tile_index, *index)` for each tile of pixels. The schedule puts it in registers."""
        rank = len(self.grid)
        return te.compute((*self.grid, *shape), lambda *index: element(index[:rank], *index[rank:]), name)

    def weights(self, step_shape: Sequence[int], element: Callable[..., Expr]) -> te.Tensor:
        """The stage of `element(tile_index, block_tile, step, row, tap, *index)`."""

        def stored(*index: Expr) -> Expr:
            # bfloat16 is widened where it is used, so that the stage is a plain copy: one to prefetch and read wide.
            value = element(*index)
            return value.value if isinstance(value, tirx.Cast) and str(value.value.ty.dtype) == "bfloat16" else value

        return self.operand("weights", (self.block_tiles, self.steps, self.rows, self.taps, *step_shape), stored)

    def joined(
        self, sums: Callable[..., Expr], shape: Sequence[int], dtype: str, zero_points: Operand | None
    ) -> Callable[..., Expr]:
        """A reader `(tile_index, block_tile, channel, own, ones)` of `sums(*tile_index, block_tile, part, *index)`.

        It adds up the parts of a split sum, and corrects for the zero points. `own` is the index in `shape` of the
        channel's sum, and `ones` that of the sum of the inputs.
        """
        whole = (*self.grid, self.block_tiles, self.split, *shape)
        parts = te.compute(whole, lambda *index: sums(*index), "parts") if self.split > 1 else sums

        def read(tile_index: Sequence[Expr], block_tile: Expr, channel: Expr, own: Any, ones: Any) -> Expr:
            def added(index: Sequence[Expr]) -> Expr:
                terms = (parts(*tile_index, block_tile, part, *index) for part in range(self.split))
                return functools.reduce(operator.add, terms).astype(dtype)

            if zero_points is None:
                return added(own)
            return added(own) - added(ones) * zero_points.clamped(channel).astype(dtype)

        return read
