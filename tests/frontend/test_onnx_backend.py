import numpy as np
import pytest
from onnx import helper

from tests.support.models import ints, make_model, node, normal
from topi_intel import Error, api, onnx_backend


def test_compiles_once_for_each_shape_and_each_bound_value(monkeypatch):
    compiled, real = [], api.compile
    monkeypatch.setattr(
        api, "compile", lambda *args, **options: compiled.append(real(*args, **options)) or compiled[-1]
    )
    nodes = [node("Neg", ["x"], ["n"]), node("Abs", ["shape"], ["s"]), node("Unsqueeze", ["n", "s"], ["y/0"])]
    model = make_model(nodes, {"x": [None, 6], "shape": ints(0, 0)}, outputs=["y/0"])
    before = model.SerializeToString()
    prepared = onnx_backend.prepare(model)
    for seed, (rows, shape) in enumerate([(2, (0, 1)), (2, (0, 1)), (2, (1, 3)), (1, (2, 3)), (2, (0, 1))]):
        x = normal(rows, 6, seed=seed)
        result = prepared.run([x, ints(*shape)] if seed % 2 else {"shape": ints(*shape), "x": x})
        np.testing.assert_array_equal(result[0], np.expand_dims(-x, shape), strict=True)
        assert result["y/0"] is result[0]
    assert len(compiled) == 3
    assert model.SerializeToString() == before


def test_run_node_and_run_model():
    x = normal(2, 3)
    np.testing.assert_array_equal(onnx_backend.run_node(node("Mul", ["x", "x"], ["y"]), [x, x])[0], x * x)
    (result,) = onnx_backend.run_node(node("Softmax", ["x"], ["y"], axis=0), [x], opset_version=11)
    np.testing.assert_allclose(result, np.exp(x) / np.exp(x).sum(), rtol=1e-5)
    model = make_model([node("Relu", ["x"], ["y"])], {"x": x})
    np.testing.assert_array_equal(onnx_backend.run_model(model, x)[0], np.maximum(x, 0))


def test_says_what_it_supports():
    model = make_model([node("Relu", ["x"], ["y"])], {"x": [2]})
    assert onnx_backend.supports_device("CPU") and onnx_backend.is_compatible(model)
    assert not onnx_backend.supports_device("CUDA:0") and not onnx_backend.is_compatible(model, "CUDA")
    with pytest.raises(Error, match="opencl_device"):
        onnx_backend.prepare(model, "CUDA")
    with pytest.raises(Error, match="takes 1 inputs"):
        onnx_backend.prepare(model).run([])
    with pytest.raises(Error, match=r"\['x'\].*\['z'\]"):
        onnx_backend.prepare(model).run({"z": normal(2)})
    model.graph.node[0].domain = "acme"
    model.opset_import.append(helper.make_opsetid("acme", 1))
    assert not onnx_backend.is_compatible(model)
    with pytest.raises(Error, match="acme::Relu"):
        onnx_backend.prepare(model)
