"""2-D block reads (cl_intel_subgroup_2d_block_io), for the copies that provably meet the extension's conditions.

One read brings a 2-D block of a *surface*, and zeros for what lies outside it. So the guards of a copy, where they are
bounds on its rows and columns, become the surface's edges and cost nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, sym, tirx

from ..target import BLOCK_2D, family_of
from .dpas import ROWS
from .intrinsics import ELEMENTS, Block2dRead
from .lanes import LaneRewriter, is_call, lanes_of, map_kernels
from .vectorize import sequence

COPY_2D = "topi_intel.copy_2d"
"""Loop annotation: the loop copies rows to registers, an element to a lane, and one read may bring so many of them.
It may be in a loop over such blocks."""

_OUTSIDE = -64
"""A row from which no block reaches the surface."""


def _margins(condition: ir.Expr) -> list[ir.Expr] | None:
    """Integers that are all at least 0 exactly where the condition holds."""
    if isinstance(condition, tirx.And):
        left, right = _margins(condition.a), _margins(condition.b)
        return None if left is None or right is None else left + right
    if isinstance(condition, tirx.LE | tirx.LT) and str(condition.a.ty.dtype) == "int32":
        return [condition.b - condition.a - int(isinstance(condition, tirx.LT))]
    return None


@dataclass(frozen=True)
class _Linear:
    """`lane * lanes + row * rows + block * blocks + rest`, where all lanes have the same rest."""

    lanes: int
    rows: int
    blocks: int
    rest: ir.Expr


class _Copies(LaneRewriter):
    def _linear(self, expr: ir.Expr, row: tirx.For, block: tirx.For | None) -> _Linear | None:
        variables = [self.lane, row.loop_var, tirx.Var("block", "int32") if block is None else block.loop_var]
        *factors, rest = sym.detect_linear_equation(expr, variables) or [None]
        if rest is None or not all(isinstance(factor, tirx.IntImm) for factor in factors) or not self.uniform(rest):
            return None
        lanes, rows, blocks = map(int, factors)
        return _Linear(lanes, rows, blocks, rest)

    def _edges(self, margins: Sequence[tuple[int, ir.Expr]], extent: int) -> tuple[ir.Expr, ir.Expr]:
        """Along one axis, where the block starts in the surface and where that ends, from (factor, rest)."""
        starts = [rest // factor for factor, rest in margins if factor > 0]
        ends = [rest // -factor + 1 for factor, rest in margins if factor < 0]
        start = functools.reduce(tirx.min, starts) if starts else tirx.const(0, "int32")
        # Without a guard there, the surface ends where the furthest block does.
        furthest = tirx.const(min(self.analyzer.const_int_bound(start + extent).max_value, 2**31 - 1), "int32")
        end = start + functools.reduce(tirx.min, ends) if ends else furthest
        return self.analyzer.simplify(start), self.analyzer.simplify(end)

    def _copy(self, row: tirx.For, block: tirx.For | None) -> tirx.Stmt | None:
        """The loops as 2-D block reads, if that is provably the same."""
        store, margins = row.body, []
        if not (self.converged and isinstance(store, tirx.BufferStore) and store.buffer.scope() == "local"):
            return None
        load = store.value
        while is_call(load, "if_then_else"):
            guard, load, fill = load.args
            if (found := _margins(guard)) is None or not isinstance(fill, tirx.IntImm | tirx.FloatImm) or fill.value:
                return None
            margins += found
        if not isinstance(load, ir.TensorLoad) or load.source.scope() != "global" or str(load.ty.dtype) not in ELEMENTS:
            return None
        size, blocks = ELEMENTS[str(load.ty.dtype)].size, 1 if block is None else int(block.extent)
        index, *guards = forms = [self._linear(expr, row, block) for expr in (load.indices[0], *margins)]
        if size == 1 or int(row.extent) % 8 or None in forms:
            return None
        return self._reads(row, block, load.source, size, blocks, index, guards)  # type: ignore[arg-type]

    def _reads(
        self,
        row: tirx.For,
        block: tirx.For | None,
        source: tirx.Var,
        size: int,
        blocks: int,
        index: _Linear,
        guards: Sequence[_Linear],
    ) -> tirx.Stmt | None:
        pitch, line, columns = index.rows, Block2dRead.ALIGNMENT // size, Block2dRead.COLUMNS
        lawful = index.lanes == 1 and line <= pitch < Block2dRead.LARGEST // size and pitch * size % 16 == 0
        if not lawful or any(guard.lanes or (guard.rows and guard.blocks) for guard in guards):
            return None
        y, height = self._edges([(guard.rows, guard.rest) for guard in guards], int(row.extent))
        if self.analyzer.const_int_bound(height).max_value > Block2dRead.LARGEST:
            height = tirx.min(height, y + int(row.extent))
        if self.analyzer.const_int_bound(height).max_value > Block2dRead.LARGEST:
            return None
        start = self.analyzer.simplify(index.rest - y * pitch)
        if block is None:
            # The surface starts at the cache line that holds the block's first column.
            x, width = self.analyzer.simplify(start % line), line
            if not self.multiple(start, columns):
                return None
        else:
            x, width = (edge * columns for edge in self._edges([(g.blocks, g.rest) for g in guards], blocks))
            if index.blocks != columns or not isinstance(width := self.analyzer.simplify(width), tirx.IntImm):
                return None
        base = self.analyzer.simplify(start - x)
        if not line <= int(width) <= pitch or (block is not None and not self.multiple(base, line)):
            return None
        holds = [height > 0, *(guard.rest >= 0 for guard in guards if not guard.rows and not guard.blocks)]
        y = tirx.Select(tirx.all(*holds), y, tirx.const(_OUTSIDE - int(row.extent), "int32"))

        most = int(row.annotations[COPY_2D])
        rows = next(count for count in (32, 16, 8) if int(row.extent) % count == 0 and count <= most)
        # A read puts its blocks one after another, so it brings two only if it has all of their rows.
        together = 4 // size if rows == int(row.extent) and most > ROWS else 1
        statements: list[tirx.Stmt] = []
        for first in range(0, blocks, together):
            access = Block2dRead(size, rows, min(together, blocks - first))
            for top in range(0, int(row.extent), rows):
                points = [{row.loop_var: top + number % rows} for number in range(access.count)]
                if block is not None:
                    points = [at | {block.loop_var: first + number // rows} for number, at in enumerate(points)]
                indices = [self.analyzer.simplify(_substituted(row.body.indices[0], at)) for at in points]
                if not all(self.analyzer.can_prove_equal(at, indices[0] + n) for n, at in enumerate(indices)):
                    return None
                surface = base, int(width) * size, tirx.max(height, 1), pitch * size
                to = tirx.address_of(tirx.BufferLoad(row.body.buffer, indices[:1]))
                statements.append(tirx.Evaluate(access.call(source.data, *surface, x + first * columns, y + top, to)))
        return sequence(statements)

    def _loop(self, loop: tirx.For, mutator: Any) -> tirx.Stmt:
        whole = None
        if COPY_2D in loop.annotations:
            whole = self._copy(loop, None)
        elif isinstance(loop.body, tirx.For) and COPY_2D in loop.body.annotations:
            whole = self._copy(loop.body, loop) if loop.kind == tirx.ForKind.UNROLLED else None
        return super()._loop(loop, mutator) if whole is None else whole


def _substituted(index: ir.Expr, at: dict[tirx.Var, int]) -> ir.Expr:
    return tvm_ffi.structural_map(
        index, [(tirx.Var, lambda var: tirx.const(at[var], var.ty.dtype) if var in at else var)]
    )


def LowerBlock2d() -> tvm.transform.Pass:
    """Turn the annotated copies that qualify into 2-D block reads. The others stay as they are, and are still right."""

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        family = family_of(func.attrs["target"])

        def rewrite(kernel: tirx.Stmt) -> tirx.Stmt:
            marked: list[bool] = []
            skip = tirx.BufferStore, lambda _: tvm_ffi.WalkResult.SKIP
            note = tirx.For, lambda loop: marked.append(COPY_2D in loop.annotations)
            tvm_ffi.structural_walk(kernel, [note, skip], order="pre")
            lanes = lanes_of(kernel, family)
            return _Copies(kernel, lanes).run() if any(marked) and lanes and lanes.size == 16 else kernel

        return map_kernels(func, rewrite) if BLOCK_2D in family.features else func

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.LowerBlock2d")
