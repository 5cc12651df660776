"""An ONNX model as a Relax module: its inputs, its outputs, and one refusal for all that is wrong with it."""

import contextlib
import dataclasses
import functools
import gc
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import tvm
from tvm import relax

from ...errors import Error
from ...ir import STATE, Shape, shape_of, static_shape
from ...shapes.sizes import is_open
from ...support.text import declared_text, fits
from ..input_shapes import Declared, Dimensions, InputShapes, resolve_shapes
from ..network import Network, Signature, device_dtype
from . import converters, structure  # noqa: F401  (importing `converters` fills the table)
from .flow import Flow
from .obstacles import inferred_types
from .openness import ImportAgain, Openness
from .scope import Scope
from .state import IN_PLACE, Cache, axis_first, cache_writers, check_replaces, checked_state
from .structure import domain_of, needed_nodes, subgraphs
from .table import CONVERTERS

# Each fallback is one more compile. A small model gets one for whatever it assumes; a large one, for likely cases.
_SMALL_MODEL_NODES = 64
_MOST_FALLBACKS = {"small": 7, "large": 3}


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
        raise Error(
            f"cannot inline the model's functions ({' '.join(str(error).split())[-300:]}); export it without them"
        ) from error


def _unknown_operators(model: onnx.ModelProto) -> Error | None:
    if not (unknown := structure.unknown_operators(needed_nodes(model.graph), CONVERTERS)):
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


def import_model(
    model: onnx.ModelProto,
    input_shapes: InputShapes | None,
    origin: Path | None,
    dimensions: Dimensions | None = None,
    params: Any = None,
    state: Any = None,
) -> Network:
    """`origin` is the model's file, beside which its external data is."""
    model = _inlined(model)
    if len({value.name for value in graph_inputs(model.graph)}) < len(graph_inputs(model.graph)):
        raise Error("two inputs of the model have the same name; export it again")
    fixed = _fixed_inputs(model.graph, {} if params is None else params)
    declared = {value.name: declared_shape(value) for value in graph_inputs(model.graph)}
    shapes = {name: fixed[name].shape for name in declared if name in fixed}
    state = checked_state(model.graph, [name for name in declared if name not in fixed], {} if state is None else state)
    writers = cache_writers(model.graph, state).items()
    if not input_shapes and any(axis in (0, -len(declared[name] or ())) for name, (_, axis) in writers):
        # A first axis that grows is no batch, which would be taken as 1.
        given = ((name, own) for name, own in declared.items() if own is not None and name not in fixed)
        input_shapes = {name: [size if isinstance(size, int) else None for size in own] for name, own in given}
    resolve = functools.cache(lambda: resolve_shapes(declared, input_shapes, dimensions, shapes))

    def form(denied: frozenset[Hashable]) -> tuple[Network, Openness]:
        openness = Openness(denied)
        for attempt in itertools.takewhile(lambda _: openness.wants_import(), itertools.count()):
            if attempt and size == "large":
                gc.collect()  # An abandoned import holds a copy of the weights, in cycles of references.
            with contextlib.suppress(ImportAgain):
                network = _import(model, resolve, fixed, state, origin, openness)
        return network, openness

    size = "small" if _node_count(model.graph) <= _SMALL_MODEL_NODES else "large"
    denials, forms = [frozenset[Hashable]()], []
    for denied in denials:  # It grows meanwhile.
        try:
            network, openness = form(denied)
        except Error:
            if not denied:
                raise
            continue  # The model is not valid at those sizes, so the first form's refusal of them stands.
        forms += [network] * openness.is_needed
        for wider in (denied | {each} for each, likely in openness.assumed.items() if likely or size == "small"):
            denials += [wider] * (wider not in denials and len(denials) <= _MOST_FALLBACKS[size])
    return dataclasses.replace(forms[0], fallbacks=tuple(forms[1:]))


def _node_count(graph: onnx.GraphProto) -> int:
    return sum((node.op_type != "Constant") + sum(map(_node_count, subgraphs(node))) for node in graph.node)


def _fixed_inputs(graph: onnx.GraphProto, params: Any) -> dict[str, np.ndarray]:
    """The values in `params`, in their inputs' types."""
    if not isinstance(params, Mapping):
        raise Error(f"for an ONNX model, params must map inputs' names to values, not be a {type(params).__name__}")
    inputs, fixed = {value.name: value for value in graph.input}, {}
    for name, given in params.items():
        if name not in inputs:
            known = ", ".join(repr(value.name) for value in graph_inputs(graph)) or "none"
            raise Error(f"params has a value for {name!r}, which is no input of the model; its inputs are {known}")
        try:
            array, declared = np.asarray(given), declared_shape(inputs[name])
            with np.errstate(all="ignore"):
                cast = array.astype(_declared_dtype(inputs[name]) or array.dtype)
            if array.dtype.kind in "OSUc" or (cast.dtype.kind in "biu" and (cast != array).any()):
                raise ValueError(f"it is not exact in {cast.dtype}")
        except (TypeError, ValueError, OverflowError) as error:
            raise Error(f"the value of {name!r} in params is not an array of its input's type ({error})") from None
        if declared is not None and not cast.shape and all(size == 1 for size in declared):
            cast = cast.reshape([1] * len(declared))
        if declared is not None and not fits(cast.shape, declared):  # type: ignore[arg-type]
            raise Error(f"{name!r} in params has shape {cast.shape}, and the model takes {declared_text(declared)}")
        fixed[name] = cast
    return fixed


def _import(
    model: onnx.ModelProto,
    resolve: Callable[[], dict[str, Shape]],
    fixed: Mapping[str, np.ndarray],
    state: Mapping[str, str],
    origin: Path | None,
    openness: Openness,
) -> Network:
    fed, shapes = [value for value in graph_inputs(model.graph) if value.name not in fixed], dict[str, Shape]()
    flow = Flow(relax.BlockBuilder(), openness)
    scope = Scope(flow, _opsets(model), origin, functools.cache(lambda: inferred_types(model, shapes)))
    scope.values.update(fixed)
    if error := _unknown_operators(model):
        scope.obstacles.add(error)
    try:
        inputs = tuple(Signature(value.name, _declared_dtype(value) or "float32") for value in fed)
        shapes.update(zip(resolve(), openness.begin([*resolve().values()]), strict=True))
        writers = {} if openness.is_refuted(IN_PLACE) else cache_writers(model.graph, state)
        parameters = [
            _parameter(scope, index, each, shapes[each.name], writers.get(each.name))
            for index, each in enumerate(inputs)
        ]
    except Error as error:
        openness.begin([])
        scope.obstacles.add(error)
        scope.block(value.name for value in fed)
        inputs, parameters = (), []

    flow.builder.begin_scope(parameters)
    try:
        caches = {name: cache for name in state if isinstance(cache := scope.values.get(name), Cache)}
        for name, cache in caches.items():
            scope.values[name] = flow.builder.emit(cache.view(cache.past))
            flow.caches[scope.values[name]] = cache
        scope.convert(model.graph)
        # An obstacle may be a dimension that a later node has settled.
        if openness.wants_import():
            raise ImportAgain
        if scope.obstacles:
            scope.obstacles.unchecked *= len(inputs) == len(fed)  # With no inputs, it goes without saying.
            raise scope.obstacles.refusal()
        outputs, results = zip(*(_output(scope, value) for value in model.graph.output), strict=True)
        narrow = scope.narrow_floats.in_bfloat16
        if caches and not flow.is_straight:
            openness.refute([IN_PLACE])
        pairs, results = _state(flow, state, caches, [*zip(inputs, parameters, strict=True)], outputs, results)
        if flow.is_straight:
            module = flow.function(parameters, results)
            if pairs:
                module["main"] = module["main"].with_attr(STATE, [list(pair) for pair in pairs])
            return Network(module, inputs, outputs, openness.needs, in_bfloat16=narrow, state=pairs)
        program = flow.program([*zip(inputs, parameters, strict=True)], [*zip(outputs, results, strict=True)])
        return Network(tvm.IRModule(), inputs, outputs, program=program, state=pairs, in_bfloat16=narrow)
    finally:
        flow.builder._end_block()
        flow.builder.end_scope()


def _state(
    flow: Flow,
    state: Mapping[str, str],
    caches: Mapping[str, Cache],
    inputs: Sequence[tuple[Signature, relax.Var]],
    outputs: Sequence[Signature],
    results: Sequence[relax.Expr],
) -> tuple[tuple[tuple[int, int], ...], tuple[relax.Expr, ...]]:
    """The positions of the state's inputs and outputs, and the results with each cache as it is stored."""
    olds, news = [each.name for each, _ in inputs], [each.name for each in outputs]
    pairs, stored = tuple((olds.index(old), news.index(new)) for old, new in state.items()), list(results)
    given = [static_shape(value) for each, value in inputs if each.name not in state]
    for names, (old, new) in zip(state.items(), pairs, strict=True):
        cache = caches.get(names[0])
        past = inputs[old][1] if cache is None else flow.builder.normalize(cache.view(cache.past))
        check_replaces(names, past, results[new], given)
        if cache is not None and cache.present is not None:
            stored[new] = cache.present
        elif cache is not None:
            stored[new] = flow.builder.emit(
                relax.op.permute_dims(results[new], axis_first(range(past.ty.ndim), cache.axis))
            )
    return pairs, tuple(stored)


def _parameter(
    scope: Scope, index: int, signature: Signature, shape: Shape, writer: tuple[onnx.NodeProto, int] | None
) -> relax.Var:
    """With a `writer`, the input is a cache that this node appends to along this axis."""
    dtype = device_dtype(signature.dtype, f"the input {signature.name!r}")
    if writer is not None and -len(shape) <= writer[1] < len(shape) and 0 not in shape:
        parameter = scope.flow.parameter(f"input{index}", axis_first(shape, axis := writer[1] % len(shape)), dtype)
        scope.values[signature.name] = Cache(parameter, axis, writer[0])
        return parameter
    parameter = scope.flow.parameter(f"input{index}", shape, dtype)
    scope.values[signature.name] = np.empty(shape, dtype) if 0 in shape and not is_open(*shape) else parameter
    return parameter


def _output(scope: Scope, value: onnx.ValueInfoProto) -> tuple[Signature, relax.Expr]:
    result = scope.expression(value.name)
    if shape_of(result.ty) is None:
        raise Error(f"the output {value.name!r} is not a tensor; make the model return tensors")
    written = scope.narrow_floats.written.get(value.name, str(result.ty.dtype))
    signature = Signature(value.name, _declared_dtype(value) or written)
    dtype = device_dtype(signature.dtype, f"the output {value.name!r}")
    return signature, result if dtype == str(result.ty.dtype) else scope.builder.emit(relax.op.astype(result, dtype))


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
