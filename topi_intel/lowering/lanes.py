"""Which values and branches differ between the lanes of a sub-group."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import tvm_ffi
from tvm import ir, sym, tirx

from ..target import Family

GENERIC = "topi_intel.generic"
"""Function attribute: scheduled by TVM's generic rules, so its threads are not lanes."""

_OPEN = 2**31 - 1
"""The bound on an extent that is known only at run time, as under `tvm.compile` with symbolic shapes."""


def threads_of(kernel: tirx.Stmt) -> dict[str, tuple[tirx.Var, int]]:
    """A kernel's thread variables and their extents, by tag."""
    threads = {}

    def note(attr: tirx.AttrStmt) -> None:
        if attr.attr_key == "thread_extent":
            static = isinstance(attr.value, tirx.IntImm)
            threads[attr.node.thread_tag] = (attr.node.var, int(attr.value) if static else _OPEN)

    skip = (tirx.BufferStore, tirx.Evaluate), lambda _: tvm_ffi.WalkResult.SKIP
    tvm_ffi.structural_walk(kernel, [(tirx.AttrStmt, note), skip], order="pre")
    return threads


class Lanes(NamedTuple):
    """A kernel's lane axis."""

    var: tirx.Var
    size: int


def lanes_of(kernel: tirx.Stmt, family: Family) -> Lanes | None:
    """The lane axis, if each row of the kernel's work-group is one full sub-group of a size that the family has."""
    threads = threads_of(kernel)
    var, extent = threads.get("threadIdx.x", (None, 0))
    static = all(size != _OPEN for tag, (_, size) in threads.items() if tag.startswith("threadIdx"))
    return Lanes(var, extent) if extent in family.lanes and static else None


def map_kernels(func: tirx.PrimFunc, rewrite: Callable[[tirx.Stmt], tirx.Stmt]) -> tirx.PrimFunc:
    """Rewrite each outermost thread scope of a function."""

    def visit(attr: tirx.AttrStmt, mutator: Any) -> tirx.Stmt:
        return rewrite(attr) if attr.attr_key == "thread_extent" else mutator.default_mutate(attr)

    return func.with_body(tvm_ffi.structural_mutate(func.body, [(tirx.AttrStmt, visit)]))


def is_call(node: Any, name: str) -> bool:
    """Whether a node calls the TIR operator of that name."""
    return isinstance(node, ir.Call) and isinstance(node.op, ir.Op) and node.op.name.rpartition(".")[2] == name


class LaneRewriter:
    """Rewrites a kernel's loads and stores, knowing at each whether every lane gets there together."""

    def __init__(self, kernel: tirx.Stmt, lanes: Lanes) -> None:
        self.kernel = kernel
        self.lane, self.size = lanes
        self.converged = True
        self.analyzer = sym.Analyzer()
        self._varying = {self.lane}
        for var, extent in threads_of(kernel).values():
            self.analyzer.bind(var, ir.Range(tirx.const(0, var.ty.dtype), tirx.const(extent, var.ty.dtype)))

    def load(self, node: ir.TensorLoad) -> ir.Expr:
        """What replaces a load, whose index is already rewritten."""
        return node

    def store(self, node: tirx.BufferStore) -> tirx.Stmt:
        """What replaces a store, whose index and value are already rewritten."""
        return node

    def run(self) -> tirx.Stmt:
        """The rewritten kernel."""
        return tvm_ffi.structural_mutate(
            self.kernel,
            [
                (ir.TensorLoad, lambda node, mutator: self.load(mutator.default_mutate(node))),
                (tirx.BufferStore, lambda node, mutator: self.store(mutator.default_mutate(node))),
                ((tirx.IfThenElse, tirx.Select), lambda node, mutator: self._branch(node, mutator, node.condition)),
                ((tirx.And, tirx.Or), lambda node, mutator: self._branch(node, mutator, node.a)),
                ((tirx.Bind, tirx.Let), self._binding),
                (tirx.For, self._loop),
                (tirx.While, lambda node, mutator: self._branch(node, mutator, self.lane)),
                (ir.Call, self._call),
            ],
        )

    def uniform(self, expr: ir.Expr) -> bool:
        """Whether every lane provably computes the same value."""
        if isinstance(expr, tirx.IntImm | tirx.Var):  # Most are, and starting a walk costs far more.
            return expr not in self._varying
        differs = []

        def variable(var: tirx.Var) -> None:
            if var in self._varying:
                differs.append(var)

        def load(node: ir.TensorLoad) -> None:
            if node.source.scope() in ("local", "warp"):
                differs.append(node)

        def call(node: ir.Call) -> None:
            if is_call(node, "call_extern") or is_call(node, "call_pure_extern"):
                differs.append(node)

        tvm_ffi.structural_walk(expr, [(ir.TensorLoad, load), (ir.Call, call), (tirx.Var, variable)])
        return not differs

    def block_base(self, index: ir.Expr) -> ir.Expr | None:
        """`base`, where an index is provably `base + lane` with one base for all lanes."""
        if index.ty.dtype.lanes != 1:
            return None
        terms = sym.detect_linear_equation(index, [self.lane])
        if len(terms) != 2 or not isinstance(terms[0], tirx.IntImm) or terms[0].value != 1:
            return None
        return terms[1] if self.uniform(terms[1]) else None

    def multiple(self, expr: ir.Expr, factor: int) -> bool:
        """Whether an integer is provably a multiple of `factor`."""
        residues = self.analyzer.modular_set(expr)
        return bool(residues.coeff % factor == 0 and residues.base % factor == 0)

    @contextmanager
    def _under(self, *conditions: ir.Expr) -> Iterator[None]:
        before = self.converged
        self.converged = before and all(map(self.uniform, conditions))
        yield
        self.converged = before

    def _branch(self, node: Any, mutator: Any, condition: ir.Expr) -> Any:
        with self._under(condition):
            return mutator.default_mutate(node)

    def _call(self, node: ir.Call, mutator: Any) -> ir.Expr:
        if is_call(node, "address_of"):
            return node
        if is_call(node, "if_then_else"):
            return self._branch(node, mutator, node.args[0])
        return mutator.default_mutate(node)

    def _binding(self, node: Any, mutator: Any) -> Any:
        if not self.uniform(node.value):
            self._varying.add(node.var)
        return mutator.default_mutate(node)

    def _loop(self, loop: tirx.For, mutator: Any) -> tirx.Stmt:
        if not self.uniform(loop.min):
            self._varying.add(loop.loop_var)
        self.analyzer.bind(loop.loop_var, ir.Range.from_min_extent(loop.min, loop.extent), True)
        with self._under(loop.min, loop.extent):
            return mutator.default_mutate(loop)
