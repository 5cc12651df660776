"""Prefetching on the CPU, for data that several work-groups in a row all go through."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import ir, sym, tirx

from .intrinsics import PREFIX
from .lanes import map_kernels, threads_of

PREFETCH = "topi_intel.prefetch"
"""Loop annotation [ahead, passes]: `passes` consecutive work-groups copy the same global data into registers in this
loop, and the next ones will copy what lies `ahead` elements on. Each of the passes prefetches its share of that."""

CACHE_LINE = 64
_NAME = PREFIX + "prefetch"
# OpenCL's own `prefetch` is a slow call that does nothing on the CPU runtime, which alone has this extension.
WRAPPERS = {
    _NAME: f"""#ifdef cl_intel_vec_len_hint
#define {_NAME}(p, i) __builtin_prefetch((p) + (i), 0, 2)
#else
#define {_NAME}(p, i)
#endif"""
}


def _prefetches(loop: tirx.For, threads: dict[str, tuple[tirx.Var, int]]) -> list[tirx.Stmt]:
    ahead, passes = map(int, loop.annotations[PREFETCH])
    inner, copies = {threads["threadIdx.x"][0]}, []

    def store(node: tirx.BufferStore) -> None:
        if isinstance(node.value, ir.TensorLoad) and node.value.source.scope() == "global":
            copies.append(node.value)

    tvm_ffi.structural_walk(loop.body, [(tirx.BufferStore, store), (tirx.For, lambda node: inner.add(node.loop_var))])
    if len(copies) != 1:
        return []
    buffer, zero = copies[0].source, tirx.const(0, "int32")
    start = tvm_ffi.structural_map(copies[0].indices[0], [(tirx.Var, lambda var: zero if var in inner else var)])
    terms = sym.detect_linear_equation(start, [loop.loop_var])
    if len(terms) != 2 or not isinstance(terms[0], tirx.IntImm):
        return []
    line = CACHE_LINE * 8 // buffer.ty.dtype.dtype.bits
    share = -(-terms[0].value // (line * passes))
    first = start + ahead + threads["blockIdx.x"][0] % passes * (share * line)
    first = tirx.min(first, max(0, int(buffer.shape[0]) - share * line))
    return [tirx.Evaluate(tirx.call_extern("void", _NAME, buffer.data, first + n * line)) for n in range(share)]


def InsertPrefetches() -> tvm.transform.Pass:
    """Start each loop that is annotated for it with its prefetches."""

    def rewrite(kernel: tirx.Stmt) -> tirx.Stmt:
        def visit(loop: tirx.For) -> tirx.Stmt:
            first = _prefetches(loop, threads_of(kernel)) if PREFETCH in loop.annotations else []
            if not first:
                return loop
            body = list(loop.body.seq) if isinstance(loop.body, tirx.SeqStmt) else [loop.body]
            return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, tirx.SeqStmt([*first, *body]))

        return tvm_ffi.structural_map(kernel, [(tirx.For, visit)])

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        return map_kernels(func, rewrite)

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.InsertPrefetches")
