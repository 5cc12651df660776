"""Who unrolls a loop: TVM, or the driver.

Written out, a tile's loops are most of a kernel's source, and every later pass, TVM's and the driver's, pays for each
line. Intel's CPU compiler makes the same inner loop from the loops themselves. For a GPU they are written out, because
neighbouring block reads must be seen to be merged.
"""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..ir import collect
from ..target import family_of
from .intrinsics import PREFIX
from .lanes import GENERIC, is_call, lanes_of, map_kernels

_LEFT = "topi_intel.unrolled_by_driver"
_UNROLLED, _KEPT, _FOR, _MIN, _MAX = (PREFIX + name for name in ("unrolled", "kept", "for", "min", "max"))
# TVM's code generator cannot print a loop's pragma, so the loop's bound carries it to a macro. To the driver, OpenCL's
# own `min` is an unknown function until late, and an address with one in it doubles the time to unroll a loop.
MACROS = f"""#define {_UNROLLED}(extent) extent, "unroll",
#define {_KEPT}(extent) extent, "unroll 1",
#define {_FOR}(test, hint, step) _Pragma(hint) for (test step)
#define for(loop) {_FOR}(loop)
#define {_MIN}(a, b) ((a) < (b) ? (a) : (b))
#define {_MAX}(a, b) ((a) > (b) ? (a) : (b))"""


def _is_straight(body: tirx.Stmt) -> bool:
    """Whether there is no branch.

    Written out, most branches vanish. Left in a loop, a choice between two registers becomes an index that is not
    constant, and the compiler puts the whole tile in memory.
    """
    branches: list[Any] = []

    def call(node: ir.Call) -> None:
        if is_call(node, "if_then_else"):
            branches.append(node)

    def select(node: tirx.Select) -> None:
        if collect([node.true_value, node.false_value], ir.TensorLoad):  # An activation picks among loaded values.
            branches.append(node)

    visitors = [((tirx.IfThenElse, tirx.While), branches.append), (tirx.Select, select), (ir.Call, call)]
    tvm_ffi.structural_walk(body, visitors)
    return not branches


def _leave(loop: tirx.For) -> tirx.For:
    from_zero = isinstance(loop.min, tirx.IntImm) and loop.min.value == 0
    if not (loop.kind == tirx.ForKind.UNROLLED and from_zero and _is_straight(loop.body)):
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body, annotations={_LEFT: True})


def LeaveLoopsToDriver() -> tvm.transform.Pass:
    """On the CPU, keep from `UnrollLoop` the loops that the driver can unroll as well."""

    def transform(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
        family = family_of(func.attrs["target"])

        def rewrite(kernel: tirx.Stmt) -> tirx.Stmt:
            return tvm_ffi.structural_map(kernel, [(tirx.For, _leave)]) if lanes_of(kernel, family) else kernel

        return func if family.gpu or GENERIC in func.attrs else map_kernels(func, rewrite)

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.LeaveLoopsToDriver")


def unrolled_variables(body: tirx.Stmt) -> set[tirx.Var]:
    """The variables of the loops that are left to the driver. Each will be a constant."""
    found: set[tirx.Var] = set()

    def note(loop: tirx.For) -> None:
        if _LEFT in loop.annotations:
            found.add(loop.loop_var)

    skip = (tirx.BufferStore, tirx.Evaluate), lambda _: tvm_ffi.WalkResult.SKIP
    tvm_ffi.structural_walk(body, [(tirx.For, note), skip], order="pre")
    return found


def with_macros(body: tirx.Stmt) -> tirx.Stmt:
    """A kernel in the terms of `MACROS`."""

    def hint(loop: tirx.For) -> tirx.For:
        name, inner = _KEPT, loop.body
        if _LEFT in loop.annotations:
            name, inner = _UNROLLED, tvm_ffi.structural_map(inner, [((tirx.Min, tirx.Max), bound)])
        extent = tirx.call_pure_extern(str(loop.extent.ty.dtype), name, loop.extent)
        return tirx.For(loop.loop_var, loop.min, extent, tirx.ForKind.SERIAL, inner)

    def bound(node: tirx.Min | tirx.Max) -> ir.Expr:
        if str(node.ty.dtype) != "int32" or not isinstance(node.b, tirx.IntImm) or _has_call(node.a):
            return node
        return tirx.call_pure_extern("int32", _MIN if isinstance(node, tirx.Min) else _MAX, node.a, node.b)

    return tvm_ffi.structural_map(body, [(tirx.For, hint)])


def _has_call(expr: ir.Expr) -> bool:
    """Whether it may read memory or hold a macro, and so should not be written twice. Shifts and masks do neither."""
    found: list[Any] = []

    def call(node: ir.Call) -> None:
        if is_call(node, "call_extern") or is_call(node, "call_pure_extern"):
            found.append(node)

    tvm_ffi.structural_walk(expr, [(ir.Call, call), (ir.TensorLoad, found.append)])
    return bool(found)
