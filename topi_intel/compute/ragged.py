"""Between a padded batch of sequences and its rows in use: FlattenAndUnpad and PadAndUnflatten.

Each is the other's gradient, so rows with the same index add up. An index out of range reads zeros and writes nothing.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence

from tvm import te, tirx

from ..errors import Error
from ..workloads import FlattenAndUnpad, PadAndUnflatten, Ragged
from .layout import OUTPUT, Finish
from .operand import Expr, Operand, ceil_div, ravel, unravel

WORKLOAD = "topi_intel.workload"
"""Block annotation: the block is all of this workload, so that a template may stand in for it."""


def _valid(index: Expr, rows: int) -> Expr:
    """Tested in the index's own type: cut to 32 bits, a huge one could pass."""
    return tirx.all(index >= 0, index < rows)


def _sizes(data: te.Tensor, indices: te.Tensor) -> tuple[tuple[int, ...], int]:
    if not all(isinstance(size, tirx.IntImm) for size in (*data.shape, *indices.shape)):
        raise Error("the data and the indices need static shapes")
    if len(indices.shape) != 1:
        raise Error(f"the indices must have one axis, not the shape {tuple(map(int, indices.shape))}")
    return tuple(map(int, data.shape)), int(indices.shape[0])


def _marked(workload: Ragged, element: Callable[..., Expr]) -> te.Tensor:
    if workload.empty:
        return te.compute(workload.output, lambda *_: tirx.const(0, workload.dtype), name=workload.operator)
    return te.compute(workload.output, element, workload.operator, attrs={WORKLOAD: json.dumps(workload.to_json())})


def _picked(unpad: FlattenAndUnpad, data: Operand, index: Expr, rest: Sequence[Expr]) -> Expr:
    value = data.read(*unravel(index.astype("int32"), unpad.dims), *rest)
    return tirx.if_then_else(_valid(index, unpad.rows), value, tirx.const(0, unpad.dtype))


def flatten_and_unpad(data: te.Tensor, indices: te.Tensor) -> te.Tensor:
    """From data (M1, M2, ...) and indices (K,) to (K, ...): those rows of the first two axes taken as one."""
    unpad = FlattenAndUnpad(*_sizes(data, indices), str(data.dtype), str(indices.dtype))
    return _marked(unpad, lambda k, *rest: _picked(unpad, Operand.of(data), indices(k), rest))


def pad_and_unflatten(data: te.Tensor, indices: te.Tensor, dims: Sequence[int]) -> te.Tensor:
    """From data (K, ...) and indices (K,) to (M1, M2, ...), for `dims` (M1, M2): zero but for those rows."""
    shape, count = _sizes(data, indices)
    pad = PadAndUnflatten(shape, dims, str(data.dtype), str(indices.dtype))
    if count != pad.count:
        raise Error(f"there are {count} indices for {pad.count} rows of data; give one for each row")

    def element(*index: Expr) -> Expr:
        k = te.reduce_axis((0, count), "k")
        aimed = indices(k) == ravel(index[:2], pad.dims).astype(pad.index_dtype)
        return te.sum(tirx.if_then_else(aimed, data(k, *index[2:]), tirx.const(0, pad.dtype)), axis=k)

    return _marked(pad, element)


def gather_rows(unpad: FlattenAndUnpad, data: Operand, indices: Operand, finish: Finish) -> te.Tensor:
    """FlattenAndUnpad as a matrix of rows."""

    def element(row: Expr, column: Expr) -> Expr:
        rest = unravel(column, unpad.data[2:])
        return finish(_picked(unpad, data, indices.read(row), rest), (row, *rest))

    return te.compute((unpad.count, unpad.width), element, name=OUTPUT)


def _loop(name: str, extent: int, body: Callable[[Expr], Sequence[tirx.Stmt]]) -> tirx.Stmt:
    var = tirx.Var(name, "int32")
    first, *rest = body(var)
    return tirx.For(var, 0, extent, tirx.ForKind.SERIAL, tirx.SeqStmt([first, *rest]) if rest else first)


def _sorted_by_row(pad: PadAndUnflatten, owners: int, indices: Operand) -> list[te.Tensor]:
    """A stable counting sort: `order[ends[row] - counts[row] : ends[row]]` are the positions that name a row.

    Each owner has a range of rows to itself and reads all the indices. That takes no atomics, and sums come out the
    same on every run.
    """
    span = ceil_div(pad.rows, owners)

    def sort(_inputs: Sequence[tirx.Var], outputs: Sequence[tirx.Var]) -> tirx.Stmt:
        counts, ends, order = outputs

        def put(table: tirx.Var, at: Expr, value: Expr) -> tirx.Stmt:
            return tirx.BufferStore(table, tirx.const(0, "int32") + value, [at])

        def own_rows(owner: Expr) -> Sequence[tirx.Stmt]:
            first = owner * span

            def named(k: Expr, low: Expr, high: Expr, then: Callable[[Expr], Sequence[tirx.Stmt]]) -> tirx.Stmt:
                row = indices.read(k).astype("int32")
                head, *rest = then(row)
                inside = tirx.all(_valid(indices.read(k), pad.rows), row >= low, row < high)
                return tirx.IfThenElse(inside, tirx.SeqStmt([head, *rest]) if rest else head, None)

            def count(k: Expr) -> Sequence[tirx.Stmt]:
                earlier = named(k, 0, first, lambda _: [put(ends, first, ends[first] + 1)])
                return [earlier, named(k, first, first + span, lambda row: [put(counts, row, counts[row] + 1)])]

            def start(offset: Expr) -> Sequence[tirx.Stmt]:
                return [put(ends, first + offset + 1, ends[first + offset] + counts[first + offset])]

            def file(k: Expr) -> Sequence[tirx.Stmt]:
                def append(row: Expr) -> Sequence[tirx.Stmt]:
                    return [put(order, ends[row], k), put(ends, row, ends[row] + 1)]

                return [named(k, first, first + span, append)]

            return [
                put(ends, first, 0),
                _loop("row", span, lambda offset: [put(counts, first + offset, 0)]),
                _loop("k", pad.count, count),
                _loop("row", span - 1, start),
                _loop("k", pad.count, file),
            ]

        # A schedule cannot reach the loops of an extern stage, so this one is bound here.
        owner = tirx.Var("owner", "int32")
        work_group = tirx.IterVar(None, tirx.Var("group", "int32"), tirx.IterVar.ThreadIndex, "blockIdx.x")
        return tirx.For(owner, 0, owners, tirx.ForKind.THREAD_BINDING, tirx.SeqStmt(own_rows(owner)), work_group)

    shapes = [(owners * span,), (owners * span,), (pad.count,)]
    # The indices are a parameter of the function, so no stage has to run before this one.
    return list(te.extern(shapes, [], sort, name="order", dtype=["int32"] * 3))


def scatter_rows(pad: PadAndUnflatten, owners: int, data: Operand, indices: Operand, finish: Finish) -> te.Tensor:
    """PadAndUnflatten as a matrix of rows, each of which gathers what is aimed at it. Halves add up in float32."""
    counts, ends, order = _sorted_by_row(pad, owners, indices)
    accumulator = "float32" if pad.dtype == "float16" else pad.dtype

    def add_up(row: Expr, column: Expr) -> Expr:
        # TVM starts a sum in its first iteration, so there must be one.
        repeat = te.reduce_axis((0, tirx.max(counts(row), 1)), "repeat")
        term = data.read(order(ends(row) - counts(row) + repeat), *unravel(column, pad.data[1:])).astype(accumulator)
        return te.sum(tirx.if_then_else(counts(row) > 0, term, tirx.const(0, accumulator)), axis=repeat)

    sums = te.compute((pad.rows, pad.width), add_up, name="sums")

    def element(row: Expr, column: Expr) -> Expr:
        return finish(sums(row, column).astype(pad.dtype), (*unravel(row, pad.dims), *unravel(column, pad.data[1:])))

    return te.compute(sums.shape, element, name=OUTPUT)
