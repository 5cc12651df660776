"""Multiply-adds in float16."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..target import family_of


def _fused(store: tirx.BufferStore) -> tirx.Stmt:
    value = store.value
    if str(value.ty.dtype) != "float16" or not isinstance(value, tirx.Add) or not isinstance(value.b, tirx.Mul):
        return store
    if not (isinstance(value.a, ir.TensorLoad) and value.a.source.same_as(store.buffer)):
        return store
    fused = tirx.call_pure_extern("float16", "fma", value.b.a, value.b.b, value.a)
    return tirx.BufferStore(store.buffer, fused, store.indices)


def FuseHalfSums() -> tvm.transform.Pass:
    """Write `sum += x * y` as `fma`. In float16, Intel's GPU compiler often leaves it as two instructions."""

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        gpu = family_of(func.attrs["target"]).gpu
        return func.with_body(tvm_ffi.structural_map(func.body, [(tirx.BufferStore, _fused)])) if gpu else func

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.FuseHalfSums")
