"""LSTM, GRU and RNN: one product for the inputs of all steps, and then one kernel that walks the sequence.

A work-group takes one direction of one sentence, and keeps its state in local memory.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from ....compute import activations
from ....errors import Error
from ....kernels.imperative import Array, Routine, call_routine
from ....kernels.operand import BLOCK, ceil_div, choose, round_up
from ....shapes.sizes import is_open
from ..table import Node, Value, converter

# For each operator: its gates, and its activations by default.
_CELLS = {"RNN": (1, ["Tanh"]), "GRU": (3, ["Sigmoid", "Tanh"]), "LSTM": (4, ["Sigmoid", "Tanh", "Tanh"])}
# A formula, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "elu": (activations.elu, (1.0,)),
    "hardsigmoid": (activations.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (activations.leaky_relu, (0.01,)),
    "relu": (activations.relu, ()),
    "scaledtanh": (lambda x, alpha, beta: activations.tanh(x * beta) * alpha, (1.0, 1.0)),
    "sigmoid": (activations.sigmoid, ()),
    "softplus": (activations.softplus, ()),
    "softsign": (activations.softsign, ()),
    "tanh": (activations.tanh, ()),
    "thresholdedrelu": (lambda x, alpha: tirx.Select(x > alpha, x, 0.0), (1.0,)),
}
_ROWS = 8
"""Sub-groups in a work-group. Each takes a block of units at a time, a unit a lane."""
_WIDEST = 2048
"""Hidden units whose three vectors fit the 32 KB of local memory that OpenCL promises."""


def _activations(node: Node, directions: int) -> list[list[tuple[Callable[..., Any], list[float]]]]:
    """For each direction, its formulas with their parameters."""
    own = _CELLS[node.proto.op_type][1]
    names = [name.decode().lower() for name in node.get("activations", ())] or [n.lower() for n in own] * directions
    if len(names) < len(own) * directions or not set(names) <= set(_ACTIVATIONS):
        raise Error(f"its activations {names} must be {len(own) * directions} of {', '.join(_ACTIVATIONS)}")
    given = iter(node.get("activation_alpha", ())), iter(node.get("activation_beta", ()))
    chosen = [(f, list(map(next, given, defaults))) for f, defaults in map(_ACTIVATIONS.__getitem__, names)]
    return [chosen[index * len(own) : (index + 1) * len(own)] for index in range(directions)]


@dataclass
class _Cell:
    """One step, as a thread sees it. Gates are numbered as in ONNX."""

    node: Node
    code: Routine
    size: int
    direction: Any
    projected: Callable[[int, Any], Any]
    """A gate's part that comes from the input, for a unit."""
    weights: Array
    """As (direction, block of units, from, gate, unit of the block), so that a thread reads them in order."""
    extras: Array
    """An LSTM's peepholes, or a GRU's recurrent biases: three vectors a direction."""

    @contextlib.contextmanager
    def units(self) -> Iterator[Any]:
        """Each hidden unit, on some thread. All are done before the next such loop starts.

        The lanes past the last unit run too, so that weights come by block reads. Nothing reads what they compute.
        """
        blocks = ceil_div(self.size, BLOCK)
        rows = ceil_div(blocks, turns := ceil_div(blocks, _ROWS))
        with (
            self.code.threads(rows, "threadIdx.y") as row,
            self.code.threads(BLOCK, "threadIdx.x") as lane,
            self.code.loop(turns, "turn") as turn,
            self.code.when(turn * rows + row < blocks),
        ):
            yield (turn * rows + row) * BLOCK + lane

    def real(self, unit: Any) -> Any:
        """A unit that exists, for a read."""
        return tirx.min(unit, self.size - 1)

    def products(self, state: Array, unit: Any, gates: Sequence[int]) -> list[Any]:
        sums = [self.code.variable(0.0, f"gate{gate}", "float32") for gate in gates]
        with self.code.loop(self.size, "source") as source:
            block = self.direction * ceil_div(self.size, BLOCK) + unit // BLOCK
            row = (block * self.size + source) * _CELLS[self.node.proto.op_type][0]
            for gate, total in zip(gates, sums, strict=True):
                total.value += state[source] * self.weights[(row + gate) * BLOCK + unit % BLOCK]
        return [total.value for total in sums]

    def extra(self, which: int, unit: Any) -> Any:
        return self.extras[(self.direction * 3 + which) * self.size + self.real(unit)]

    def activate(self, which: int, x: Any, clips: bool = True) -> Any:
        limit = self.node.get("clip") if clips else None
        x = self.code.let(x if limit is None else activations.clip(self.code.let(x, "sum"), -limit, limit), "sum")
        forms = [each[which] for each in _activations(self.node, 1 + (self.node.get("direction") == "bidirectional"))]
        forms = forms[:1] if forms[0] == forms[-1] else forms
        return self.code.let(choose(self.direction, [formula(x, *numbers) for formula, numbers in forms]), "activated")


def _rnn(cell: _Cell, hidden: Array, _memory: Array, new: Array, _active: Any) -> None:
    with cell.units() as unit:
        new[unit] = cell.activate(0, cell.projected(0, unit) + cell.products(hidden, unit, [0])[0])


def _gru(cell: _Cell, hidden: Array, gated: Array, new: Array, _active: Any) -> None:
    def gate(index: int, product: Any, unit: Any) -> Any:
        return cell.activate(0, cell.projected(index, unit) + product + cell.extra(index, unit))

    if not (late := cell.node.get("linear_before_reset")):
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


def _lstm(cell: _Cell, hidden: Array, memory: Array, new: Array, active: Any) -> None:
    with cell.units() as unit:
        sums = [cell.projected(gate, unit) + total for gate, total in enumerate(cell.products(hidden, unit, range(4)))]

        def gate(index: int, seen: Any) -> Any:
            return cell.activate(0, sums[index] + cell.extra(index, unit) * seen if cell.node.has(7) else sums[index])

        admit = gate(0, memory[unit])
        keep = 1 - admit if cell.node.get("input_forget") else gate(2, memory[unit])
        stored = cell.code.let(keep * memory[unit] + admit * cell.activate(1, sums[3]), "stored")
        new[unit] = gate(1, stored) * cell.activate(2, stored, clips=False)
        memory[unit] = tirx.Select(active, stored, memory[unit])


def _operands(node: Node, steps: int, batch: int, directions: int, size: int) -> list[relax.Expr]:
    """Those of the kernel, in float32 and with the steps first."""
    kind, width = node.proto.op_type, _CELLS[node.proto.op_type][0] * size

    def given(index: int, *shape: int, swaps: bool = False) -> relax.Expr:
        if not node.has(index):
            return (
                node.emit(op.zeros(shape, "float32"))
                if is_open(*shape)
                else node.as_tensor(np.zeros(shape, np.float32))
            )
        swaps = swaps and bool(node.get("layout"))
        if node.shape(index) != (expected := (shape[1], shape[0], shape[2]) if swaps else shape):
            raise Error(f"its input {index} has the shape {node.shape(index)}, where {expected} would fit")
        x = op.astype(node.tensor(index), "float32")
        return node.emit(op.permute_dims(x, [1, 0, 2]) if swaps else x)

    features = node.shape()[2]
    weights = op.permute_dims(op.reshape(given(1, directions, width, features), (-1, features)))
    biases = op.reshape(given(3, directions, 2 * width), (directions, 2, width))
    early, late = (
        node.emit(op.reshape(op.strided_slice(biases, [1], [i], [i + 1]), (directions * width,))) for i in range(2)
    )
    projected = op.matmul(given(0, steps, batch, features, swaps=True), weights) + (
        early if kind == "GRU" else early + late
    )
    if node.has(4) and node.shape(4) != (batch,):
        raise Error(f"its sequence_lens have the shape {node.shape(4)}, for {batch} sentences")
    gates, blocks = width // size, ceil_div(size, BLOCK)
    recurrent = op.reshape(given(2, directions, width, size), (directions, gates, size, size))
    if size % BLOCK:
        spare = np.zeros((directions, gates, -size % BLOCK, size), np.float32)
        recurrent = op.concat([recurrent, node.as_tensor(spare)], 2)
    return [
        node.emit(projected),
        node.emit(op.permute_dims(op.reshape(recurrent, (directions, gates, blocks, BLOCK, size)), [0, 2, 4, 1, 3])),
        late if kind == "GRU" else given(7, directions, 3 * size),
        node.indices(4) if node.has(4) else node.as_tensor(np.zeros(1, np.int32)),
        *(given(index, directions, batch, size, swaps=True) for index in (5, 6)),
    ]


@converter("GRU", "LSTM", "RNN")
def _recurrent(node: Node) -> list[Value]:
    kind, way, size = node.proto.op_type, node.get("direction", "forward"), node.shape(2)[-1]
    if way not in ("forward", "reverse", "bidirectional"):
        raise Error(f"its direction {way!r} is unknown")
    if len(node.shape()) != 3 or 0 in node.shape() or node.get("hidden_size", size) != size:
        raise Error(f"its input of shape {node.shape()} or its hidden_size does not fit weights of {node.shape(2)}")
    if size > _WIDEST:
        raise Error(f"its hidden_size of {size} is past {_WIDEST}; export it unrolled, as one cell a step")
    steps, batch = node.shape()[1::-1] if node.get("layout") else node.shape()[:2]
    directions, gates = 1 + (way == "bidirectional"), _CELLS[kind][0]

    def recur(code: Routine, inputs: Array, weights: Array, extras: Array, lengths: Array, *rest: Array) -> None:
        first_hidden, first_memory, outputs, last_hidden, last_memory = rest
        with code.threads(directions * batch, "blockIdx.x") as row:
            direction, sentence = row // batch, row % batch
            hidden, memory, new = (
                code.array(round_up(size, BLOCK), "float32", name, "shared") for name in ("hidden", "memory", "fresh")
            )
            length = tirx.max(tirx.min(lengths[sentence].astype("int32"), steps), 0) if node.has(4) else steps

            def projected(gate: int, unit: Any) -> Any:
                start = (((time * batch + sentence) * directions + direction) * gates + gate) * size
                return inputs[start + cell.real(unit)]

            cell = _Cell(node, code, size, direction, projected, weights, extras)
            with cell.units() as unit:
                for first, state in ((first_hidden, hidden), (first_memory, memory)):
                    state[unit] = first[row * size + cell.real(unit)]
            with code.loop(steps, "step") as step:
                active = step < length
                time = tirx.Select(tirx.all(active, direction >= int(way != "reverse")), length - 1 - step, step)
                {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}[kind](cell, hidden, memory, new, active)
                with cell.units() as unit, code.when(unit < size):
                    hidden[unit] = tirx.Select(active, new[unit], hidden[unit])
                    outputs[(time * directions * batch + row) * size + unit] = tirx.Select(active, new[unit], 0.0)
            with cell.units() as unit, code.when(unit < size):
                for last, state in ((last_hidden, hidden), (last_memory, memory)):
                    last[row * size + unit] = tirx.Select(tirx.max(length, 0) > 0, state[unit], 0.0)

    states = ((directions, batch, size), node.dtype())
    results = [((steps, *states[0]), node.dtype()), states, states]
    operands = _operands(node, steps, batch, directions, size)
    outputs = call_routine(node.builder, recur, operands, results, [node.bounds(3, 0, steps + 1)])
    orders = [2, 0, 1, 3], [1, 0, 2], [1, 0, 2]
    return list(map(op.permute_dims, outputs, orders)) if node.get("layout") else outputs
