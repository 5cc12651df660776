"""The bindings of a legalised function, as the fuser sees them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import ir, relax, tirx

from ...ir import CUTS_CHANNELS, DEQUANTIZES, JOINS_CHANNELS, Bounds, bounds_of, is_reshape, op_name, shape_of
from ...kernels.anchor import NAME, anchored
from ...shapes.sizes import OpenSizeError
from ...shapes.symbolic import sizes_in_call
from ...workloads import Workload
from .formula import Formula, formula_of


@dataclass(frozen=True, eq=False)
class Node:
    """One binding: an anchor, a formula, a reshape, or something that is passed on as it is."""

    binding: relax.Binding
    inputs: tuple[relax.Expr, ...]
    workload: Workload | None = None
    swapped: tuple[str, ...] = ()
    others: tuple[relax.Var, ...] = ()
    """An anchor's results after the first."""
    formula: Formula | None = None
    bounds: tuple[Bounds, ...] = ()
    """Of the inputs that are indices."""
    reshapes: bool = False
    joins_channels: bool = False
    cuts_channels: tuple[int, ...] = ()
    dequantizes: bool = False

    @property
    def var(self) -> relax.Var:
        return self.binding.var

    @property
    def results(self) -> tuple[relax.Var, ...]:
        return (self.var, *self.others)


def anchor_node(call: relax.Call, results: Sequence[relax.Var]) -> Node:
    """The node of an anchor whose results have these variables."""
    found = anchored(call)
    assert found is not None
    slots = enumerate(found.workload.slots)
    bounds = tuple(Bounds(position, *slot.bounds) for position, slot in slots if slot.bounds)
    binding = relax.VarBinding(results[0], call)
    return Node(binding, found.args, found.workload, found.swapped, tuple(results[1:]), bounds=bounds)


def _passed_on(binding: relax.Binding) -> Node:
    return Node(binding, tuple(relax.analysis.free_vars(binding.value)))


def _call_node(binding: relax.Binding, func: tirx.PrimFunc, formulas: Callable[..., Formula | None]) -> Node:
    call = binding.value
    inputs = tuple(arg for arg in call.args[1].fields if not ir.is_prim_expr(arg))
    try:
        formula = formulas(call.args[0], tuple(sizes_in_call(func, call).values()))
    except OpenSizeError:
        formula = None
    if formula is None or any(shape_of(arg) is None for arg in inputs):
        return _passed_on(binding)
    names = dict(joins_channels=JOINS_CHANNELS, dequantizes=DEQUANTIZES)
    marks: dict[str, Any] = {mark: name in func.attrs for mark, name in names.items()}
    marks["cuts_channels"] = tuple(map(int, func.attrs.get(CUTS_CHANNELS, ())))
    return Node(binding, inputs, formula=formula, bounds=tuple(bounds_of(func)), **marks)


def read_nodes(module: tvm.IRModule, bindings: Iterable[relax.Binding], outputs: Iterable[relax.Var]) -> list[Node]:
    """The bindings, classified. Each result of an anchor gets a variable, and their tuple exists only if it is read."""
    bindings, formula = list(bindings), functools.cache(lambda symbol, given: formula_of(module[symbol], given))
    items: dict[tuple[relax.Expr, int], relax.Var] = {}
    for binding in bindings:
        if isinstance(binding, relax.VarBinding) and isinstance(binding.value, relax.TupleGetItem):
            items.setdefault((binding.value.tuple_value, binding.value.index), binding.var)
    nodes: list[Node] = []
    named: set[relax.Var] = set()
    tuples: set[relax.Var] = set()
    for binding in bindings:
        var, value = binding.var, binding.value
        if var in named:
            continue
        if op_name(value) == NAME and isinstance(value.ty, relax.TupleType):
            results = [items.get((var, i), relax.Var("result", ty)) for i, ty in enumerate(value.ty.fields)]
            nodes += [anchor_node(value, results), _passed_on(relax.VarBinding(var, relax.Tuple(results)))]
            named.update(results)
            tuples.add(var)
        elif not isinstance(binding, relax.VarBinding) or shape_of(var) is None:
            nodes.append(_passed_on(binding))
        elif op_name(value) == NAME:
            nodes.append(anchor_node(value, [var]))
        elif is_reshape(value):
            nodes.append(Node(binding, (value.args[0],), reshapes=True))
        elif op_name(value) == "call_tir" and len(value.args) == 2 and hasattr(value.args[1], "fields"):
            nodes.append(_call_node(binding, module[value.args[0]], formula))
        else:
            nodes.append(_passed_on(binding))
    tuples.difference_update(outputs, *(node.inputs for node in nodes))
    return [node for node in nodes if node.var not in tuples]
