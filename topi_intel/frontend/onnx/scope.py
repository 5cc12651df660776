"""Converts a graph's nodes in order. Whatever depends on shapes alone is worked out here."""

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from tvm import ir, relax

from ...errors import Error
from ...ir import check_size, shape_of
from ...shapes.sizes import OpenSizeError, of_atom, symbols_of
from ...shapes.symbolic import relax_shape
from ..input_shapes import Declared
from ..network import device_constant, device_dtype
from . import structure
from .computed import is_few_numbers
from .empty import empty_tensor
from .flow import Flow
from .folding import fold
from .narrow_floats import NarrowFloats
from .obstacles import BlockedError, Obstacles, why_invalid
from .openness import ImportAgain
from .reading import read_sparse_tensor, read_tensor
from .shape_arithmetic import follow
from .structure import describe, domain_of, needed_nodes, reads, subgraphs
from .table import CONVERTERS, Node, NotConstantError, OpenArray, array_of_sizes
from .unify import unified

_BLOCKED = object()


class Scope:
    """The values of one graph, and of the graphs around it."""

    def __init__(
        self,
        flow: Flow,
        opsets: Mapping[str, int],
        origin: Path | None,
        types: Callable[[], Mapping[str, tuple[Declared, str]]],
    ) -> None:
        """`types` is asked for the shapes and types of values, once a node has failed."""
        self.obstacles, self._types = Obstacles(), types
        self.flow, self.builder, self.openness, self.opsets, self.origin = (
            flow,
            flow.builder,
            flow.openness,
            opsets,
            origin,
        )
        self.values: ChainMap[str, Any] = ChainMap()
        self._constants: ChainMap[str, relax.Expr] = ChainMap()
        self.narrow_floats = NarrowFloats()
        self._producers: dict[str, onnx.NodeProto] = {}
        self._entered: list[onnx.NodeProto] = []
        self._made_up: set[int] = set()
        """The open sizes of stand-ins. A node that cannot take one may well take the true size."""

    def value(self, name: str) -> Any:
        if name not in self.values:
            raise Error(f"nothing in the model gives a value to {name!r}")
        value = self.values[name]
        if value is _BLOCKED:
            raise BlockedError
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            read = read_tensor if isinstance(value, onnx.TensorProto) else read_sparse_tensor
            value = self._home(name)[name] = read(value, self.origin)
        elif isinstance(value, OpenArray | relax.Expr) and self.openness.narrowed:
            value = self.values[name] = self._narrowed(value)
        wide = self.narrow_floats.widened(name, value, self.builder)
        if isinstance(wide, np.ndarray):
            self._home(name)[name] = wide
        return wide

    def _home(self, name: str) -> Any:
        """The values of the graph that a name belongs to. Branches share what is kept there."""
        return next(each for each in self.values.maps if name in each)

    def _narrowed(self, value: Any) -> Any:
        """A value from outside a branch, in the sizes that it must have for a run to take the branch."""
        if isinstance(value, OpenArray):
            return array_of_sizes([*map(self.openness.solved, value.elements)], value.shape, value.dtype)
        shape = tuple(map(self.openness.solved, shape_of(value) or ()))
        return value if shape == (shape_of(value) or ()) else self.builder.emit(relax.op.reshape(value, shape))

    def expression(self, name: str) -> relax.Expr:
        value = self.value(name)
        if isinstance(value, OpenArray):
            return value.as_tensor(self.builder)
        if not isinstance(value, np.ndarray):
            return value
        depth = next(index for index, each in enumerate(self.values.maps) if name in each)
        if name not in self._constants.maps[depth]:
            made = self._constants.maps[depth][name] = device_constant(value, f"the tensor {name!r}")
            if str(made.ty.dtype) == str(value.dtype):
                self._home(name)[name] = np.from_dlpack(made.value)  # One copy of a weight is enough.
        return self._constants.maps[depth][name]

    def convert(self, graph: onnx.GraphProto) -> None:
        """A node that cannot be converted goes into `obstacles`, and the rest are still tried."""
        weights: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        weights |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        self.values.update(weights | dict(self.values.maps[0]))
        nodes = needed_nodes(graph)
        wanted = {value.name for value in graph.output}.union(*map(reads, nodes))
        for proto in nodes:
            self._producers.update(dict.fromkeys(proto.output, proto))
            try:
                self._convert_node(proto, [name in wanted for name in proto.output])
            except ImportAgain:
                raise
            except Exception as error:  # TVM reports a malformed node with any type of exception.
                if (explained := self._explained(proto, error)) is not None:
                    explained.__cause__ = error.__cause__ if isinstance(error, Error) else error
                    self.obstacles.add(explained, proto)
                elif isinstance(error, BlockedError) and (domain_of(proto), proto.op_type) in CONVERTERS:
                    self._check_behind(proto)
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
            if not sources:
                return Error(f"{start}: {error}, but a run computes it. {self._advice(proto)}")
            return NotConstantError(
                f"{start}: {error}, but it depends on the values of {', '.join(map(repr, sorted(sources)))}. "
                "Give those in params, or make them initializers of the model",
                inputs=sources,
            )
        if not self._made_up.isdisjoint(self._open_sizes(proto)):
            return (
                None if isinstance(error, OpenSizeError) or not isinstance(error, Error) else Error(f"{start}: {error}")
            )
        if isinstance(error, OpenSizeError):
            return Error(f"{start} with open dimensions: {error}. {self._advice(proto)}")
        if isinstance(error, Error):
            return Error(f"{start}: {error}")
        # TVM's messages speak of its own classes and source files, so onnx is asked for the cause instead.
        types = {name: (self._shape(name), self._dtype(name)) for name in proto.input if self._shape(name) is not None}
        cause = why_invalid(proto, self.opsets.get(domain_of(proto), 1), types)
        start += f", with inputs of shape {', '.join(str(self._shape(name)) for name in proto.input if name)}"
        if cause is None and self._open_sizes(proto):
            return Error(f"{start}: it needs fixed sizes. {self._advice(proto)}")
        cause = cause or "this form of it is not valid, or not supported"
        return Error(f"{start}: {cause}. Check the model, and the shapes given for its inputs")

    def _open_sizes(self, proto: onnx.NodeProto) -> list[int]:
        """The open dimensions in a node's inputs."""
        given = [(*(self._shape(name) or ()), *getattr(self.values.get(name), "elements", ())) for name in proto.input]
        return [of_atom(each) for each in symbols_of(*(size for own in given for size in own))]

    def _advice(self, proto: onnx.NodeProto) -> str:
        """How to do away with a node's open sizes."""
        own = symbols_of(*self._open_sizes(proto)) or self.openness.inputs
        if own and all(each in self.openness.inputs for each in own):
            return (
                f"Fix {', '.join(repr(each.name) for each in own)} with dimensions, --dimension NAME=N or input_shapes"
            )
        return "Its sizes depend on the data, so cut the model before it with onnx.utils.extract_model"

    def _check_behind(self, proto: onnx.NodeProto) -> None:
        """A node that an obstacle has left without an input. The nodes of its graphs may not need that input."""
        self.obstacles.unchecked += 1
        for graph in () if proto in self._entered else subgraphs(proto):
            with self.openness.inside(self.openness.key(graph.name)), self._inner():
                self.values.update({value.name: self._stand_in(value.name) for value in graph.input})
                self.convert(graph)

    def _stand_in(self, name: str) -> Any:
        """For the result of a node that failed."""
        declared, dtype = self._types().get(name, (None, ""))
        if declared is None:
            return _BLOCKED
        inputs = {each.name: of_atom(each) for each in self.openness.inputs}

        def made_up(label: str) -> int:
            self._made_up.add(size := self.flow.once(("stand-in", label), lambda: self.openness.symbol(label)))
            return size

        shape = [
            size if isinstance(size, int) else inputs.get(size or "") or made_up(size or f"{name}[{axis}]")
            for axis, size in enumerate(declared)
        ]
        return self.builder.emit(relax.op.zeros(relax_shape(shape), device_dtype(dtype, name)))

    def block(self, names: Iterable[str]) -> None:
        """Mark inputs that an obstacle has left without a shape."""
        self.values.update(dict.fromkeys(names, _BLOCKED))

    def _shape(self, name: str) -> Any:
        value = self.values.get(name)
        return shape_of(value.ty) if isinstance(value, relax.Expr) else getattr(value, "shape", None)

    def _dtype(self, name: str) -> str:
        value = self.values[name]
        return str(value.ty.dtype if isinstance(value, relax.Expr) else value.dtype)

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
        if key not in CONVERTERS:  # The importer lists these together.
            raise BlockedError
        structure.check_node(proto, opset)
        if form := CONVERTERS[key].form:
            form.check(proto)
        inputs = [self.value(name) if name else None for name in proto.input]
        attributes = {attribute.name: self._attribute(attribute) for attribute in proto.attribute}
        if proto.op_type == "CastLike" and (like := self.narrow_floats.written.get(proto.input[1])):
            proto = onnx.NodeProto(op_type="Cast", input=proto.input[:1], output=proto.output, name=proto.name)
            key, inputs, attributes["to"] = (
                ("", "Cast"),
                inputs[:1],
                onnx.helper.np_dtype_to_tensor_dtype(np.dtype(like)),
            )
            proto.attribute.extend(onnx.helper.make_attribute(*each) for each in attributes.items())

        def subgraph(graph: onnx.GraphProto, given: Sequence[Any]) -> list[Any]:
            self._entered.append(proto)
            with self._inner():
                self.values.update(zip((value.name for value in graph.input), given, strict=True))
                self.convert(graph)
                return [self.value(value.name) for value in graph.output]

        node = Node(proto, opset, inputs, attributes, wanted, self.flow, self.expression, subgraph)
        results: Any = follow(node) or (fold(node) if CONVERTERS[key].fold else None)
        if results is None:
            results = CONVERTERS[key].convert(unified(node))
        results = results if isinstance(results, list) else [results]
        for index, name in enumerate(proto.output):
            if wanted[index]:
                if index >= len(results) or results[index] is None:
                    raise Error(f"its output {index} is not supported; export the model for inference")
                self.values[name] = self._settle(results[index], f"its result {name!r}")
        self.narrow_floats.note(proto, inputs, self.values)
        if len(proto.output) == 1 and is_few_numbers(result := self.values.get(proto.output[0])):
            if not any(result is each for each in inputs):
                self.flow.origins.setdefault(result, node)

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
        if shape is None:
            raise OpenSizeError(f"the shape of {what} cannot be worked out")
        check_size(shape, what)
        dtype = device_dtype(value.ty.dtype, what)
        value = empty_tensor(shape, dtype) if 0 in shape else value
        return value if isinstance(value, relax.Var | np.ndarray) else self.builder.emit(value)

    @contextlib.contextmanager
    def _inner(self) -> Iterator[None]:
        outer = self.values, self._constants
        self.values, self._constants = self.values.new_child(), self._constants.new_child()
        try:
            yield
        finally:
            self.values, self._constants = outer
