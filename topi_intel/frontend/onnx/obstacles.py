"""Everything that keeps a model from being imported, gathered into one refusal."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from ...errors import Error
from ...ir import Shape
from ..network import DTYPES
from .structure import describe
from .table import NotConstantError


class BlockedError(Exception):
    """A node reads a value that an obstacle has left without a shape."""


class Obstacles:
    """The errors of one import. Nodes of one operator that fail alike are told once."""

    def __init__(self) -> None:
        self._errors: dict[tuple[str, str], list[Error]] = {}

    def __bool__(self) -> bool:
        return bool(self._errors)

    def add(self, error: Error, node: onnx.NodeProto | None = None) -> None:
        key = ("", str(error)) if node is None else (node.op_type, str(error).replace(describe(node), ""))
        self._errors.setdefault(key, []).append(error)

    def refusal(self) -> Error:
        errors = [error for alike in self._errors.values() for error in alike]
        if len(errors) == 1:
            return errors[0]
        lines = [
            f"- {first}" + (f" (and {len(more)} more {op_type} node{'s' * (len(more) > 1)})" if more else "")
            for (op_type, _), (first, *more) in self._errors.items()
        ]
        message = "\n".join([f"the model has {len(errors)} obstacles:", *lines])
        # The ONNX backend makes these inputs constants, and tries again.
        inputs = frozenset().union(*(error.inputs for error in errors if isinstance(error, NotConstantError)))
        return NotConstantError(message, inputs=inputs) if inputs else Error(message)


def inferred_types(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[Shape, str]]:
    """The values whose shape and type the file states or onnx infers. With them, an import goes on past an obstacle."""
    sized = onnx.ModelProto()
    sized.CopyFrom(model)
    for value in sized.graph.input:
        if value.name in shapes:
            value.type.CopyFrom(
                onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shapes[value.name])
            )
    try:
        graph = onnx.shape_inference.infer_shapes(sized, data_prop=True).graph
    except Exception:  # It only lets more be found, and fails in many ways on a bad model.
        graph = sized.graph
    codes = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): name for name in DTYPES}
    kinds = {value.name: value.type.tensor_type for value in graph.value_info}
    return {
        name: (tuple(size.dim_value for size in kind.shape.dim), codes[kind.elem_type])
        for name, kind in kinds.items()
        if kind.elem_type in codes and kind.HasField("shape") and all(size.dim_value > 0 for size in kind.shape.dim)
    }
