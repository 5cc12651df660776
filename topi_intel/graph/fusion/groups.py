"""Which operators share a kernel.

A group is at most one operator with a template, its *anchor*, and formulas around it. Only the last value of a
group leaves it, so a value with a second consumer elsewhere, or one that is an output, always ends its group.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tvm import ir, relax

from ...ir import collect, dtype_of, shape_of
from ...shapes.sizes import below
from ...workloads import BYTES, Slot
from .nodes import Node

MOST_FUSED = 48
MOST_OPERANDS = 24
"""Bounds on one kernel, which keep compile time in step with the graph."""


@dataclass(eq=False)
class Group:
    """The nodes of one kernel."""

    nodes: list[Node]
    """In order; the last one's value is the result."""
    anchor: Node | None = None
    views: dict[relax.Var, Node] = field(default_factory=dict)
    """Pads, other moves and formulas that are computed as they are read, so that they are never stored."""
    inner: list[Group] = field(default_factory=list)
    """If the anchor is a composite, the groups of its layers before the last. If it is gated, that of its gate."""

    @property
    def gate(self) -> Node | None:
        """The layer whose weights and sums a gated anchor has beside its own."""
        return (
            self.inner[0].anchor
            if self.inner and self.anchor and getattr(self.anchor.workload, "gated", False)
            else None
        )

    @property
    def members(self) -> list[Node]:
        """All that its kernel computes."""
        return [*(node for group in self.inner for node in group.nodes), *self.nodes, *self.views.values()]


def _is_move(node: Node | None) -> bool:
    """Whether a node only moves the elements of its first input."""
    if node is None or node.formula is None or not node.formula.moves:
        return False
    return [i for i, arg in enumerate(node.inputs) if not isinstance(arg, ir.Constant) or arg.value.shape] == [0]


def _joins_parts(node: Node) -> bool:
    """Whether a node puts its inputs side by side, other than in place."""
    moves = node.formula is not None and node.formula.moves and not node.formula.gathers
    return moves and not _is_move(node) and not node.joins_channels


def _reads_pointwise(consumer: Node, var: relax.Var) -> bool:
    formula = consumer.formula
    return formula is not None and all(
        formula.pointwise[i] for i, arg in enumerate(consumer.inputs) if arg.same_as(var)
    )


def _dequantizes_in_place(node: Node, reader: Node) -> bool:
    """Whether an anchor, or a formula that the node cannot join, reads the bytes themselves."""
    if node.dequantizes and reader.formula is not None and reader.formula.gathers:
        return bool(reader.inputs[0].same_as(node.var))
    if not node.dequantizes or not all(isinstance(arg, ir.Constant) and not arg.value.shape for arg in node.inputs[1:]):
        return False
    if reader.workload is not None:
        return all(slot.dequantizes for slot in _slots(reader, node.var))
    return reader.formula is not None and not _reads_pointwise(reader, node.var)


def _slots(anchor: Node, var: relax.Var) -> list[Slot]:
    """Those that a value fills."""
    assert anchor.workload is not None
    return [slot for slot, arg in zip(anchor.workload.slots, anchor.inputs, strict=True) if arg.same_as(var)]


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


class _Fuser:
    """Going backwards, a node joins its consumers if all are together."""

    def __init__(self, nodes: Sequence[Node], outputs: Iterable[relax.Var]) -> None:
        self.kept = set(outputs)
        self.producers = {node.var: node for node in nodes}
        self.readers: dict[relax.Expr, list[Node]] = collections.defaultdict(list)
        for node in nodes:
            for arg in dict.fromkeys(node.inputs):
                self.readers[arg].append(node)
        self.groups: dict[Group, int] = {}
        """The last to run comes first."""
        self.home: dict[Node, Group] = {}
        self.through: dict[Node, str] = {}
        """For each view, what its own inputs may be read through."""

    def add(self, node: Node, fuse: bool) -> None:
        readers = self.readers[node.var]
        homes = {self.home[reader] for reader in readers}
        empty = math.prod(shape_of(node.var) or ()) == 0
        group = homes.pop() if fuse and len(homes) == 1 and node.var not in self.kept and not empty else None
        if group is not None and len(readers) == 1 and (through := self._viewed(node, readers[0], group)):
            group.views[node.var], self.through[node] = node, through
        elif group is not None and self._joins(node, group):
            group.nodes.insert(0, node)
        else:
            group = Group([node])
            self.groups[group] = len(self.groups)
        self.home[node] = group
        if node.workload is not None:
            group.anchor = node

    def _viewed(self, node: Node, reader: Node, group: Group) -> str | None:
        """What the node's inputs may be read through, if its reader can compute it and keep its block reads."""
        through = self.through.get(reader, "nothing")
        if reader.reshapes and reader in self.through and self._is_trivial(node, reader):
            return through
        if reader is group.anchor:
            kinds = {slot.through for slot in _slots(reader, node.var)}
            through = kinds.pop() if len(kinds) == 1 else "nothing"
        elif reader.formula is not None and not reader.formula.gathers and self._is_trivial(node, reader):
            return through
        elif reader not in self.through and _joins_parts(reader):
            through = "moves"
        elif not (reader.reshapes or _is_move(reader) or _reads_pointwise(reader, node.var)):
            through = "nothing"
        if through != "nothing" and _is_move(node):
            assert node.formula is not None
            return through if through != "pixels" or node.formula.same_channels[0] else None
        if through in ("moves", "formulas") and node.reshapes and _is_move(self._own_source(node.inputs[0])):
            return through
        if node.reshapes and _joins_parts(reader) and len(shape_of(node.inputs[0]) or ()) == 4:
            return through  # An image may be packed, and its reshape then a copy.
        room = sum(len(view.inputs) for view in group.views.values()) < MOST_OPERANDS // 2
        if through == "formulas" and node.formula is not None and room and not self._follows_anchor(node):
            return through
        return through if _dequantizes_in_place(node, reader) else None

    def _own_source(self, value: relax.Expr) -> Node | None:
        """The node of a value that has one reader."""
        return self.producers.get(value) if len(self.readers[value]) == 1 and value not in self.kept else None

    def _is_trivial(self, node: Node, reader: Node) -> bool:
        """Whether a node is a little arithmetic on run-time numbers, such as a scale, that its reader broadcasts."""
        if not node.reshapes and (node.formula is None or node.formula.gathers or collect(node.formula.body, ir.Call)):
            return False
        numbers = all(isinstance(arg, ir.Constant) or below(math.prod(shape_of(arg) or ()), 3) for arg in node.inputs)
        joins = reader not in self.through and _reads_pointwise(reader, node.var)
        room = len(self.home[reader].views) < MOST_FUSED // 2
        return numbers and room and not joins and not node.dequantizes and not self._follows_anchor(node)

    def _follows_anchor(self, node: Node, depth: int = 0) -> bool:
        """Whether a formula can be an earlier kernel's epilogue, which computes it once."""
        sources = [self._own_source(arg) for arg in node.inputs if _reads_pointwise(node, arg)]
        return depth < MOST_FUSED and any(
            source.workload is not None or self._follows_anchor(source, depth + 1) for source in sources if source
        )

    def _joins(self, node: Node, group: Group) -> bool:
        fusable = node.formula is not None or (node.workload is not None and group.anchor is None)
        operands = sum(len(member.inputs) - 1 for member in (*group.nodes, node))
        if not fusable or len(group.nodes) >= MOST_FUSED or operands >= MOST_OPERANDS:
            return False
        # An anchor's further results exist only once the whole group has run.
        waiting = (self.home[reader] for other in node.others for reader in self.readers[other])
        if any(self.groups[home] >= self.groups[group] for home in waiting) or _starts_second_branch(node, group):
            return False
        return all(each not in self.through and _reads_pointwise(each, node.var) for each in self.readers[node.var])


def group_nodes(nodes: Sequence[Node], outputs: Iterable[relax.Var], fuse: bool = True) -> list[Group]:
    """The groups in an order in which they can run."""
    fuser = _Fuser(nodes, outputs)
    for node in reversed(nodes):
        fuser.add(node, fuse)
    return list(reversed(fuser.groups))
