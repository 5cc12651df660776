"""Single quantised operators, against ONNX's reference implementation."""

import numpy as np
import pytest
from onnx.backend.test.loader import load_model_tests
from tvm import relax

import topi_intel
from tests.support.models import make_model, node, normal
from tests.support.quantized import check, dequantize, integers, operators, parameters, quantize
from tests.support.tvm_vm import Machine
from topi_intel import onnx_backend
from topi_intel.runtime import find_device

slow = pytest.mark.slow


def products(compiled):
    return [each for each in operators(compiled) if each[0] != "elementwise"]


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "groups", "per_channel"),
    [
        ("uint8", "uint8", 1, True),
        pytest.param("int8", "int8", 1, False, marks=slow),
        pytest.param("int8", "uint8", 20, False, marks=slow),
        pytest.param("uint8", "int8", 20, True, marks=slow),
    ],
)
def test_qlinear_conv(dtype, weight_dtype, groups, per_channel):
    shape = (20,) * per_channel
    weights = {"w": integers(weight_dtype, 20, 20 // groups, 3, 3), "b": integers("int16", 20).astype(np.int32)}
    weights |= parameters("x", 0.02, np.array(77, dtype)) | parameters("y", 1.3 / groups**0.5, np.array(60, dtype))
    weights |= parameters("w", 0.02 + np.abs(normal(*shape)) / 100, integers(weight_dtype, *shape))
    inputs = "x x_scale x_zero w w_scale w_zero y_scale y_zero b".split()
    conv = node("QLinearConv", inputs, ["y"], pads=[1, 2, 1, 0], group=groups)
    compiled = check([conv], {"x": integers(dtype, 1, 20, 5, 5)}, weights)
    assert products(compiled) == [("conv2d", dtype)] and len(compiled.kernels) == 3  # With pack and unpack.


ACTIVATIONS = {"LeakyRelu": [], "Elu": [], "Gelu": [], "Selu": [], "PRelu": ["slope"]}
QUICK = {("Gelu", "int8"), ("PRelu", "float32")}


@pytest.mark.parametrize(
    ("activation", "output"),
    [pytest.param(a, o, marks=() if (a, o) in QUICK else slow) for a in ACTIVATIONS for o in ("float32", "int8")],
)
def test_dense_with_its_activation_is_one_kernel(activation, output):
    nodes = [
        *(dequantize("x"), dequantize("w", axis=0), dequantize("b", axis=0)),
        node("Gemm", ["x_real", "w_real", "b_real"], ["sums"], transB=1),
        node(activation, ["sums", *ACTIVATIONS[activation]], ["y" if output == "float32" else "active"]),
        *([quantize("active")] if output == "int8" else []),
    ]
    scales = 0.002 + np.abs(normal(21)) / 1000
    weights = {"w": integers("int8", 21, 70), "b": integers("int16", 21).astype(np.int32), "slope": normal(21)}
    weights |= parameters("x", 0.02, np.uint8(120)) | parameters("w", scales, np.zeros(21, np.int8))
    weights |= parameters("b", scales * 0.02, np.zeros(21, np.int32)) | parameters("y", 0.03, np.int8(-20))
    assert operators(check(nodes, {"x": integers("uint8", 5, 70)}, weights)) == [("dense", "uint8")]


def test_qlinear_matmul_with_leading_axes():
    weights = {"w": integers("uint8", 19, 18)} | parameters("w", 0.01, np.uint8(128))
    weights |= parameters("x", 0.02, np.int8(-3)) | parameters("y", 0.05, np.int8(5))
    matmul = node("QLinearMatMul", "x x_scale x_zero w w_scale w_zero y_scale y_zero".split(), ["y"])
    compiled = check([matmul], {"x": integers("int8", 2, 3, 19)}, weights)
    assert operators(compiled) == [("dense", "int8")] and "asymmetric" not in compiled.kernels[0].workload


@pytest.mark.parametrize("fed", ["x", *(pytest.param(fed, marks=slow) for fed in ("x x_zero", "x w x_zero w_zero"))])
def test_matmul_integer_is_exact(fed):
    arrays = {"x": integers("uint8", 3, 2001), "w": integers("uint8", 2001, 18)}
    arrays |= {"x_zero": np.array(3, np.uint8), "w_zero": np.array([0, 255, *range(100, 116)], np.uint8)}
    feeds = {name: arrays.pop(name) for name in fed.split()}
    compiled = check([node("MatMulInteger", ["x", "w", "x_zero", "w_zero"], ["y"])], feeds, arrays, steps=0)
    assert ("dense", "uint8") in operators(compiled)


@slow
def test_batched_matmul_integer_is_exact_and_reported(caplog):
    feeds = {"x": integers("uint8", 2, 3, 2001), "w": integers("uint8", 2, 2001, 5)}
    check([node("MatMulInteger", ["x", "w", "zero"], ["y"])], feeds, {"zero": np.uint8(1)}, steps=0)
    assert "matmul giving (2, 3, 5), in int32: its second operand is not a single matrix" in caplog.text


@slow
def test_conv_integer_in_one_dimension():
    conv = node("ConvInteger", ["x", "w", "zero"], ["y"], pads=[1, 1])
    weights = {"w": integers("int8", 5, 6, 3), "zero": np.uint8(200)}
    assert products(check([conv], {"x": integers("uint8", 1, 6, 9)}, weights, steps=0)) == [("conv2d", "uint8")]


def test_rounding_is_to_even_and_results_saturate():
    x = np.array([-5, -3, -1, 1, 3, 5, 7, 251, 253, 1e9, -1e9, np.inf, -np.inf], np.float32)
    model = make_model([quantize("x")], {"x": x}, parameters("y", 2, np.int8(1)))
    assert topi_intel.compile(model).run([x])[0].tolist() == [-1, -1, 1, 1, 3, 3, 5, 127, 127, 127, -128, 127, -128]


def test_weights_that_the_model_quantises_itself():
    nodes = [dequantize("x"), quantize("real", "w", axis=1), dequantize("w", axis=1)]
    weights = {"real": normal(9, 7)} | parameters("x", 0.1, np.int8(0))
    weights |= parameters("w", np.linspace(0.01, 0.02, 7), np.zeros(7, np.int8))
    compiled = check([*nodes, node("MatMul", ["x_real", "w_real"], ["y"])], {"x": integers("int8", 2, 9)}, weights)
    assert operators(compiled) == [("dense", "int8")]


def test_what_has_no_template_runs_in_float_and_is_reported_once(caplog):
    nodes = [
        *(dequantize("x"), dequantize("w"), dequantize("v", axis=1)),
        node("ConvTranspose", ["x_real", "w_real"], ["a"]),
        node("Conv", ["x_real", "v_real"], ["b"]),
        node("Add", ["a", "b"], ["y"]),
    ]
    weights = {"w": integers("int8", 4, 4, 1, 1), "v": integers("int8", 4, 4, 1, 1, seed=1)}
    weights |= parameters("x", 0.1, np.uint8(9)) | parameters("w", 0.1, np.int8(0))
    check(nodes, {"x": integers("uint8", 1, 4, 3, 3)}, weights | parameters("v", [1, 2, 3, 4], np.zeros(4, np.int8)))
    (record,) = (record for record in caplog.records if record.levelname == "WARNING")
    assert "conv2d_transpose giving (1, 4, 3, 3), in float32: there is no int8 template" in record.message
    assert "conv2d giving (1, 4, 3, 3), in float32: a scale or zero point varies along the sum" in record.message


@slow
def test_a_sum_that_would_overflow_runs_in_float(caplog):
    weights = (
        {"w": np.full((70000, 1), 127, np.int8)} | parameters("x", 1, np.uint8(0)) | parameters("w", 1, np.int8(0))
    )
    nodes = [dequantize("x"), dequantize("w"), node("MatMul", ["x_real", "w_real"], ["y"])]
    x = np.full((1, 70000), 255, np.uint8)
    (result,) = topi_intel.compile(make_model(nodes, {"x": x}, weights)).run([x])
    assert result.item() == pytest.approx(70000 * 127 * 255, rel=1e-3) and "overflow" in caplog.text


def test_a_scale_of_the_wrong_length():
    model = make_model([quantize("x")], {"x": (2, 3)}, parameters("y", [1, 2], np.zeros(2, np.int8)))
    with pytest.raises(topi_intel.Error, match=r"shape \(2,\) does not fit the axis 1 of \(2, 3\)"):
        topi_intel.compile(model)


@slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_onnx_own_cases():
    names = "QuantizeLinear DequantizeLinear DynamicQuantizeLinear QLinearConv QLinearMatMul MatMulInteger ConvInteger"
    types = {"float32", "float16", "int8", "uint8", "int16", "uint16", "int32"}
    seen = set()
    for case in load_model_tests(kind="node"):
        operator = case.model.graph.node[0].op_type
        inputs, outputs = case.data_sets[0]
        if len(case.model.graph.node) > 1 or operator not in names.split():
            continue
        if all(str(getattr(array, "dtype", None)) in types for array in (*inputs, *outputs)):
            for result, expected in zip(onnx_backend.prepare(case.model).run(inputs), outputs, strict=True):
                np.testing.assert_allclose(result, expected, case.rtol, case.atol, err_msg=case.name, strict=True)
            seen.add(operator)
    assert seen == set(names.split())


@pytest.mark.parametrize("result_dtype", ["int32", "int8"])
def test_a_relax_convolution_of_bytes(result_dtype):
    """Only an int32 result is the template's; an int8 one wraps around."""
    x, w = integers("int8", 1, 4, 3, 3), integers("int8", 5, 4, 1, 1)
    builder, data = relax.BlockBuilder(), relax.Var("x", relax.TensorType(x.shape, "int8"))
    with builder.function("main", [data]):
        builder.emit_func_output(builder.emit(relax.op.nn.conv2d(data, relax.const(w), out_dtype=result_dtype)))
    compiled = topi_intel.compile(builder.get())
    expected = np.einsum("nchw,oc->nohw", x.astype(np.int32), w[:, :, 0, 0]).astype(result_dtype)
    np.testing.assert_array_equal(compiled.run([x])[0], expected, strict=True)
    assert (("conv2d", "int8") in operators(compiled)) == (result_dtype == "int32")


@slow
def test_inside_tvm_compile():
    x, w = integers("uint8", 4, 64), integers("int8", 64, 16)
    builder, data = relax.BlockBuilder(), relax.Var("x", relax.TensorType(x.shape, "uint8"))
    scale, zero = relax.const(0.5, "float32"), relax.const(3, "int8")
    with builder.function("main", [data]):
        operands = (relax.op.dequantize(each, scale, zero) for each in (data, relax.const(w)))
        builder.emit_func_output(builder.emit(relax.op.matmul(*operands)))
    machine = Machine(builder.get(), find_device("cpu"))
    np.testing.assert_array_equal(machine(x)[0], (x - 3.0) @ (w - 3.0) / 4)
    assert machine.uses("dense")
