"""Joins the plans of a program's parts into one, with one set of buffers and each constant stored once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..frontend.program import Part, Program
from ..runtime.plan import Block, Branch, Check, Copy, Kernel, Loop, Plan, Step, View
from ..runtime.stored import ConstantPool
from ..shapes.sizes import is_open


class _Linker:
    def __init__(self, program: Program, compile_part: Callable[[Part, list[int]], Plan]) -> None:
        self._program, self._compile = program, compile_part
        self.buffers, self.inputs = list(program.slots), {port.view.buffer: port for port in program.inputs}
        self.constants: dict[int, np.ndarray] = {}
        self.kernels: list[Kernel] = []
        self.checks: list[Check] = []
        self.zeroed: list[int] = []
        self.extensions: set[str] = set()
        self._pool, self._pooled = ConstantPool(), dict[int, int]()

    def steps(self, steps: Sequence[Any]) -> tuple[Step, ...]:
        linked: list[Step] = []
        for step in steps:
            if isinstance(step, Branch):
                linked.append(Branch(step.condition, self.steps(step.then), self.steps(step.otherwise)))
            elif isinstance(step, Loop):
                linked.append(Loop(step.condition, self.steps(step.body)))
            else:
                linked += self._part(step) if isinstance(step, Part) else [step]
        return tuple(linked)

    def _new(self, size: int) -> int:
        self.buffers.append(size)
        return len(self.buffers) - 1

    def _constant(self, array: np.ndarray, size: int) -> int:
        if (index := self._pool.index(array)) not in self._pooled:
            self._pooled[index] = self._new(size)
            self.constants[self._pooled[index]] = array
        return self._pooled[index]

    def _part(self, part: Part) -> list[Step]:
        start, skipped = len(self.kernels), len(part.symbols)
        if part.module is None:
            return [Block(start, start, (), part.needs)] * bool(part.needs)
        # The host tests an input's indices before the first step, so only for the part that every run starts with.
        plan = self._compile(part, [*range(skipped, skipped + len(part.inputs))] * (part is self._program.steps[0]))
        moved = {port.view.buffer: slot for port, slot in zip(plan.inputs[skipped:], part.inputs, strict=True)}
        for port, slot in zip(plan.inputs[skipped:], part.inputs, strict=True):
            if port.ranges:
                self.inputs[slot] = dataclasses.replace(self.inputs[slot], ranges=port.ranges)
        moved |= {index: self._constant(array, plan.buffers[index]) for index, array in plan.constants.items()}
        given = set(moved)
        for port, slot in zip(plan.outputs, part.outputs, strict=True):
            moved.setdefault(port.view.buffer, slot)

        def view(old: View) -> View:
            if old.buffer not in moved:
                moved[old.buffer] = self._new(plan.buffers[old.buffer])
            return View(moved[old.buffer], old.offset, old.size)

        self.kernels += [dataclasses.replace(kernel, args=tuple(map(view, kernel.args))) for kernel in plan.kernels]
        self.checks += [dataclasses.replace(check, view=view(check.view)) for check in plan.checks]
        self.zeroed += [moved[buffer] for buffer in plan.zeroed]
        self.extensions.update(plan.extensions)
        written = ((new, plan.buffers[old]) for old, new in moved.items() if old not in given)
        block = Block(start, len(self.kernels), tuple(x for x in written if is_open(self.buffers[x[0]])), plan.needs)
        # A result that is an input, a constant or another result has no kernel to write it to its slot.
        results = zip((view(port.view) for port in plan.outputs), part.outputs, strict=True)
        return [block, *(Copy(source, View(slot, 0, source.size)) for source, slot in results if source.buffer != slot)]


def link(program: Program, target: str, compile_part: Callable[[Part, list[int]], Plan]) -> Plan:
    """`compile_part` also gets the positions of the parameters whose indices the host can test."""
    linker = _Linker(program, compile_part)
    steps = linker.steps(program.steps)
    needs = steps[0].needs if isinstance(steps[0], Block) else ()
    if isinstance(steps[0], Block):
        steps = (Block(steps[0].start, steps[0].stop, steps[0].buffers), *steps[1:])
    extensions, inputs = tuple(sorted(linker.extensions)), tuple(linker.inputs.values())
    parts = tuple(linker.buffers), linker.constants, inputs, program.outputs, tuple(linker.kernels)
    return Plan(target, extensions, *parts, tuple(linker.checks), needs, steps, zeroed=tuple(linker.zeroed))
