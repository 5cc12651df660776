"""Which operators share a kernel.

A group is at most one operator with a template, its *anchor*, and formulas around it. Only the last value of a
group leaves it, so a value with a second consumer elsewhere, or one that is an output, always ends its group.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import tvm
from tvm import ir, relax

from ..workloads import BYTES, Conv2d, Conv2dTranspose, GlobalPool, Matmul, Pool2d, Softmax, Workload
from .formula import Formula, formula_of
from .legalize import JOINS_CHANNELS
from .operators import dtype_of, is_reshape, operator_of, shape_of, workload_of
from .quantized_products import product_workload
from .quantized_rules import DEQUANTIZES
from .ragged import marked_workload

MOST_FUSED = 48
MOST_OPERANDS = 24
"""Bounds on one kernel, which keep compile time in step with the graph."""


@dataclass(frozen=True, eq=False)
class Node:
    """One binding: an anchor, a formula, a reshape, or something that is passed on as it is."""

    binding: relax.Binding
    inputs: tuple[relax.Expr, ...]
    workload: Workload | None = None
    formula: Formula | None = None
    reshapes: bool = False
    joins_channels: bool = False
    dequantizes: bool = False

    @property
    def var(self) -> relax.Var:
        return self.binding.var


@dataclass(eq=False)
class Group:
    """The nodes of one kernel."""

    nodes: list[Node]
    """In order; the last one's value is the result."""
    anchor: Node | None = None
    views: dict[relax.Var, Node] = field(default_factory=dict)
    """Pads and other moves that the anchor reads through, so that they are never stored."""


def read_nodes(module: tvm.IRModule, bindings: Iterable[relax.Binding]) -> list[Node]:
    """The bindings of a legalised function, classified."""
    formulas: dict[ir.GlobalVar, Formula | None] = {}
    marked: dict[ir.GlobalVar, Workload | None] = {}

    def classify(binding: relax.Binding) -> Node:
        value = binding.value
        if isinstance(binding, relax.VarBinding) and shape_of(binding.var) is not None:
            if (workload := workload_of(value)) is not None:
                return Node(binding, tuple(value.args), workload=workload)
            if is_reshape(value):
                return Node(binding, (value.args[0],), reshapes=True)
            if operator_of(value) == "relax.call_tir" and len(value.args) == 2 and hasattr(value.args[1], "fields"):
                name, inputs = value.args[0], tuple(value.args[1].fields)
                if name not in formulas:
                    formulas[name], marked[name] = formula_of(module[name]), marked_workload(module[name])
                    marked[name] = marked[name] or product_workload(module[name])
                if marked[name] is not None:
                    return Node(binding, inputs, workload=marked[name])
                if formulas[name] is not None and all(shape_of(arg) is not None for arg in inputs):
                    attrs = module[name].attrs
                    joins, dequantizes = JOINS_CHANNELS in attrs, DEQUANTIZES in attrs
                    return Node(binding, inputs, formula=formulas[name], joins_channels=joins, dequantizes=dequantizes)
        return Node(binding, tuple(relax.analysis.free_vars(value)))

    return [classify(binding) for binding in bindings]


def _is_view(node: Node, reader: Node, position: int) -> bool:
    """Whether an anchor, or a view of it, can read a move in place without losing its block reads."""
    if node.formula is None or not node.formula.moves:
        return False
    tensors = [i for i, arg in enumerate(node.inputs) if not isinstance(arg, ir.Constant) or arg.value.shape]
    if len(tensors) != 1 or tensors[0] != 0:
        return False
    if isinstance(reader.workload, Matmul):
        return position == 0 or len(reader.workload.weight) == 2
    windowed = isinstance(reader.workload, Conv2d | Conv2dTranspose | Pool2d | GlobalPool)
    return windowed and (position == 1 or node.formula.same_channels[0])


def _reads_pointwise(consumer: Node, var: relax.Var) -> bool:
    formula = consumer.formula
    return formula is not None and all(
        formula.pointwise[i] for i, arg in enumerate(consumer.inputs) if arg.same_as(var)
    )


def _dequantizes_in_place(node: Node, reader: Node) -> bool:
    """Whether a pool, or a formula that the node cannot join, reads the bytes themselves."""
    if not node.dequantizes or not all(isinstance(arg, ir.Constant) and not arg.value.shape for arg in node.inputs[1:]):
        return False
    scattered = reader.formula is not None and not _reads_pointwise(reader, node.var)
    return scattered or isinstance(reader.workload, Pool2d | GlobalPool | Softmax)


def _starts_second_branch(node: Node, group: Group) -> bool:
    """Where two quantised layers meet, one joins the kernel. The other stores its bytes, rather than its int32 sums."""
    if dtype_of(node.var) not in BYTES:
        return False
    after = {node.var}
    for member in group.nodes:
        if after.intersection(member.inputs):
            after.add(member.var)
        elif member is group.anchor or dtype_of(member.var) in BYTES:
            return True
    return False


def group_nodes(nodes: Sequence[Node], outputs: Iterable[relax.Var], fuse: bool = True) -> list[Group]:
    """The groups in an order in which they can run. Going backwards, a node joins its consumers if all are together."""
    consumers: dict[relax.Var, list[Node]] = collections.defaultdict(list)
    for node in nodes:
        for arg in node.inputs:
            if isinstance(arg, relax.Var):
                consumers[arg].append(node)
    kept = set(outputs)
    groups: list[Group] = []
    home: dict[Node, Group] = {}
    slot: dict[Node, int] = {}

    def joins(node: Node, group: Group, readers: Sequence[Node]) -> bool:
        fusable = node.formula is not None or (node.workload is not None and group.anchor is None)
        operands = sum(len(member.inputs) - 1 for member in (*group.nodes, node))
        room = len(group.nodes) < MOST_FUSED and operands < MOST_OPERANDS
        fusable = fusable and not _starts_second_branch(node, group)
        return fusable and room and all(r not in slot and _reads_pointwise(r, node.var) for r in readers)

    for node in reversed(nodes):
        readers = consumers[node.var]
        homes = {home[reader] for reader in readers}
        empty = math.prod(shape_of(node.var) or ()) == 0
        group = homes.pop() if fuse and len(homes) == 1 and node.var not in kept and not empty else None
        if group is not None and group.anchor is not None and len(readers) == 1:
            reader = readers[0]
            position = next(i for i, arg in enumerate(reader.inputs) if arg.same_as(node.var))
            if (reader is group.anchor or reader in slot) and _is_view(node, group.anchor, slot.get(reader, position)):
                group.views[node.var], home[node], slot[node] = node, group, slot.get(reader, position)
                continue
        if group is not None and len(readers) == 1 and _dequantizes_in_place(node, readers[0]):
            group.views[node.var], home[node], slot[node] = node, group, slot.get(readers[0], 0)
            continue
        if group is not None and joins(node, group, readers):
            group.nodes.insert(0, node)
        else:
            groups.append(group := Group([node]))
        home[node] = group
        if node.workload is not None:
            group.anchor = node
    return groups[::-1]
