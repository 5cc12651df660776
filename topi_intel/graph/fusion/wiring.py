"""Wires one group into a kernel: its config, its inputs through their views, its weights and its epilogue."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, relax, te, tirx

from ...choices import Chooser
from ...choices.ranges import Ranged, choose_by_size
from ...dtypes import HALVES
from ...errors import Error
from ...ir import (
    CUTS_CHANNELS,
    GUARD,
    IN_PLACE,
    JOINS_CHANNELS,
    OVERWRITES,
    PADS,
    array_of,
    collect,
    constant,
    dtype_of,
    static_shape,
)
from ...kernels.function import Choice
from ...kernels.lookup import template_of
from ...kernels.operand import BLOCK, Expr, Operand, Shape, let, reshaped, round_up
from ...kernels.output import Epilogues, Finish, unchanged
from ...shapes.sizes import is_open, larger, to_json
from ...shapes.symbolic import defining
from ...workloads import Elementwise
from .arguments import Arguments
from .emitter import Emitter
from .groups import Group
from .layouts import Layouts
from .nodes import Node
from .weights import PackedWeights, arranged, has_constant_weights


def kernel_name(choice: Choice) -> str:
    """A name for profiles, made of nothing that the user's model holds but sizes."""
    workload = choice.workload
    parts = [getattr(workload, "kernel", ()), workload.output]
    return "_".join(
        [
            choice.config.template,
            *("x".join("n" if is_open(size) else str(size) for size in part) for part in parts if part),
        ]
    )


def _unrounded(value: Expr, epilogue: Callable[[Expr], Expr]) -> Expr:
    """`epilogue(value)`. A float32 sum that was rounded to half goes on unrounded, where the epilogue casts it back."""
    if not (isinstance(value, tirx.Cast) and str(value.value.ty.dtype) == "float32" and str(value.ty.dtype) in HALVES):
        return epilogue(value)

    def onward(total: Expr) -> Expr:
        rounded = total.astype(str(value.ty.dtype))
        body, halves = epilogue(rounded), set()
        for binding in reversed(collect(body, tirx.Let)):
            if binding.value.same_as(rounded) or binding.value in halves:
                halves.add(binding.var)

        def cast(node: tirx.Cast) -> Expr:
            return total if node.value in halves and str(node.ty.dtype) == "float32" else node

        return tvm_ffi.structural_map(body, [(tirx.Cast, cast)])

    return let(value.value, onward)


def _evaluate(group: Group, outside: dict[relax.Expr, Operand], anchored: Expr, index: Sequence[Expr]) -> Expr:
    """A group's result at an index. Each node's value is computed once, however many read it."""
    operands, shape = dict(outside), static_shape(group.nodes[-1].var)

    def onward(position: int) -> Expr:
        node = group.nodes[position]
        value = anchored if node.formula is None else node.formula([operands[arg] for arg in node.inputs], index)
        if node is group.nodes[-1]:
            return value

        def rest(known: Expr) -> Expr:
            operands[node.var] = Operand(shape, dtype_of(node.var), lambda *_: known, shape)
            return onward(position + 1)

        return let(value, rest)

    return onward(0)


class Wiring:
    """Turns the groups of one run of bindings into calls."""

    def __init__(
        self,
        builder: relax.BlockBuilder,
        chooser: Chooser,
        nodes: Sequence[Node],
        lifted: Collection[relax.Var] = (),
        planned: bool = False,
    ) -> None:
        self.emitter = Emitter(builder, chooser)
        self.layouts = Layouts(self.emitter)
        self.weights = PackedWeights(self.choose, nodes, lifted)
        self._by_size = functools.cache(functools.partial(choose_by_size, chooser)) if planned else None

    def choose(self, anchor: Node, packed: bool = False) -> Choice:
        """An anchor's config for all but few rows, where its data comes `packed` or not."""
        return self.ranges(anchor, packed)[0].choice

    def ranges(self, anchor: Node, packed: bool) -> list[Ranged]:
        """Its configs by size."""
        assert anchor.workload is not None
        constant_weights = has_constant_weights(anchor, self.weights.lifted)
        workload = anchor.workload.for_layout(packed)
        if self._by_size is not None and constant_weights and is_open(workload.varying_rows):
            return self._by_size(workload)
        return [Ranged(self.emitter.chooser.choose(workload, constant_weights))]

    def kernel(self, group: Group) -> None:
        """Compute a group that has an anchor or formulas."""
        var = group.nodes[-1].var
        if 0 in static_shape(var):
            self.emitter.bind(constant(np.zeros(static_shape(var), dtype_of(var))), var)
            return
        values = (value for node in group.members for value in (node.var, *node.inputs))
        with defining(*map(static_shape, values)):
            if group.anchor is None:
                _Kernel(self, group).emit_formulas()
            else:
                _Kernel(self, group).emit_anchored(group.anchor)


class _Kernel:
    """One group on its way to a call."""

    def __init__(self, wiring: Wiring, group: Group) -> None:
        self.emitter, self.layouts, self.weights = wiring.emitter, wiring.layouts, wiring.weights
        self.group, self.ranges = group, wiring.ranges
        self.var = group.nodes[-1].var
        self.shape = static_shape(self.var)
        self.arguments = Arguments()
        self.guard: dict[str, str] = {}
        """The attribute of a kernel that runs only at some sizes."""
        self.overwrites: list[int] = []
        """The argument, if any, whose memory the result may take."""

    def emit_formulas(self) -> None:
        """A group without an anchor stays packed if it reads packed data channel by channel."""
        formulas = [(node, node.formula) for node in self.group.nodes if node.formula is not None]
        packed = any(
            keeps and self._reads_packed(arg)
            for node, formula in formulas
            for arg, keeps in zip(node.inputs, formula.keeps_channels, strict=True)
        )
        choice = self.emitter.chooser.choose(Elementwise(self.shape, packed, dtype_of(self.var)))
        choice = dataclasses.replace(choice, copies=all(formula.moves for _, formula in formulas))
        operands = self._operands(self.group, packed)
        limits = (self.shape[0], round_up(self.shape[1], BLOCK), *self.shape[2:]) if packed else self.shape
        data = Operand(
            self.shape, dtype_of(self.var), lambda *index: _evaluate(self.group, operands, None, index), limits
        )
        self._call(choice, [data], unchanged, self._in_place() if packed else {})

    def _reads_packed(self, value: relax.Expr) -> bool:
        view = self.group.views.get(value)
        if view is None or view.formula is None:
            return view is None and self.layouts.is_packed(value)
        pairs = zip(view.inputs, view.formula.same_channels, strict=True)
        return any(same and self._reads_packed(arg) for arg, same in pairs)

    def _in_place(self) -> dict[str, Any]:
        """A mark, if the result's memory is just that of the inputs one after another, or a stretch of the input's."""
        node, *others = self.group.nodes
        if others or self.group.views or self.shape[0] != 1 or len(self.arguments.values) != len(node.inputs):
            return {}
        if not all(map(self.layouts.is_packed, node.inputs)):
            return {}
        if node.cuts_channels:
            return {CUTS_CHANNELS: list(node.cuts_channels)}
        return {JOINS_CHANNELS: True} if node.joins_channels else {}

    def emit_anchored(self, anchor: Node) -> None:
        """The anchor reads its inputs through their views, and the formulas after it are its epilogue."""
        assert anchor.workload is not None
        as_given = static_shape(anchor.inputs[0]) == anchor.workload.slots[0].shape
        ranges, written = self.ranges(anchor, as_given and self._reads_packed(anchor.inputs[0])), None
        for ranged in ranges:  # Each call takes over the result of the one before, and only one of them runs.
            self.arguments = Arguments()
            self.guard = {GUARD: json.dumps(to_json(ranged.guard))} if len(ranges) > 1 else {}
            written = self._emit_range(anchor, as_given, ranged, written, last=ranged is ranges[-1])

    def _emit_range(
        self, anchor: Node, as_given: bool, ranged: Ranged, earlier: relax.Var | None, last: bool
    ) -> relax.Var:
        choice = ranged.choice
        workload, template = choice.workload, template_of(choice.config)
        if template.writes_packed(workload) and self.shape != workload.output:
            raise Error(f"{template.name} writes NCHW16c, so its anchor's shape must be {workload.output}")

        inputs = []
        for position, (slot, value) in enumerate(zip(workload.slots, anchor.inputs, strict=True)):
            if slot.role == "weight":
                inputs.append(self.arguments.operand(self._packed(choice, position, anchor), name=slot.name))
            else:
                packed = position == 0 and as_given and template.reads_packed(workload)
                read = self._stored if position == 0 and template.reads_stored(choice.config) else self._input
                inputs.append(arranged(read(self.arguments, value, slot.name, packed), slot, anchor.swapped))
        if anchor.inputs[0] in self.layouts.laid_out and ranged.most is None:
            stored, _ = self.layouts.laid_out[anchor.inputs[0]]
            inputs[0] = dataclasses.replace(inputs[0], laid_out=self.arguments.operand(stored))
        inner = [self._epilogue(group, static_shape(group.nodes[-1].var), True) for group in self.group.inner]
        taken = len(self.arguments.values)
        finish = self._epilogue(self.group, workload.output, template.writes_packed(workload))
        if template.stores_once(choice.config) and not self.guard and not anchor.others:
            self.overwrites = [n for n in self._residuals(template.writes_packed(workload)) if n >= taken][:1]
        return self._call(choice, inputs, Epilogues(inner, finish), {}, anchor.others, earlier, last)

    def _residuals(self, packed: bool) -> Iterator[int]:
        """The arguments that lie in memory as the result will, and that the epilogue reads only at its own index."""
        nodes = [(node, node.formula) for node in self.group.nodes if node.formula is not None]
        reads = [pair for node, formula in nodes for pair in zip(node.inputs, formula.pointwise, strict=True)]
        others = {value for value, pointwise in reads if not pointwise} | {*self.layouts.laid_out, *self.group.views}
        others |= {value for view in self.group.views.values() for value in view.inputs}
        others |= {node.var for node in self.group.nodes}
        for value in dict.fromkeys(value for value, _ in reads if isinstance(value, relax.Var) and value not in others):
            alike = (static_shape(value), dtype_of(value)) == (self.shape, dtype_of(self.var))
            if alike and (self.layouts.has_packed(value) if packed else not self.layouts.is_packed(value)):
                stored = self.layouts.packed(value) if packed else self.layouts.stored(value)
                yield from (n for n, each in enumerate(self.arguments.values) if each.same_as(stored))

    def _epilogue(self, group: Group, shape: Shape, packed: bool) -> Finish:
        """The formulas after an anchor whose result has `shape`."""
        operands, result = self._operands(group, packed), group.nodes[-1]

        def finish(value: Expr, index: Sequence[Expr]) -> Expr:
            value = value.asobject() if isinstance(value, te.TensorSlice) else value
            index = reshaped(index, shape, static_shape(result.var))
            evaluate = functools.partial(_evaluate, group, operands, index=index)
            return evaluate(value) if group.anchor in (None, result) else _unrounded(value, evaluate)

        if (gate := group.gate) is None:
            return finish

        def gated(sums: Expr, index: Sequence[Expr]) -> Expr:
            def onward(known: Expr) -> Expr:
                own = static_shape(gate.var)
                operands[gate.var] = Operand(own, dtype_of(gate.var), lambda *_: known, own)
                return finish(sums[1], index)

            return _unrounded(sums[0], lambda value: let(value, onward))

        return gated

    def _call(
        self,
        choice: Choice,
        inputs: Sequence[Operand],
        finish: Finish,
        attrs: Mapping[str, Any],
        others: Sequence[relax.Var] = (),
        earlier: relax.Var | None = None,
        last: bool = True,
    ) -> relax.Var:
        """Compute the group's value, in the layout that its template writes, and in the memory of an `earlier` call."""
        ranged: dict[str, Any] = dict(self.guard)
        if earlier is not None:
            self.arguments.operand(earlier, name="earlier")
            ranged[IN_PLACE] = [len(self.arguments.values) - 1]
        for node in self.group.members:
            for bounds in node.bounds:
                self.arguments.require(self.layouts.plain(node.inputs[bounds.position]), bounds)
        call = functools.partial(
            self.emitter.call, kernel_name(choice), choice, self.arguments, inputs, finish, signature=self._signature()
        )
        packed, wanted = template_of(choice.config).writes_packed(choice.workload), self.layouts.wanted.get(self.var)
        if wanted is not None and wanted.packed == packed and not attrs:

            def index(*at: Expr) -> Sequence[Expr]:
                return wanted.index(self.shape, (at[0], at[1] * BLOCK + at[4], *at[2:4]) if packed else at)

            shape, marks = (
                choice.output_shape if packed else self.shape,
                dict.fromkeys([PADS] * wanted.layout.padded, True),
            )
            result = call(shape, [None, *others], marks | ranged, (wanted.layout.shape, index))
            self.layouts.laid_out[self.var] = result, wanted
            return result
        attrs = {**attrs, **ranged, **({OVERWRITES: self.overwrites} if self.overwrites else {})}
        if packed:
            self.layouts.born_packed(self.var, result := call(choice.output_shape, [None, *others], attrs))
        else:
            result = call(self.shape, [self.var if last else None, *others], attrs)
        return result

    def _signature(self) -> Hashable | None:
        """What the groups of equal layers have in common: their formulas, and how these are wired."""
        nodes, layouts = self.group.members, self.layouts
        values = list(dict.fromkeys(value for node in nodes for value in (*node.inputs, node.var)))
        if any(value in layouts.laid_out for value in values):
            return None

        def described(value: relax.Expr) -> Hashable:
            array = array_of(value)
            number = None if array is None else array.tobytes() if array.size <= 1 else b""  # It goes into the code.
            stored = layouts.packed(value) if layouts.has_packed(value) else value
            position = next((n for n, each in enumerate(self.arguments.values) if each.same_as(stored)), None)
            return static_shape(value), dtype_of(value), layouts.is_packed(value), stored is value, position, number

        # Equal functions share one formula, which lives as long as the nodes do.
        numbers = {value: index for index, value in enumerate(values)}
        wiring = ((id(n.formula), n.workload, n.swapped, tuple(numbers[x] for x in (*n.inputs, n.var))) for n in nodes)
        return *(len(group.nodes) for group in (*self.group.inner, self.group)), *wiring, *map(described, values)

    def _input(self, arguments: Arguments, value: relax.Expr, name: str, packed: bool = False) -> Operand:
        view, shape = self.group.views.get(value), static_shape(value)
        if value in self.layouts.laid_out:
            stored, wanted = self.layouts.laid_out[value]
            return wanted.view(arguments.operand(stored, name=name), shape)
        if view is None:
            return arguments.operand(self.layouts.packed(value) if packed else self.layouts.stored(value), shape, name)
        formula = view.formula
        if formula is None:
            return self._input(arguments, view.inputs[0], name).reshape(shape)
        operands, channels = [], shape[1:2]
        for arg, same in zip(view.inputs, formula.same_channels, strict=True):
            array = array_of(arg)
            if array is not None and not (same and packed):
                operands.append(arguments.constant(array, None))
                continue
            operands.append(self._input(arguments, arg, name, packed and same))
            channels = (larger(channels[0], operands[-1].limits[1]),) if same else channels
        return Operand(
            shape, dtype_of(value), lambda *index: formula(operands, index), (*shape[:1], *channels, *shape[2:])
        )

    def _stored(self, arguments: Arguments, value: relax.Expr, name: str, packed: bool) -> Operand:
        if value not in self.group.views:
            return self._input(arguments, value, name, packed)
        own = Arguments()
        stored = self.emitter.copy("store_view", own, self._input(own, value, name, packed), packed, attrs=self.guard)
        return arguments.operand(stored, static_shape(value), name)

    def _constant(self, array: np.ndarray, channels: int | None) -> Operand:
        return self.weights.borrowed(array, self.arguments) or self.arguments.constant(array, channels)

    def _packed(self, choice: Choice, position: int, anchor: Node) -> relax.Expr:
        """Constant weights are packed now, and others by a kernel."""
        slot, value, gate = choice.workload.slots[position], anchor.inputs[position], self.group.gate
        if array_of(value) is not None:
            return self.weights.constant(choice, slot, value, anchor.swapped, gate and gate.inputs[position])
        arguments = Arguments()
        plain = arranged(self._input(arguments, value, "weight"), slot, anchor.swapped)
        packed = template_of(choice.config).pack(choice.workload, choice.config, slot.name, plain)
        return self.emitter.copy("pack_weights", arguments, packed, packed=False)

    def _operands(self, group: Group, packed: bool) -> dict[relax.Expr, Operand]:
        """What the formulas read from outside the group."""
        inside = {node.var for node in (*group.nodes, group.gate) if node}
        operands = {}
        for value in (arg for node in group.nodes if node.formula is not None for arg in node.inputs):
            if value in inside or value in operands:
                continue
            shape = static_shape(value)
            if isinstance(value, ir.Constant) or 0 in shape:
                array = np.zeros(shape, dtype_of(value)) if 0 in shape else np.asarray(array_of(value))
                operands[value] = self._constant(array, static_shape(group.nodes[-1].var)[1] if packed else None)
            else:
                # A residual that is the model's input has a packed copy by now, which block reads can take.
                has_copy = packed and self.layouts.has_packed(value)
                operands[value] = self._input(self.arguments, value, "operand", has_copy)
        return operands
