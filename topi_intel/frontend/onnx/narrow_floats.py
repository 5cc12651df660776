"""Converters see bfloat16 and float8 as float32. This keeps track of the types that the model gave those values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from tvm import relax

from ...dtypes import FLOAT8S

_NARROW = ("bfloat16", *FLOAT8S)
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")


def _dtype(value: Any) -> str:
    return str(getattr(value.ty if isinstance(value, relax.Expr) else value, "dtype", ""))


class NarrowFloats:
    """The values of one model that are written in such a type."""

    def __init__(self) -> None:
        self.written: dict[str, str] = {}
        self._products: set[str] = set()

    @property
    def in_bfloat16(self) -> bool:
        """Whether the model has products in bfloat16, and no layer in another type."""
        return self._products == {"bfloat16"}

    def widened(self, name: str, value: Any, builder: relax.BlockBuilder) -> Any:
        """A value as converters see it. Arrays of float8 stay, since a zero point's type says what to quantise to."""
        if (dtype := _dtype(value)) in _NARROW:
            self.written[name] = dtype
        if dtype != "bfloat16":
            return value
        if isinstance(value, np.ndarray):
            return value.astype(np.float32)
        return builder.emit(relax.op.astype(value, "float32"))

    def note(self, node: onnx.NodeProto, inputs: Sequence[Any], values: Mapping[str, Any]) -> None:
        """After a node is converted: its float results have the type of its float operands, unless it names one."""
        named = {
            each.name: each.i for each in node.attribute if each.name in ("to", "dtype", "output_dtype") and each.i
        }
        sources = node.input[1:2] if node.op_type in ("CastLike", "DequantizeLinear") else node.input
        types = [str(onnx.helper.tensor_dtype_to_np_dtype(code)) for code in named.values()]
        types = types or [self.written[name] for name in sources if name in self.written]
        if types and types[0] in _NARROW:
            self.written |= {name: types[0] for name in node.output if _dtype(values.get(name)) == "float32"}
        # A product with a constant vector, such as the frequencies of rotary positions, is no layer.
        weighted = any(isinstance(each, np.ndarray) and each.squeeze().ndim > 1 for each in inputs)
        if node.op_type in _PRODUCTS and (types or weighted):
            self._products.add(types[0] if types else "")
