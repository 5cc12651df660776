"""The values that stay float32 in a float16 network, by three rules that know no model's patterns."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

import tvm
from tvm import relax

from ...ir import array_of, dtype_of, op_name
from ...workloads import FLOATS
from ..rewriter import Rewriter
from ..simplify.canonical import canonical
from ..simplify.constants import fold_constants
from .roles import Role, Step, operands_of, read_steps
from .sums import in_float32

Values = set[relax.Expr]

# How surely a value outgrows float16, and how surely it is brought back later. It is kept where one is sure.
_NO, _MAYBE, _SURELY = range(3)


def _growth(steps: Sequence[Step]) -> dict[relax.Expr, int]:
    grown: dict[relax.Expr, int] = collections.defaultdict(int)
    for step in steps:
        most = max((grown[value] for value in step.inputs), default=_NO)
        if step.role in (Role.SQUARE, Role.SUM):
            grown[step.var] = _SURELY
        elif step.role is Role.MULTIPLY:
            grown[step.var] = max(most, _MAYBE)
        elif step.role is Role.LAYER:
            weighted = any(array_of(value) is not None for value in step.inputs)
            grown[step.var] = _MAYBE if most == _SURELY or not weighted else _NO
        elif step.role in (Role.KEEPS, Role.MEAN, Role.MASK):
            grown[step.var] = most
    return grown


def _squares_and_sums(steps: Sequence[Step]) -> Values:
    """Those on their way to a root or a division, and their roots and reciprocals."""
    grown, kept, roots = _growth(steps), set(), set()
    shrunk: dict[relax.Expr, int] = collections.defaultdict(int)
    for step in reversed(steps):
        onward = shrunk[step.var]
        if grown[step.var] + onward > _SURELY:
            kept.add(step.var)
        needs = {
            Role.ROOT: _SURELY,
            Role.DIVIDE: _SURELY,
            Role.SUM: _SURELY if onward else _NO,
            Role.MEAN: max(onward, _MAYBE),
            Role.MULTIPLY: min(onward, _MAYBE),
            Role.LAYER: _MAYBE if step.var in kept else _NO,
            Role.KEEPS: onward,
            Role.MASK: onward,
        }
        for position, value in enumerate(step.inputs):
            numerator = step.role is Role.DIVIDE and position == 0
            shrunk[value] = max(shrunk[value], max(onward, _MAYBE) if numerator else needs.get(step.role, _NO))
    for step in steps:
        inverts = step.role is Role.DIVIDE and array_of(step.inputs[0]) is not None
        if (step.role is Role.ROOT or inverts) and not kept.isdisjoint(step.inputs):
            roots.add(step.var)
    return kept | roots


def _angles(steps: Sequence[Step]) -> Values:
    """What leads to a sine or a cosine from integers, or from the model's inputs with no weights on the way."""
    counted: Values = set()
    learnt: Values = set()
    for step in steps:
        floats = [value for value in step.inputs if array_of(value) is None and dtype_of(value) in FLOATS]
        if step.role is Role.COUNT or (floats and counted.issuperset(floats)):
            counted.add(step.var)
        elif step.role is Role.LAYER or not learnt.isdisjoint(floats):
            learnt.add(step.var)
    kept: Values = set()
    for step in reversed(steps):
        if step.role is Role.WAVE or step.var in kept:
            kept.update(value for value in step.inputs if value not in learnt and array_of(value) is None)
    return kept


def masked(steps: Sequence[Step], sources: Collection[relax.Expr] = ()) -> Values:
    """The values that may hold a mask's huge number, up to the softmax or exponential that takes it to zero."""
    kept = set(sources)
    for step in steps:
        carries = step.role in (Role.KEEPS, Role.SUM, Role.MEAN, Role.MULTIPLY, Role.DIVIDE)
        if step.role is Role.MASK or (carries and not kept.isdisjoint(step.inputs)):
            kept.add(step.var)
    return kept


def _given_masks(steps: Sequence[Step]) -> Values:
    """The model's inputs that join a softmax's scores."""
    scores: Values = set()
    joined: Values = set()
    for step in reversed(steps):
        if step.role is Role.SOFTMAX:
            scores.update(step.inputs if len(step.inputs) == 1 else step.inputs[3:])
            joined.update(step.inputs[3:])
        if step.var in scores and step.role in (Role.KEEPS, Role.MEAN):
            scores.update(step.inputs)
            if step.var in joined or len(step.inputs) > 1:
                joined.update(step.inputs)
    return {value for value in joined - {step.var for step in steps} if array_of(value) is None}


def fragile(steps: Sequence[Step]) -> Values:
    """The values that float16 would spoil."""
    masks = {value for value in _given_masks(steps) if dtype_of(value) == "float32"}
    return _squares_and_sums(steps) | _angles(steps) | masked(steps, masks)


def _type_of(var: relax.Var) -> str:
    return str(getattr(var.ty, "dtype", ""))


class Widener(Rewriter):
    """For a model that is written in float16: computes its fragile values, and what reads them, in float32."""

    def __init__(self, module: tvm.IRModule) -> None:
        super().__init__(module, [fold_constants, canonical])
        self._fragile: Values = set()
        self._wide: dict[relax.Expr, relax.Expr] = {}

    def run(self, block: relax.DataflowBlock) -> relax.DataflowBlock:
        if any(_type_of(binding.var) == "float16" for binding in block.bindings):
            self._fragile = fragile(read_steps(self._module, block.bindings))
        return super().run(block) if self._fragile else block

    def rebuild(self, binding: relax.VarBinding) -> relax.Expr:
        call, kept, dtype = self.substitute(binding.value), binding.var in self._fragile, _type_of(binding.var)
        affected = kept or any(operand in self._wide for operand in operands_of(call))
        if not affected or not op_name(call) or call.ty_args:  # A function's types are fixed, and so are an anchor's.
            return self.emit(call)
        if op_name(call) == "astype" and dtype == "float32" and call.args[0] in self._wide:
            return self._wide[call.args[0]]
        if dtype != "float16":
            return self.emit(call)
        wide = in_float32(self, self._builder.normalize(call), self._wide)
        result = self.emit(relax.op.astype(wide, "float16"))
        if kept:
            self._wide[result] = wide
        return result
