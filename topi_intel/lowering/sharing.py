"""Lowering of "warp" scope, the buffers whose elements a sub-group's lanes share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..target import Family, family_of
from . import intrinsics
from .lanes import GENERIC, LaneRewriter, Lanes, is_call, lanes_of, map_kernels, threads_of


class _Audit(LaneRewriter):
    """Finds the buffers that cannot live in registers, where element i belongs to lane i mod the number of lanes."""

    def __init__(self, kernel: tirx.Stmt, lanes: Lanes) -> None:
        super().__init__(kernel, lanes)
        self.refused: set[tirx.Var] = set()

    def load(self, node: ir.TensorLoad) -> ir.Expr:
        if node.source.scope() == "warp":
            index = node.indices[0]
            scalar = str(node.ty.dtype) in intrinsics.ELEMENTS
            # Every lane must be there to be read from, and must offer the same register.
            if not (scalar and self.converged and self.uniform(self.analyzer.simplify(index // self.size))):
                self.refused.add(node.source)
        return node

    def store(self, node: tirx.BufferStore) -> tirx.Stmt:
        if node.buffer.scope() == "warp":
            base = self.block_base(node.indices[0])
            if base is None or not self.multiple(base, self.size):
                self.refused.add(node.buffer)
        return node


class _ToRegisters(LaneRewriter):
    def __init__(self, kernel: tirx.Stmt, lanes: Lanes, homes: Mapping[tirx.Var, tirx.Var]) -> None:
        super().__init__(kernel, lanes)
        self.homes = homes

    def load(self, node: ir.TensorLoad) -> ir.Expr:
        if node.source not in self.homes:
            return node
        index = node.indices[0]
        register, owner = (self.analyzer.simplify(part) for part in (index // self.size, index % self.size))
        value = tirx.BufferLoad(self.homes[node.source], [register])
        return value if owner.same_as(self.lane) else intrinsics.from_lane(value, owner, self.uniform(owner))

    def store(self, node: tirx.BufferStore) -> tirx.Stmt:
        if node.buffer not in self.homes:
            return node
        register = self.analyzer.simplify(node.indices[0] // self.size)
        return tirx.BufferStore(self.homes[node.buffer], node.value, [register])


def _rehome(buffer: tirx.Var, scope: str, size: Callable[[int], int]) -> tirx.Var:
    return tirx.decl_buffer((size(int(buffer.shape[0])),), buffer.dtype, buffer.name, scope=scope)


def _share(kernel: tirx.Stmt, family: Family) -> tirx.Stmt:
    buffers: list[tirx.Var] = []
    tvm_ffi.structural_walk(kernel, [(tirx.AllocBuffer, lambda alloc: buffers.append(alloc.buffer))])
    buffers = [buffer for buffer in buffers if buffer.scope() == "warp"]
    if not buffers:
        return kernel

    registers = {}
    lanes = lanes_of(kernel, family)
    if family.sub_groups and lanes is not None:
        audit = _Audit(kernel, lanes)
        audit.run()
        kept = [buffer for buffer in buffers if buffer not in audit.refused]
        registers = {buffer: _rehome(buffer, "local", lambda size: -(-size // lanes.size)) for buffer in kept}
        kernel = _ToRegisters(kernel, lanes, registers).run()

    # The rest go to local memory, a slice for each row of the work-group.
    row, rows = 0, 1
    for tag, (var, extent) in threads_of(kernel).items():
        if tag in ("threadIdx.y", "threadIdx.z"):
            row, rows = row * extent + var, rows * extent
    memory = {
        buffer: _rehome(buffer, "shared", lambda size: size * rows) for buffer in buffers if buffer not in registers
    }

    def in_slice(buffer: tirx.Var, index: ir.Expr) -> list[ir.Expr]:
        return [index + row * int(buffer.shape[0])]

    def load(node: ir.TensorLoad) -> ir.Expr:
        home = memory.get(node.source)
        return node if home is None else tirx.BufferLoad(home, in_slice(node.source, node.indices[0]))

    def store(node: tirx.BufferStore) -> tirx.Stmt:
        home = memory.get(node.buffer)
        return node if home is None else tirx.BufferStore(home, node.value, in_slice(node.buffer, node.indices[0]))

    def allocate(node: tirx.AllocBuffer) -> tirx.Stmt:
        home = registers.get(node.buffer, memory.get(node.buffer))
        return node if home is None else tirx.AllocBuffer(home)

    return tvm_ffi.structural_map(
        kernel, [(ir.TensorLoad, load), (tirx.BufferStore, store), (tirx.AllocBuffer, allocate)]
    )


def LowerLaneSharing() -> tvm.transform.Pass:
    """Turn warp-scope buffers into registers read by broadcast or shuffle, where provable, else into local memory."""

    def lower(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        family = family_of(func.attrs["target"])
        return map_kernels(func, lambda kernel: _share(kernel, family))

    return tirx.transform.prim_func_pass(lower, opt_level=0, name="topi_intel.LowerLaneSharing")


def SubGroupBarriers() -> tvm.transform.Pass:
    """Where the work-group is a single sub-group, wait for the sub-group only."""

    def relaxed(node: ir.Call) -> ir.Expr:
        return tirx.call_extern("void", intrinsics.SYNC) if is_call(node, "tvm_storage_sync") else node

    def rewrite(kernel: tirx.Stmt, family: Family) -> tirx.Stmt:
        sizes = [extent for tag, (_, extent) in threads_of(kernel).items() if tag in ("threadIdx.y", "threadIdx.z")]
        if lanes_of(kernel, family) is None or max(sizes, default=1) > 1:
            return kernel
        return tvm_ffi.structural_map(kernel, [(ir.Call, relaxed)])

    def lower(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        family = family_of(func.attrs["target"])
        applies = GENERIC not in func.attrs and family.sub_groups
        return map_kernels(func, lambda kernel: rewrite(kernel, family)) if applies else func

    return tirx.transform.prim_func_pass(lower, opt_level=0, name="topi_intel.SubGroupBarriers")
