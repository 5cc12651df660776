"""ONNX as exporters write it."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import topi_intel
from tests.support.models import assert_matches, ints, make_model, node, normal
from topi_intel.frontend import Signature, load


def parameter_shapes(network):
    return [tuple(map(int, parameter.ty.shape)) for parameter in network.module["main"].params]


@pytest.mark.parametrize("batch", ["batch", None, -1, "?"])
def test_an_open_batch_is_one(batch):
    assert parameter_shapes(load(make_model([node("Relu", ["x"], ["y"])], {"x": [batch, 3]}))) == [(1, 3)]


def test_named_dimensions_are_shared_and_unnamed_ones_are_not():
    inputs = {"a": ["n", "w"], "b": ["n", "w"], "c": [None, None], "d": [None, 5]}
    model = make_model([node("Concat", list(inputs), ["y"], axis=0)], inputs)
    assert parameter_shapes(load(model, {"a": (4, 5), "c": (2, 5)})) == [(4, 5), (4, 5), (2, 5), (1, 5)]


def test_shape_arithmetic_and_a_branch_on_it():
    def branch(op_type):
        return helper.make_graph(
            [node(op_type, ["r"], [op_type])], "b", [], [helper.make_empty_tensor_value_info(op_type)]
        )

    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Constant", [], ["one"], value_ints=[1]),
        node("Gather", ["shape", "one"], ["channels"]),
        node("Cast", ["channels"], ["real"], to=TensorProto.FLOAT),
        node("Mul", ["real", "half"], ["halved"]),
        node("Cast", ["halved"], ["rows"], to=TensorProto.INT64),
        node("Div", ["minus_three", "two"], ["rest"]),  # -1, since ONNX rounds toward zero.
        node("Concat", ["rows", "rest"], ["target"], axis=0),
        node("Reshape", ["x", "target"], ["r"]),
        node("Equal", ["rows", "one"], ["single"]),
        node("If", ["single"], ["y"], then_branch=branch("Abs"), else_branch=branch("Neg")),
    ]
    weights = {"half": np.float32(0.5), "minus_three": ints(-3), "two": ints(2)}
    model = make_model(nodes, {"x": [None, "c", -1]}, weights, outputs=["y", "target"])
    assert_matches(model, {"x": normal(2, 6, 5)}, input_shapes={"x": (2, 6, 5)})


def test_odd_names_listed_weights_unsorted_nodes_and_odd_outputs():
    a, b, w, y = 'in/put.0 "x"', "输入*/\n#", "w'; int", "out:0\\"
    nodes = [node("Sub", ["sum", b], [y], "*/ }"), node("Add", [a, w], ["sum"]), node("Det", [a], ["unused"])]
    model = make_model(nodes, {a: [2, 3], w: [3], b: [2, 1], "idle": [1]}, {w: normal(3)}, [y, a, w, "sum", y])
    before = model.SerializeToString()
    feeds = {a: normal(2, 3), b: normal(2, 1), "idle": normal(1)}
    total = feeds[a] + normal(3)
    expected = [total - feeds[b], feeds[a], normal(3), total, total - feeds[b]]
    for result, wanted in zip(topi_intel.compile(model).run(feeds), expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)
    assert [each.name for each in load(model).inputs] == [a, b, "idle"]
    assert model.SerializeToString() == before


def test_external_data_from_another_working_folder(tmp_path):
    nodes = [
        node("Constant", [], ["c"], value=numpy_helper.from_array(normal(8), "c")),
        node("Sum", ["x", "w", "c"], ["y"]),
    ]
    model = make_model(nodes, {"x": [2, 8]}, {"w": normal(2, 8, seed=1)})
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert_matches(tmp_path / "m.onnx", {"x": normal(2, 8)})


def test_local_functions_are_inlined():
    model = make_model([node("Twice", ["x"], ["y"], domain="mine")], {"x": [3]})
    body = [node("Add", ["a", "a"], ["b"])]
    model.functions.append(helper.make_function("mine", "Twice", ["a"], ["b"], body, model.opset_import))
    model.opset_import.add(domain="mine", version=1)
    assert_matches(model, {"x": normal(3)})


def test_float64_is_computed_in_float32():
    x = normal(3, 4, dtype=np.float64)
    model = make_model([node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"w": normal(4, 2, dtype=np.float64)})
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.DOUBLE
    network = load(model)
    assert (network.inputs, network.outputs) == ((Signature("x", "float64"),), (Signature("y", "float64"),))
    assert "float64" not in network.module.script()
    assert_matches(model, {"x": np.asfortranarray(x)})


def test_float16_model():
    nodes = [
        node("Conv", ["x", "w"], ["c"], pads=[1] * 4),
        node("BatchNormalization", ["c", "g", "b", "b", "v"], ["n"]),
        node("HardSwish", ["n"], ["h"]),
        node("Clip", ["h", "", "high"], ["y"]),
    ]
    weights = {
        "w": normal(4, 3, 3, 3),
        "g": normal(4),
        "b": normal(4, seed=1),
        "v": np.full(4, 30),
        "high": np.array(6),
    }
    x = normal(1, 3, 5, 5, dtype=np.float16)
    model = make_model(nodes, {"x": x}, {name: array.astype(np.float16) for name, array in weights.items()})
    assert_matches(model, {"x": x}, tolerance=5e-3)


@pytest.mark.parametrize("opset", [9, 11, 13, 18])
def test_attributes_that_became_inputs(opset):
    weights = {}

    def either(op_type, source, result, since, **operands):
        if opset < since:
            return node(op_type, [source], [result], **{key: value.tolist() for key, value in operands.items()})
        weights.update({result + key: value for key, value in operands.items()})
        return node(op_type, [source, *(result + key for key in operands)], [result])

    nodes = [
        either("Clip", "x", "a", 11, min=np.float32(-1), max=np.float32(0.5)),
        either("Pad", "a", "b", 11, pads=ints(0, 1, 0, 0, 2, -1)),
        either("Slice", "b", "c", 10, starts=ints(1), ends=ints(2**62), axes=ints(1)),
        either("ReduceMean", "c", "d", 18, axes=ints(-1)),
        either("Squeeze", "d", "e", 13, axes=ints(2)),
        either("Unsqueeze", "e", "y", 13, axes=ints(0)),
    ]
    assert_matches(make_model(nodes, {"x": [2, 3, 4]}, weights, opset=opset), {"x": normal(2, 3, 4)})


def test_a_quantised_weight_is_not_folded_away():
    nodes = [node("DequantizeLinear", ["q", "scale"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    model = make_model(nodes, {"x": [1, 2]}, {"q": np.ones((2, 2), np.int8), "scale": np.float32(0.5)})
    assert "int8" in load(model).module.script(show_meta=True)
