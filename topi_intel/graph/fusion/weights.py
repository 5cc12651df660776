"""Weights in their templates' layouts. Each is packed once, however many layers share it."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable

import numpy as np
from tvm import relax

from ...ir import array_of, constant
from ...kernels.function import Choice
from ...kernels.lookup import template_of
from ...kernels.operand import Operand, Shape, Weights
from ...workloads import Slot
from ...workloads.matrices import gated_weights
from .arguments import Arguments
from .bfloat16 import narrowed, widened
from .nodes import Node

_WORTH_SHARING = 1 << 14
"""Elements from which on a formula reads a layer's packed weights, rather than keep a plain copy of them."""


def arranged(weight: Weights, slot: Slot, swapped: Collection[str]) -> Weights:
    """An anchor's argument in its slot's shape."""
    if slot.name not in swapped:
        return weight.reshape(slot.shape)
    return weight.reshape(slot.shape[::-1]).transpose(range(len(slot.shape))[::-1])


def _without_subnormals(weight: np.ndarray) -> np.ndarray:
    """Training leaves some, and a few make a layer ten times slower on an Intel CPU. Tiny weights alone are kept."""
    if weight.dtype != np.float32:
        return weight
    least = np.finfo(np.float32).smallest_normal
    tiny = (weight < least) & (weight > -least)
    if not weight[tiny].any() or not np.abs(weight).max() > np.sqrt(least):
        return weight
    return np.where(tiny, np.float32(0), weight)


def _plain(slot: Slot, value: relax.Expr, swapped: Collection[str], gate: relax.Expr | None) -> np.ndarray:
    if gate is None:
        return arranged(_without_subnormals(np.asarray(array_of(value))), slot, swapped)
    half = dataclasses.replace(slot, shape=(slot.shape[0] // 2, *slot.shape[1:]))
    return gated_weights(*(_plain(half, each, swapped, None) for each in (gate, value)))


def has_constant_weights(node: Node, lifted: Collection[relax.Var] = ()) -> bool:
    """Whether all that an anchor's template packs is known at compile time, or is among the `lifted` values."""
    assert node.workload is not None
    pairs = zip(node.workload.slots, node.inputs, strict=True)
    return all(array_of(arg) is not None or arg in lifted for slot, arg in pairs if slot.role == "weight")


class PackedWeights:
    """The packed constants of one function."""

    def __init__(
        self, choose: Callable[[Node], Choice], nodes: Iterable[Node], lifted: Collection[relax.Var] = ()
    ) -> None:
        self.lifted = lifted
        """Values that are computed once, ahead of all calls, and so are as good as constants."""
        self._choose = choose
        self._packed: dict[Hashable, relax.Expr] = {}
        self._uses: dict[Shape, list[tuple[Node, Slot, relax.Expr]]] = collections.defaultdict(list)
        for node in nodes:
            if node.workload is None or getattr(node.workload, "gated", False):  # A gate's weights are not its inputs.
                continue
            for slot, arg in zip(node.workload.slots, node.inputs, strict=True):
                if slot.role == "weight" and has_constant_weights(node) and math.prod(slot.shape) >= _WORTH_SHARING:
                    self._uses[slot.shape].append((node, slot, arg))

    def constant(
        self, choice: Choice, slot: Slot, value: relax.Expr, swapped: Collection[str], gate: relax.Expr | None = None
    ) -> relax.Expr:
        """A constant, packed for a slot; with that of its `gate`, if it is half of a gated layer's."""
        layout = template_of(choice.config).layout(choice.config)
        if (key := (value, gate, slot.name, slot.name in swapped, choice.workload, layout)) not in self._packed:
            pack = functools.partial(template_of(choice.config).pack, choice.workload, choice.config, slot.name)
            self._packed[key] = constant(narrowed(pack(_plain(slot, value, swapped, gate))))
        return self._packed[key]

    def borrowed(self, array: np.ndarray, arguments: Arguments) -> Operand | None:
        """A constant as a view of packed weights that hold the same values, as a tied embedding's do."""
        for node, slot, value in self._uses.get(array.shape, ()):
            if (slot.dtype, str(array.dtype)) not in ((slot.dtype, slot.dtype), ("bfloat16", "float32")):
                continue
            plain = arranged(np.asarray(array_of(value)), slot, node.swapped)
            if not (np.array_equal(plain[0], array[0]) and np.array_equal(plain, array)):
                continue
            choice = self._choose(node)
            packed = self.constant(choice, slot, value, node.swapped)
            view = functools.partial(template_of(choice.config).unpacked, choice.workload, choice.config, slot.name)
            if view(Arguments().operand(packed)) is not None:
                return view(widened(arguments.operand(packed, name="weight"), str(array.dtype)))
        return None
