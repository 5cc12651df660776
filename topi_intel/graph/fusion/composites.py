"""Finds chains of groups that are a composite workload, and joins those that the chooser wants in one kernel."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Iterable, Sequence

from tvm import relax

from ...choices import Chooser
from ...ir import dtype_of, shape_of, static_shape
from ...workloads import Composite, Elementwise, Workload
from ...workloads.composites import composite_of
from .groups import Group
from .nodes import Node
from .weights import has_constant_weights

_LONGEST = 3
"""Layers in a composite."""


def _layer(group: Group, lifted: Collection[relax.Var]) -> Node | None:
    """A group's anchor, if it can be a part. Formulas of an image, with no anchor, count as an elementwise layer."""
    last, anchor = group.nodes[-1], group.anchor
    if anchor is not None:
        assert anchor.workload is not None
        shapes = static_shape(anchor.inputs[0]), static_shape(last.var)
        as_given = shapes == (anchor.workload.slots[0].shape, anchor.workload.output) and 0 not in shapes[1]
        return anchor if as_given and "data" not in anchor.swapped and has_constant_weights(anchor, lifted) else None
    shape, inside = shape_of(last.var) or (), {*group.views, *(node.var for node in group.nodes)}
    for node in group.nodes if len(shape) == 4 and 0 not in shape else ():
        for value, pointwise in zip(node.inputs, node.formula.pointwise if node.formula else (), strict=False):
            if pointwise and isinstance(value, relax.Var) and value not in inside:
                same = dtype_of(value) == dtype_of(last.var)
                return Node(last.binding, (value,), Elementwise(shape, True, dtype_of(value))) if same else None
    return None


def _joined(workload: Composite, groups: Sequence[Group], layers: Sequence[Node]) -> Group:
    *inner, last = groups
    inputs = layers[0].inputs[0], *(weight for layer in layers for weight in layer.inputs[1:])
    swapped = tuple(name for name, layer in zip(workload.layers(), layers, strict=True) if layer.swapped)
    anchor = Node(layers[-1].binding, inputs, workload, swapped)
    views = {var: node for group in groups for var, node in group.views.items()}
    return Group([anchor if node is last.anchor else node for node in last.nodes], anchor, views, inner)


def with_composites(
    groups: Sequence[Group], outputs: Iterable[relax.Var], chooser: Chooser, lifted: Collection[relax.Var] = ()
) -> list[Group]:
    """The groups, with each chain that is to be one kernel as one group, where its last layer stood."""
    nodes = [node for group in groups for node in (*group.nodes, *group.views.values())]
    reads = collections.Counter([*outputs, *(value for node in nodes for value in node.inputs)])
    layers = {group: layer for group in groups if (layer := _layer(group, lifted))}
    readers = {layer.inputs[0]: group for group, layer in layers.items() if group.anchor is not None}
    replaced: dict[Group, Group | None] = {}

    def chain(group: Group | None) -> Iterable[Group]:
        while group is not None and group in layers and group not in replaced:
            yield group
            group = readers.get(group.nodes[-1].var) if reads[group.nodes[-1].var] == 1 else None

    def cut(run: list[Group]) -> list[Workload]:
        """How the longest composite at the start of a chain is to run."""
        for end in range(len(run), 1, -1):
            found = composite_of([layers[group].workload for group in run[:end]])  # type: ignore[misc]
            if found is not None and chooser.can_fuse(found):
                return chooser.cut(found)
        return []

    for first in groups:
        run = list(itertools.islice(chain(first), _LONGEST))
        pieces = cut(run)
        for number, piece in enumerate(pieces, 1):
            count = len(piece.parts()) if isinstance(piece, Composite) else 1
            own, run = run[:count], run[count:]
            if isinstance(piece, Composite):
                replaced |= {**dict.fromkeys(own), own[-1]: _joined(piece, own, [layers[each] for each in own])}
            elif number < len(pieces):  # The last layer may start the next chain.
                replaced[own[0]] = own[0]
    return [kept for group in groups if (kept := replaced.get(group, group)) is not None]


def rejoined(nodes: Sequence[Node], groups: Iterable[Group]) -> list[Node]:
    """The nodes, with each composite's or gated anchor in the place of its layers' anchors."""
    joined = [group for group in groups if group.inner and group.anchor is not None]
    gone = {inner.anchor for group in joined for inner in group.inner}
    anchors = {group.anchor.var: group.anchor for group in joined if group.anchor is not None}
    return [anchors.get(node.var, node) for node in nodes if node not in gone]
