"""Sorts, scans and sampling, which take kernels from TVM's library."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax

from ...ir import op_name


def _off_the_last_axis(call: ir.Call) -> relax.Expr:
    if op_name(call) != "cumsum" or call.attrs.axis is None:
        return call
    axis = int(call.attrs.axis) % call.args[0].ty.ndim
    sums = relax.op.cumsum(relax.op.expand_dims(call.args[0], -1), axis, call.attrs.dtype, bool(call.attrs.exclusive))
    return relax.op.squeeze(sums, -1)


def DispatchLibrary() -> tvm.transform.Pass:
    """TVM's own dispatch, under the current target, less its kernels for sampling and for sums along the last axis.

    Those two take it for granted that 32 threads run in lock step, and give wrong results where they do not.
    """

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        def used() -> set[str]:
            names: set[str] = set()
            for func in module.functions.values():
                if isinstance(func, relax.Function):
                    relax.analysis.post_order_visit(func, lambda node: names.add(op_name(node)))
            return names

        if "multinomial_from_uniform" in (names := used()):
            with tvm.target.Target("llvm"):
                module = relax.backend.DispatchSampling()(module)
            names = used()
        if "cumsum" in names:
            module = module.clone()
            for symbol, func in module.functions_items():
                if isinstance(func, relax.Function):
                    module[symbol] = tvm_ffi.structural_map(func, [(ir.Call, _off_the_last_axis)])
            module = relax.transform.Normalize()(module)
        return relax.backend.DispatchSortScan()(module)

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.DispatchLibrary")
