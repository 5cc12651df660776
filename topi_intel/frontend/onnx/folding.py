"""Nodes whose inputs are all constants, worked out at import. This is what resolves an exporter's shape arithmetic."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...ir import FREE_GROWTH, check_size
from .structure import schema_of
from .table import Node

# Inputs up to this many elements may be shapes, which shape inference needs to see.
_SHAPE_LIKE = 64


def fold(node: Node) -> list[np.ndarray] | None:
    """The node's outputs, or None if it is left to its converter, which also explains what is wrong with a bad one."""
    names = [name for name in node.proto.input if name]
    arrays = [value for value in node.inputs if isinstance(value, np.ndarray)]
    if len(arrays) < len(names):
        return None
    feeds = dict(zip(names, arrays, strict=True))
    for shape in _result_shapes(node, feeds):
        check_size(shape, "its result")
        if math.prod(shape) > max(FREE_GROWTH, sum(array.size for array in arrays)):
            return None

    from onnx.reference import ReferenceEvaluator  # Slow to import, and most networks fold nothing.

    try:
        with np.errstate(all="ignore"):
            outputs = [helper.make_empty_tensor_value_info(name) for name in node.proto.output if name]
            graph = helper.make_graph(
                [node.proto], "fold", list(map(helper.make_empty_tensor_value_info, feeds)), outputs
            )
            graph.node[0].domain = ""
            results = iter(ReferenceEvaluator(graph, opsets={"": node.opset}).run(None, feeds))
            return [np.asarray(next(results) if name else ()) for name in node.proto.output]
    except Exception:  # The reference raises whatever numpy does.
        return None


def _result_shapes(node: Node, feeds: dict[str, np.ndarray]) -> list[list[int]]:
    schema = schema_of(node.proto.op_type, node.opset, "")
    if schema is None:
        return []
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    }
    data = {name: numpy_helper.from_array(array, name) for name, array in feeds.items() if array.size <= _SHAPE_LIKE}
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, KeyError):
        return []
    shapes = [[size.dim_value for size in kind.tensor_type.shape.dim] for kind in inferred.values()]
    return [shape for shape in shapes if min(shape, default=0) >= 0]
