"""Writes into a cache of keys or values.

A cache that the caller passes is copied whole, by a formula for one element of the updated cache. One that is state is
stored with its rows first, and a routine writes only the new rows.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from tvm import relax, te, tirx

from ..ir import Bounds, dtype_of, static_shape
from ..shapes.sizes import is_open, larger
from ..shapes.symbolic import expression, extents_of
from .imperative import Array, Routine, call_routine
from .operand import BLOCK, Expr, ceil_div, unravel
from .rope import Rotation


def appended(at: Sequence[Expr], starts: te.Tensor, *, past: te.Tensor | None, new: te.Tensor | None) -> Expr:
    """Each sequence's past up to its start, then the new rows, then zeros. All are (batch, heads, length, depth)."""
    (batch, head, row, column), dtype = at, next(str(each.dtype) for each in (new, past) if each is not None)
    before = after = zero = tirx.const(0, dtype)
    step = row - starts(batch)
    if past is not None:
        before = past(batch, head, tirx.min(row, extents_of(past)[2] - 1), column)
    if new is not None:
        length = extents_of(new)[2]
        after = tirx.Select(step < length, new(batch, head, tirx.max(tirx.min(step, length - 1), 0), column), zero)
    return tirx.Select(step < 0, before, after)


def overwritten(at: Sequence[Expr], cache: te.Tensor, update: te.Tensor, starts: te.Tensor, *, axis: int) -> Expr:
    """A cache of fixed size, with an update from each sequence's start on. The update wraps around the end."""
    length = extents_of(update)[axis]
    step = (at[axis] - starts(at[0])) % extents_of(cache)[axis]
    return tirx.Select(step < length, update(*at[:axis], tirx.min(step, length - 1), *at[axis + 1 :]), cache(*at))


@contextlib.contextmanager
def _columns(code: Routine, lane: Expr, width: int) -> Iterator[Expr]:
    """A lane's share of a row. A short row is unrolled, so that a rotation's pairs are found at compile time."""
    short = not is_open(width) and width <= 16 * BLOCK
    with (code.unrolled if short else code.loop)(ceil_div(width, BLOCK), "block") as block:
        column = block * BLOCK + lane
        with code.when(column < expression(width)):
            yield column


def append(builder: relax.BlockBuilder, cache: relax.Expr, new: relax.Expr, axis: int) -> relax.Expr:
    """The stored cache, with the rows that `new` has along `axis` after its own."""
    (past, *rest), shape = static_shape(cache), static_shape(new)
    outer, added, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])

    def append_rows(code: Routine, _past: Array, new: Array, present: Array) -> None:
        with code.threads(expression(added * outer), "blockIdx.x") as group, code.threads(BLOCK, "threadIdx.x") as lane:
            row, line = group // expression(outer), group % expression(outer)
            with _columns(code, lane, inner) as column:
                present[(group + past * outer) * inner + column] = new[(line * added + row) * inner + column]

    return call_routine(builder, append_rows, [cache, new], [((past + added, *rest), dtype_of(cache))], in_place=[0])[0]


def rotate_and_append(
    builder: relax.BlockBuilder,
    lasts: relax.Expr,
    limits: Bounds,
    caches: Sequence[relax.Expr],
    sources: Sequence[relax.Expr],
    rotation: Rotation | None,
    tables: Sequence[relax.Expr],
    heads: int,
    length: int,
) -> list[relax.Expr]:
    """All that GroupQueryAttention does ahead of the attention itself, in one launch.

    `sources` are the queries, keys and values as (batch, tokens, heads × depth), apart or side by side in one. Each
    sequence's new rows end at its entry in `lasts`, and are not written if that is outside `limits`. Returns the
    queries as (batch, heads, tokens, depth), and the two stored caches with `length` rows.
    """
    (past, batch, shared, depth), tokens, dtype = (
        static_shape(caches[0]),
        static_shape(sources[0])[1],
        dtype_of(caches[0]),
    )
    counts, firsts, packed = (heads, shared, shared), (0, heads, heads + shared), len(sources) == 1
    grid = (larger(tokens, length - past), batch, sum(counts))

    def rotate_and_append(code: Routine, lasts: Array, _keys: Array, _values: Array, *arrays: Array) -> None:
        angles = arrays[len(sources) : -3]

        def element(part: int, column: Expr) -> Expr:
            source, width = (arrays[0], sum(counts)) if packed else (arrays[part], counts[part])
            first = ((image * tokens + token) * width + head - (0 if packed else firsts[part])) * depth
            if rotation is None or part == 2:
                return source[first + column]
            positions, count = static_shape(tables[0])
            position = tirx.min(start + token, expression(positions - 1))
            rows = (lambda angle, table=table: table[position * count + angle] for table in angles)
            return rotation.in_row(column, lambda at: source[first + at], *rows)

        def write(part: int, own: Expr) -> None:
            result = arrays[part - 3]
            with code.when(tirx.all(token < tokens, valid) if part else token < tokens):
                line = (
                    ((start + token) * batch + image) * shared + own if part else (image * heads + own) * tokens + token
                )
                with _columns(code, lane, depth) as column:
                    result[line * depth + column] = element(part, column)
            if part:  # A padded sequence leaves some of the added rows unused.
                row = token + expression(past)
                with code.when(tirx.all(row < length, tirx.any(row < start, row >= start + tokens))):
                    with _columns(code, lane, depth) as column:
                        result[((row * batch + image) * shared + own) * depth + column] = 0

        with (
            code.threads(expression(math.prod(grid)), "blockIdx.x") as group,
            code.threads(BLOCK, "threadIdx.x") as lane,
        ):
            token, image, head = unravel(group, grid)
            last = lasts[image].astype("int32")
            valid = tirx.all(last >= expression(limits.low), last < expression(limits.high))
            start = tirx.max(tirx.min(last + 1, expression(length)) - tokens, 0)
            for part, (first, count) in enumerate(zip(firsts, counts, strict=True)):
                with code.when(tirx.all(head >= first, head < first + count)):
                    write(part, head - first)

    results = [((batch, heads, tokens, depth), dtype), *[((length, batch, shared, depth), dtype)] * 2]
    return call_routine(builder, rotate_and_append, [lasts, *caches, *sources, *tables], results, [limits], [-1, 1, 2])
