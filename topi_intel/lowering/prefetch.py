"""Prefetching: on the CPU what the next work-groups will go through, and on a GPU what a loop will read next."""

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

STREAM = "topi_intel.stream"
"""Loop annotation [ahead]: the loop's last copy reads global memory from end to end, and each iteration prefetches
what the one `ahead` of it will read."""

CACHE_LINE = 64
_LINES = PREFIX + "prefetch_lines"
_NAME = PREFIX + "prefetch"
# OpenCL's own `prefetch` is a slow call that does nothing on the CPU runtime, which alone has this extension.
WRAPPERS = {
    _NAME: f"""#ifdef cl_intel_vec_len_hint
#define {_NAME}(p, i) __builtin_prefetch((p) + (i), 0, 2)
#else
#define {_NAME}(p, i)
#endif""",
    # On a GPU this is one message, which fetches a cache line for each lane.
    _LINES: f"#define {_LINES}(p, i) prefetch((p) + (i), 1)",
}


def _copies(loop: tirx.For, lane: tirx.Var) -> list[tuple[Any, Any, int]]:
    """Each copy from global memory in a loop: its buffer, where an iteration starts, and the step if it is constant."""
    inner, loads, zero = {lane}, [], tirx.const(0, "int32")

    def store(node: tirx.BufferStore) -> None:
        if isinstance(node.value, ir.TensorLoad) and node.value.source.scope() == "global":
            loads.append(node.value)

    tvm_ffi.structural_walk(loop.body, [(tirx.BufferStore, store), (tirx.For, lambda node: inner.add(node.loop_var))])
    copies = []
    for load in loads:
        start = tvm_ffi.structural_map(load.indices[0], [(tirx.Var, lambda var: zero if var in inner else var)])
        terms = sym.detect_linear_equation(start, [loop.loop_var])
        copies.append((load.source, start, terms[0].value if terms and isinstance(terms[0], tirx.IntImm) else 0))
    return copies


def _prefetches(loop: tirx.For, threads: dict[str, tuple[tirx.Var, int]]) -> list[tirx.Stmt]:
    ahead, passes = map(int, loop.annotations[PREFETCH])
    copies = _copies(loop, threads["threadIdx.x"][0])
    if len(copies) != 1:
        return []
    ((buffer, start, step),) = copies
    line = CACHE_LINE * 8 // buffer.ty.dtype.dtype.bits
    share = -(-step // (line * passes))
    first = start + ahead + threads["blockIdx.x"][0] % passes * (share * line)
    first = tirx.min(first, max(0, int(buffer.shape[0]) - share * line))
    return [tirx.Evaluate(tirx.call_extern("void", _NAME, buffer.data, first + n * line)) for n in range(share)]


def _stream(loop: tirx.For, threads: dict[str, tuple[tirx.Var, int]]) -> list[tirx.Stmt]:
    (ahead,), (lane, lanes) = map(int, loop.annotations[STREAM]), threads["threadIdx.x"]
    *_, (buffer, start, step) = [(None, None, 0), *_copies(loop, lane)]
    if not step or not isinstance(buffer.shape[0], tirx.IntImm):
        return []
    line = CACHE_LINE * 8 // buffer.ty.dtype.dtype.bits
    reach = -(-step // (line * lanes)) * line * lanes
    if reach > int(buffer.shape[0]):
        return []
    first = tirx.min(start + ahead * step, int(buffer.shape[0]) - reach) + lane * line
    return [
        tirx.Evaluate(tirx.call_extern("void", _LINES, buffer.data, first + n)) for n in range(0, reach, line * lanes)
    ]


def InsertPrefetches() -> tvm.transform.Pass:
    """Start each loop that is annotated for it with its prefetches."""

    def rewrite(kernel: tirx.Stmt) -> tirx.Stmt:
        def visit(loop: tirx.For) -> tirx.Stmt:
            first = _prefetches(loop, threads_of(kernel)) if PREFETCH in loop.annotations else []
            first = _stream(loop, threads_of(kernel)) if STREAM in loop.annotations else first
            if not first:
                return loop
            body = list(loop.body.seq) if isinstance(loop.body, tirx.SeqStmt) else [loop.body]
            return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, tirx.SeqStmt([*first, *body]))

        return tvm_ffi.structural_map(kernel, [(tirx.For, visit)])

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        return map_kernels(func, rewrite)

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.InsertPrefetches")
