"""ONNX to Relax, a node at a time. Shapes are static throughout, so whatever depends on them alone is a constant."""

import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from tvm import ir, relax

from ..errors import Error
from ..ir import check_size, shape_of
from . import onnx_graph, operators  # noqa: F401  (importing `operators` fills the table)
from .folding import fold
from .network import Declared, InputShapes, Network, Signature, device_constant, device_dtype, resolve_shapes
from .onnx_file import read_sparse_tensor, read_tensor
from .onnx_graph import describe, domain_of, needed_nodes, reads
from .table import CONVERTERS, Node, NotConstantError, value_shape

_IF = ("", "If")


def graph_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that the user feeds. Older exporters list the weights among them."""
    weights = {tensor.name for tensor in graph.initializer} | {
        tensor.values.name for tensor in graph.sparse_initializer
    }
    return [value for value in graph.input if value.name not in weights]


def check_operators(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its own functions inlined, if every operator in it is known."""
    if not model.graph.output:
        raise Error("the model has no outputs; export it again")
    if model.functions:
        try:
            model = onnx.inliner.inline_local_functions(model)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise Error(f"cannot inline the model's functions ({_cause(error)}); export it without them") from error
    if unknown := onnx_graph.unknown_operators(needed_nodes(model.graph), {_IF, *CONVERTERS}):
        raise Error(
            f"the model has operators that are not supported: {', '.join(sorted(unknown))}. "
            "Export it with standard operators in their place, or cut it before them with onnx.utils.extract_model"
        )
    return model


def import_model(model: onnx.ModelProto, input_shapes: InputShapes | None, origin: Path | None) -> Network:
    """`origin` is the model's file, beside which its external data is."""
    model = check_operators(model)
    graph, fed = model.graph, graph_inputs(model.graph)
    inputs = tuple(Signature(value.name, _declared_dtype(value) or "float32") for value in fed)
    if len({value.name for value in fed}) < len(fed):
        raise Error("two inputs of the model have the same name; export it again")
    shapes = resolve_shapes({value.name: declared_shape(value) for value in fed}, input_shapes)

    scope = _Scope(relax.BlockBuilder(), _opsets(model), origin)
    parameters = []
    for index, each in enumerate(inputs):
        shape, dtype = shapes[each.name], device_dtype(each.dtype, f"the input {each.name!r}")
        parameters.append(relax.Var(f"input{index}", relax.TensorType(shape, dtype)))
        scope.values[each.name] = np.empty(shape, dtype) if 0 in shape else parameters[-1]

    outputs, results = [], []
    # The builder's `with` blocks are not used: on an error they raise another one, and stay the current builder.
    scope.builder.begin_scope(parameters)
    scope.builder._begin_dataflow_block()
    try:
        scope.convert(graph)
        for value in graph.output:
            result = scope.expression(value.name)
            if shape_of(result.ty) is None:
                raise Error(f"the output {value.name!r} is not a tensor; make the model return tensors")
            outputs.append(Signature(value.name, _declared_dtype(value) or str(result.ty.dtype)))
            dtype = device_dtype(outputs[-1].dtype, f"the output {value.name!r}")
            results.append(result if dtype == str(result.ty.dtype) else relax.op.astype(result, dtype))
        returned = scope.builder.emit_output(results[0] if len(results) == 1 else relax.Tuple(results))
    finally:
        block = scope.builder._end_block()
    body = scope.builder.normalize(relax.SeqExpr([block], returned))
    scope.builder.end_scope()
    scope.builder.add_func(relax.Function(parameters, body).with_attr("global_symbol", "main"), "main")
    return Network(scope.builder.get(), inputs, tuple(outputs))


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    opsets = {domain_of(entry): entry.version for entry in model.opset_import}
    if opsets.get("", 1) > onnx.defs.onnx_opset_version():
        raise Error(
            f"the model has opset {opsets['']}, and the installed onnx package knows up to "
            f"{onnx.defs.onnx_opset_version()}; upgrade that, or export with an older opset"
        )
    return opsets


def _declared_dtype(value: onnx.ValueInfoProto) -> str | None:
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        raise Error(f"the model's input or output {value.name!r} is not a tensor; only tensors can be passed")
    code = value.type.tensor_type.elem_type
    try:
        return str(onnx.helper.tensor_dtype_to_np_dtype(code)) if code else None
    except KeyError:
        raise Error(f"{value.name!r} has the unknown type {code}; upgrade the onnx package") from None


def declared_shape(value: onnx.ValueInfoProto) -> Declared:
    """An input's shape as the file has it."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    sizes = value.type.tensor_type.shape.dim
    return [
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else (size.dim_param if size.dim_param not in ("", "?", "-1", "None") else None)
        for size in sizes
    ]


def _cause(error: Exception) -> str:
    """The first paragraph of a library's message, without the failed check's source text."""
    text = " ".join(str(error).strip().partition("\n\n")[0].split())
    return re.sub(r"^.*?Check failed: .*? ?: ", "", text)[:400].rstrip(".") or type(error).__name__


class _Scope:
    """The values of one graph, and of the graphs around it."""

    def __init__(self, builder: relax.BlockBuilder, opsets: Mapping[str, int], origin: Path | None) -> None:
        self.builder, self.opsets, self.origin = builder, opsets, origin
        self.values: ChainMap[str, Any] = ChainMap()
        self._constants: ChainMap[str, relax.Expr] = ChainMap()
        self._producers: dict[str, onnx.NodeProto] = {}
        self._live: relax.Expr | None = None

    def value(self, name: str) -> Any:
        if name not in self.values:
            raise Error(f"nothing in the model gives a value to {name!r}")
        value = self.values[name]
        if isinstance(value, onnx.TensorProto):
            value = self.values[name] = read_tensor(value, self.origin)
        elif isinstance(value, onnx.SparseTensorProto):
            value = self.values[name] = read_sparse_tensor(value, self.origin)
        return value

    def expression(self, name: str) -> relax.Expr:
        value = self.value(name)
        if not isinstance(value, np.ndarray):
            return value
        if name not in self._constants:
            made = self._constants[name] = device_constant(value, f"the tensor {name!r}")
            if str(made.ty.dtype) == str(value.dtype):
                self.values[name] = np.from_dlpack(made.value)  # One copy of a weight is enough.
        return self._constants[name]

    def convert(self, graph: onnx.GraphProto) -> None:
        self.values.update({tensor.name: tensor for tensor in graph.initializer})
        self.values.update({tensor.values.name: tensor for tensor in graph.sparse_initializer})
        nodes = needed_nodes(graph)
        wanted = {value.name for value in graph.output}.union(*map(reads, nodes))
        for proto in nodes:
            self._producers.update(dict.fromkeys(proto.output, proto))
            try:
                self._convert_node(proto, [name in wanted for name in proto.output])
            except NotConstantError as error:
                if error.inputs:  # Explained already, inside a branch.
                    raise
                sources = self._sources(error.value)
                raise NotConstantError(
                    f"cannot import {describe(proto)}: {error}, but it depends on the values of "
                    f"{', '.join(map(repr, sorted(sources)))}. Make it an initializer of the model",
                    inputs=sources,
                ) from None
            except Error as error:
                raise Error(f"cannot import {describe(proto)}: {error}") from error.__cause__
            except Exception as error:  # TVM reports a malformed node with any type of exception.
                shapes = ", ".join(str(self._shape(name)) for name in proto.input if name)
                raise Error(
                    f"cannot import {describe(proto)}, with inputs of shape {shapes}: {_cause(error)}. "
                    "Check the model, and the shapes given for its inputs"
                ) from error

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
        onnx_graph.check_node(proto, opset)
        inputs = [self.value(name) if name else None for name in proto.input]
        attributes = {attribute.name: self._attribute(attribute) for attribute in proto.attribute}
        node = Node(proto, opset, inputs, attributes, wanted, self.builder, self.expression, self._live)
        results: Any
        if key == _IF:
            results = self._convert_if(node)
        elif not CONVERTERS[key].fold or (results := fold(node)) is None:
            results = CONVERTERS[key].convert(node)
        results = results if isinstance(results, list) else [results]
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
        if shape is None:
            raise Error(
                f"the shape of {what} depends on the data; cut the model before it with onnx.utils.extract_model"
            )
        check_size(shape, what)
        dtype = device_dtype(value.ty.dtype, what)
        if 0 in shape:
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
            results.append(
                relax.op.where(choice, *(device_constant(x) if isinstance(x, np.ndarray) else x for x in sides))
            )
        return results

    def _branch(self, graph: onnx.GraphProto, taken: relax.Expr | None = None) -> list[Any]:
        outer = self.values, self._constants, self._live
        if taken is not None:
            self._live = self.builder.emit(taken if self._live is None else relax.op.logical_and(self._live, taken))
        self.values, self._constants = self.values.new_child(), self._constants.new_child()
        try:
            self.convert(graph)
            return [self.value(value.name) for value in graph.output]
        finally:
            self.values, self._constants, self._live = outer
