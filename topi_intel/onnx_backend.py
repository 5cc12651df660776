"""ONNX's standard backend interface, `onnx.backend.base`, on top of `topi_intel.compile`."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.base import BackendRep, namedtupledict

from . import api
from .errors import Error
from .frontend.onnx.importer import check_operators, graph_inputs
from .frontend.onnx.table import NotConstantError
from .runtime import Model

__all__ = ["PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

# Each compiled model holds its own weights on the device, so only the latest few are kept.
_KEPT_MODELS = 8
_OPTIONS = {"opencl_device": "device", "precision": "precision", "target": "target", "tuning_log": "tuning_log"}

Inputs = Mapping[str, Any] | Sequence[Any] | np.ndarray


class PreparedModel(BackendRep):
    """A model that compiles when it is run: once for each set of input shapes, and of inputs that decide a shape."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model = onnx.ModelProto()
        self._model.CopyFrom(check_operators(model))
        self._options = options
        self._names = [value.name for value in graph_inputs(model.graph)]
        self._outputs = namedtupledict("Outputs", [value.name for value in model.graph.output])
        self._bound: frozenset[str] = frozenset()
        self._compiled: OrderedDict[Hashable, Model] = OrderedDict()
        self._lock = threading.Lock()

    def run(self, inputs: Inputs, **kwargs: Any) -> tuple[np.ndarray, ...]:
        """The outputs, by position or by name. `inputs` are by name, or in the graph's order."""
        arrays = _by_name(inputs, self._names)
        with self._lock:
            model = self._model_for(arrays)
            fed = {name: array for name, array in arrays.items() if name not in self._bound}
        return self._outputs(*model.run(fed))

    def _model_for(self, arrays: Mapping[str, np.ndarray]) -> Model:
        while True:
            key = tuple(
                (array.shape, (array.dtype, array.tobytes()) if name in self._bound else None)
                for name, array in arrays.items()
            )
            try:
                model = self._compiled.pop(key) if key in self._compiled else self._compile(arrays)
            except NotConstantError as error:
                if error.inputs <= self._bound:
                    raise
                self._bound |= error.inputs
                continue
            self._compiled[key] = model
            if len(self._compiled) > _KEPT_MODELS:
                self._compiled.popitem(last=False)
            return model

    def _compile(self, arrays: Mapping[str, np.ndarray]) -> Model:
        graph = self._model.graph
        own = len(graph.initializer)
        try:
            for value in graph_inputs(graph):
                if value.name in self._bound:
                    array, code = arrays[value.name], value.type.tensor_type.elem_type
                    dtype = helper.tensor_dtype_to_np_dtype(code) if code else array.dtype
                    if array.size and not np.can_cast(array.dtype, dtype, "same_kind"):
                        raise Error(f"the input {value.name!r} must be {dtype}, not {array.dtype}")
                    graph.initializer.append(numpy_helper.from_array(array.astype(dtype), value.name))
            shapes = {name: array.shape for name, array in arrays.items() if name not in self._bound}
            return api.compile(self._model, input_shapes=shapes, **self._options)
        finally:
            del graph.initializer[own:]


def _by_name(inputs: Inputs, names: Sequence[str]) -> dict[str, np.ndarray]:
    if not isinstance(inputs, Mapping):
        values = [inputs] if isinstance(inputs, np.ndarray | np.generic) else list(inputs)
        if len(values) != len(names):
            raise Error(f"the model takes {len(names)} inputs, {list(names)}, and was given {len(values)}")
        inputs = dict(zip(names, values, strict=True))
    if set(inputs) != set(names):
        raise Error(f"the model takes the inputs {list(names)}, and was given {list(inputs)}")
    try:
        return {name: np.asarray(inputs[name]) for name in names}
    except ValueError as error:
        raise Error(f"an input is not a tensor ({error}); only tensors can be passed") from error


def supports_device(device: str) -> bool:
    """ONNX names only CPU and CUDA. Arrays are passed in the host's memory, whichever OpenCL device computes."""
    return device.partition(":")[0] == "CPU"


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether every operator of the model is supported."""
    try:
        check_operators(model)
    except Error:
        return False
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
    """The keywords are `topi_intel.compile`'s `target`, `precision` and `tuning_log`, and `opencl_device`."""
    if not isinstance(model, onnx.ModelProto):
        raise Error(f"the backend takes an onnx.ModelProto, not a {type(model).__name__}; read it with onnx.load")
    if not supports_device(device):
        raise Error(f"the ONNX device {device!r} is not supported; pass 'CPU', and choose a GPU with opencl_device")
    if unknown := sorted(set(kwargs) - set(_OPTIONS)):
        raise Error(f"there is no option {unknown[0]!r}; the options are {', '.join(_OPTIONS)}")
    return PreparedModel(model, {_OPTIONS[name]: value for name, value in kwargs.items()})


def run_model(model: onnx.ModelProto, inputs: Inputs, device: str = "CPU", **kwargs: Any) -> tuple[np.ndarray, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Inputs,
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **kwargs: Any,
) -> tuple[np.ndarray, ...]:
    """One node, by default under the newest opset. The outputs' types and shapes are inferred."""
    names = [name for name in node.input if name]
    arrays = _by_name(inputs, names)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opsets = {node.domain: 1, "": opset_version or onnx.defs.onnx_opset_version()}
    opsets.pop("ai.onnx", None)
    model = helper.make_model(
        helper.make_graph([node], "node", declared, outputs),
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
    )
    return run_model(onnx.shape_inference.infer_shapes(model, data_prop=True), arrays, device, **kwargs)
