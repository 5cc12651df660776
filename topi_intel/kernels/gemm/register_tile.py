"""The tiled product of the CPU runtime, for routines. A lane is an output channel, and reads every input itself."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tvm import tirx

from ...target import Family
from ..imperative import Array, Routine
from ..operand import BLOCK, Expr, Operand, Weights, ceil_div, round_up, unravel, zero_padded
from .weights import pack_rows

DEPTH = 8
"""Input channels in the body of the loop."""
MOST_PIXELS = 14
EPILOGUE_TERMS = 5
"""What a typical epilogue and its store cost, in multiply-adds."""
_LOAD = 0.25
"""The share of a multiply-add's time that a load takes from the arithmetic."""
_PREFETCHED_TILES = 24
"""With more tiles on the same weights, fetching those is a small part of the work."""


class RegisterTile(NamedTuple):
    """Pixels by blocks of output channels."""

    pixels: int
    blocks: int

    @property
    def registers(self) -> int:
        """Sums, weights, and the inputs in flight, which the compiler reads the earlier the more blocks use them."""
        return (self.pixels + 1) * self.blocks + self.blocks

    def flops(self, pixels: int, blocks: int, terms: int) -> float:
        """The time to cover so many, in operations at the peak. Fewer than 6 sums would wait for each other."""
        tiles = ceil_div(pixels, self.pixels) * ceil_div(blocks, self.blocks)
        each = max(self.pixels * self.blocks, 6) + _LOAD * (self.pixels + self.blocks + 2)
        return 2 * BLOCK * tiles * each * (terms + EPILOGUE_TERMS)


@functools.lru_cache(1024)
def best_tiles(pixels: int, blocks: int, family: Family, most_pixels: int = MOST_PIXELS) -> list[RegisterTile]:
    """For each count of blocks, the tile that covers so many pixels and blocks soonest; the best first."""
    found = []
    for count in range(1, min(blocks, 4) + 1):
        tiles = [RegisterTile(n, count) for n in range(1, min(pixels, most_pixels) + 1)]
        if tiles := [tile for tile in tiles if tile.registers <= family.registers]:
            found.append(min(tiles, key=lambda tile: tile.flops(pixels, blocks, 0)))
    return sorted(found, key=lambda tile: tile.flops(pixels, blocks, 0))


def pack_terms(weight: Weights, blocks: int, depth: int = DEPTH) -> Weights:
    """(outputs, ...) as (block tile, term, block, lane), with the terms in whole steps."""
    flat = weight.reshape((weight.shape[0], math.prod(weight.shape[1:])))
    return pack_rows(zero_padded(flat, (flat.shape[0], round_up(flat.shape[1], depth))), blocks)


@contextlib.contextmanager
def tile_starts(code: Routine, count: Expr, size: int, name: str) -> Iterator[tuple[Expr, Expr]]:
    """A loop over the tiles that cover `count`: each one's number and start.

    The last starts early, to end with the others. Only where `count` is not a number may it be less than one tile.
    """
    with code.loop((count + (size - 1)) // size, name) as number:
        even = isinstance(count, int) and count % size == 0
        yield number, number * size if even else tirx.min(number * size, tirx.max(count - size, 0))


def blocked(array: Array, first: Expr, pixels: int, pixel: Expr, step: Expr, k: Expr) -> Expr:
    """A step's input from local memory that holds blocks of channels, from the `first` on, of so many pixels each."""
    steps = BLOCK // DEPTH
    return array[((first + step // steps) * pixels + pixel) * BLOCK + step % steps * DEPTH + k]


class Turn(NamedTuple):
    """The `number`th of so many `tiles` on the same weights."""

    number: Expr
    tiles: int


def multiply(
    code: Routine,
    tile: RegisterTile,
    lane: Expr,
    inputs: Callable[[Expr, Expr, Expr], Expr],
    weights: Operand,
    block_tile: Expr,
    depth: int = DEPTH,
    turn: Turn | None = None,
    biases: Sequence[Expr] = (),
) -> Array:
    """The sums, by pixel and then block, of `inputs(pixel, step, k)` times a block tile of `pack_terms`.

    With a `turn`, it prefetches its share of the next block tile's weights, a few at each step.
    Each block's sums start from its bias, if it has one.
    """
    block_tiles, terms = weights.shape[:2]
    sums, own = (code.array(n * tile.blocks, "float32", name) for n, name in ((tile.pixels, "sums"), (1, "weights")))
    for block, start in enumerate([code.let(bias, "bias") for bias in biases] or [0] * tile.blocks):
        with code.unrolled(tile.pixels, "pixel") as pixel:
            sums[pixel * tile.blocks + block] = start
    with code.loop(terms // depth, "step") as step:
        if turn is not None and turn.tiles <= _PREFETCHED_TILES and block_tiles > 1:
            share = ceil_div(depth * tile.blocks, turn.tiles)
            first = tirx.min((turn.number * (terms // depth) + step) * share, terms * tile.blocks - share)
            with code.unrolled(share, "line") as line:
                at = unravel(first + line, weights.shape[1:3])
                code.prefetch(weights.read(tirx.min(block_tile + 1, block_tiles - 1), *at, 0))
        with code.unrolled(depth, "k") as k:
            with code.unrolled(tile.blocks, "block") as block:
                own[block] = weights.read(block_tile, step * depth + k, block, lane)
            with code.unrolled(tile.pixels, "pixel") as pixel, code.unrolled(tile.blocks, "block") as block:
                sums[pixel * tile.blocks + block] += inputs(pixel, step, k).astype("float32") * own[block]
    return sums


@contextlib.contextmanager
def each_sum(code: Routine, tile: RegisterTile, sums: Array) -> Iterator[tuple[Expr, Expr, Expr]]:
    """A tile's sums, each with its pixel and its block."""
    with code.unrolled(tile.blocks, "block") as block, code.unrolled(tile.pixels, "pixel") as pixel:
        yield sums[pixel * tile.blocks + block], pixel, block
