"""Running compiled models against their references, and what they were compiled to."""

import math

import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose
from tvm import relax

import topi_intel
from tests.support.models import assert_matches, make_model, node, normal, reference
from topi_intel.runtime import Executor


def relax_module(function, *arrays):
    builder = relax.BlockBuilder()
    params = [relax.Var(f"x{i}", relax.TensorType(array.shape, str(array.dtype))) for i, array in enumerate(arrays)]
    with builder.function("main", params):
        builder.emit_func_output(function(*params))
    return builder.get()


def templates_of(model):
    return [kernel.config["template"] if kernel.config else "generic" for kernel in model.kernels]


def run(model, feeds, device):
    compiled = topi_intel.compile(model, device=device)
    for result, expected in zip(
        Executor(compiled.plan, device, poison=True).run(feeds), reference(model, feeds), strict=True
    ):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)
    return compiled


def stored_bytes(model):
    return sum(array.nbytes for array in model.plan.constants.values())


def parsed(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19]> net {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def agrees(model, network, feeds, tolerance=1e-4):
    expected = onnxruntime.InferenceSession(network.SerializeToString()).run(None, feeds)
    for result, wanted in zip(model.run(feeds), expected, strict=True):
        assert result.shape == wanted.shape
        assert_allclose(result, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(initial=0))


def check(feeds, *calls, opset=19):
    """Each call is (operator, inputs, attributes[, outputs]). An input is a feed's name, "", or a constant."""
    nodes, weights, outputs = [], {}, []
    for number, (op_type, inputs, attributes, *count) in enumerate(calls):
        names = [value if isinstance(value, str) else f"c{number}.{index}" for index, value in enumerate(inputs)]
        weights |= {name: value for name, value in zip(names, inputs, strict=True) if not isinstance(value, str)}
        results = [f"y{number}.{index}" for index in range(*count or [1])]
        nodes.append(node(op_type, names, results, **attributes))
        outputs += results
    assert_matches(make_model(nodes, feeds, weights, outputs, opset), feeds, tolerance=1e-5)


def floats(*values):
    return np.array(values, np.float32)


def layers():
    """Each kind of layer of the built-in networks, at sizes that get long tiles and split sums."""
    nodes, weights = [], {}

    def add(source, result, outputs, inputs, kernel, **attributes):
        shape = (outputs, inputs, kernel, kernel)
        weights.update(
            {f"{result}.w": normal(*shape) / math.sqrt(math.prod(shape[1:])), f"{result}.b": normal(outputs)}
        )
        operands = [source, f"{result}.w", f"{result}.b"]
        nodes.append(node("Conv", operands, [f"{result}.sum"], pads=[kernel // 2] * 4, **attributes))
        nodes.append(node("Relu", [f"{result}.sum"], [result]))

    add("x", "first", 64, 3, 7, strides=[2, 2])
    nodes.append(node("MaxPool", ["first"], ["pooled"], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    add("pooled", "wide", 128, 64, 1)
    add("wide", "square", 128, 128, 3)
    nodes.append(node("Add", ["wide", "square"], ["residual"]))
    add("residual", "halved", 256, 128, 3, strides=[2, 2])
    add("halved", "depthwise", 256, 1, 3, strides=[2, 2], group=256)
    add("depthwise", "narrow", 72, 256, 1)
    nodes += [node("GlobalAveragePool", ["narrow"], ["mean"]), node("Flatten", ["mean"], ["flat"])]
    nodes.append(node("Gemm", ["flat", "classes"], ["y"], transB=1))
    return make_model(nodes, {"x": (1, 3, 112, 112)}, weights | {"classes": normal(100, 72)}, outputs=("y", "halved"))


def agrees_at_each(network, *feeds, tolerance=1e-4, **options):
    """One compile serves all the feeds in turn, on poisoned memory between guard bands. Returns the model."""
    model = topi_intel.compile(network, **options)
    executor = Executor(model.plan, poison=True, guard=True)
    for number, each in enumerate(feeds):
        results = zip(model.outputs, executor.run(each), reference(network, each), strict=True)
        for port, result, wanted in results:
            where = f"{port.name}, feeds {number}"
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype), where
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) if wanted.dtype.kind == "f" else 0
            assert_allclose(result, wanted, rtol=0, atol=tolerance * largest, err_msg=where)
        assert executor.damaged_buffers() == []
    return model
