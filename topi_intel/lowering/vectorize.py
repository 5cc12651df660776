"""Fewer and wider messages: neighbouring block reads and writes are merged."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, sym, tirx

from ..ir import collect
from ..target import Family
from .dpas import ROWS, Dpas
from .intrinsics import ELEMENTS, BlockAccess, VectorStore
from .lanes import is_call


@dataclass(frozen=True)
class _Move:
    """A statement that is one block write, or one block read into a register, perhaps guarded."""

    statement: tirx.Stmt
    access: BlockAccess
    call: ir.Call
    guard: tuple[ir.Expr, ...]
    """The condition and the value otherwise, or nothing."""

    @staticmethod
    def of(statement: tirx.Stmt) -> _Move | None:
        reads = isinstance(statement, tirx.BufferStore) and statement.buffer.scope() == "local"
        if not reads and not isinstance(statement, tirx.Evaluate):
            return None
        call, guard = statement.value, ()
        if reads and is_call(call, "if_then_else") and isinstance(call.args[2], tirx.IntImm | tirx.FloatImm):
            call, guard = call.args[1], (call.args[0], call.args[2])  # type: ignore[assignment]
        access = BlockAccess.of(call)
        return None if access is None else _Move(statement, access, call, guard)

    def follows(self, other: _Move, lanes: int, analyzer: sym.Analyzer) -> bool:
        return bool(
            self.access == other.access
            and tvm_ffi.structural_equal([self.call.args[1], *self.guard], [other.call.args[1], *other.guard])
            and analyzer.can_prove_equal(self.call.args[2], other.call.args[2] + lanes)
            and not (self.access.action == "write" and _mentions(self.call.args[3], self.call.args[1]))
        )


def _mentions(value: ir.Expr, data: ir.Expr) -> bool:
    """Whether a value may read the buffer behind `data`, so that writes before it cannot wait."""
    buffers: list[tirx.Var] = []
    used: set[tirx.Var] = set()
    tvm_ffi.structural_walk(data, [(tirx.Var, buffers.append)])
    tvm_ffi.structural_walk(value, [(tirx.Var, used.add)])
    return any(buffer in used for buffer in buffers)


def flat(statement: tirx.Stmt) -> Iterator[tirx.Stmt]:
    if isinstance(statement, tirx.SeqStmt):
        yield from itertools.chain.from_iterable(map(flat, statement.seq))
    else:
        yield statement


def sequence(statements: Iterable[tirx.Stmt]) -> tirx.Stmt:
    first, *rest = statements
    return tirx.SeqStmt([first, *rest]) if rest else first


def _guard(statement: tirx.Stmt) -> ir.Expr | None:
    """The condition of a branch with one arm, if no statement can change its value."""
    if not isinstance(statement, tirx.IfThenElse) or statement.else_case is not None:
        return None
    reads: list[Any] = []
    tvm_ffi.structural_walk(statement.condition, [((ir.TensorLoad, ir.Call), reads.append)])
    return None if reads else statement.condition


def _join_branches(node: tirx.SeqStmt) -> tirx.Stmt:
    """Neighbours under the same condition share one branch."""
    joined: list[tirx.Stmt] = []
    for statement in flat(node):
        guard = _guard(statement)
        if joined and guard is not None and tvm_ffi.structural_equal(guard, _guard(joined[-1])):
            arms = *flat(joined.pop().then_case), *flat(statement.then_case)
            statement = tirx.IfThenElse(guard, tirx.SeqStmt(arms), None)
        joined.append(statement)
    return sequence(joined)


def _merged(moves: Sequence[_Move], operands: set[tirx.Var]) -> Iterator[tirx.Stmt]:
    first, width = moves[0], len(moves)
    wide = BlockAccess(first.access.action, first.access.dtype, width)
    buffer, base = first.call.args[1], first.call.args[2]
    if width == 1:
        yield first.statement
    elif wide.action == "write":
        yield tirx.Evaluate(wide.call(buffer, base, *(move.call.args[3] for move in moves)))
    else:
        value = wide.call(buffer, base)
        if first.guard:
            value = tirx.if_then_else(first.guard[0], value, tirx.Broadcast(first.guard[1], width))
        (array, at), stores = (first.statement.buffer, first.statement.indices[0]), [move.statement for move in moves]
        if array in operands and all(
            store.buffer.same_as(array) and sym.Analyzer().can_prove_equal(store.indices[0], at + number)
            for number, store in enumerate(stores)
        ):
            yield tirx.Evaluate(VectorStore(wide.dtype, width).call(tirx.BufferLoad(array, [at]), value))
            return
        vector = tirx.Var("block", value.ty)
        yield tirx.Bind(vector, value)
        for index, move in enumerate(moves):
            yield tirx.BufferStore(move.statement.buffer, tirx.Shuffle([vector], [index]), move.statement.indices)


def vectorize(kernel: tirx.Stmt, lanes: int, family: Family) -> tirx.Stmt:
    """Merge runs of moves of consecutive blocks into the 2, 4 and 8 wide forms."""
    analyzer = sym.Analyzer()
    operands = {load.source for call in collect(kernel, ir.Call) if Dpas.of(call) for load in call.args[1::8]}

    def flush(run: list[_Move]) -> Iterator[tirx.Stmt]:
        while run:
            widest = family.widest_block(ELEMENTS[run[0].access.dtype].size, lanes)
            widest = ROWS if getattr(run[0].statement, "buffer", None) in operands else widest  # One read an operand.
            width = min(widest, 1 << (len(run).bit_length() - 1))
            yield from _merged(run[:width], operands)
            del run[:width]

    def merge(statements: Sequence[tirx.Stmt]) -> Iterator[tirx.Stmt]:
        run: list[_Move] = []
        for statement in statements:
            move = _Move.of(statement)
            if run and (move is None or not move.follows(run[-1], lanes, analyzer)):
                yield from flush(run)
            if move is None:
                yield statement
            else:
                run.append(move)
        yield from flush(run)

    kernel = tvm_ffi.structural_map(kernel, [(tirx.SeqStmt, _join_branches)])
    return tvm_ffi.structural_map(kernel, [(tirx.SeqStmt, lambda node: sequence(merge(list(flat(node)))))])
