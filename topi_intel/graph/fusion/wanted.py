"""The values whose producers store them in a reader's own layout, which spares that reader a copy."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tvm import relax

from ...ir import static_shape
from ...kernels.function import Choice
from ...kernels.lookup import template_of
from ...kernels.operand import BLOCK, Expr, Layout, Operand, Shape, reshaped, round_up
from .nodes import Node


@dataclass(frozen=True)
class Wanted:
    """A layout of data that its reader takes as `shape`."""

    layout: Layout
    shape: Shape
    packed: bool
    """Whether the layout stands in for NCHW16c, with its zeros past the channel count."""

    def index(self, shape: Shape, at: Sequence[Expr]) -> Sequence[Expr]:
        """Where an element of a value of `shape` lies."""
        return self.layout.index(*reshaped(at, shape, self.shape))

    def view(self, stored: Operand, shape: Shape) -> Operand:
        """The value by its plain coordinates."""
        limits = (shape[0], round_up(shape[1], BLOCK), *shape[2:]) if self.packed else shape
        return Operand(shape, stored.dtype, lambda *at: stored.read(*self.index(shape, at)), limits)


def wanted_layouts(
    nodes: Sequence[Node], outputs: Iterable[relax.Var], choose: Callable[[Node], Choice], padded: bool
) -> dict[relax.Expr, Wanted]:
    """Values whose readers are anchors that all want one layout, and formulas that only compute with them.

    `padded` allows the layouts that need a buffer of their own, which starts as zeros.
    """
    asked: dict[relax.Expr, set[Wanted | None]] = collections.defaultdict(set, {value: {None} for value in outputs})

    def of_anchor(node: Node) -> Wanted | None:
        choice = choose(node)
        template, shape = template_of(choice.config), choice.workload.slots[0].shape
        layout, packed = template.input_layout(choice.workload, choice.config), template.packed
        fits = "data" not in node.swapped and (not packed or static_shape(node.inputs[0]) == shape)
        return Wanted(layout, shape, packed) if layout and fits and (padded or not layout.padded) else None

    for node in reversed(nodes):
        for position, value in enumerate(node.inputs):
            if node.workload is not None:
                asked[value].add(of_anchor(node) if position == 0 and 0 not in node.workload.output else None)
            elif node.reshapes:
                asked[value] |= {each if each and not each.packed else None for each in asked[node.var]}
            elif node.formula is None or node.formula.moves or not node.formula.pointwise[position]:
                asked[value].add(None)
    return {value: only for value, kinds in asked.items() if len(kinds) == 1 and (only := next(iter(kinds)))}
