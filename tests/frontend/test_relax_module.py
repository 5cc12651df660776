import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.onnx import from_onnx

import topi_intel
from tests.support.models import make_model, node, normal, reference
from topi_intel import Error
from topi_intel.frontend import Signature, load


def module_of(body, name="main", **types):
    builder, parameters = relax.BlockBuilder(), [relax.Var(key, kind) for key, kind in types.items()]
    with builder.function(name, parameters):
        builder.emit_func_output(body(*parameters))
    return builder.get()


def test_open_dimensions_nested_results_and_float64():
    batch, width = tvm.tirx.Var("batch", "int64"), tvm.tirx.Var("width", "int64")
    module = module_of(
        lambda x, y: relax.Tuple([relax.op.reshape(x, (width, batch)), relax.Tuple([x * y, relax.op.negative(y)])]),
        name="only",
        x=relax.TensorType((batch, width), "float64"),
        y=relax.TensorType(ndim=1, dtype="float64"),
    )
    before, shapes = module.script(), {"x": (2, 3), "y": (3,)}
    assert load(module, shapes).outputs == tuple(Signature(f"output{index}", "float64") for index in range(3))
    x, y = normal(2, 3, dtype=np.float64), normal(3, dtype=np.float64)
    results = topi_intel.compile(module, input_shapes=shapes).run({"x": x, "y": y})
    for result, expected in zip(results, [x.reshape(3, 2), x * y, -y], strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-6, strict=True)
    assert module.script() == before
    with pytest.raises(Error, match="relax.multiply .* input_shapes"):
        load(module)
    with pytest.raises(Error, match="does not fit the input shapes"):
        load(module, {"x": (2, 3), "y": (4,)})


def test_weights_of_an_nn_module_are_inputs():
    module, _ = nn.Linear(4, 3).export_tvm({"forward": {"x": nn.spec.Tensor(("n", 4), "float32")}})
    feeds = {"x": normal(1, 4), "weight": normal(3, 4), "bias": normal(3)}
    (result,) = topi_intel.compile(module).run(feeds)
    np.testing.assert_allclose(result, feeds["x"] @ feeds["weight"].T + feeds["bias"], rtol=1e-5, atol=1e-6)


def test_module_from_tvms_frontend_with_attached_weights():
    nodes = [node("Conv", ["x", "w"], ["c"], auto_pad="SAME_UPPER"), node("Flatten", ["c"], ["y"])]
    model, feeds = make_model(nodes, {"x": ["n", 2, 4, 4]}, {"w": normal(3, 2, 3, 3)}), {"x": normal(2, 2, 4, 4)}
    model.graph.output[0].CopyFrom(make_model([], {"y": ["n", 48]}).graph.input[0])
    module = from_onnx(model, keep_params_in_input=True)
    (result,) = topi_intel.compile(module, input_shapes={"x": (2, 2, 4, 4)}).run(feeds)
    np.testing.assert_allclose(result, reference(model, feeds)[0], atol=1e-5)


def test_modules_that_cannot_be_compiled():
    vector = relax.TensorType((4,), "float32")
    two = module_of(relax.op.abs, "first", x=vector)
    two.update(module_of(relax.op.exp, "second", x=vector))
    for module, message in [
        (tvm.IRModule(), "name it 'main'"),
        (two, "'first', 'second'"),
        (module_of(relax.op.abs, x=relax.TensorType((2**16, 2**16), "float32")), "32-bit"),
        (module_of(lambda x: relax.op.broadcast_to(x, (2**30, 4)), x=vector), "32-bit"),
        (module_of(relax.op.nonzero, x=vector), "not known at compile time"),
        (module_of(lambda x, size: x, x=vector, size=relax.ShapeType([4])), "'size' is not a tensor"),
    ]:
        with pytest.raises(Error, match=message):
            load(module)
