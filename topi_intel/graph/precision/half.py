"""Half precision: which values of a float32 graph become float16 or bfloat16.

Operators with a template run in that type, and values cross memory in it. Formulas still compute in float32 between
their loads and their one store, and operators without a template stay in float32 altogether. So do the values that
`fragile` names, with the operators that make and read them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from ...errors import Error
from ...ir import (
    CUTS_CHANNELS,
    IN_PLACE,
    JOINS_CHANNELS,
    KEEPS_TYPES,
    STATE,
    array_of,
    bindings_of,
    constant,
    dtype_of,
    leaf_types,
    op_name,
    shape_of,
    static_shape,
)
from ...kernels.anchor import anchor
from ...kernels.lookup import candidates
from ...shapes.symbolic import is_buffer
from ...workloads import FLOATS, Workload
from ..fusion.groups import Group, group_nodes
from ..fusion.nodes import Node, read_nodes
from .fragile import Values, fragile
from .half_range import half_weight
from .roles import read_steps

WIDE = "float32"


def _is(value: relax.Expr, dtype: str) -> bool:
    return shape_of(value) is not None and dtype_of(value) == dtype


def _aliases(node: Node) -> bool:
    return node.reshapes or isinstance(node.binding.value, relax.Var | relax.Tuple)


def _in_half(workload: Workload, dtype: str) -> Workload:
    """The workload in a 16-bit type, if it has that form and a template takes it."""
    try:
        half = workload.at_precision(dtype)
    except (Error, TypeError):
        return workload
    if dtype == "bfloat16" and len(half.results) > 1:  # Its kernel would round only the first result.
        return workload
    return half if None in candidates(half).values() else workload


def _in_place(module: tvm.IRModule, node: Node) -> list[int]:
    """For a routine that writes to caches, its `IN_PLACE`. It only moves and rotates, so any float will do."""
    call = node.binding.value
    return [*map(int, module[call.args[0]].attrs.get(IN_PLACE, ()))] if op_name(call) == "call_tir" else []


def _kept_wide(module: tvm.IRModule, groups: Sequence[Group], ports: Iterable[relax.Expr]) -> set[relax.Expr]:
    """Values that a generic kernel reads, or that decide an integer, where one rounding could change the result."""
    wide = set(ports)
    for group in reversed(groups):
        last = group.nodes[-1]
        if _aliases(last):
            exact = last.var in wide
        elif _in_place(module, last):
            exact = False
        else:
            exact = not (group.anchor or last.formula) or dtype_of(last.var) not in FLOATS
        if exact:
            members = (*group.nodes, *group.views.values()) if group.anchor is last else group.nodes
            wide.update(arg for node in members if node.workload is None or node is last for arg in node.inputs)
    return wide


def _retyped(func: tirx.PrimFunc, dtypes: Sequence[str]) -> tirx.PrimFunc:
    """A formula's function with parameters of other types. It converts at each load and at its store."""
    new = {
        old: tirx.decl_buffer(old.shape, dtype, old.name)
        for old, dtype in zip(filter(is_buffer, func.params), dtypes, strict=True)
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
    return func if len(set(dtypes)) == 1 else func.without_attr(JOINS_CHANNELS).without_attr(CUTS_CHANNELS)


class _HalfBuilder:
    """Rebuilds a function group by group."""

    def __init__(
        self, builder: relax.BlockBuilder, module: tvm.IRModule, half: str, wide: Values, fragile: Values
    ) -> None:
        self.half = half
        self.builder, self.module, self.wide, self.fragile = builder, module, wide | fragile, fragile
        self.bindings: list[relax.Binding] = []
        self.new: dict[relax.Expr, relax.Expr] = {}
        self.caches: dict[relax.Expr, relax.Expr] = {}
        """Results of routines that write in place, before any cast back to float32."""
        self.half_constants: dict[relax.Expr, relax.Expr] = {}

    def parameter(self, old: relax.Var) -> relax.Var:
        if _is(old, WIDE) and old not in self.wide:
            self.new[old] = relax.Var(old.name, relax.TensorType(static_shape(old), self.half))
        return self.value(old)

    def value(self, old: relax.Expr) -> relax.Expr:
        if isinstance(old, relax.Tuple):
            return relax.Tuple([self.value(field) for field in old.fields])
        return self.new.get(old, old)

    def group(self, group: Group) -> None:
        last = group.nodes[-1]
        for view in reversed(group.views.values()):
            if view.formula is None:
                self._replace(view.var, relax.op.reshape(self.value(view.inputs[0]), static_shape(view.var)))
            else:
                # What is computed as it is read never reaches memory, so it gains nothing from rounding.
                stays = not (view.formula.moves or view.dequantizes)
                self._formula(view, not stays and view.var not in self.fragile and self._any_half(view.inputs))
        for node in group.nodes:
            if node.workload is not None:
                self._anchor(node, node.workload)
            elif node.formula is not None:
                inputs = (arg for member in group.nodes for arg in member.inputs)
                self._formula(node, node is last and node.var not in self.wide and self._any_half(inputs))
            elif node.reshapes:
                self._replace(node.var, relax.op.reshape(self.value(node.inputs[0]), static_shape(node.var)))
            elif _aliases(node):
                self._replace(node.var, self.value(node.binding.value))
            elif positions := _in_place(self.module, node):
                self._routine(node, positions)
            elif isinstance(item := node.binding.value, relax.TupleGetItem) and item.tuple_value in self.caches:
                self._replace(node.var, relax.TupleGetItem(self.caches[item.tuple_value], item.index))
                self.caches[node.var] = self.value(node.var)
            else:
                self.bindings.append(node.binding)
        for var in (last.var, *(group.anchor.others if group.anchor else ())):
            if var in self.wide and _is(var, WIDE) and var in self.new:
                self.bindings.append(relax.VarBinding(var, self._cast(self.new.pop(var), WIDE)))

    def _any_half(self, values: Iterable[relax.Expr]) -> bool:
        return any(_is(self.value(value), self.half) for value in values)

    def _bind(self, value: relax.Expr) -> relax.Var:
        value = self.builder.normalize(value)
        self.bindings.append(relax.VarBinding(relax.Var("half", value.ty), value))
        return self.bindings[-1].var

    def _replace(self, var: relax.Var, value: relax.Expr) -> None:
        """A value that keeps its type keeps its variable, so that generic calls need no rewriting."""
        value = self.builder.normalize(value)
        if tvm_ffi.structural_equal(value.ty, var.ty):
            self.bindings.append(relax.VarBinding(var, value))
        else:
            self.new[var] = self._bind(value)

    def _cast(self, value: relax.Expr, dtype: str) -> relax.Expr:
        call = self.builder.normalize(relax.op.astype(value, dtype))
        return self.builder.normalize(call.op.get_attr("FLegalize")(self.builder, call))

    def _anchor(self, node: Node, workload: Workload) -> None:
        args = [self.value(arg) for arg in node.inputs]
        if any(
            slot.narrows or (slot.role == "data" and _is(arg, self.half))
            for slot, arg in zip(workload.slots, args, strict=True)
        ):
            half = _in_half(workload, self.half)
            rounded = (value for slot, value in zip(half.slots, node.inputs, strict=True) if slot.dtype == self.half)
            workload = half if self.fragile.isdisjoint((node.var, *rounded)) else workload
        for index, (slot, arg) in enumerate(zip(workload.slots, args, strict=True)):
            if dtype_of(arg) == slot.dtype:
                continue
            array = array_of(arg)
            if array is None:
                args[index] = self._bind(self._cast(arg, slot.dtype))
                continue
            if arg not in self.half_constants:
                self.half_constants[arg] = constant(half_weight(array, workload.operator, slot.dtype))
            args[index] = self.half_constants[arg]
        call = anchor(workload, *args, shape=static_shape(node.var), swapped=node.swapped)
        if not node.others:
            self._replace(node.var, call)
            return
        results = self._bind(call)
        for index, var in enumerate(node.results):
            self._replace(var, relax.TupleGetItem(results, index))

    def _routine(self, node: Node, positions: Sequence[int]) -> None:
        """A result has the type of the cache that it continues; any other, that of the last cache."""
        call = node.binding.value
        args = [self.value(arg) for arg in call.args[1].fields]
        dtypes = [dtype_of(args[position if position >= 0 else positions[-1]]) for position in positions]
        given = [dtype_of(arg) for arg in args if not ir.is_prim_expr(arg)]
        symbol = self.builder.add_func(_retyped(self.module[call.args[0]], given + dtypes), call.args[0].name_hint)
        types = [relax.TensorType(ty.shape, dtype) for ty, dtype in zip(leaf_types(call.ty), dtypes, strict=True)]
        self._replace(node.var, relax.call_tir(symbol, args, types if len(types) > 1 else types[0]))
        self.caches[node.var] = self.value(node.var)

    def _formula(self, node: Node, half: bool) -> None:
        symbol, args = node.binding.value.args[0], [self.value(arg) for arg in node.inputs]
        dtype = self.half if half and _is(node.var, WIDE) else dtype_of(node.var)
        dtypes = [*map(dtype_of, args), dtype]
        if dtypes != [*map(dtype_of, node.inputs), dtype_of(node.var)]:
            symbol = self.builder.add_func(_retyped(self.module[symbol], dtypes), symbol.name_hint)
        args += node.binding.value.args[1].fields[len(args) :]  # Sizes.
        self._replace(node.var, relax.call_tir(symbol, args, relax.TensorType(static_shape(node.var), dtype)))


def ToHalf(dtype: str = "float16") -> tvm.transform.Pass:
    """Cast what `Legalize` left to half. So are `main`'s inputs and outputs, and the host converts them."""

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        module = relax.transform.ToNonDataflow()(module)
        main, builder = module["main"], relax.BlockBuilder(module)
        nodes = read_nodes(module, bindings_of(main), relax.analysis.free_vars(main.body.body))
        groups = group_nodes(nodes, relax.analysis.free_vars(main.body.body))
        ports = [*main.params, *relax.analysis.free_vars(main.body.body)] if KEEPS_TYPES in main.attrs else []
        values = {node.var: node.binding.value for node in nodes}

        def source(value: relax.Expr) -> relax.Expr:
            return source(values[value]) if isinstance(values.get(value), relax.Var | relax.Tuple) else value

        # State other than a cache stays in float32, since rounding would build up from call to call.
        results = list(getattr(source(main.body.body), "fields", [main.body.body]))
        state = [(main.params[int(old)], int(new)) for old, new in main.attrs.get(STATE, ())]
        written = {node.binding.value.args[1].fields[n] for node in nodes for n in _in_place(module, node) if n >= 0}
        ports += [value for param, new in state if param not in written for value in (param, results[new])]
        halver = _HalfBuilder(
            builder, module, dtype, _kept_wide(module, groups, ports), fragile(read_steps(module, bindings_of(main)))
        )
        params = [halver.parameter(param) for param in main.params]
        for group in groups:
            halver.group(group)
        result = halver.value(main.body.body)
        if written:
            cached = {new for param, new in state if param in written}
            result = relax.Tuple(
                [halver.caches[source(x)] if n in cached else halver.value(x) for n, x in enumerate(results)]
            )
        body = builder.normalize(relax.SeqExpr([relax.BindingBlock(halver.bindings)], result))
        builder.update_func(module.get_global_var("main"), relax.Function(params, body, None, main.is_pure, main.attrs))
        return builder.get()

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.ToHalf")
