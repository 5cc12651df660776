"""The structure of an ONNX graph: which nodes count, in what order, and whether they are well formed."""

import functools
import heapq
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import onnx

from ...errors import Error

# The newest opset that the converters were written against. What later ones add to an operator is refused.
KNOWN_OPSET = 29
MICROSOFT = "com.microsoft"


def domain_of(item: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if item.domain == "ai.onnx" else item.domain


def name_of(node: onnx.NodeProto) -> str:
    return node.name or next(iter(node.output), "")


def describe(node: onnx.NodeProto) -> str:
    return f"the {node.op_type} node {name_of(node)!r}"


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH)


def reads(node: onnx.NodeProto) -> set[str]:
    """The names that a node reads, itself or from inside its branches."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = {name for inner in graph.node for name in inner.output}
        own.update(value.name for value in (*graph.input, *graph.initializer))
        names |= {value.name for value in graph.output}.union(*map(reads, graph.node)) - own
    return names - {""}


def needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, each after its inputs, and otherwise in the file's order."""
    nodes = list(graph.node)
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers:
                raise Error(f"two nodes of the model write {name!r}; export it again")
            producers[name] = index
    waits: dict[int, set[int]] = {}
    readers = defaultdict(list)
    pending = [producers[value.name] for value in graph.output if value.name in producers]
    while pending:
        if (index := pending.pop()) not in waits:
            waits[index] = {producers[name] for name in reads(nodes[index]) if name in producers}
            pending += waits[index]
            for source in waits[index]:
                readers[source].append(index)
    ready, ordered = sorted(index for index, sources in waits.items() if not sources), []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for reader in readers[index]:
            waits[reader].remove(index)
            if not waits[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(waits):
        stuck = nodes[min(index for index, sources in waits.items() if sources)]
        raise Error(f"the model's graph has a cycle, at or before {describe(stuck)}; export it again")
    return ordered


def unknown_operators(nodes: Sequence[onnx.NodeProto], known: Container[tuple[str, str]]) -> set[str]:
    unknown = set()
    for node in nodes:
        if (domain_of(node), node.op_type) not in known:
            unknown.add(f"{node.domain or 'ai.onnx'}::{node.op_type}")
        for graph in subgraphs(node):
            unknown |= unknown_operators(needed_nodes(graph), known)
    return unknown


class Form(NamedTuple):
    """What a converter understands of an operator that onnx has no schema for."""

    inputs: int
    attributes: str = ""

    def check(self, node: onnx.NodeProto) -> None:
        if extra := [index for index, name in enumerate(node.input) if name and index >= self.inputs]:
            raise Error(f"its input {extra[0]} is not supported")
        for each in node.attribute:
            value = onnx.helper.get_attribute_value(each)
            if value and each.name not in self.attributes.split() and not each.name.startswith("_"):
                raise Error(f"{each.name}={value!r} is not supported")


@functools.cache
def schema_of(op_type: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def check_node(node: onnx.NodeProto, opset: int) -> None:
    """An attribute or an input that a converter did not expect would be ignored, and the result silently wrong."""
    schema = schema_of(node.op_type, min(opset, KNOWN_OPSET), domain_of(node))
    if schema is None:
        return
    allowed, given = schema.attributes, {attribute.name for attribute in node.attribute}
    if extra := sorted(name for name in given - set(allowed) if not name.startswith("_")):
        raise Error(f"its attribute {extra[0]!r} is unknown in opset {min(opset, KNOWN_OPSET)}")
    if missing := sorted(name for name, attribute in allowed.items() if attribute.required and name not in given):
        raise Error(f"its attribute {missing[0]!r} is missing")
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise Error(f"opset {opset} does not let it have {len(node.input)} inputs")
    if {"broadcast", "axis"} <= given:
        raise Error("it broadcasts as before opset 7; upgrade the model with onnx.version_converter")
