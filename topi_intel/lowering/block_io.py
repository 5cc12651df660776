"""Block reads and writes for the global accesses that provably meet the extension's conditions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, sym, tirx

from ..target import Family, family_of
from .intrinsics import ELEMENTS, READ_ALIGNMENT, WRITE_ALIGNMENT, BlockAccess
from .lanes import GENERIC, LaneRewriter, is_call, lanes_of, map_kernels

BLOCK_IO = "topi_intel.block_io"
"""Function attribute, for users: False keeps the function's accesses plain."""


class _Blocks(LaneRewriter):
    """All lanes together, at `base + lane`, aligned. Buffers themselves start on at least 64 bytes."""

    def _base(self, buffer: tirx.Var, index: ir.Expr, alignment: int) -> ir.Expr | None:
        if not self.converged or buffer.scope() != "global" or str(buffer.dtype) not in ELEMENTS:
            return None
        base = self.block_base(index)
        return base if base is not None and self.multiple(base, alignment // ELEMENTS[str(buffer.dtype)].size) else None

    def load(self, node: ir.TensorLoad) -> ir.Expr:
        base = self._base(node.source, node.indices[0], READ_ALIGNMENT)
        return node if base is None else BlockAccess("read", str(node.source.dtype)).call(node.source.data, base)

    def store(self, node: tirx.BufferStore) -> tirx.Stmt:
        base = self._base(node.buffer, node.indices[0], WRITE_ALIGNMENT)
        if base is None:
            return node
        return tirx.Evaluate(BlockAccess("write", str(node.buffer.dtype)).call(node.buffer.data, base, node.value))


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


def _merged(moves: Sequence[_Move]) -> Iterator[tirx.Stmt]:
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
        vector = tirx.Var("block", value.ty)
        yield tirx.Bind(vector, value)
        for index, move in enumerate(moves):
            yield tirx.BufferStore(move.statement.buffer, tirx.Shuffle([vector], [index]), move.statement.indices)


def _widen(kernel: tirx.Stmt, lanes: int, family: Family) -> tirx.Stmt:
    """Merge runs of moves of consecutive blocks into the 2, 4 and 8 wide forms."""
    analyzer = sym.Analyzer()

    def flush(run: list[_Move]) -> Iterator[tirx.Stmt]:
        while run:
            widest = family.widest_block(ELEMENTS[run[0].access.dtype].size, lanes)
            width = min(widest, 1 << (len(run).bit_length() - 1))
            yield from _merged(run[:width])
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

    def flat(statement: tirx.Stmt) -> Iterator[tirx.Stmt]:
        if isinstance(statement, tirx.SeqStmt):
            yield from itertools.chain.from_iterable(map(flat, statement.seq))
        else:
            yield statement

    def visit(sequence: tirx.SeqStmt) -> tirx.Stmt:
        statements = list(merge(list(flat(sequence))))
        return statements[0] if len(statements) == 1 else tirx.SeqStmt(statements)

    return tvm_ffi.structural_map(kernel, [(tirx.SeqStmt, visit)])


def LowerBlockIO(enabled: bool = True) -> tvm.transform.Pass:
    """Turn qualifying global accesses into block reads and writes, as wide as the target gains from."""

    def lower(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        family = family_of(func.attrs["target"])

        def rewrite(kernel: tirx.Stmt) -> tirx.Stmt:
            lanes = lanes_of(kernel, family)
            if lanes is None:
                return kernel
            kernel = _Blocks(kernel, lanes).run()
            return _widen(kernel, lanes.size, family) if family.gpu else kernel

        wanted = enabled and func.attrs.get(BLOCK_IO, True)
        return map_kernels(func, rewrite) if wanted and family.sub_groups and GENERIC not in func.attrs else func

    return tirx.transform.prim_func_pass(lower, opt_level=0, name="topi_intel.LowerBlockIO")
