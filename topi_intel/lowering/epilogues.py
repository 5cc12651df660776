"""For GPUs: an unrolled epilogue or reduction reads all of its operands first, in the order of their addresses.

The GPU compiler moves no block read past a block write, and does not merge equal ones. So an epilogue as TVM unrolls it
would read its bias again after each store, and wait for it. Reads that stand together are also in flight together,
and merge into wide ones.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, sym, tirx

from ..ir import collect
from ..target import Family, family_of
from .lanes import Lanes, is_call, lanes_of, map_kernels, threads_of
from .scalars import without_constant
from .vectorize import flat, sequence

FROM_TE = "topi_intel.from_te"
"""Function attribute: its stages are TE's, whose elements are independent, so their stores may be reordered."""


@dataclass(frozen=True)
class _Store:
    """A store to global memory or a step of a reduction, and the conditions around it."""

    node: tirx.BufferStore
    guard: ir.Expr | None


def _stores(statement: tirx.Stmt, guard: ir.Expr | None = None) -> list[_Store] | None:
    """None if the statement does anything else."""
    if isinstance(statement, tirx.BufferStore):
        sources = {load.source for load in collect(statement.value, ir.TensorLoad)}
        reduces = statement.buffer in sources and any(source.scope() == "global" for source in sources)
        return [_Store(statement, guard)] if reduces or statement.buffer.scope() == "global" else None
    if not isinstance(statement, tirx.IfThenElse) or statement.else_case or collect(statement.condition, ir.TensorLoad):
        return None
    guard = statement.condition if guard is None else tirx.And(guard, statement.condition)
    inner = [_stores(each, guard) for each in flat(statement.then_case)]
    return None if None in inner else [store for each in inner for store in each or ()]


class _Epilogues:
    def __init__(self, kernel: tirx.Stmt, lanes: Lanes, family: Family) -> None:
        self.lane, self.analyzer = lanes.var, sym.Analyzer()
        # A quarter of a thread's registers, as bits in each lane.
        self.room = family.registers * 8 * max(family.lanes) // lanes.size
        self.bound = {node.var for node in collect(kernel, tirx.Let)}
        for var, extent in threads_of(kernel).values():
            self.analyzer.bind(var, ir.Range(tirx.const(0, var.ty.dtype), tirx.const(extent, var.ty.dtype)))
        for loop in reversed(collect(kernel, tirx.For)):
            self.analyzer.bind(loop.loop_var, ir.Range.from_min_extent(loop.min, loop.extent), True)
        self._rows: dict[tuple[tirx.Var, int], int] = {}

    def address(self, buffer: tirx.Var, index: ir.Expr) -> tuple[int, int]:
        """A key that sorts neighbouring elements together, and is equal only for the same element."""
        moving, constant = without_constant(index)
        return self._rows.setdefault((buffer, tvm_ffi.structural_hash(moving)), len(self._rows)), constant

    def reads(self, value: ir.Expr) -> list[ir.TensorLoad]:
        """The lanes' own loads from global memory that a value always makes, at addresses known beforehand."""
        found = []

        def load(node: ir.TensorLoad) -> Any:
            used = collect(node.indices[0], (tirx.Var, ir.TensorLoad))
            known = all(isinstance(each, tirx.Var) and each not in self.bound for each in used)
            if node.source.scope() == "global" and node.ty.dtype.lanes == 1 and known and self.lane in set(used):
                found.append(node)
            return tvm_ffi.WalkResult.SKIP

        call = ir.Call, lambda node: tvm_ffi.WalkResult.SKIP if is_call(node, "if_then_else") else None
        branch = (tirx.Select, tirx.And, tirx.Or), lambda _: tvm_ffi.WalkResult.SKIP
        tvm_ffi.structural_walk(value, [(ir.TensorLoad, load), call, branch], order="pre")
        return found

    def _guarded(self, load: ir.TensorLoad, guards: Sequence[ir.Expr | None]) -> ir.Expr:
        """A load that may lie outside its buffer happens only if one of its stores does."""
        bounds, size = self.analyzer.const_int_bound(load.indices[0]), load.source.shape[0]
        inside = isinstance(size, tirx.IntImm) and 0 <= bounds.min_value and bounds.max_value < size.value
        if inside or any(guard is None for guard in guards):
            return load
        distinct = {tvm_ffi.structural_hash(guard): guard for guard in guards}.values()
        wanted = self.analyzer.simplify(functools.reduce(tirx.Or, distinct))
        return tirx.if_then_else(wanted, load, tirx.const(0, load.ty.dtype))

    def _batch(self, stores: Sequence[_Store], loads: dict[Any, tuple[ir.TensorLoad, list]]) -> Iterator[tirx.Stmt]:
        registers: dict[Any, ir.Expr] = {}
        for _, row in itertools.groupby(sorted(loads), key=lambda key: key[0]):
            keys = list(row)
            array = tirx.decl_buffer((len(keys),), loads[keys[0]][0].ty.dtype, "operands", scope="local")
            yield tirx.AllocBuffer(array)
            for number, key in enumerate(keys):
                yield tirx.BufferStore(array, self._guarded(*loads[key]), [number])
                registers[key] = tirx.BufferLoad(array, [number])

        def from_registers(node: ir.TensorLoad) -> ir.Expr:
            own = node.source.scope() == "global" and self.address(node.source, node.indices[0])
            return registers.get(own, node)

        for store in stores:
            node = tvm_ffi.structural_map(store.node, [(ir.TensorLoad, from_registers)]) if loads else store.node
            yield node if store.guard is None else tirx.IfThenElse(store.guard, node, None)

    def reordered(self, stores: Sequence[_Store]) -> Iterator[tirx.Stmt]:
        """In batches whose operands fit the registers."""
        batch: list[_Store] = []
        loads: dict[Any, tuple[ir.TensorLoad, list]] = {}
        read = {load.source for store in stores for load in collect(store.node, ir.TensorLoad)}
        updated = read & {store.node.buffer for store in stores}
        if any(buffer.scope() == "global" for buffer in updated):
            yield from self._batch(stores, loads)
            return
        for store in (
            stores if updated else sorted(stores, key=lambda s: self.address(s.node.buffer, s.node.indices[0]))
        ):
            if len(batch) % 8 == 0 and sum(load.ty.dtype.bits for load, _ in loads.values()) >= self.room:
                yield from self._batch(batch, loads)
                batch, loads = [], {}
            batch.append(store)
            for load in self.reads(store.node.value):
                loads.setdefault(self.address(load.source, load.indices[0]), (load, []))[1].append(store.guard)
        yield from self._batch(batch, loads)

    def rewrite(self, node: tirx.SeqStmt, _mutator: Any) -> tirx.Stmt:
        statements: list[tirx.Stmt] = []
        for stores, run in itertools.groupby(
            ((each, _stores(each)) for each in flat(node)), lambda pair: bool(pair[1])
        ):
            if stores:
                statements += self.reordered([store for _, own in run for store in own or ()])
            else:
                statements += [self.mutate(each) for each, _ in run]
        return sequence(statements)

    def mutate(self, statement: tirx.Stmt) -> tirx.Stmt:
        skip = (tirx.BufferStore, tirx.Evaluate), lambda node, _: node
        return tvm_ffi.structural_mutate(statement, [(tirx.SeqStmt, self.rewrite), skip])


def ReadBeforeStores() -> tvm.transform.Pass:
    """Reorder the unrolled epilogues of functions that have the attribute `FROM_TE`."""

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        family = family_of(func.attrs["target"])

        def rewrite(kernel: tirx.Stmt) -> tirx.Stmt:
            lanes = lanes_of(kernel, family)
            return kernel if lanes is None else _Epilogues(kernel, lanes, family).mutate(kernel)

        return map_kernels(func, rewrite) if family.gpu and family.sub_groups and FROM_TE in func.attrs else func

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.ReadBeforeStores")
