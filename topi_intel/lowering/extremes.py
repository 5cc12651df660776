"""Lets TVM's generic maxima and minima reach infinity."""

from __future__ import annotations

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..dtypes import DTYPES, FLOATS
from .lanes import GENERIC


def _widen(constant: tirx.FloatImm) -> tirx.FloatImm:
    dtype = str(constant.ty.dtype)
    extreme = dtype in FLOATS and abs(constant.value) == DTYPES[dtype].highest
    return tirx.const(math.copysign(math.inf, constant.value), dtype) if extreme else constant


def StartAtInfinity() -> tvm.transform.Pass:
    """TVM starts a maximum at the least finite number, which is then its answer for a masked row of -inf.

    Its other passes recognise a maximum by that number, so it is replaced only after them.
    """

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        if GENERIC not in func.attrs:
            return func
        found: list[Any] = []

        def note(store: tirx.BufferStore) -> None:
            if isinstance(store.value, tirx.Max | tirx.Min) and str(store.value.ty.dtype).startswith("float"):
                found.append(store)

        def start(store: tirx.BufferStore) -> tirx.Stmt:
            if not isinstance(store.value, tirx.FloatImm):
                return store
            return tirx.BufferStore(store.buffer, _widen(store.value), store.indices)

        tvm_ffi.structural_walk(func.body, [(tirx.BufferStore, note)])
        return func.with_body(tvm_ffi.structural_map(func.body, [(tirx.BufferStore, start)])) if found else func

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.StartAtInfinity")
