"""Operators that TVM's own converters import correctly, given static shapes and constants."""

import functools
from typing import Any

import numpy as np
import onnx
from tvm import relax

from ....errors import Error
from ..structure import domain_of, schema_of
from ..table import CONVERTERS, Converter, Node, OpenArray

_FOLDED = """
    Abs Acos Acosh And Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Cos Cosh
    Equal Erf Exp Floor Greater GreaterOrEqual IsNaN Less LessOrEqual Log Neg Not Or Reciprocal Round
    Sign Sin Sinh Sqrt Tan Xor
"""
_UNFOLDED = """
    AffineGrid GlobalLpPool GridSample
    Shrink ThresholdedRelu
    Optional OptionalGetElement OptionalHasElement SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
"""
_MICROSOFT = "MatMulInteger16"
# The inputs that decide a shape, and so must be constants.
_STATIC = {"AffineGrid": 1, "SequenceAt": 1, "SequenceErase": 1, "SequenceInsert": 2, "SplitToSequence": 1}
# Their one output is a sequence, which TVM holds as a tuple.
_SEQUENCES = frozenset(
    {"Optional", "OptionalGetElement", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert"}
    | {"SplitToSequence"}
)


@functools.cache
def _frontend() -> Any:
    from tvm.relax.frontend.onnx import onnx_frontend  # Slow to import, and most networks need none of it.

    return onnx_frontend


class _Attributes(dict[str, Any]):
    """Notes which attributes a converter reads."""

    def __init__(self) -> None:
        super().__init__()
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default


def _refuse_ignored(node: Node, attributes: _Attributes) -> None:
    """A converter written for an older opset passes over a newer attribute, and computes something else."""
    schema = schema_of(node.proto.op_type, node.opset, domain_of(node.proto))
    for each in node.proto.attribute:
        if each.name not in attributes.read and not each.name.startswith("_") and each.name != "consumed_inputs":
            default = schema.attributes[each.name].default_value if schema else onnx.AttributeProto()
            value = onnx.helper.get_attribute_value(each)
            if not default.type or onnx.helper.get_attribute_value(default) != value:
                raise Error(f"{each.name}={node.get(each.name)!r} is not supported")


def convert_with_tvm(node: Node) -> list[Any]:
    frontend, op_type = _frontend(), node.proto.op_type
    if op_type in _STATIC and node.has(_STATIC[op_type]):
        node.constant(_STATIC[op_type])
    if "Sequence" in op_type and node.has(0) and not isinstance(node.value(0), relax.Expr | np.ndarray | OpenArray):
        raise Error("the length of its sequence is known only at run time")
    inputs = frontend.onnx_input(node.tensor(index) if node.has(index) else None for index in range(len(node.inputs)))
    attributes = _Attributes()
    for each in node.proto.attribute:
        value = onnx.helper.get_attribute_value(each)
        attributes[each.name] = tuple(value) if isinstance(value, list) else value
    attributes["tvm_custom"] = {"name": op_type, "num_outputs": len(node.proto.output)}
    convert = frontend._get_convert_map()[op_type].get_converter(node.opset)
    result = convert(node.builder, inputs, attributes, [{}, {}])
    _refuse_ignored(node, attributes)
    if result is None:
        raise Error("this form of it is not supported")
    if not isinstance(result, relax.Expr):
        return [result]
    result = node.builder.normalize(result)
    if op_type in _SEQUENCES or not isinstance(result.ty, relax.TupleType):
        return [result]
    if isinstance(result, relax.Tuple):
        return list(result.fields)
    whole = node.emit(result)
    return [relax.TupleGetItem(whole, index) for index in range(len(result.ty.fields))]


# These are fallbacks: a converter of our own wins, whether it is registered before or after.
for _domain, _names, _fold in (("", _FOLDED, True), ("", _UNFOLDED, False), ("com.microsoft", _MICROSOFT, False)):
    for _name in _names.split():
        CONVERTERS.setdefault((_domain, _name), Converter(convert_with_tvm, _fold))
