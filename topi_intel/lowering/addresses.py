"""Addresses in the form that Intel's CPU compiler handles well: a pointer, and then a constant or the lane.

Given one integer index, that compiler turns `16 a + 3` into a bitwise or, which costs a register and two instructions
at each access, and it no longer sees that lanes are neighbours, so it scatters and gathers element by element.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, sym, tirx

from ..target import family_of
from .intrinsics import ELEMENTS, PREFIX, BlockAccess
from .lanes import GENERIC, is_call, lanes_of
from .unrolling import unrolled_variables

_ADVANCE, _LOAD, _STORE = (PREFIX + name for name in ("advance", "load", "store"))
_POINTER = "uint64"  # TVM would cast a "handle" to void*, which loses the address space.
WRAPPERS = {
    _ADVANCE: f"#define {_ADVANCE}(p, i) ((p) + (i))",
    _LOAD: f"#define {_LOAD}(p, i) (p)[i]",
    _STORE: f"#define {_STORE}(p, i, v) (p)[i] = (v)",
}


def is_load(node: ir.Expr) -> bool:
    """Whether a call stands for an element in memory, whose address may be taken."""
    return is_call(node, "call_extern") and node.args[0].value == _LOAD


def _constant_apart(data: ir.Expr, index: ir.Expr, unrolled: Collection[tirx.Var]) -> tuple[ir.Expr, ir.Expr]:
    """A pointer, and an index that is a constant once the loops over `unrolled` are written out.

    What differs between the copies by more than a constant, as a clamped row does, gives each a pointer of its own.
    """
    own, moving, fixed = (list[ir.Expr]() for _ in range(3))

    def sort(term: ir.Expr, sign: int) -> None:
        if isinstance(term, tirx.Add | tirx.Sub):
            sort(term.a, sign)
            sort(term.b, sign if isinstance(term, tirx.Add) else -sign)
        else:
            copies = [var in unrolled for var in tirx.analysis.undefined_vars(term)]
            (fixed if all(copies) else own if any(copies) else moving).append(term if sign > 0 else -term)

    sort(index, 1)
    for terms in filter(None, (own, moving)):
        data = tirx.call_pure_extern(_POINTER, _ADVANCE, data, sum(terms[1:], terms[0]))
    return data, sum(fixed[1:], fixed[0]) if fixed else tirx.const(0, "int32")


def _split(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    family = family_of(func.attrs["target"])
    lanes = lanes_of(func.body, family)
    if lanes is None or GENERIC in func.attrs or family.gpu:
        return func

    unrolled = unrolled_variables(func.body)
    wide_lane = tirx.Var("lane", "uint64")  # Narrowed to an int, it is no longer seen to be consecutive.

    def address(buffer: tirx.Var, index: ir.Expr) -> tuple[ir.Expr, ir.Expr] | None:
        if buffer.scope() == "local" or str(buffer.dtype) not in ELEMENTS or index.ty.dtype.lanes != 1:
            return None
        terms = sym.detect_linear_equation(index, [lanes.var])
        if len(terms) != 2 or not isinstance(terms[0], tirx.IntImm) or terms[0].value != 1:
            return _constant_apart(buffer.data, index, unrolled)
        pointer = tirx.call_pure_extern(_POINTER, _ADVANCE, *_constant_apart(buffer.data, terms[1], unrolled))
        return pointer, wide_lane

    def load(node: ir.TensorLoad) -> ir.Expr:
        parts = address(node.source, node.indices[0])
        return node if parts is None else tirx.call_extern(str(node.ty.dtype), _LOAD, *parts)

    def store(node: tirx.BufferStore) -> tirx.Stmt:
        parts = address(node.buffer, node.indices[0])
        return node if parts is None else tirx.Evaluate(tirx.call_extern("void", _STORE, *parts, node.value))

    def block(node: ir.Call) -> ir.Expr:
        access = BlockAccess.of(node)
        if access is None:
            return node
        _, data, index, *values = node.args
        return access.call(*_constant_apart(data, index, unrolled), *values)

    callbacks = [(ir.TensorLoad, load), (tirx.BufferStore, store), (ir.Call, block)]
    first = tirx.Bind(wide_lane, tirx.call_extern("uint64", "get_local_id", 0))
    return func.with_body(tirx.SeqStmt([first, tvm_ffi.structural_map(func.body, callbacks)]))


def SplitAddresses() -> tvm.transform.Pass:
    """On the CPU, take each index of a kernel apart into a pointer and a constant, or the lane."""
    return tirx.transform.prim_func_pass(_split, opt_level=0, name="topi_intel.SplitAddresses")


def ReadThreadsOnce() -> tvm.transform.Pass:
    """Keep each thread index in a variable.

    TVM calls `get_local_id` at each use. Under a branch, Intel's CPU compiler rebuilds its result lane by lane.
    """

    def bind(attr: tirx.AttrStmt) -> tirx.Stmt:
        if attr.attr_key != "thread_extent":
            return attr
        thread = attr.node
        builtin = tirx.Var(thread.var.name, thread.var.ty)
        renamed = tirx.IterVar(thread.dom, builtin, thread.iter_type, thread.thread_tag)
        body = list(attr.body.seq) if isinstance(attr.body, tirx.SeqStmt) else [attr.body]
        return tirx.AttrStmt(renamed, attr.attr_key, attr.value, tirx.SeqStmt([tirx.Bind(thread.var, builtin), *body]))

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        return (
            func
            if GENERIC in func.attrs
            else func.with_body(tvm_ffi.structural_map(func.body, [(tirx.AttrStmt, bind)]))
        )

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.ReadThreadsOnce")
