"""LSTM, GRU and RNN: one product for the inputs of all steps, and then a kernel that walks the sequence."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import relax, tirx
from tvm.relax import op

from ....compute import activations
from ....errors import Error
from ....kernels import recurrent
from ....kernels.imperative import Routine
from ....kernels.operand import BLOCK, ceil_div, choose
from ....shapes.sizes import below, is_open
from ..structure import name_of
from ..table import Node, Value, converter, value_shape

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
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


def _activations(node: Node, directions: int) -> list[list[tuple[Callable[..., Any], list[float]]]]:
    """For each direction, its formulas with their parameters."""
    own = _DEFAULT_ACTIVATIONS[node.proto.op_type]
    names = [name.decode().lower() for name in node.get("activations", ())] or [n.lower() for n in own] * directions
    if len(names) < len(own) * directions or not set(names) <= set(_ACTIVATIONS):
        raise Error(f"its activations {names} must be {len(own) * directions} of {', '.join(_ACTIVATIONS)}")
    given = iter(node.get("activation_alpha", ())), iter(node.get("activation_beta", ()))
    chosen = [(f, list(map(next, given, defaults))) for f, defaults in map(_ACTIVATIONS.__getitem__, names)]
    return [chosen[index * len(own) : (index + 1) * len(own)] for index in range(directions)]


def _layer(node: Node, way: str, steps: int, batch: int, size: int) -> recurrent.Recurrence:
    backward = _DIRECTIONS[way]
    chosen = _activations(node, len(backward))

    def activate(code: Routine, which: int, direction: Any, x: Any) -> Any:
        limit = node.get("clip") if which < 2 else None  # An LSTM's memory is not clipped.
        x = code.let(x if limit is None else activations.clip(code.let(x, "sum"), -limit, limit), "sum")
        forms = [each[which] for each in chosen]
        forms = forms[:1] if forms[0] == forms[-1] else forms
        return choose(direction, [formula(x, *numbers) for formula, numbers in forms])

    flags = node.has(4), node.has(7), bool(node.get("input_forget")), bool(node.get("linear_before_reset"))
    return recurrent.Recurrence(node.proto.op_type, size, steps, batch, backward, activate, *flags)


def _in_several_launches(node: Node, layer: recurrent.Recurrence, operands: Sequence[relax.Expr]) -> list[relax.Expr]:
    """As `recurrent.walk`, for a sequence that is, or may be, too long for one launch."""
    bounds = node.bounds(3, 0, layer.steps + 1)

    def turn(launch: int, state: Sequence[relax.Expr]) -> tuple[int, list[relax.Expr], list[relax.Expr]]:
        outputs, *state = recurrent.walk_on(node.builder, layer, [*operands[:4], *state], launch, bounds)
        return 1, state, [outputs]

    launches = ceil_div(layer.steps, layer.steps_per_launch)
    hidden, memory, stacked = node.flow.loop(name_of(node.proto), operands[4:], launches, 1, turn)
    outputs = node.compute((layer.steps, *value_shape(hidden)), layer.in_time_order, stacked, operands[3])
    return [op.astype(each, node.dtype()) for each in (outputs, hidden, memory)]


def _operands(node: Node, steps: int, batch: int, directions: int, size: int) -> list[relax.Expr]:
    """Those of the kernel, in float32 and with the steps first."""
    kind, width = node.proto.op_type, recurrent.GATES[node.proto.op_type] * size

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
    square = op.reshape(given(2, directions, width, size), (directions, gates, size, size))
    if size % BLOCK:
        spare = np.zeros((directions, gates, -size % BLOCK, size), np.float32)
        square = op.concat([square, node.as_tensor(spare)], 2)
    return [
        node.emit(projected),
        node.emit(op.permute_dims(op.reshape(square, (directions, gates, blocks, BLOCK, size)), [0, 2, 4, 1, 3])),
        late if kind == "GRU" else given(7, directions, 3 * size),
        node.tensor(4) if node.has(4) else node.as_tensor(np.zeros(1, np.int32)),
        *(given(index, directions, batch, size, swaps=True) for index in (5, 6)),
    ]


@converter("GRU", "LSTM", "RNN")
def _recurrent(node: Node) -> list[Value]:
    way, size = node.get("direction", "forward"), node.shape(2)[-1]
    if way not in _DIRECTIONS:
        raise Error(f"its direction {way!r} is unknown")
    if len(node.shape()) != 3 or 0 in node.shape() or node.get("hidden_size", size) != size:
        raise Error(f"its input of shape {node.shape()} or its hidden_size does not fit weights of {node.shape(2)}")
    if size > recurrent.MOST_UNITS:
        raise Error(f"its hidden_size of {size} is past {recurrent.MOST_UNITS}; export it unrolled, as one cell a step")
    steps, batch = node.shape()[1::-1] if node.get("layout") else node.shape()[:2]
    layer = _layer(node, way, steps, batch, size)
    operands = _operands(node, steps, batch, len(layer.backward), size)
    if below(steps, layer.steps_per_launch + 1):
        outputs = recurrent.walk(node.builder, layer, operands, node.dtype(), node.bounds(3, 0, steps + 1))
    else:
        outputs = _in_several_launches(node, layer, operands)
    orders = [2, 0, 1, 3], [1, 0, 2], [1, 0, 2]
    return list(map(op.permute_dims, outputs, orders)) if node.get("layout") else outputs
