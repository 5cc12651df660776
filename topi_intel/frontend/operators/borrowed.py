"""Operators that TVM's own converters import correctly, given static shapes and constants."""

import functools
from typing import Any

import onnx
from tvm import relax

from ...errors import Error
from ..table import CONVERTERS, Converter, Node

_FOLDED = """
    Abs Acos Acosh And ArgMax ArgMin Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil
    Compress Cos Cosh CumSum DepthToSpace Einsum Equal Erf Exp EyeLike Floor Greater GreaterOrEqual IsNaN Less
    LessOrEqual Log Mod Neg NonZero Not OneHot Or Reciprocal Round Scatter ScatterElements ScatterND Sign Sin Sinh
    SpaceToDepth Sqrt Tan TopK Trilu Unique Xor
"""
_UNFOLDED = """
    AffineGrid Attention DequantizeLinear DynamicQuantizeLinear GlobalLpPool GridSample GroupNormalization Hardmax
    InstanceNormalization LayerNormalization MatMulInteger MaxRoiPool MaxUnpool MeanVarianceNormalization
    NonMaxSuppression QuantizeLinear RMSNormalization RoiAlign Shrink ThresholdedRelu
    ConcatFromSequence Optional OptionalGetElement OptionalHasElement SequenceAt SequenceConstruct SequenceEmpty
    SequenceErase SequenceInsert SequenceLength SplitToSequence
"""
_MICROSOFT = "BiasGelu EmbedLayerNormalization FastGelu Gelu MatMulInteger16 SkipLayerNormalization"
# The inputs that decide a shape, and so must be constants.
_STATIC = {
    "AffineGrid": (1,),
    "CumSum": (1,),
    "MaxUnpool": (2,),
    "OneHot": (1, 2),
    "SequenceAt": (1,),
    "SequenceErase": (1,),
    "SequenceInsert": (2,),
    "SplitToSequence": (1,),
    "TopK": (1,),
}
# Their one output is a sequence, which TVM holds as a tuple.
_SEQUENCES = frozenset(
    {"Optional", "OptionalGetElement", "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert"}
    | {"SplitToSequence"}
)


@functools.cache
def _frontend() -> Any:
    from tvm.relax.frontend.onnx import onnx_frontend  # Slow to import, and most networks need none of it.

    return onnx_frontend


def convert_with_tvm(node: Node) -> list[Any]:
    frontend, op_type = _frontend(), node.proto.op_type
    for index in _STATIC.get(op_type, ()):
        if node.has(index):
            node.constant(index)
    inputs = frontend.onnx_input(node.tensor(index) if node.has(index) else None for index in range(len(node.inputs)))
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.proto.attribute}
    attributes = {name: tuple(value) if isinstance(value, list) else value for name, value in attributes.items()}
    attributes["tvm_custom"] = {"name": op_type, "num_outputs": len(node.proto.output)}
    convert = frontend._get_convert_map()[op_type].get_converter(node.opset)
    result = convert(node.builder, inputs, attributes, [{}, {}])
    if result is None:
        raise Error("TVM cannot import this form of it")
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
