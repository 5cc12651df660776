"""The random operators. Each call draws anew; with a `seed`, a model repeats its draws each time that it is loaded."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax, te
from tvm.relax import op

from ....errors import Error
from ....kernels.cumsum import running_sum
from ....kernels.random import random_floats
from ...network import device_dtype
from ..empty import empty_tensor
from ..structure import name_of
from ..table import Node, Value, converter


def _draw(node: Node, shape: Sequence[int], normal: bool = False) -> relax.Expr:
    seed = int(np.float32(node.get("seed")).view(np.uint32)) if "seed" in node.attributes else None
    return random_floats(node.builder, shape, node.flow.seeds(f"{name_of(node.proto)} seed", 2, seed), normal)


def _result_type(node: Node, default: str) -> str:
    code = node.get("dtype")
    return device_dtype(onnx.helper.tensor_dtype_to_np_dtype(code), "its result") if code else default


@converter("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def _random(node: Node) -> Value:
    shape, dtype = (node.shape(), node.dtype()) if node.has(0) else (tuple(node.get("shape")), "float32")
    if 0 in shape:
        return empty_tensor(shape, _result_type(node, dtype))
    normal, low = "Normal" in node.proto.op_type, node.get("low", 0.0)
    scale, shift = (node.get("scale", 1.0), node.get("mean", 0.0)) if normal else (node.get("high", 1.0) - low, low)
    scaled = op.multiply(_draw(node, shape, normal), node.scalar(scale, "float32"))
    return op.astype(op.add(scaled, node.scalar(shift, "float32")), _result_type(node, dtype))


@converter("Bernoulli")
def _bernoulli(node: Node) -> Value:
    dtype = _result_type(node, node.dtype())
    if 0 in node.shape():
        return empty_tensor(node.shape(), dtype)
    return op.astype(op.less(_draw(node, node.shape()), op.astype(node.tensor(0), "float32")), dtype)


@converter("Multinomial")
def _multinomial(node: Node) -> Value:
    if len(node.shape()) != 2 or node.shape()[1] == 0:
        raise Error(f"its input of shape {node.shape()} is not a row of classes for each of a batch")
    classes, shape = node.shape()[1], (node.shape()[0], node.get("sample_size", 1))
    if 0 in shape:
        return empty_tensor(shape, _result_type(node, "int32"))
    ends = running_sum(node.builder, node.emit(op.nn.softmax(op.astype(node.tensor(0), "float32"))), 1, "float32")

    def is_passed(at: Sequence[Any], ends: te.Tensor, drawn: te.Tensor) -> Any:
        """Scaled by the last sum, so that rounding cannot pick a class whose probability is zero."""
        return (ends(at[0], at[2]) <= drawn(*at[:2]) * ends(at[0], classes - 1)).astype("int32")

    passed = op.sum(node.compute((*shape, classes), is_passed, ends, _draw(node, shape)), 2)
    return op.astype(passed, _result_type(node, "int32"))
