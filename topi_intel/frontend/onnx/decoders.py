"""A language model as a `Decoder` runs it: on one sequence, with its cache as state, for the last position's logits."""

from __future__ import annotations

import itertools

import numpy as np
import onnx

from ...errors import Error
from ...support.model_folders import DecoderPorts
from .structure import reads

_PRODUCTS = {"MatMul", "MatMulNBits"}
_ROW_BY_ROW = _PRODUCTS | {"Add", "Cast", "Div", "Identity", "Mul", "Tanh"}


def cache_names(graph: onnx.GraphProto, ports: DecoderPorts) -> dict[str, str]:
    """Each input of the cache, with the output that replaces it."""
    patterns = (ports.past_key_names, ports.present_key_names), (ports.past_value_names, ports.present_value_names)
    inputs, found = {value.name for value in graph.input}, dict[str, str]()
    for layer, pair in itertools.product(range(len(inputs)), patterns):
        past, present = (pattern.replace("%d", str(layer)) for pattern in pair)
        found |= {past: present} if past in inputs else {}
    if not found or ports.input_ids not in inputs:
        raise Error(
            f"a decoder needs the inputs {ports.input_ids!r} and {ports.past_key_names.replace('%d', '0')!r}; "
            "export the model with its cache, as by Optimum's task text-generation-with-past"
        )
    return found


def one_sequence(graph: onnx.GraphProto, ports: DecoderPorts) -> dict[str, int]:
    """The `dimensions` that fix the batch."""
    batch = next(value for value in graph.input if value.name == ports.input_ids).type.tensor_type.shape.dim[:1]
    return {size.dim_param: 1 for size in batch if size.dim_param}


def keep_last_position(graph: onnx.GraphProto, logits: str) -> None:
    """Drop all other positions, ahead of the output layer if the graph ends in one."""
    output = next((value for value in graph.output if value.name == logits), None)
    producers = {name: node for node in graph.node for name in node.output}
    if output is None or logits not in producers:
        raise Error(f"the model has no output {logits!r}; export it with its language-modelling head")
    varying = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        varying.update(() if varying.isdisjoint(reads(node)) else node.output)

    # The nodes from the output layer on are repeated on the last position. The old ones are then dead, or have readers.
    tail, name = list[onnx.NodeProto](), logits
    while not (tail and tail[0].op_type in _PRODUCTS):
        node = producers.get(name)
        data = [] if node is None else [each for each in node.input if each in varying]
        if node is None or node in tail or node.op_type not in _ROW_BY_ROW or data != node.input[:1]:
            tail, name = [], logits
            break
        tail, name = [node, *tail], node.input[0]
    taken = {*producers, *(value.name for value in (*graph.input, *graph.initializer))}
    fresh = (each for n in itertools.count() if (each := f"last_position_{n}") not in taken)
    index, last, whole = next(fresh), next(fresh), next(fresh)
    for names in (each for node in graph.node for each in (node.input, node.output)):
        names[:] = [whole if each == logits else each for each in names]
    graph.initializer.append(onnx.numpy_helper.from_array(np.array([-1]), index))
    graph.node.append(onnx.helper.make_node("Gather", [name if tail else whole, index], [last], axis=-2))
    for node in tail:
        graph.node.append(node)
        graph.node[-1].input[0], graph.node[-1].output[0] = last, (last := next(fresh))
    graph.node[-1].output[0] = logits
    output.type.tensor_type.ClearField("shape")
    graph.output.sort(key=lambda value: value.name != logits)
