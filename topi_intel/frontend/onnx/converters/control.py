"""If, Loop and Scan. Only the branch that is taken runs, and a loop's body is compiled once."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax

from ....errors import Error
from ....ir import LARGEST_TENSOR
from ....shapes.sizes import is_open, symbols_of
from ..computed import condition, numbers
from ..structure import name_of, reads
from ..table import Node, OpenArray, array_of_sizes, converter, value_shape
from .sequences import Joined, Stacked, moved

_MOST_UNROLLED = 1024


def _results(node: Node, graph: onnx.GraphProto, inputs: Sequence[Any] = ()) -> list[Any]:
    if len(graph.input) != len(inputs):
        raise Error(f"its graph {graph.name!r} takes {len(graph.input)} inputs, and is given {len(inputs)}")
    return node.subgraph(graph, inputs)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray | OpenArray) or isinstance(getattr(value, "ty", None), relax.TensorType)


@converter("If")
def _if(node: Node) -> list[Any]:
    graphs, key = [node.get("then_branch"), node.get("else_branch")], node.openness.key(name_of(node.proto))
    if any(len(graph.output) != len(node.proto.output) for graph in graphs):
        raise Error(f"its branches do not both give {len(node.proto.output)} results")
    taken = condition(node, node.value(0), node.proto.input[0])
    if is_open(taken) and node.openness.is_refuted(key):
        # A rank cannot be open, so each branch gets a form of the whole model.
        chosen = int(not node.openness.assumes(key, likely_to_fail=True))
        taken = node.equal([taken, chosen], "has branches whose results differ in rank, and takes the other one")
    if not is_open(taken):
        return _results(node, graphs[0 if taken else 1])
    wanted = [index for index, is_wanted in enumerate(node.wanted) if is_wanted]

    def arm(graph: onnx.GraphProto) -> list[Any]:
        results = _results(node, graph)
        return [node.as_tensor(x) if _is_tensor(x) else x for x in map(results.__getitem__, wanted)]

    names, arms = [node.proto.output[index] for index in wanted], [functools.partial(arm, each) for each in graphs]
    merged = dict(zip(wanted, node.flow.branch(key, names, taken, arms), strict=True))
    return [merged.get(index) for index in range(len(node.wanted))]


def _appends(body: onnx.GraphProto, index: int, initial: Any) -> onnx.NodeProto | None:
    """The node that adds to a carried sequence, if that starts empty and the body does nothing else with it."""
    if not isinstance(getattr(initial, "ty", None), relax.TupleType) or initial.ty.fields:
        return None
    old, new = body.input[index + 2].name, body.output[index + 1].name
    first, *others = [each for each in body.node if {old, new} & reads(each)] or [onnx.NodeProto()]
    appends = first.op_type == "SequenceInsert" and not any(first.input[2:]) and first.output == [new]
    return first if appends and not others else None


def _at_run_time(node: Node, most: int | None, start: int, appended: dict[int, onnx.NodeProto]) -> list[Any]:
    """What is appended to a sequence is stacked, as a scan output is."""
    body, count = onnx.GraphProto(), len(node.inputs) - 2
    body.CopyFrom(node.get("body"))
    for index, insert in appended.items():
        body.output[index + 1].name = insert.input[1]
    carried = [index for index in range(count) if index not in appended]
    stacked = [index for index in range(len(body.output) - 1) if index not in carried]
    outside, joined = list(node.openness.dimensions), dict[int, int]()

    def turn(number: int, values: list[relax.Var]) -> tuple[int, list[Any], list[Any]]:
        given = dict(enumerate(node.inputs[2:])) | dict(zip(carried, values, strict=True))
        again, results = _turn(node, body, number, [*given.values()])
        if most is None and not is_open(again) and again:
            raise Error("it has no trip count, and its condition is always true")
        items = [node.as_tensor(results[index]) for index in stacked]
        for position, item in (
            (position, item) for position, item in enumerate(items) if stacked[position] in appended
        ):
            varying = (n for n, size in enumerate(value_shape(item)) if not set(symbols_of(size)) <= set(outside))
            if (axis := next(varying, None)) is not None:
                joined[position], items[position] = axis, moved(node, item, axis, 0)
        return again, [node.as_tensor(results[index]) for index in carried], items

    initial = [node.tensor(index + 2) for index in carried]
    values = node.flow.loop(name_of(node.proto), initial, most, start, turn, joined)
    results = dict(zip([*carried, *stacked], values, strict=True))
    for index in appended:
        axis = joined.get(stacked.index(index))
        results[index] = Stacked(results[index]) if axis is None else Joined(moved(node, results[index], 0, axis), axis)
    return [results[index] for index in sorted(results)]


def _turn(node: Node, body: onnx.GraphProto, number: int, carried: Sequence[Any]) -> tuple[int, list[Any]]:
    again, *results = _results(node, body, [array_of_sizes([number], (), "int64"), np.array(True), *carried])
    return condition(node, again, body.output[0].name), results


@converter("Loop")
def _loop(node: Node) -> list[Any]:
    body, carried = node.get("body"), list(node.inputs[2:])
    if len(body.input) != len(carried) + 2 or len(body.output) <= len(carried):
        raise Error(f"its body does not take and give the {len(carried)} values that it carries")
    most = numbers(node, 0)[0] if node.has(0) else None
    most = None if most is None or (not is_open(most) and most >= LARGEST_TENSOR) else most
    start = condition(node, node.value(1), node.proto.input[1]) if node.has(1) else 1
    appended = {index: _appends(body, index, x) for index, x in enumerate(carried) if not _is_tensor(x)}
    if None not in appended.values():
        return _at_run_time(node, most, start, {index: each for index, each in appended.items() if each is not None})
    # Any other sequence exists only at compile time, so a loop that carries one is written out.
    turns = []
    for number in itertools.count():
        if is_open(start, most) or number > _MOST_UNROLLED:
            raise Error(
                f"it does more than append to a sequence, so it needs a fixed count of turns, up to {_MOST_UNROLLED}"
            )
        if not start or (most is not None and number >= most):
            break
        start, results = _turn(node, body, number, carried)
        carried, items = results[: len(carried)], results[len(carried) :]
        turns.append([relax.op.expand_dims(node.as_tensor(item), 0) for item in items])
    return [*carried, *(relax.op.concat(stack) for stack in zip(*turns, strict=True))]


@converter("Scan")
def _scan(node: Node) -> list[Any]:
    if node.opset < 9:
        raise Error("it has the batch axis of opset 8; upgrade the model with onnx.version_converter")
    states = len(node.inputs) - node.get("num_scan_inputs")
    scanned = range(states, len(node.inputs))

    def listed(attribute: str, index: int) -> int:
        return int(values[index]) if (values := node.get(attribute)) else 0

    axes = {index: node.axis(listed("scan_input_axes", index - states), len(node.shape(index))) for index in scanned}
    length = node.equal([node.shape(index)[axes[index]] for index in scanned], "scans inputs whose lengths differ")

    def item(index: int, number: int) -> Any:
        axis, shape = axes[index], tuple(map(node.openness.solved, node.shape(index)))
        position = length - 1 - number if listed("scan_input_directions", index - states) else number
        shape = (*shape[:axis], *shape[axis + 1 :])
        if length == 0:
            return node.emit(relax.op.zeros(shape, node.dtype(index)))
        return node.compute(shape, lambda at, x: x(*at[:axis], position, *at[axis:]), node.tensor(index))

    def turn(number: int, carried: list[relax.Var]) -> tuple[int, list[Any], list[Any]]:
        inputs = [*carried, *(item(index, number) for index in scanned)]
        results = [*map(node.as_tensor, _results(node, node.get("body"), inputs))]
        return 1, results[:states], results[states:]

    def arranged(index: int, stack: relax.Expr) -> relax.Expr:
        axis = node.axis(listed("scan_output_axes", index), len(value_shape(stack)))
        stack = node.emit(relax.op.flip(stack, 0)) if listed("scan_output_directions", index) else stack
        return moved(node, stack, 0, axis)

    results = node.flow.loop(name_of(node.proto), node.tensors()[:states], length, 1, turn)
    return [*results[:states], *itertools.starmap(arranged, enumerate(results[states:]))]
