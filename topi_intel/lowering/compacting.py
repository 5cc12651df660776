"""TVM's compaction of buffers, kept away from workspaces of open sizes and from routines.

It would work out a workspace's extents anew from each access, as formulas with conditions, which a plan cannot hold.
A routine sizes its arrays itself, and may pass one to an intrinsic by its first element, which hides the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from ..ir import collect


def _allocating(root: s_tir.SBlockRealize, buffers: Sequence[tirx.Var]) -> tirx.Stmt:
    old = root.block
    parts = old.iter_vars, old.reads, old.writes, old.name_hint, old.body, old.init
    block = s_tir.SBlock(*parts, list(buffers), old.match_buffers, old.annotations)
    return s_tir.SBlockRealize(root.iter_values, root.predicate, block)


def _is_open_workspace(buffer: tirx.Var) -> bool:
    return buffer.scope() == "global" and not all(isinstance(extent, tirx.IntImm) for extent in buffer.shape)


def _compact(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    if not any(block.alloc_buffers for block in collect(func.body, s_tir.SBlock)):
        return func
    own = list(func.body.block.alloc_buffers) if isinstance(func.body, s_tir.SBlockRealize) else []
    if kept := [buffer for buffer in own if _is_open_workspace(buffer)]:
        func = func.with_body(_allocating(func.body, [buffer for buffer in own if not _is_open_workspace(buffer)]))
    func = s_tir.transform.CompactBufferAllocation()(tvm.IRModule({"main": func}))["main"]
    return func.with_body(_allocating(func.body, [*kept, *func.body.block.alloc_buffers])) if kept else func


def CompactBuffers() -> tvm.transform.Pass:
    """Cut each buffer down to the region that is used."""
    return tirx.transform.prim_func_pass(_compact, opt_level=0, name="topi_intel.CompactBuffers")
