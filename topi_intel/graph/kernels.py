"""The pass that fuses groups of operators, chooses their layouts and configs, and defines their kernels in TE."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax

from ..choices import Chooser
from ..compute.layout import unchanged
from ..compute.operand import Expr, Operand, let, round_up
from ..target import LANES
from ..templates import template_of
from ..templates.function import Choice
from ..templates.winograd import WinogradConfig
from ..workloads import Dense, Elementwise, Matmul, Softmax, Workload
from .emitter import Arguments, Emitter, array_of, constant_of, static_shape
from .fusion import Group, Node, group_nodes, read_nodes
from .legalize import JOINS_CHANNELS
from .operators import dtype_of, operator_of


def kernel_name(choice: Choice) -> str:
    """A name for profiles, made of nothing that the user's model holds but sizes."""
    workload = choice.workload
    parts = [getattr(workload, "kernel", ()), workload.output]
    return "_".join([choice.config.template, *("x".join(map(str, sizes)) for sizes in parts if sizes)])


class _Kernel:
    """One group on its way to a call."""

    def __init__(self, emitter: Emitter, group: Group) -> None:
        self.emitter = emitter
        self.group = group
        self.var = group.nodes[-1].var
        self.shape = static_shape(self.var)
        self.arguments = Arguments()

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
        operands = self._operands(packed)
        limits = (self.shape[0], round_up(self.shape[1], LANES), *self.shape[2:]) if packed else self.shape
        data = Operand(self.shape, dtype_of(self.var), lambda *index: self._evaluate(operands, None, index), limits)
        attrs = {JOINS_CHANNELS: True} if packed and self._lies_end_to_end() else {}
        self.emitter.result(self.var, kernel_name(choice), choice, self.arguments, [data], unchanged, attrs)

    def _reads_packed(self, value: relax.Expr) -> bool:
        view = self.group.views.get(value)
        return self.emitter.is_packed(value) if view is None else self._reads_packed(view.inputs[0])

    def _lies_end_to_end(self) -> bool:
        """Whether the result's memory is just that of the inputs, one after another."""
        node, *others = self.group.nodes
        if others or not node.joins_channels or self.shape[0] != 1 or len(self.arguments.values) != len(node.inputs):
            return False
        whole = all(static_shape(arg)[1] % LANES == 0 for arg in node.inputs[:-1])
        return whole and all(map(self.emitter.is_packed, node.inputs))

    def emit_anchored(self, anchor: Node) -> None:
        """The anchor reads its inputs through their views, and the formulas after it are its epilogue."""
        workload, (data, *weights) = self._workload(anchor), anchor.inputs
        # Transforming weights on every run would cost more than Winograd saves.
        varying = any(not isinstance(weight, ir.Constant) for weight in weights)
        choice = self.emitter.chooser.choose(workload, avoid=[WinogradConfig.template] * varying)
        template = template_of(choice.config)

        inputs = [self._input(self.arguments, data, "data", template.reads_packed(workload)).reshape(workload.data)]
        inputs += [self._weights(choice, weight) for weight in weights[:1]]
        inputs += [self._input(self.arguments, zero_points, "zero_points") for zero_points in weights[1:]]
        operands = self._operands(template.writes_packed(workload))
        coordinates = Operand(self.shape, "int32", lambda *index: index, self.shape).reshape(workload.output)

        def finish(value: Expr, index: Sequence[Expr]) -> Expr:
            return self._evaluate(operands, value, coordinates.read(*index))

        self.emitter.result(self.var, kernel_name(choice), choice, self.arguments, inputs, finish)

    def _workload(self, anchor: Node) -> Workload:
        workload = anchor.workload
        assert workload is not None
        if isinstance(workload, Softmax):
            return dataclasses.replace(workload, packed=self._reads_packed(anchor.inputs[0]))
        if isinstance(workload, Matmul) and len(workload.weight) == 2:
            weight = anchor.inputs[1]
            if isinstance(weight, ir.Constant) or weight in self.group.views:
                return Dense((math.prod(workload.data[:-1]), workload.data[-1]), workload.weight[::-1], workload.dtype)
        return workload

    def _input(self, arguments: Arguments, value: relax.Expr, name: str, packed: bool = False) -> Operand:
        view = self.group.views.get(value)
        if view is None:
            stored = self.emitter.packed(value) if packed else self.emitter.stored(value)
            return arguments.operand(stored, static_shape(value), name)
        formula, shape = view.formula, static_shape(value)
        assert formula is not None
        base = self._input(arguments, view.inputs[0], name, packed)
        operands = [base, *(arguments.constant(array_of(number), None) for number in view.inputs[1:])]
        limits = (shape[0], base.limits[1], *shape[2:]) if formula.same_channels[0] else shape
        return Operand(shape, dtype_of(value), lambda *index: formula(operands, index), limits)

    def _weights(self, choice: Choice, value: relax.Expr) -> Operand:
        workload = choice.workload
        _, (name, shape), *_ = workload.inputs.items()
        if not template_of(choice.config).packs_weights(workload):
            return self._input(self.arguments, value, name).reshape(shape)

        def arranged(weight: Any) -> Any:
            return weight.reshape(shape[::-1]).transpose((1, 0)) if isinstance(workload, Dense) else weight

        if isinstance(value, ir.Constant):
            packed = self.emitter.weights(choice, arranged(array_of(value)))
        else:
            packed = self.emitter.weights(choice, lambda arguments: arranged(self._input(arguments, value, "weight")))
        return self.arguments.operand(packed, name="weight")

    def _operands(self, packed: bool) -> dict[relax.Expr, Operand]:
        """What the formulas read from outside the group."""
        inside = {node.var for node in self.group.nodes}
        operands = {}
        for value in (arg for node in self.group.nodes if node.formula is not None for arg in node.inputs):
            if value in inside or value in operands:
                continue
            shape = static_shape(value)
            if isinstance(value, ir.Constant) or 0 in shape:
                array = np.zeros(shape, dtype_of(value)) if 0 in shape else array_of(value)
                operands[value] = self.arguments.constant(array, self.shape[1] if packed else None)
            else:
                # A residual that is the model's input has a packed copy by now, which block reads can take.
                has_copy = packed and self.emitter.has_packed(value)
                operands[value] = self._input(self.arguments, value, "operand", has_copy)
        return operands

    def _evaluate(self, outside: dict[relax.Expr, Operand], anchored: Expr, index: Sequence[Expr]) -> Expr:
        """The group's result at an index. Each node's value is computed once, however many read it."""
        operands = dict(outside)

        def onward(position: int) -> Expr:
            node = self.group.nodes[position]
            value = anchored if node.formula is None else node.formula([operands[arg] for arg in node.inputs], index)
            if node is self.group.nodes[-1]:
                return value

            def rest(known: Expr) -> Expr:
                operands[node.var] = Operand(self.shape, dtype_of(node.var), lambda *_: known, self.shape)
                return onward(position + 1)

            return let(value, rest)

        return onward(0)


def _may_write(binding: relax.Binding) -> bool:
    """Whether a binding may change a tensor that exists already."""
    return "inplace" in (operator_of(binding.value) or "") or relax.analysis.contains_impure_call(binding.value)


@dataclasses.dataclass(frozen=True)
class _Definer:
    """Rewrites the bodies of one module's functions."""

    builder: relax.BlockBuilder
    module: tvm.IRModule
    chooser: Chooser
    fuse: bool

    def function(self, func: relax.Function) -> relax.Function:
        return relax.Function(func.params, self._body(func.body), func.ret_ty, func.is_pure, func.attrs)

    def _body(self, body: relax.SeqExpr) -> relax.SeqExpr:
        """No fused read and no packed copy reaches across a binding that may write."""
        runs: list[list[Node]] = [[]]
        for node in read_nodes(self.module, (binding for block in body.blocks for binding in block.bindings)):
            runs[-1].append(node)
            if node.workload is None and node.formula is None and _may_write(node.binding):
                runs.append([])
        wanted, needs = list(relax.analysis.free_vars(body.body)), []
        for run in reversed(runs):
            needs.append(wanted)
            wanted = list(dict.fromkeys([*wanted, *(value for node in run for value in node.inputs)]))
        bindings = [binding for run, kept in zip(runs, needs[::-1], strict=True) for binding in self._run(run, kept)]
        return relax.SeqExpr([relax.BindingBlock(bindings)], body.body)

    def _run(self, nodes: Sequence[Node], outputs: Sequence[relax.Var]) -> list[relax.Binding]:
        emitter = Emitter(self.builder, self.chooser)
        for group in group_nodes(nodes, outputs, self.fuse):
            last = group.nodes[-1]
            if (group.anchor or last.formula) and 0 in static_shape(last.var):
                emitter.bind(constant_of(np.zeros(static_shape(last.var), dtype_of(last.var))), last.var)
            elif group.anchor is not None:
                _Kernel(emitter, group).emit_anchored(group.anchor)
            elif last.formula is not None:
                _Kernel(emitter, group).emit_formulas()
            elif last.reshapes:
                emitter.reshape(last.inputs[0], last.var)
            else:
                for value in last.inputs:
                    emitter.plain(value)
                emitter.bindings.append(self._nested(last.binding))
        for value in outputs:
            emitter.plain(value)
        return emitter.bindings

    def _nested(self, binding: relax.Binding) -> relax.Binding:
        """A binding whose branches or local function have their kernels too."""
        value = binding.value
        if isinstance(value, relax.If):
            value = relax.If(value.cond, self._body(value.true_branch), self._body(value.false_branch))
        elif isinstance(value, relax.Function):
            value = self.function(value)
        else:
            return binding
        return relax.VarBinding(binding.var, value)


def DefineKernels(chooser: Chooser, fuse: bool = True) -> tvm.transform.Pass:
    """Replace what `Legalize` left by calls of unscheduled functions, each with its choice in an annotation."""

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        module = relax.transform.ToNonDataflow()(module)
        builder = relax.BlockBuilder(module)
        for symbol, func in module.functions_items():
            if isinstance(func, relax.Function):
                builder.update_func(symbol, builder.normalize(_Definer(builder, module, chooser, fuse).function(func)))
        return relax.transform.DeadCodeElimination()(builder.get())

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.DefineKernels")
