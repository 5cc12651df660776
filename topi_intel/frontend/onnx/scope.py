"""Converts a graph's nodes in order. Whatever depends on shapes alone is worked out here."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from tvm import ir, relax

from ...errors import Error
from ...ir import Shape, check_size, shape_of
from ...shapes.sizes import OpenSizeError, is_open
from ..network import device_constant, device_dtype
from . import structure as onnx_graph
from .counting import Counts
from .folding import fold
from .obstacles import BlockedError, Obstacles
from .openness import Openness
from .reading import read_sparse_tensor, read_tensor
from .shape_arithmetic import follow
from .structure import describe, domain_of, needed_nodes, reads
from .table import CONVERTERS, Node, NotConstantError, OpenArray, value_shape
from .unify import agreed

IF = ("", "If")
_BLOCKED = object()
FIX_SIZES = "Give the inputs' sizes in input_shapes, or with --input-shape"


def cause_of(error: Exception) -> str:
    """The first paragraph of a library's message, without the failed check's source text."""
    text = " ".join(str(error).strip().partition("\n\n")[0].split())
    return re.sub(r"^.*?Check failed: .*? ?: ", "", text)[:400].rstrip(".") or type(error).__name__


class Scope:
    """The values of one graph, and of the graphs around it."""

    def __init__(
        self,
        builder: relax.BlockBuilder,
        opsets: Mapping[str, int],
        origin: Path | None,
        types: Callable[[], Mapping[str, tuple[Shape, str]]],
        openness: Openness,
    ) -> None:
        """`types` is asked for the shapes and types of values, once a node has failed."""
        self.obstacles, self.counts, self._types = Obstacles(), Counts(), types
        self.builder, self.opsets, self.origin, self.openness = builder, opsets, origin, openness
        self.values: ChainMap[str, Any] = ChainMap()
        self._constants: ChainMap[str, relax.Expr] = ChainMap()
        self._producers: dict[str, onnx.NodeProto] = {}
        self._live: relax.Expr | None = None

    def value(self, name: str) -> Any:
        if name not in self.values:
            raise Error(f"nothing in the model gives a value to {name!r}")
        value = self.values[name]
        if value is _BLOCKED:
            raise BlockedError
        if isinstance(value, onnx.TensorProto):
            value = self.values[name] = read_tensor(value, self.origin)
        elif isinstance(value, onnx.SparseTensorProto):
            value = self.values[name] = read_sparse_tensor(value, self.origin)
        return value

    def expression(self, name: str) -> relax.Expr:
        value = self.value(name)
        if isinstance(value, OpenArray):
            return value.as_tensor(self.builder)
        if not isinstance(value, np.ndarray):
            return value
        if name not in self._constants:
            made = self._constants[name] = device_constant(value, f"the tensor {name!r}")
            if str(made.ty.dtype) == str(value.dtype):
                self.values[name] = np.from_dlpack(made.value)  # One copy of a weight is enough.
        return self._constants[name]

    def convert(self, graph: onnx.GraphProto) -> None:
        """A node that cannot be converted goes into `obstacles`, and the rest are still tried."""
        self.values.update({tensor.name: tensor for tensor in graph.initializer})
        self.values.update({tensor.values.name: tensor for tensor in graph.sparse_initializer})
        nodes = needed_nodes(graph)
        wanted = {value.name for value in graph.output}.union(*map(reads, nodes))
        for proto in nodes:
            self._producers.update(dict.fromkeys(proto.output, proto))
            try:
                self._convert_node(proto, [name in wanted for name in proto.output])
            except Exception as error:  # TVM reports a malformed node with any type of exception.
                if (explained := self._explained(proto, error)) is not None:
                    explained.__cause__ = error.__cause__ if isinstance(error, Error) else error
                    self.obstacles.add(explained, proto)
                self.values.update({name: self._stand_in(name) for name in proto.output if name})

    def _explained(self, proto: onnx.NodeProto, error: Exception) -> Error | None:
        """None for what only follows from an earlier obstacle."""
        start = f"cannot import {describe(proto)}"
        if isinstance(error, BlockedError):
            return None
        if isinstance(error, NotConstantError):
            sources = self._sources(error.value)
            if not sources and self.obstacles:
                return None
            return NotConstantError(
                f"{start}: {error}, but it depends on the values of "
                f"{', '.join(map(repr, sorted(sources)))}. Make it an initializer of the model",
                inputs=sources,
            )
        if isinstance(error, OpenSizeError):
            return Error(f"{start} with open dimensions: {error}. {FIX_SIZES}")
        if isinstance(error, Error):
            return Error(f"{start}: {error}")
        shapes = ", ".join(str(self._shape(name)) for name in proto.input if name)
        return Error(
            f"{start}, with inputs of shape {shapes}: {cause_of(error)}. "
            + (FIX_SIZES if self.openness.dimensions else "Check the model, and the shapes given for its inputs")
        )

    def _stand_in(self, name: str) -> Any:
        """For the result of a node that failed."""
        shape, dtype = self._types().get(name, (None, ""))
        return _BLOCKED if shape is None else self.builder.emit(relax.op.zeros(shape, device_dtype(dtype, name)))

    def block(self, names: Iterable[str]) -> None:
        """Mark inputs that an obstacle has left without a shape."""
        self.values.update(dict.fromkeys(names, _BLOCKED))

    def _shape(self, name: str) -> object:
        value = self.values.get(name)
        return shape_of(value.ty) if isinstance(value, relax.Expr) else getattr(value, "shape", "?")

    def _sources(self, name: str) -> frozenset[str]:
        seen, pending = set(), [name]
        while pending:
            name = pending.pop()
            if name not in seen and isinstance(self.values.get(name), relax.Expr):
                seen.add(name)
                pending += reads(self._producers[name]) if name in self._producers else ()
        return frozenset(seen - set(self._producers))

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return read_tensor(value, self.origin)
        if isinstance(value, onnx.SparseTensorProto):
            return read_sparse_tensor(value, self.origin)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _convert_node(self, proto: onnx.NodeProto, wanted: list[bool]) -> None:
        key, opset = (domain_of(proto), proto.op_type), self.opsets.get(domain_of(proto), 1)
        if key != IF and key not in CONVERTERS:  # The importer lists these together.
            raise BlockedError
        onnx_graph.check_node(proto, opset)
        if key != IF and (form := CONVERTERS[key].form):
            form.check(proto)
        inputs = [self.value(name) if name else None for name in proto.input]
        attributes = {attribute.name: self._attribute(attribute) for attribute in proto.attribute}
        node = Node(proto, opset, inputs, attributes, wanted, self.builder, self.expression, self.openness, self._live)

        def convert(node: Node) -> list[Any]:
            results: Any
            if key == IF:
                results = self._convert_if(node)
            elif (results := follow(node) or (fold(node) if CONVERTERS[key].fold else None)) is None:
                results = CONVERTERS[key].convert(agreed(node))
            return results if isinstance(results, list) else [results]

        results = self.counts.convert(node, convert)
        for index, name in enumerate(proto.output):
            if wanted[index]:
                if index >= len(results) or results[index] is None:
                    raise Error(f"its output {index} is not supported; export the model for inference")
                self.values[name] = self._settle(results[index], f"its result {name!r}")

    def _settle(self, value: Any, what: str) -> Any:
        """A converter's result as an array, a checked variable, or a sequence of them."""
        if isinstance(value, np.ndarray | np.generic):
            return np.asarray(value)
        if not isinstance(value, relax.Expr):  # One of TVM's converters has its own mark for an absent optional.
            return value
        if isinstance(value, ir.GenericConst):
            return value.value.numpy()
        value = self.builder.normalize(value)
        if isinstance(value.ty, relax.TupleType):
            return value
        shape = shape_of(value.ty)
        if shape is None and self.openness.dimensions:
            raise OpenSizeError(f"the shape of {what} cannot be worked out")
        if shape is None:
            raise Error(
                f"the shape of {what} depends on the data; cut the model before it with onnx.utils.extract_model"
            )
        check_size(shape, what)
        dtype = device_dtype(value.ty.dtype, what)
        if 0 in shape and not is_open(*shape):
            return np.empty(shape, dtype)
        return value if isinstance(value, relax.Var) else self.builder.emit(value)

    def _convert_if(self, node: Node) -> list[Any]:
        condition = node.known(0)
        if condition is not None:
            return self._branch(node.get("then_branch" if condition.item() else "else_branch"))
        # A plan has no branches: compute both sides and choose.
        choice = node.emit(relax.op.reshape(node.tensor(0), ()))
        results = []
        taken = self._branch(node.get("then_branch"), choice)
        for sides in zip(taken, self._branch(node.get("else_branch"), relax.op.logical_not(choice)), strict=True):
            if value_shape(sides[0]) != value_shape(sides[1]):
                node.constant(0)
            results.append(relax.op.where(choice, *map(node.as_tensor, sides)))
        return results

    def _branch(self, graph: onnx.GraphProto, taken: relax.Expr | None = None) -> list[Any]:
        outer = self.values, self._constants, self._live
        if taken is not None:
            self._live = self.builder.emit(taken if self._live is None else relax.op.logical_and(self._live, taken))
        self.values, self._constants = self.values.new_child(), self._constants.new_child()
        try:
            self.convert(graph)
            if any(value.name in self.counts.fills for value in graph.output):
                raise Error("the size of a branch's result depends on the data")
            return [self.value(value.name) for value in graph.output]
        finally:
            self.values, self._constants, self._live = outer
