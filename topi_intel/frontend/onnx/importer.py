"""An ONNX model as a Relax module: its inputs, its outputs, and one refusal for all that is wrong with it."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
from tvm import relax

from ...errors import Error
from ...ir import Shape, shape_of
from ...shapes.sizes import is_open, symbols_of
from ..input_shapes import Declared, InputShapes, resolve_shapes
from ..network import Network, Signature, device_dtype
from . import converters, structure  # noqa: F401  (importing `converters` fills the table)
from .obstacles import inferred_types
from .openness import Openness
from .scope import IF, Scope, cause_of
from .structure import domain_of, needed_nodes
from .table import CONVERTERS


def graph_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that the user feeds. Older exporters list the weights among them."""
    weights = {tensor.name for tensor in graph.initializer} | {
        tensor.values.name for tensor in graph.sparse_initializer
    }
    return [value for value in graph.input if value.name not in weights]


def _inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.graph.output:
        raise Error("the model has no outputs; export it again")
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise Error(f"cannot inline the model's functions ({cause_of(error)}); export it without them") from error


def _unknown_operators(model: onnx.ModelProto) -> Error | None:
    if not (unknown := structure.unknown_operators(needed_nodes(model.graph), {IF, *CONVERTERS})):
        return None
    return Error(
        f"the model has operators that are not supported: {', '.join(sorted(unknown))}. "
        "Export it with standard operators in their place, or cut it before them with onnx.utils.extract_model"
    )


def check_operators(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with its own functions inlined, if every operator in it is known."""
    model = _inlined(model)
    if error := _unknown_operators(model):
        raise error
    return model


def import_model(model: onnx.ModelProto, input_shapes: InputShapes | None, origin: Path | None) -> Network:
    """`origin` is the model's file, beside which its external data is."""
    model = _inlined(model)
    fed = graph_inputs(model.graph)
    if len({value.name for value in fed}) < len(fed):
        raise Error("two inputs of the model have the same name; export it again")
    resolve = functools.cache(lambda: resolve_shapes({v.name: declared_shape(v) for v in fed}, input_shapes))
    openness = Openness()
    while openness.wants_import():
        network = _import(model, resolve, origin, openness)
    return network


def _import(
    model: onnx.ModelProto, resolve: Callable[[], dict[str, Shape]], origin: Path | None, openness: Openness
) -> Network:
    fed, shapes = graph_inputs(model.graph), dict[str, Shape]()
    types = functools.cache(lambda: inferred_types(model, {n: x for n, x in shapes.items() if not is_open(*x)}))
    scope = Scope(relax.BlockBuilder(), _opsets(model), origin, types, openness)
    if error := _unknown_operators(model):
        scope.obstacles.add(error)
    try:
        inputs = tuple(Signature(value.name, _declared_dtype(value) or "float32") for value in fed)
        shapes.update({name: tuple(map(openness.solved, shape)) for name, shape in resolve().items()})
        openness.dimensions = symbols_of(*(size for shape in shapes.values() for size in shape))
        parameters = [_parameter(scope, index, each, shapes[each.name]) for index, each in enumerate(inputs)]
    except Error as error:
        scope.obstacles.add(error)
        scope.block(value.name for value in fed)
        inputs, parameters = (), []

    # The builder's `with` blocks are not used: on an error they raise another one, and stay the current builder.
    scope.builder.begin_scope(parameters)
    scope.builder._begin_dataflow_block()
    try:
        scope.convert(model.graph)
        if scope.obstacles:
            raise scope.obstacles.refusal()
        outputs, results = zip(*(_output(scope, value) for value in model.graph.output), strict=True)
        fills = [scope.counts.fills[each.name] for each in outputs if each.counted is not None]
        results += tuple(scope.counts.counts[fill.number].value for fill in fills)
        returned = scope.builder.emit_output(results[0] if len(results) == 1 else relax.Tuple(results))
    finally:
        block = scope.builder._end_block()
    body = scope.builder.normalize(relax.SeqExpr([block], returned))
    scope.builder.end_scope()
    scope.builder.add_func(relax.Function(parameters, body).with_attr("global_symbol", "main"), "main")
    return Network(scope.builder.get(), inputs, outputs, openness.needs)


def _parameter(scope: Scope, index: int, signature: Signature, shape: Shape) -> relax.Var:
    dtype = device_dtype(signature.dtype, f"the input {signature.name!r}")
    parameter = relax.Var(f"input{index}", relax.TensorType(shape, dtype))
    scope.values[signature.name] = np.empty(shape, dtype) if 0 in shape and not is_open(*shape) else parameter
    return parameter


def _output(scope: Scope, value: onnx.ValueInfoProto) -> tuple[Signature, relax.Expr]:
    result, fill = scope.expression(value.name), scope.counts.fills.get(value.name)
    if shape_of(result.ty) is None:
        raise Error(f"the output {value.name!r} is not a tensor; make the model return tensors")
    signature = Signature(value.name, _declared_dtype(value) or str(result.ty.dtype), fill.axis if fill else None)
    dtype = device_dtype(signature.dtype, f"the output {value.name!r}")
    return signature, result if dtype == str(result.ty.dtype) else relax.op.astype(result, dtype)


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
