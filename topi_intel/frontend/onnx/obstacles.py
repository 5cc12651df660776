"""Everything that keeps a model from being imported, gathered into one refusal."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from ...errors import Error
from ...shapes.sizes import is_open
from ..input_shapes import Declared
from ..network import DTYPES
from .structure import describe, domain_of, schema_of, subgraphs
from .table import NotConstantError


class BlockedError(Exception):
    """A node reads a value that an obstacle has left without a shape."""


class Obstacles:
    """The errors of one import. Nodes of one operator that fail alike are told once."""

    def __init__(self) -> None:
        self._errors: dict[tuple[str, str], list[Error]] = {}
        self.unchecked = 0
        """Nodes that read a value whose rank is unknown because of an obstacle."""

    def __bool__(self) -> bool:
        return bool(self._errors)

    def add(self, error: Error, node: onnx.NodeProto | None = None) -> None:
        key = ("", str(error)) if node is None else (node.op_type, str(error).replace(describe(node), ""))
        self._errors.setdefault(key, []).append(error)

    def refusal(self) -> Error:
        errors = [error for alike in self._errors.values() for error in alike]
        behind = f"{self.unchecked} later node{'s' * (self.unchecked > 1)} could be checked only for their attributes"
        if len(errors) == 1:
            errors[0].args = (f"{errors[0].args[0]}\n({behind})",) if self.unchecked else errors[0].args
            return errors[0]
        lines = [
            f"- {first}" + (f" (and {len(more)} more {op_type} node{'s' * (len(more) > 1)})" if more else "")
            for (op_type, _), (first, *more) in self._errors.items()
        ]
        message = "\n".join(
            [f"the model has {len(errors)} obstacles:", *lines, *[f"({behind})"] * bool(self.unchecked)]
        )
        # The ONNX backend makes these inputs constants, and tries again.
        inputs = frozenset().union(*(error.inputs for error in errors if isinstance(error, NotConstantError)))
        return NotConstantError(message, inputs=inputs) if inputs else Error(message)


def inferred_types(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[Declared, str]]:
    """The values whose rank and type the file states or onnx infers. With them, an import goes on past an obstacle."""
    sized = onnx.ModelProto()
    sized.CopyFrom(model)
    for value in sized.graph.input:
        if value.name in shapes:
            shape = [str(size) if is_open(size) else size for size in shapes[value.name]]
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))
    try:
        graph = onnx.shape_inference.infer_shapes(sized, data_prop=True).graph
    except Exception:  # It only lets more be found, and fails in many ways on a bad model.
        graph = sized.graph
    codes: dict[int, str] = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): name for name in DTYPES}
    kinds = {value.name: value.type.tensor_type for value in _described(graph)}
    return {
        name: ([size.dim_value or size.dim_param or None for size in kind.shape.dim], codes[kind.elem_type])
        for name, kind in kinds.items()
        if kind.elem_type in codes and kind.HasField("shape") and all(size.dim_value >= 0 for size in kind.shape.dim)
    }


def _described(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    inner = (value for node in graph.node for own in subgraphs(node) for value in (*own.input, *_described(own)))
    return [*inner, *graph.output, *graph.value_info]


def why_invalid(node: onnx.NodeProto, opset: int, types: Mapping[str, tuple[Sequence[int], str]]) -> str | None:
    """What onnx's own rules find wrong with a node whose inputs have these shapes and types."""
    if (schema := schema_of(node.op_type, opset, domain_of(node))) is None:
        return None
    try:
        kinds = {
            name: onnx.helper.make_tensor_type_proto(
                onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), [None if is_open(n) else n for n in shape]
            )
            for name, (shape, dtype) in types.items()
        }
        onnx.shape_inference.infer_node_outputs(schema, node, kinds)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        return " ".join(re.sub(r"\[\w+Error\]", "", str(error)).split())[:300].rstrip(".")
    except (KeyError, TypeError, ValueError):
        pass
    return None
