"""Shrinks the private arrays in which each lane uses only its own elements."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..target import Family, family_of
from .lanes import GENERIC, LaneRewriter, Lanes, is_call, lanes_of, map_kernels, threads_of


class _Audit(LaneRewriter):
    """Keeps the buffers whose every index is the lane plus a multiple of the sub-group's size."""

    def __init__(self, kernel: tirx.Stmt, lanes: Lanes, buffers: set[tirx.Var]) -> None:
        super().__init__(kernel, lanes)
        self.buffers = buffers
        self._first_alone = False
        """Whether only lane 0 is active. The simplifier has then put 0 in the lane's place."""

    def _branch(self, node: Any, mutator: Any, condition: ir.Expr) -> Any:
        before = self._first_alone
        if isinstance(node, tirx.IfThenElse) and node.else_case is None:
            with self.analyzer.constraint_scope(condition):
                self._first_alone |= self.analyzer.can_prove(self.lane < 1)
        result = super()._branch(node, mutator, condition)
        self._first_alone = before
        return result

    def _note(self, buffer: tirx.Var, index: ir.Expr) -> None:
        if buffer in self.buffers:
            base = index if self._first_alone and self.uniform(index) else self.block_base(index)
            if base is None or not self.multiple(base, self.size):
                self.buffers.remove(buffer)

    def load(self, node: ir.TensorLoad) -> ir.Expr:
        self._note(node.source, node.indices[0])
        return node

    def store(self, node: tirx.BufferStore) -> tirx.Stmt:
        self._note(node.buffer, node.indices[0])
        return node


class _Shrink(LaneRewriter):
    def __init__(self, kernel: tirx.Stmt, lanes: Lanes, homes: Mapping[tirx.Var, tirx.Var]) -> None:
        super().__init__(kernel, lanes)
        self.homes = homes

    def _register(self, index: ir.Expr) -> list[ir.Expr]:
        return [self.analyzer.simplify(index // self.size)]

    def load(self, node: ir.TensorLoad) -> ir.Expr:
        home = self.homes.get(node.source)
        return node if home is None else tirx.BufferLoad(home, self._register(node.indices[0]))

    def store(self, node: tirx.BufferStore) -> tirx.Stmt:
        home = self.homes.get(node.buffer)
        return node if home is None else tirx.BufferStore(home, node.value, self._register(node.indices[0]))


def _candidates(kernel: tirx.Stmt, lanes: int) -> set[tirx.Var]:
    """Private arrays with room for all lanes, that no call or alias reaches by their address."""
    allocated: set[tirx.Var] = set()
    exposed: set[tirx.Var] = set()

    def allocate(node: tirx.AllocBuffer) -> None:
        size = node.buffer.shape[0]
        if node.buffer.scope() == "local" and isinstance(size, tirx.IntImm) and size.value >= lanes:
            allocated.add(node.buffer)

    def call(node: ir.Call) -> None:
        exposed.update(arg for arg in node.args if isinstance(arg, tirx.Var))
        if is_call(node, "address_of") and isinstance(node.args[0], ir.TensorLoad):
            exposed.add(node.args[0].source)

    tvm_ffi.structural_walk(kernel, [(tirx.AllocBuffer, allocate), (ir.Call, call)])
    return allocated - exposed


def _pin_first_sub_group(kernel: tirx.Stmt) -> tirx.Stmt:
    """Where only the first sub-group runs, its number is 0. TVM sees that only inside loops of a fixed extent."""
    if "threadIdx.y" not in (threads := threads_of(kernel)):
        return kernel
    number = threads["threadIdx.y"][0]
    first, zero = number < 1, tirx.const(0, number.ty.dtype)

    def branch(node: tirx.IfThenElse) -> tirx.Stmt:
        if not tvm_ffi.structural_equal(node.condition, first):
            return node
        pinned = tvm_ffi.structural_map(node.then_case, [(tirx.Var, lambda var: zero if var.same_as(number) else var)])
        return tirx.IfThenElse(node.condition, pinned, node.else_case)

    return tvm_ffi.structural_map(kernel, [(tirx.IfThenElse, branch)])


def _shrink(kernel: tirx.Stmt, family: Family) -> tirx.Stmt:
    kernel, lanes = _pin_first_sub_group(kernel), lanes_of(kernel, family)
    if lanes is None or not (buffers := _candidates(kernel, lanes.size)):
        return kernel
    _Audit(kernel, lanes, buffers).run()
    if not buffers:
        return kernel
    homes = {b: tirx.decl_buffer((-(-int(b.shape[0]) // lanes.size),), b.dtype, b.name, scope="local") for b in buffers}

    def allocate(node: tirx.AllocBuffer) -> tirx.Stmt:
        return tirx.AllocBuffer(homes[node.buffer]) if node.buffer in homes else node

    return tvm_ffi.structural_map(_Shrink(kernel, lanes, homes).run(), [(tirx.AllocBuffer, allocate)])


def ShrinkPrivateArrays() -> tvm.transform.Pass:
    """Drop the lane from a private array's indices.

    TVM keeps that axis when the array's stages lie in different loops over the lanes. An index that is not a
    constant would then put the array in memory instead of registers.
    """

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        family = family_of(func.attrs["target"])
        return func if GENERIC in func.attrs else map_kernels(func, lambda kernel: _shrink(kernel, family))

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.ShrinkPrivateArrays")
