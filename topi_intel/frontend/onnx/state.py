"""Inputs that an output replaces after each call, and the caches among them, which grow in place."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from tvm import relax

from ...errors import Error
from ...ir import Shape, dtype_of, static_shape
from ...shapes import sizes
from ...support.text import declared_text
from .structure import MICROSOFT, domain_of, reads

IN_PLACE = "caches grow in place"
"""A guess of the importer's. It is wrong for a model with steps, whose parts pass whole tensors to each other."""

_SEQUENCE_AXIS = 2
_ATTENTION = {("", "Attention"), (MICROSOFT, "GroupQueryAttention"), (MICROSOFT, "MultiHeadAttention")}


@dataclass
class Cache:
    """State that is stored with its growing axis first. New rows then follow the old ones in memory."""

    past: relax.Var
    axis: int
    writer: onnx.NodeProto
    """The node whose output replaces it."""
    present: relax.Expr | None = None
    """As it is stored, once the writer has appended to it."""

    def view(self, stored: relax.Expr) -> relax.Expr:
        """With its axes in the model's order."""
        order = [*range(1, self.axis + 1), 0, *range(self.axis + 1, stored.ty.ndim)]
        return relax.op.permute_dims(stored, order) if self.axis else stored


def axis_first(shape: Sequence[Any], axis: int) -> tuple[Any, ...]:
    """A cache's shape as it is stored."""
    return (shape[axis], *shape[:axis], *shape[axis + 1 :])


def checked_state(graph: onnx.GraphProto, inputs: Collection[str], state: Any) -> dict[str, str]:
    """The user's `state`, if its names are the model's."""
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for pair in state.items() for name in pair):
        raise Error(f"state must map an input's name to an output's, as in {{'past': 'present'}}, not {state!r}")
    outputs = [value.name for value in graph.output]
    for kind, names, known in (("input", state.keys(), inputs), ("output", state.values(), outputs)):
        for name in (name for name in names if name not in known):
            listed = ", ".join(map(repr, known)) or "none"
            raise Error(f"state names {name!r}, which is no {kind} of the model; its {kind}s are {listed}")
    return dict(state)


def cache_writers(graph: onnx.GraphProto, state: Mapping[str, str]) -> dict[str, tuple[onnx.NodeProto, int]]:
    """For each input that a node appends to: that node, and the axis."""
    producers = {name: node for node in graph.node for name in node.output}
    readers = collections.Counter(name for node in graph.node if node.op_type != "Shape" for name in set(reads(node)))
    readers.update(value.name for value in graph.output)
    uses, found = collections.Counter(state.values()), {}
    for past, present in state.items():
        node = producers.get(present)
        for _ in graph.node:  # Bounded, since a damaged model may have a cycle.
            if node is None or node.op_type != "Identity" or not node.input:
                break
            node = producers.get(node.input[0])
        if node is None or uses[present] > 1:
            continue
        if (domain_of(node), node.op_type) == ("", "Concat"):
            found[past] = node, next((each.i for each in node.attribute if each.name == "axis"), 1)
        # GroupQueryAttention may overwrite old rows, which a second reader would see.
        elif (domain_of(node), node.op_type) in _ATTENTION and readers[past] == 1:
            found[past] = node, _SEQUENCE_AXIS
    return found


def check_replaces(names: tuple[str, str], past: relax.Expr, present: relax.Expr, given: Sequence[Shape]) -> None:
    """Refuse an output that the next call could not take as its input. `given` are the other inputs' shapes."""
    old, new = static_shape(past), static_shape(present)
    fits = len(old) == len(new) and all(a == b or sizes.is_open(a) for a, b in zip(old, new, strict=True))
    if not fits or dtype_of(past) != dtype_of(present):
        raise Error(
            f"the output {names[1]!r}, {dtype_of(present)} of shape {declared_text(new)}, cannot replace the input "
            f"{names[0]!r}, {dtype_of(past)} of shape {declared_text(old)}; an axis that grows must be open"
        )
    known = {sizes.as_symbol(size) for shape in given for size in shape}
    known.update(sizes.symbols_of(*(a for a, b in zip(old, new, strict=True) if a != b)))
    for each in (each for each in sizes.symbols_of(*old) if each not in known):
        raise Error(f"no input tells the size of {each.name!r} in the state {names[0]!r}; give it in dimensions")
