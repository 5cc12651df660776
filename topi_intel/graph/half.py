"""Half precision: which values of a float32 graph become float16.

Operators with a template run in float16, and values cross memory in it. Formulas still compute in float32 between
their loads and their one store, and operators without a template stay in float32 altogether. So no square, exponential
or long sum is ever held in a type that ends at 65504.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from ..workloads import FLOATS, Ragged
from .emitter import array_of, constant_of, static_shape
from .fusion import Group, Node, group_nodes, read_nodes
from .half_range import narrowed_weight, with_result_type
from .legalize import JOINS_CHANNELS
from .operators import dtype_of, shape_of
from .ragged import call_again

WIDE, HALF = FLOATS


def _is(value: relax.Expr, dtype: str) -> bool:
    return shape_of(value) is not None and dtype_of(value) == dtype


def _aliases(node: Node) -> bool:
    return node.reshapes or isinstance(node.binding.value, relax.Var | relax.Tuple)


def _kept_wide(groups: Sequence[Group]) -> set[relax.Expr]:
    """Values that a generic kernel reads, or that decide an integer, where one rounding could change the result."""
    wide: set[relax.Expr] = set()
    for group in reversed(groups):
        last = group.nodes[-1]
        if _aliases(last):
            exact = last.var in wide
        else:
            exact = not (group.anchor or last.formula) or dtype_of(last.var) not in FLOATS
        if exact:
            wide.update(arg for node in group.nodes if node.workload is None for arg in node.inputs)
    return wide


def _retyped(func: tirx.PrimFunc, dtypes: Sequence[str]) -> tirx.PrimFunc:
    """A formula's function with parameters of other types. It converts at each load and at its store."""
    new = {
        old: tirx.decl_buffer(old.shape, dtype, old.name)
        for old, dtype in zip(func.params, dtypes, strict=True)
        if dtype != str(old.dtype)
    }

    def load(node: ir.TensorLoad) -> ir.Expr:
        buffer = new.get(node.source)
        return node if buffer is None else tirx.BufferLoad(buffer, node.indices).astype(str(node.source.dtype))

    def store(node: tirx.BufferStore) -> tirx.Stmt:
        buffer = new.get(node.buffer)
        return node if buffer is None else tirx.BufferStore(buffer, node.value.astype(str(buffer.dtype)), node.indices)

    def region(node: ir.TensorRegion) -> ir.TensorRegion:
        return tirx.BufferRegion(new[node.source], node.region) if node.source in new else node

    body = tvm_ffi.structural_map(
        func.body, [(ir.TensorLoad, load), (tirx.BufferStore, store), (ir.TensorRegion, region)]
    )
    func = tirx.PrimFunc([new.get(param, param) for param in func.params], body, func.ret_type, func.attrs)
    return func if len(set(dtypes)) == 1 else func.without_attr(JOINS_CHANNELS)


class _Narrower:
    """Rebuilds a function group by group."""

    def __init__(self, builder: relax.BlockBuilder, module: tvm.IRModule, wide: set[relax.Expr]) -> None:
        self.builder, self.module, self.wide = builder, module, wide
        self.bindings: list[relax.Binding] = []
        self.new: dict[relax.Expr, relax.Expr] = {}

    def parameter(self, old: relax.Var) -> relax.Var:
        if _is(old, WIDE) and old not in self.wide:
            self.new[old] = relax.Var(old.name, relax.TensorType(static_shape(old), HALF))
        return self.value(old)

    def value(self, old: relax.Expr) -> relax.Expr:
        if isinstance(old, relax.Tuple):
            return relax.Tuple([self.value(field) for field in old.fields])
        return self.new.get(old, old)

    def group(self, group: Group) -> None:
        last = group.nodes[-1]
        for view in reversed(group.views.values()):
            self._formula(view, self._any_half(view.inputs))
        for node in group.nodes:
            if node.workload is not None:
                self._anchor(node)
            elif node.formula is not None:
                inputs = (arg for member in group.nodes for arg in member.inputs)
                self._formula(node, node is last and node.var not in self.wide and self._any_half(inputs))
            elif node.reshapes:
                self._replace(node, relax.op.reshape(self.value(node.inputs[0]), static_shape(node.var)))
            elif _aliases(node):
                self._replace(node, self.value(node.binding.value))
            else:
                self.bindings.append(node.binding)
        if last.var in self.wide and _is(last.var, WIDE) and last.var in self.new:
            self.bindings.append(relax.VarBinding(last.var, self._cast(self.new.pop(last.var), WIDE)))

    def _any_half(self, values: Iterable[relax.Expr]) -> bool:
        return any(_is(self.value(value), HALF) for value in values)

    def _bind(self, value: relax.Expr) -> relax.Var:
        value = self.builder.normalize(value)
        self.bindings.append(relax.VarBinding(relax.Var("half", value.ty), value))
        return self.bindings[-1].var

    def _replace(self, node: Node, value: relax.Expr) -> None:
        """A value that keeps its type keeps its variable, so that generic calls need no rewriting."""
        value = self.builder.normalize(value)
        if tvm_ffi.structural_equal(value.ty, node.var.ty):
            self.bindings.append(relax.VarBinding(node.var, value))
        else:
            self.new[node.var] = self._bind(value)

    def _cast(self, value: relax.Expr, dtype: str) -> relax.Expr:
        call = self.builder.normalize(relax.op.astype(value, dtype))
        return self.builder.normalize(call.op.get_attr("FLegalize")(self.builder, call))

    def _anchor(self, node: Node) -> None:
        call, args = node.binding.value, [self.value(arg) for arg in node.inputs]
        # Only products gain from converting what is still float32.
        product = len(args) > 1 and not isinstance(node.workload, Ragged)
        if not _is(node.var, WIDE) or (not product and _is(args[0], WIDE)):
            self.bindings.append(node.binding)
            return
        if isinstance(node.workload, Ragged):
            self._replace(node, call_again(self.builder, node.workload, *args))
            return
        assert node.workload is not None
        for index, arg in enumerate(args):
            if isinstance(arg, ir.Constant):
                args[index] = constant_of(narrowed_weight(array_of(arg), node.workload.operator))
            elif _is(arg, WIDE):
                args[index] = self._bind(self._cast(arg, HALF))
        self._replace(node, with_result_type(call, args, HALF))

    def _formula(self, node: Node, narrow: bool) -> None:
        symbol, args = node.binding.value.args[0], [self.value(arg) for arg in node.inputs]
        dtype = HALF if narrow and _is(node.var, WIDE) else dtype_of(node.var)
        dtypes = [*map(dtype_of, args), dtype]
        if dtypes != [*map(dtype_of, node.inputs), dtype_of(node.var)]:
            symbol = self.builder.add_func(_retyped(self.module[symbol], dtypes), symbol.name_hint)
        self._replace(node, relax.call_tir(symbol, args, relax.TensorType(static_shape(node.var), dtype)))


def ToHalf(fuse: bool = True) -> tvm.transform.Pass:
    """Narrow what `Legalize` left. `main`'s inputs and outputs narrow too, and the host converts them."""

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        module = relax.transform.ToNonDataflow()(module)
        main, builder = module["main"], relax.BlockBuilder(module)
        nodes = read_nodes(module, (binding for block in main.body.blocks for binding in block.bindings))
        groups = group_nodes(nodes, relax.analysis.free_vars(main.body.body), fuse)
        narrower = _Narrower(builder, module, _kept_wide(groups))
        params = [narrower.parameter(param) for param in main.params]
        for group in groups:
            narrower.group(group)
        body = builder.normalize(relax.SeqExpr([relax.BindingBlock(narrower.bindings)], narrower.value(main.body.body)))
        builder.update_func(module.get_global_var("main"), relax.Function(params, body, None, main.is_pure, main.attrs))
        return builder.get()

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.ToHalf")
