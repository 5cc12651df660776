"""The text ahead of a kernel that makes its source stand alone."""

from __future__ import annotations

from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, tirx

from ..dtypes import DTYPES
from ..target import family_of
from . import addresses, bfloat16, dpas, functions, intrinsics, prefetch, unrolling, words
from .intrinsics import ELEMENTS, BlockAccess
from .lanes import GENERIC, is_call, lanes_of, threads_of

WRAPPERS = addresses.WRAPPERS | bfloat16.WRAPPERS | functions.WRAPPERS | prefetch.WRAPPERS | words.WRAPPERS

_WRAPPED: tuple[Any, ...] = (
    intrinsics.Blend,
    intrinsics.Block2dRead,
    intrinsics.LocalBlockAccess,
    intrinsics.VectorStore,
    dpas.Dpas,
)
EXTENSIONS = "topi_intel.extensions"
"""Function attribute: the OpenCL extensions that a kernel needs."""
# TVM has no OpenCL rule for these, and prints the names that they have in C.
_C_NAMES = {
    f"{name}f" for name in "acos acosh asin asinh atan atan2 atanh copysign fma hypot log1p nextafter tan".split()
}


def _exact(constant: tirx.FloatImm) -> ir.Expr:
    """TVM prints seven digits, and a float32 can need nine. Such a constant is given by its bits."""
    if str(constant.ty.dtype) == "float16" and not np.isfinite(constant.value):
        # These print as floats, which makes a call among halves ambiguous.
        return tirx.call_pure_extern("float16", "convert_half", tirx.FloatImm("float32", constant.value))
    if str(constant.ty.dtype) != "float32" or not np.isfinite(constant.value):
        return constant
    with np.errstate(over="ignore"):
        value = np.float32(constant.value)
        if np.float32(f"{constant.value:e}") == value:
            return constant
    return tirx.call_pure_extern("float32", "as_float", tirx.const(int(value.view(np.int32)), "int32"))


def _extensions(dtype: str) -> list[str]:
    """What a device needs for a type, or for vectors of it."""
    kind = DTYPES.get(dtype.partition("x")[0])
    return [kind.extension] if kind and kind.extension else []


def _attach(func: tirx.PrimFunc, _mod: Any, _context: Any) -> tirx.PrimFunc:
    lines: dict[str, None] = {}
    extensions: set[str] = set()

    def call(node: ir.Call) -> ir.Expr:
        if access := BlockAccess.of(node):
            lines[access.wrapper()] = None
            extensions.add(ELEMENTS[access.dtype].extension)
        elif wrapped := next(filter(None, (kind.of(node) for kind in _WRAPPED)), None):
            lines[wrapped.wrapper()] = None
            extensions.update(_extensions(getattr(wrapped, "dtype", "")))
        elif is_call(node, "call_extern") and node.args[0].value == intrinsics.SYNC:
            lines[f"#define {intrinsics.SYNC}() sub_group_barrier(CLK_LOCAL_MEM_FENCE)"] = None
        elif is_call(node, "call_pure_extern") and node.args[0].value in _C_NAMES:
            lines[f"#define {node.args[0].value} {node.args[0].value[:-1]}"] = None
        elif (is_call(node, "call_extern") or is_call(node, "call_pure_extern")) and node.args[0].value in WRAPPERS:
            lines[WRAPPERS[node.args[0].value]] = None
        return node

    def declared(node: Any) -> Any:
        dtype = str(node.buffer.dtype if isinstance(node, tirx.Stmt) else node.ty.dtype)
        extensions.update(_extensions(dtype))
        return node

    large: list[bool] = []

    def pragma(node: tirx.AttrStmt) -> tirx.Stmt:
        large.append(node.attr_key == dpas.LARGE_REGISTERS)
        return node.body if large[-1] else node

    typed = (tirx.DeclBuffer, tirx.AllocBuffer, tirx.Cast)
    callbacks = [(ir.Call, call), (tirx.FloatImm, _exact), (typed, declared), (tirx.AttrStmt, pragma)]
    body = tvm_ffi.structural_map(func.body, callbacks)

    family = family_of(func.attrs["target"])
    if GENERIC not in func.attrs and (lanes := lanes_of(body, family)):
        threads = threads_of(body)
        size = ", ".join(str(threads.get(f"threadIdx.{axis}", (None, 1))[1]) for axis in "xyz")
        attributes = f"reqd_work_group_size({size})"
        if family.sub_groups:
            attributes += f", intel_reqd_sub_group_size({lanes.size})"
            extensions.add("cl_intel_subgroups")
        if any(large) and not family.variable_registers:
            attributes += ', annotate("num-thread-per-eu 4")'
        # TVM's code generator can print neither a kernel's attributes nor a loop's pragma, so macros add them.
        name = func.attrs["global_symbol"]
        lines[f"#define {name} __attribute__(({attributes})) {name}"] = None
        lines["// The schedule has unrolled what should be; more would overflow the registers."] = None
        if unrolling.unrolled_variables(body):
            body, lines[unrolling.MACROS] = unrolling.with_macros(body), None
        else:
            lines['#define for _Pragma("unroll 1") for'] = None
    if lines:
        body = tirx.AttrStmt(0, "pragma_import_c", ir.StringImm("\n".join([*lines, ""])), body)
    return func.with_body(body).with_attr(EXTENSIONS, sorted(extensions))


def AttachPrelude() -> tvm.transform.Pass:
    """Give each device function its intrinsic wrappers and its required sub-group and work-group sizes."""
    return tirx.transform.prim_func_pass(_attach, opt_level=0, name="topi_intel.AttachPrelude")
