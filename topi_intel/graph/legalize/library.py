"""Sorts, scans, sampling, gathers and scatters: our own kernels where shapes are static, and else TVM's library."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax

from ...ir import dtype_of, leaf_types, op_name, shape_of, static_shape
from ...kernels.cumsum import running_sum
from ...kernels.scatter import Indexer
from ...kernels.sort import top_k
from ...shapes.sizes import OpenSizeError


def _tuples(builder: relax.BlockBuilder, indices: relax.Expr) -> relax.Expr:
    """A tuple of index tensors, one an axis, as one tensor with a last axis for them."""
    parts = indices.fields if isinstance(indices, relax.Tuple) else [indices[i] for i in range(len(indices.ty.fields))]
    shape = np.broadcast_shapes(*map(static_shape, map(builder.normalize, parts)))
    columns = [relax.op.expand_dims(relax.op.broadcast_to(relax.op.astype(x, "int64"), shape), -1) for x in parts]
    return builder.emit(relax.op.concat(columns, -1))


def _indexed(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr:
    """TVM's own read and write wherever an index points. These stay inside the tensor, and declare the range."""
    name, attrs, (data, indices, *updates) = op_name(call), call.attrs, call.args
    indexer, reduction = (
        Indexer(builder, f"relax.{name}"),
        str(getattr(attrs, "reduction", "")).replace("update", "none"),
    )
    if name == "index_put":
        indices = _tuples(builder, indices)
        *outer, depth = static_shape(indices)
        values = builder.emit(relax.op.broadcast_to(updates[0], (*outer, *static_shape(data)[depth:])))
        return indexer.scatter_nd(data, indices, values, "add" if attrs.accumulate else "none")
    if name == "index_tensor":
        return indexer.gather_nd(data, _tuples(builder, indices))
    if name == "gather_nd":
        return indexer.gather_nd(data, indices, int(attrs.batch_dims))
    if name == "scatter_nd":
        return indexer.scatter_nd(data, indices, updates[0], reduction)
    data, axis = _with_axis(builder, call)
    if name == "scatter_elements":
        return indexer.scatter_elements(data, indices, updates[0], axis, reduction)
    return (indexer.take if name == "take" else indexer.gather_elements)(data, indices, axis)


def _with_axis(builder: relax.BlockBuilder, call: ir.Call) -> tuple[relax.Expr, int]:
    """The first argument and its axis. Without one, an operator takes it flat."""
    x = call.args[0]
    if call.attrs.axis is None:
        return builder.emit(relax.op.reshape(x, (math.prod(static_shape(x)),))), 0
    return x, int(call.attrs.axis) % x.ty.ndim


def _ordered(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr:
    name, attrs, (x, axis) = op_name(call), call.attrs, _with_axis(builder, call)
    if name == "cumsum":
        return running_sum(builder, x, axis, dtype_of(call), bool(attrs.exclusive))
    size = static_shape(x)[axis]
    count = min(int(attrs.k), size) if name == "topk" and int(attrs.k) > 0 else size
    values, indices = top_k(builder, x, axis, count, bool(attrs.largest if name == "topk" else attrs.descending))
    if name == "sort" or (name == "topk" and attrs.ret_type == "values"):
        return values
    indices = builder.emit(relax.op.astype(indices, dtype_of(leaf_types(call.ty)[-1])))
    return relax.Tuple([values, indices]) if isinstance(call.ty, relax.TupleType) else indices


_OWN = {
    **dict.fromkeys(("gather_elements", "gather_nd", "index_tensor", "take"), _indexed),
    **dict.fromkeys(("index_put", "scatter_elements", "scatter_nd"), _indexed),
    **dict.fromkeys(("argsort", "cumsum", "sort", "topk"), _ordered),
}


@relax.expr_functor.mutator
class _OwnKernels(relax.PyExprMutator):
    def visit_call_(self, call: ir.Call) -> relax.Expr:
        call = self.builder_.normalize(self.visit_expr_post_order(call))
        if op_name(call) not in _OWN or getattr(call.attrs, "mode", "fast") != "fast":
            return call
        shapes = [shape_of(kind) for arg in call.args for kind in leaf_types(arg.ty)]
        static = bool(shapes[0]) and all(shape is not None and 0 not in shape for shape in shapes)
        try:
            return _OWN[op_name(call)](self.builder_, call) if static else call
        except OpenSizeError:
            return call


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
