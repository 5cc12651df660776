"""Joins two dense layers of one input whose results meet in an epilogue, as a transformer's gate and up do."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from tvm import relax

from ...choices import Chooser
from ...ir import static_shape
from ...workloads import FLOATS, Dense, NarrowDense
from ...workloads.matrices import GATE_ROWS
from .groups import Group
from .nodes import Node
from .weights import has_constant_weights


def _is_layer(node: Node) -> bool:
    layer = node.workload
    if not isinstance(layer, Dense | NarrowDense) or layer.dtype not in FLOATS or layer.gated:
        return False
    return 0 not in layer.output and layer.weight[0] % GATE_ROWS == 0 and has_constant_weights(node)


def _joined(group: Group, gate: Group, chooser: Chooser) -> Group | None:
    """`gate` is a bare anchor, whose result only the group's formulas read."""
    anchor, (twin,) = group.anchor, gate.nodes
    assert anchor is not None and isinstance(anchor.workload, Dense | NarrowDense)
    layer = anchor.workload
    described = ((node.workload, node.swapped, static_shape(node.var)) for node in (anchor, twin))
    if len(set(described)) > 1 or not anchor.inputs[0].same_as(twin.inputs[0]):
        return None
    gated = dataclasses.replace(layer, weight=(2 * layer.weight[0], layer.weight[1]), gated=True)
    if not chooser.joins_gate(gated, layer):
        return None
    both = dataclasses.replace(anchor, workload=gated)
    return Group([both if node is anchor else node for node in group.nodes], both, group.views, [gate])


def with_gates(groups: Sequence[Group], outputs: Iterable[relax.Var], chooser: Chooser) -> list[Group]:
    """The groups, with each such pair as one, where the later stood."""
    reads = collections.Counter(
        [*outputs, *(value for group in groups for node in group.members for value in node.inputs)]
    )
    layers = [group for group in groups if group.anchor is not None and not group.inner and _is_layer(group.anchor)]
    bare = {group.nodes[0].var: group for group in layers if len(group.members) == 1}
    replaced: dict[Group, Group | None] = {}
    for group in layers:
        formulas = [(node.inputs, node.formula.pointwise) for node in group.nodes if node.formula is not None]
        own = collections.Counter(value for pair in formulas for value, alike in zip(*pair, strict=True) if alike)
        for value, count in own.items():
            if value in bare and count == reads[value] and (joined := _joined(group, bare[value], chooser)):
                replaced |= {bare[value]: None, group: joined}
                break
    return [kept for group in groups if (kept := replaced.get(group, group)) is not None]
