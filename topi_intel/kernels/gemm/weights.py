"""The layouts of a product's weights, and the decoding of int8 and int4, for the vector units and for XMX.

On the vector units an int8 product is the float one over words: four neighbouring input channels count as one, and the
multiplication is their dot product.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import tirx

from ...lowering.dpas import WORDS, Dpas
from ...lowering.words import WORD, dot, scaled_pair, word
from ...workloads import BYTES, Workload
from ..operand import BLOCK, Expr, Operand, Weights, ceil_div, round_up, zero_padded
from .tiling import block_depth


def per_word(dtype: str) -> int:
    """Inputs that a product takes as one."""
    return WORD if dtype in BYTES else 1


def term_size(dtype: str) -> int:
    """Bytes of what a product takes as one input."""
    return per_word(dtype) * np.dtype(dtype).itemsize


@dataclass(frozen=True)
class Dot:
    """How the words of a product multiply."""

    dtype: str
    """Of the data's bytes. The weights' are signed."""

    @staticmethod
    def of(workload: Workload) -> Dot | None:
        """None for floats."""
        return Dot(workload.dtype) if workload.dtype in BYTES else None

    def __call__(self, data: Expr, weight: Expr) -> Expr:
        return dot(self.dtype, data, weight)


def as_words(data: Operand, groups: int = 1, fill: int = 0) -> Operand:
    """Axis 1 in words, each group starting a new one; floats stay as they are.

    Where a group ends inside a word, the word's other bytes are any that are safe to read: their weights are zero.
    """
    if data.dtype not in BYTES:
        return data
    inputs, limit = data.shape[1] // groups, data.limits[1]
    count = ceil_div(inputs, WORD)

    def read(outer: Expr, index: Expr, *inner: Expr) -> Expr:
        first = index * WORD if groups == 1 or inputs % WORD == 0 else index // count * inputs + index % count * WORD
        channels = [first + byte for byte in range(WORD)]
        if (groups - 1) * inputs + count * WORD > limit:
            channels = [tirx.min(channel, limit - 1) for channel in channels]
        return word([data.read(outer, channel, *inner) for channel in channels])

    def resized(sizes: Sequence[int], words: int) -> tuple[int, ...]:
        return (sizes[0], words, *sizes[2:])

    # Reading on to the end of a block spares a test that would differ between lanes.
    reach = max(count, limit // WORD) if groups == 1 else groups * count
    filled = int(np.full(WORD, fill, data.dtype).view("<i4")[0])
    return Operand(resized(data.shape, groups * count), "int32", read, resized(data.limits, reach), filled)


def _with_ones(weight: Weights, rows: int, ones: int = BLOCK) -> Weights:
    """Outputs of all ones after every `rows` outputs."""
    tiles = ceil_div(weight.shape[0], rows)
    rest: tuple[int, ...] = weight.shape[1:]
    tiled = zero_padded(weight, (tiles * rows, *rest)).reshape((tiles, rows, *rest))
    shape = (tiles, rows + ones, *rest)
    if isinstance(tiled, Operand):
        read = tiled.guarded
        tiled = Operand(shape, tiled.dtype, lambda *index: read(*index, fill=1), shape)
    else:
        tiled = np.concatenate([tiled, np.ones((tiles, ones, *rest), tiled.dtype)], axis=1)
    return tiled.reshape((tiles * (rows + ones), *rest))


def weight_words(workload: Workload, weight: Weights, blocks: int) -> tuple[Weights, int]:
    """OIHW with its inputs in words, and the blocks that a tile then has; floats stay as they are."""
    if workload.dtype not in BYTES:
        return weight, blocks
    asymmetric = getattr(workload, "asymmetric", False)
    return in_words(_with_ones(weight, blocks * BLOCK) if asymmetric else weight), blocks + asymmetric


def in_words(weight: Weights) -> Weights:
    """Axis 1 of int8 weights in words, the last one filled with zeros."""
    outputs, inputs, *taps = weight.shape
    weight = zero_padded(weight, (outputs, round_up(inputs, WORD), *taps))
    if isinstance(weight, Operand):
        return as_words(weight)
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(weight, 1, -1)).view("<i4"), -1, 1)


def pack_weights(weight: Weights, blocks: int, pitch: int = BLOCK) -> Weights:
    """OIHW as (block tile, step, row, tap, k, block, lane): the order in which a tile reads them."""
    outputs, inputs, height, width = weight.shape
    steps, depth = block_depth(inputs, pitch)
    outputs = round_up(outputs, blocks * BLOCK)
    weight = zero_padded(weight, (outputs, steps * depth, height, width))
    weight = weight.reshape((outputs // (blocks * BLOCK), blocks, BLOCK, steps, depth, height, width))
    return weight.transpose((0, 3, 5, 6, 4, 1, 2))


def pack_for_dpas(weight: Weights, dpas: Dpas, blocks: int, asymmetric: bool) -> Weights:
    """OIHW as (block tile, step, row, tap, slice, word, lane): the order in which a tile reads them."""
    (outputs, inputs, *kernel), width = weight.shape, blocks * BLOCK
    tiles, steps, slices = ceil_div(outputs, width), ceil_div(inputs, dpas.depth), width // dpas.lanes + asymmetric
    weight = _with_ones(weight, width, dpas.lanes) if asymmetric else weight
    weight = zero_padded(weight, (tiles * slices * dpas.lanes, steps * dpas.depth, *kernel))
    weight = weight.reshape((tiles, slices, dpas.lanes, steps, WORDS, dpas.per_word, *kernel))
    weight = weight.transpose((0, 3, 6, 7, 1, 4, 2, 5))
    if isinstance(weight, np.ndarray):
        return np.ascontiguousarray(weight).view("<i4")[..., 0]
    read, shape = weight.read, weight.shape[:-1]
    return Operand(shape, "int32", lambda *at: word([read(*at, k) for k in range(dpas.per_word)]), shape)


def to_words(numbers: np.ndarray, bits: int) -> np.ndarray:
    """Unsigned numbers (outputs, inputs) as the `words` of a `NarrowDense`."""
    numbers = zero_padded(numbers.astype(np.uint8), (len(numbers), round_up(numbers.shape[1], BLOCK)))
    in_bytes = numbers[:, :: 8 // bits].copy()
    for position in range(1, 8 // bits):  # numpy is slow along so short an axis.
        in_bytes |= numbers[:, position :: 8 // bits] * np.uint8(1 << position * bits)
    return in_bytes.view("<i4")


def decoded(word: Expr, k: Expr, bits: int, zero_point: Expr | None) -> Expr:
    """Input k's number less its zero point, in float32, from the word that holds it.

    Without a zero point, that is the middle of the range: with its top bit flipped, a number is then a signed one.
    """
    shift = (k % (32 // bits) * bits).astype("int32")
    if zero_point is not None:
        return ((word >> shift) & (2**bits - 1)).astype("float32") - zero_point.astype("float32")
    tops = sum(1 << bit for bit in range(bits - 1, 32, bits)) - 2**32
    # Unsigned, since TVM widens a signed shift by an index to 64 bits.
    raised = tirx.reinterpret("uint32", word ^ tops) << (32 - bits - shift).astype("uint32")
    return (tirx.reinterpret("int32", raised) >> (32 - bits)).astype("float32")


_BIAS = 1024
"""From here to twice as much, a half's lowest bits count ones. So `or` turns a small integer into a half."""


def in_pairs(words: Weights, bits: int) -> Weights:
    """Words of numbers, with the even ones moved to the low 16 bits and the odd ones to the high."""

    def moved(word: Any) -> Any:
        return functools.reduce(
            operator.or_, (((word >> n * bits) & 2**bits - 1) << n // 2 * bits + n % 2 * 16 for n in range(32 // bits))
        )

    if isinstance(words, Operand):
        return dataclasses.replace(words, read=lambda *at: moved(words.read(*at)))
    return np.concatenate(
        [moved(rows) for rows in np.array_split(words, min(len(words), ceil_div(words.size, 1 << 16)))]
    )


def decoded_pair(word: Expr, pair: Expr, bits: int, scale: Expr, zero_point: Expr | None) -> Expr:
    """Two neighbouring weights as halves, from a word of `in_pairs`. The zero point is a whole number."""
    numbers = (word >> (pair % (16 // bits) * bits).astype("int32")) & (2**bits - 1) * 0x10001
    biased = numbers | int(np.float16(_BIAS).view(np.uint16)) * 0x10001
    offset = tirx.const(2 ** (bits - 1), "float16") if zero_point is None else zero_point.astype("float16")
    return scaled_pair(biased, offset + tirx.const(_BIAS, "float16"), scale.astype("float16"))


def pack_rows(rows: Weights, blocks: int, lanes: int = BLOCK) -> Weights:
    """(outputs, n) as (block tile, n, slice of `lanes` outputs, lane)."""
    outputs, count = round_up(rows.shape[0], blocks * BLOCK), rows.shape[1]
    tiled = zero_padded(rows, (outputs, count)).reshape(
        (outputs // (blocks * BLOCK), blocks * BLOCK // lanes, lanes, count)
    )
    return tiled.transpose((0, 3, 1, 2))
