"""Prefetching: on the CPU what the next work-groups will go through, and on a GPU what a loop will read next."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, sym, tirx

from ..ir import collect
from .intrinsics import PREFIX
from .lanes import map_kernels, threads_of
from .vectorize import flat, sequence

PREFETCH = "topi_intel.prefetch"
"""Loop annotation [ahead, passes]: `passes` consecutive work-groups copy the same global data into registers in this
loop, and the next ones will copy what lies `ahead` elements on. Each of the passes prefetches its share of that."""

INPUTS = "topi_intel.prefetch_inputs"
"""Annotation [ahead] of the loop over the pieces of a step, in which all lanes read the same cache lines, one for each
pixel of a tile. Each piece prefetches its share of those `ahead` steps on; after the last step, of the next tile."""

STREAM = "topi_intel.stream"
"""Annotation [ahead, stream] of the innermost loop of a copy from global memory: see `kernels.steps.prefetch`."""

CACHE_LINE = 64
_LINES = PREFIX + "prefetch_lines"
_NAME = PREFIX + "prefetch"
# OpenCL's own `prefetch` is a slow call that does nothing on the CPU runtime, which alone has this extension.
WRAPPERS = {
    _NAME: f"""#ifdef cl_intel_vec_len_hint
#define {_NAME}(element, level) __builtin_prefetch(&(element), 0, 4 - level)
#else
#define {_NAME}(element, level)
#endif""",
    # On a GPU this is one message, which fetches a cache line for each lane.
    _LINES: f"#define {_LINES}(p, i) prefetch((p) + (i), 1)",
}


def prefetch(element: ir.Expr, level: int = 2) -> ir.Expr:
    """A call that draws the line of a load into a CPU's cache of that level. Other devices ignore it."""
    return tirx.call_extern("void", _NAME, element, level)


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
    first = tirx.min(first, tirx.max(buffer.shape[0].astype("int32") - share * line, 0))
    return [tirx.Evaluate(prefetch(tirx.BufferLoad(buffer, [first + n * line]))) for n in range(share)]


def _input_prefetches(loop: tirx.For, steps: tirx.For, lane: tirx.Var) -> list[tirx.Stmt]:
    loads = [load for load in collect(loop, ir.TensorLoad) if load.source.scope() == "global"]
    loads = [load for load in loads if lane not in set(collect(load.indices[0], tirx.Var))]
    inner = collect(loop, tirx.For)
    variables = [steps.loop_var, *(each.loop_var for each in inner)]
    terms = sym.detect_linear_equation(loads[0].indices[0], variables) if len(loads) == 1 else []
    if not terms or not all(isinstance(each, tirx.IntImm) for each in (*terms[:-1], steps.extent)):
        return []
    (plane, *strides), buffer, (ahead,) = map(int, terms[:-1]), loads[0].source, map(int, loop.annotations[INPUTS])
    stride, pixels = max(zip(strides, (int(each.extent) for each in inner), strict=True))
    step, count, share = steps.loop_var + ahead, int(steps.extent), -(-pixels // int(loop.extent))
    if stride * buffer.ty.dtype.dtype.bits < CACHE_LINE * 8 or count < ahead:
        return []
    onward = tirx.Select(step < count, step * plane, (step - count) * plane + pixels * stride)
    first = terms[-1] + onward + tirx.min(loop.loop_var * share, pixels - share) * stride
    first = tirx.min(first, buffer.shape[0].astype("int32") - (share - 1) * stride - 1)
    return [tirx.Evaluate(prefetch(tirx.BufferLoad(buffer, [first + n * stride]), 1)) for n in range(share)]


def _nest(loop: tirx.For) -> list[tirx.For]:
    """A loop, and the unrolled ones that are each the whole body of the last."""
    inner = isinstance(loop.body, tirx.For) and loop.body.kind == tirx.ForKind.UNROLLED
    return [loop, *_nest(loop.body)] if inner else [loop]


def _at(index: ir.Expr, values: Mapping[tirx.Var, Any]) -> ir.Expr:
    return tvm_ffi.structural_map(index, [(tirx.Var, lambda var: var * 0 + values[var] if var in values else var)])


def _messages(lines: set[int], strides: Iterable[int], lanes: int) -> list[range]:
    """The fewest runs of evenly spaced lines, a lane to each, that cover some."""

    def runs(stride: int) -> Iterator[range]:
        left = set(lines)
        for first in sorted(lines):
            if first in left:
                count = next((n for n in range(lanes) if first + n * stride not in left), lanes)
                yield (run := range(first, first + count * stride, stride))
                left.difference_update(run)

    return min(([*runs(stride)] for stride in strides), key=len)


def _stream(nest: list[tirx.For], around: list[tirx.Var], lane: tirx.Var, lanes: int) -> list[tirx.Stmt]:
    """The prefetches ahead of a copy. `around` are the variables of the loops that it lies in."""
    (ahead, stream), own = map(int, nest[-1].annotations[STREAM]), [loop.loop_var for loop in nest]
    load = next((each for each in collect(nest[-1], ir.TensorLoad) if each.source.scope() == "global"), None)
    terms = [] if load is None else sym.detect_linear_equation(load.indices[0], [*own, lane])
    if load is None or not terms or not all(isinstance(each, tirx.IntImm) for each in terms[:-1]):
        return []
    (*strides, _), start, line = map(int, terms[:-1]), terms[-1], CACHE_LINE * 8 // load.ty.dtype.bits
    offsets = {sum(map(operator.mul, at, strides)) for at in np.ndindex(*(int(loop.extent) for loop in nest))}
    if turn := [var for var in around if var in set(collect(start, tirx.Var))][-1:]:
        start, offsets = _at(start, {turn[0]: turn[0] + ahead}), offsets if not 0 < stream <= ahead + 1 else set()
    else:
        offsets = set(range(0, len(offsets) * lanes * min(stream, ahead + 1), line))
    if not offsets or min(offsets) < 0:
        return []
    messages = _messages({at // line for at in offsets}, {1, *(max(1, each // line) for each in strides)}, lanes)
    last = tirx.max(load.source.shape[0].astype("int32") - 1, 0)
    reach = max(run[-1] for run in messages) * line
    if isinstance(last, tirx.IntImm) and reach <= last.value:  # One clamp then serves all messages.
        start, last = tirx.max(tirx.min(start, last - reach), 0), None

    def address(run: range) -> ir.Expr:
        at = start + (lane if len(run) == lanes else tirx.min(lane, len(run) - 1)) * (run.step * line) + run[0] * line
        return at if last is None else tirx.max(tirx.min(at, last), 0)

    return [tirx.Evaluate(tirx.call_extern("void", _LINES, load.source.data, address(run))) for run in messages]


def InsertPrefetches() -> tvm.transform.Pass:
    """Start each loop that is annotated for it with its prefetches."""

    def rewrite(kernel: tirx.Stmt) -> tirx.Stmt:
        around: list[tirx.For] = []

        def visit(loop: tirx.For, mutator: Any) -> tirx.Stmt:
            if loop.kind == tirx.ForKind.UNROLLED and STREAM in (nest := _nest(loop))[-1].annotations:
                return sequence(
                    [*_stream(nest, [each.loop_var for each in around], *threads_of(kernel)["threadIdx.x"]), loop]
                )
            depth = len(around)
            around.extend([loop] * (loop.kind == tirx.ForKind.SERIAL))
            loop = mutator.default_mutate(loop)
            del around[depth:]
            first = _prefetches(loop, threads_of(kernel)) if PREFETCH in loop.annotations else []
            if INPUTS in loop.annotations and around:
                first += _input_prefetches(loop, around[-1], threads_of(kernel)["threadIdx.x"][0])
            if not first:
                return loop
            return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, sequence([*first, *flat(loop.body)]))

        skip = (tirx.BufferStore, tirx.Evaluate), lambda node, _: node
        return tvm_ffi.structural_mutate(kernel, [(tirx.For, visit), skip])

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        return map_kernels(func, rewrite)

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.InsertPrefetches")
