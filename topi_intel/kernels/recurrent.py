"""The recurrence of LSTM, GRU and RNN. The product with the inputs is done for all steps beforehand.

A work-group takes one direction of one sequence, and keeps its state in local memory.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm import relax, te, tirx

from ..ir import Bounds, static_shape
from ..shapes.sizes import smaller
from .imperative import Array, Routine, call_routine
from .operand import BLOCK, Expr, ceil_div, round_up

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
MOST_UNITS = 2048
"""Hidden units whose three vectors fit the 32 KB of local memory that OpenCL promises."""
WORK_PER_LAUNCH = 1 << 28
"""Multiply-adds of one work-group in one launch: 1 GB of weights, or by estimate a tenth of a second on a GPU.

GPUs before Xe2 preempt only between work-groups, and the watchdog resets one that is busy for a second or so.
"""
_SUB_GROUPS = 8
"""In a work-group. Each takes a block of 16 units at a time, one unit a lane."""


@dataclass(frozen=True)
class Recurrence:
    """One layer. Gates are numbered as in ONNX."""

    kind: str
    units: int
    steps: int
    batch: int
    backward: tuple[bool, ...]
    """For each direction, whether it starts at a sequence's end."""
    activate: Callable[[Routine, int, Expr, Expr], Expr]
    """`(code, which, direction, sum)` gives the layer's first, second or third activation of a sum."""
    has_lengths: bool = False
    peepholes: bool = False
    input_forget: bool = False
    linear_before_reset: bool = False

    @property
    def steps_per_launch(self) -> int:
        """A small layer counts as one that fills the work-group, since its steps take no less time."""
        width = round_up(self.units, _SUB_GROUPS * BLOCK)
        return max(1, WORK_PER_LAUNCH // (max(GATES.values()) * width * width))

    def length(self, given: Expr) -> Expr:
        """A sequence's steps, from its entry in the lengths."""
        return tirx.max(tirx.min(given.astype("int32"), self.steps), 0) if self.has_lengths else self.steps

    def time(self, step: Expr, direction: Expr, length: Expr) -> Expr:
        """The element of a sequence that a step takes. Being its own inverse, it also gives an element's step."""
        is_backward = direction >= self.backward.count(False)
        return tirx.Select(tirx.all(step < length, is_backward), length - 1 - step, step)

    def in_time_order(self, at: Sequence[Expr], launches: te.Tensor, lengths: te.Tensor) -> Expr:
        """An element of the output, from the stacked outputs of `walk_on`."""
        time, direction, sequence, unit = at
        step = self.time(time, direction, self.length(lengths(sequence if self.has_lengths else 0)))
        return launches(step // self.steps_per_launch, step % self.steps_per_launch, direction, sequence, unit)


@dataclass
class _Cell:
    """One step, as a thread sees it."""

    layer: Recurrence
    code: Routine
    direction: Expr
    projected: Callable[[int, Expr], Expr]
    """A gate's part that comes from the input, for a unit."""
    weights: Array
    """As (direction, block of units, source unit, gate, unit of the block), so that a thread reads them in order."""
    extras: Array
    """An LSTM's peepholes, or a GRU's recurrent biases: three vectors a direction."""

    @contextlib.contextmanager
    def units(self) -> Iterator[Expr]:
        """Each hidden unit, on some thread. All are done before the next such loop starts.

        The lanes past the last unit run too, so that weights come by block reads. Nothing reads what they compute.
        """
        blocks = ceil_div(self.layer.units, BLOCK)
        rows = ceil_div(blocks, turns := ceil_div(blocks, _SUB_GROUPS))
        with (
            self.code.threads(rows, "threadIdx.y") as row,
            self.code.threads(BLOCK, "threadIdx.x") as lane,
            self.code.loop(turns, "turn") as turn,
            self.code.when(turn * rows + row < blocks),
        ):
            yield (turn * rows + row) * BLOCK + lane

    def clamped(self, unit: Expr) -> Expr:
        return tirx.min(unit, self.layer.units - 1)

    def products(self, state: Array, unit: Expr, gates: Sequence[int]) -> list[Expr]:
        size, sums = self.layer.units, [self.code.variable(0.0, f"gate{gate}", "float32") for gate in gates]
        with self.code.loop(size, "source") as source:
            block = self.direction * ceil_div(size, BLOCK) + unit // BLOCK
            row = (block * size + source) * GATES[self.layer.kind]
            for gate, total in zip(gates, sums, strict=True):
                total.value += state[source] * self.weights[(row + gate) * BLOCK + unit % BLOCK]
        return [total.value for total in sums]

    def extra(self, which: int, unit: Expr) -> Expr:
        return self.extras[(self.direction * 3 + which) * self.layer.units + self.clamped(unit)]

    def activate(self, which: int, x: Expr) -> Expr:
        return self.code.let(self.layer.activate(self.code, which, self.direction, x), "activated")


def _rnn(cell: _Cell, hidden: Array, _memory: Array, new: Array, _active: Expr) -> None:
    with cell.units() as unit:
        new[unit] = cell.activate(0, cell.projected(0, unit) + cell.products(hidden, unit, [0])[0])


def _gru(cell: _Cell, hidden: Array, gated: Array, new: Array, _active: Expr) -> None:
    def gate(index: int, product: Expr, unit: Expr) -> Expr:
        return cell.activate(0, cell.projected(index, unit) + product + cell.extra(index, unit))

    if not (late := cell.layer.linear_before_reset):
        with cell.units() as unit:
            gated[unit] = gate(1, cell.products(hidden, unit, [1])[0], unit) * hidden[unit]
    with cell.units() as unit:
        sums = cell.products(hidden, unit, range(3)) if late else cell.products(hidden, unit, [0])
        recurrent = (sums[2] if late else cell.products(gated, unit, [2])[0]) + cell.extra(2, unit)
        update = gate(0, sums[0], unit)
        candidate = cell.activate(
            1, cell.projected(2, unit) + (gate(1, sums[1], unit) * recurrent if late else recurrent)
        )
        new[unit] = (1 - update) * candidate + update * hidden[unit]


def _lstm(cell: _Cell, hidden: Array, memory: Array, new: Array, active: Expr) -> None:
    with cell.units() as unit:
        sums = [cell.projected(gate, unit) + total for gate, total in enumerate(cell.products(hidden, unit, range(4)))]

        def gate(index: int, seen: Expr) -> Expr:
            total = sums[index]
            return cell.activate(0, total + cell.extra(index, unit) * seen if cell.layer.peepholes else total)

        admit = gate(0, memory[unit])
        keep = 1 - admit if cell.layer.input_forget else gate(2, memory[unit])
        stored = cell.code.let(keep * memory[unit] + admit * cell.activate(1, sums[3]), "stored")
        new[unit] = gate(1, stored) * cell.activate(2, stored)
        memory[unit] = tirx.Select(active, stored, memory[unit])


def _routine(layer: Recurrence, first: int, count: int, in_time_order: bool) -> Callable[..., None]:
    """The kernel for `count` steps, from the step `first` on."""
    size, batch, directions = layer.units, layer.batch, len(layer.backward)

    def recur(code: Routine, inputs: Array, weights: Array, extras: Array, lengths: Array, *rest: Array) -> None:
        first_hidden, first_memory, outputs, last_hidden, last_memory = rest
        with code.threads(directions * batch, "blockIdx.x") as row:
            direction, sequence = row // batch, row % batch
            hidden, memory, new = (
                code.array(round_up(size, BLOCK), "float32", name, "shared") for name in ("hidden", "memory", "fresh")
            )
            length = layer.length(lengths[sequence])

            def projected(gate: int, unit: Expr) -> Expr:
                start = (((time * batch + sequence) * directions + direction) * GATES[layer.kind] + gate) * size
                return inputs[start + cell.clamped(unit)]

            cell = _Cell(layer, code, direction, projected, weights, extras)
            with cell.units() as unit:
                for given, state in ((first_hidden, hidden), (first_memory, memory)):
                    state[unit] = given[row * size + cell.clamped(unit)]
            with code.loop(count, "step") as step:
                active, time = step + first < length, layer.time(step + first, direction, length)
                {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}[layer.kind](cell, hidden, memory, new, active)
                with cell.units() as unit, code.when(unit < size):
                    hidden[unit] = tirx.Select(active, new[unit], hidden[unit])
                    start = ((time if in_time_order else step) * directions * batch + row) * size
                    outputs[start + unit] = tirx.Select(active, new[unit], 0.0)
            with cell.units() as unit, code.when(unit < size):
                for last, state in ((last_hidden, hidden), (last_memory, memory)):
                    last[row * size + unit] = tirx.Select(tirx.max(length, 0) > 0, state[unit], 0.0)

    return recur


def walk(
    builder: relax.BlockBuilder, layer: Recurrence, operands: Sequence[relax.Expr], dtype: str, bounds: Bounds
) -> list[relax.Expr]:
    """All steps in one launch. Returns the outputs, the last hidden state and the last memory.

    The operands are the projected inputs, the weights and extras that `_Cell` describes, the lengths, and the first
    hidden state and memory.
    """
    state = static_shape(operands[-1]), dtype
    results = [((layer.steps, *state[0]), dtype), state, state]
    return call_routine(builder, _routine(layer, 0, layer.steps, True), operands, results, [bounds])


def walk_on(
    builder: relax.BlockBuilder, layer: Recurrence, operands: Sequence[relax.Expr], launch: int, bounds: Bounds
) -> list[relax.Expr]:
    """As `walk`, for one of several launches, in float32. Its outputs are in the order of its steps."""
    most, state = layer.steps_per_launch, (static_shape(operands[-1]), "float32")
    routine = _routine(layer, launch * most, smaller(layer.steps - launch * most, most), False)
    results = [((smaller(layer.steps, most), *state[0]), "float32"), state, state]
    return call_routine(builder, routine, operands, results, [bounds])
