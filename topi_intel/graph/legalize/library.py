"""Sorts, scans, sampling and lookups: our own kernels where shapes are static, and else TVM's library."""

from __future__ import annotations

from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, te

from ...compute.operand import Expr
from ...compute.ordering import running_sum, top_k
from ...ir import BOUNDS, Bounds, bounds_attr, dtype_of, leaf_types, op_name, shape_of, static_shape


def _lookup(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr:
    """TVM's own reads wherever an index points. This one stays inside the table, and declares the range."""
    shape, rank, axis = static_shape(call.args[0]), call.args[1].ty.ndim, int(call.attrs.axis) % call.args[0].ty.ndim

    def lookup(table: te.Tensor, indices: te.Tensor) -> te.Tensor:
        def element(*at: Expr) -> Expr:
            own, rest = (at[axis : axis + rank], at[axis + rank :]) if op_name(call) == "take" else (at, at[axis + 1 :])
            return table(*at[:axis], indices(*own) % shape[axis], *rest)

        return te.compute(static_shape(call), element, "lookup")

    low = 0 if dtype_of(call.args[1]).startswith("u") else -shape[axis]
    message = f"an index of relax.{op_name(call)} is out of range: it takes {low} to {shape[axis] - 1}"
    attrs = {BOUNDS: bounds_attr([Bounds(1, low, shape[axis], message)])}
    return builder.call_te(lookup, *call.args, primfunc_attrs=attrs)


def _ordered(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr:
    name, attrs, x = op_name(call), call.attrs, call.args[0]
    axis = int(attrs.axis) % x.ty.ndim
    if name == "cumsum":
        return running_sum(builder, x, axis, dtype_of(call), bool(attrs.exclusive))
    size = static_shape(x)[axis]
    count = min(int(attrs.k), size) if name == "topk" and int(attrs.k) > 0 else size
    values, places = top_k(builder, x, axis, count, bool(attrs.largest if name == "topk" else attrs.descending))
    if name == "sort" or (name == "topk" and attrs.ret_type == "values"):
        return values
    places = builder.emit(relax.op.astype(places, dtype_of(leaf_types(call.ty)[-1])))
    return relax.Tuple([values, places]) if isinstance(call.ty, relax.TupleType) else places


_OWN = {"take": _lookup, "gather_elements": _lookup, **dict.fromkeys(("argsort", "cumsum", "sort", "topk"), _ordered)}


@relax.expr_functor.mutator
class _OwnKernels(relax.PyExprMutator):
    def visit_call_(self, call: ir.Call) -> relax.Expr:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        if op_name(call) not in _OWN or call.attrs.axis is None or getattr(call.attrs, "mode", "fast") != "fast":
            return call
        shapes = [shape_of(arg) for arg in call.args]
        static = bool(shapes[0]) and all(shape is not None and 0 not in shape for shape in shapes)
        return _OWN[op_name(call)](self.builder_, call) if static else call


def _with_own_kernels(module: tvm.IRModule) -> tvm.IRModule:
    mutator = _OwnKernels(module)
    for symbol, func in module.functions_items():
        if isinstance(func, relax.Function):
            mutator.builder_.update_func(symbol, mutator.visit_expr(func))
    return mutator.builder_.get()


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

        if not (names := used()).isdisjoint(_OWN):
            module = _with_own_kernels(module)
        if "multinomial_from_uniform" in names:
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
