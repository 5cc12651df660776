"""What fuses launches no more kernels than its main operator alone, and stays right."""

import numpy as np
import pytest

import topi_intel
from tests.support.compiled import run, stored_bytes, templates_of
from tests.support.models import assert_matches, ints, make_model, node, normal
from topi_intel.compute import activations
from topi_intel.workloads import Conv2d, Dense

BOUNDS = {"low": np.float32(-0.5), "zero": np.float32(0), "six": np.float32(6)}
ACTIVATIONS = {
    "relu": [node("Relu", ["h"], ["y"])],
    "tanh": [node("Tanh", ["h"], ["y"])],
    "leaky_relu": [node("LeakyRelu", ["h"], ["y"], alpha=0.2)],
    "swish": [node("Sigmoid", ["h"], ["s"]), node("Mul", ["h", "s"], ["y"])],
    "hard_swish": [node("HardSwish", ["h"], ["y"])],
    "sqrt": [node("Sqrt", ["h"], ["y"])],
    "abs": [node("Abs", ["h"], ["y"])],
    "clip": [node("Clip", ["h", "low"], ["y"])],
    "gelu": [node("Gelu", ["h"], ["y"])],
    "gelu_tanh": [node("Gelu", ["h"], ["y"], approximate="tanh")],
    "relu6": [node("Clip", ["h", "zero", "six"], ["y"])],
    "sigmoid": [node("Sigmoid", ["h"], ["y"])],
    "elu": [node("Elu", ["h"], ["y"])],
    "selu": [node("Selu", ["h"], ["y"])],
    "prelu": [node("PRelu", ["h", "slope"], ["y"])],
    "hard_sigmoid": [node("HardSigmoid", ["h"], ["y"])],
    "mish": [node("Mish", ["h"], ["y"])],
}
MAINS = {
    "Conv": ({"x": normal(1, 20, 5, 6)}, {"w": normal(24, 20, 1, 1) / 4, "slope": normal(24, 1, 1)}, ["x", "w"], 3),
    "Gemm": ({"x": normal(3, 20)}, {"w": normal(20, 10) / 4, "b": normal(10), "slope": normal(10)}, ["x", "w", "b"], 1),
    "Add": ({"x": normal(2, 3, 1), "z": normal(4)}, {"slope": normal(4)}, ["x", "z"], 1),
    "Sub": ({"x": normal(4), "z": normal(2, 3, 4)}, {"slope": normal(4)}, ["x", "z"], 1),
    "Mul": ({"x": normal(2, 3, 4)}, {"w": normal(3, 1), "slope": normal(4)}, ["w", "x"], 1),
}
"""Inputs, weights, the operator's arguments, and its kernels alone: a convolution has its pack and its unpack."""


def _pairs():
    for row, main in enumerate(MAINS):
        for column, activation in enumerate(ACTIVATIONS):
            yield pytest.param(main, activation, marks=[pytest.mark.slow] * (column % len(MAINS) != row))


@pytest.mark.parametrize(("main", "activation"), list(_pairs()))
def test_an_activation_adds_no_kernel(main, activation, intel_device):
    feeds, weights, arguments, alone = MAINS[main]
    model = make_model([node(main, arguments, ["h"]), *ACTIVATIONS[activation]], feeds, weights | BOUNDS, opset=20)
    assert len(run(model, feeds, intel_device).kernels) == alone


@pytest.mark.parametrize("workload", [Dense((2, 20), (10, 20)), Conv2d((1, 8, 3, 3), (10, 8, 1, 1))])
def test_rrelu_adds_no_kernel(workload, intel_device):
    inputs = {name: normal(*shape) for name, shape in workload.inputs.items()}
    bare = topi_intel.compile(workload)
    fused = topi_intel.compile(workload, epilogue=lambda x: activations.rrelu(x, lower=0.1, upper=0.5))
    (plain,) = bare.run(inputs)
    np.testing.assert_allclose(fused.run(inputs)[0], np.where(plain < 0, 0.3 * plain, plain), rtol=1e-5)
    assert len(fused.kernels) == len(bare.kernels)


READERS = {
    "conv": node("Conv", ["p", "w"], ["y"], pads=[1, 0, 0, 1]),
    "max": node("MaxPool", ["p"], ["y"], kernel_shape=[3, 2], pads=[1, 0, 0, 1]),
    "avg": node("AveragePool", ["p"], ["y"], kernel_shape=[3, 2], pads=[1, 0, 0, 1], strides=[2, 2], ceil_mode=1),
    "avg_counted": node("AveragePool", ["p"], ["y"], kernel_shape=[3, 2], pads=[1, 0, 0, 1], count_include_pad=1),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("mode", "fill"),
    [
        ("constant", 0),
        ("constant", -1.5),
        *(pytest.param(m, 0, marks=pytest.mark.slow) for m in ("reflect", "edge", "wrap")),
    ],
)
def test_a_pad_is_read_in_place(reader, mode, fill, intel_device):
    feeds = {"x": normal(1, 20, 5, 6) - 1}
    weights = {"pads": ints(0, 0, 2, 1, 0, 0, 1, 2), "fill": np.float32(fill), "w": normal(8, 20, 3, 2)}
    model = make_model([node("Pad", ["x", "pads", "fill"], ["p"], mode=mode), READERS[reader]], feeds, weights)
    assert len(run(model, feeds, intel_device).kernels) == 3


def test_a_value_that_is_also_an_output_is_stored(intel_device):
    feeds = {"x": normal(1, 8, 4, 4)}
    nodes = [node("Conv", ["x", "w"], ["h"]), node("Relu", ["h"], ["y"])]
    run(make_model(nodes, feeds, {"w": normal(20, 8, 1, 1)}, outputs=["y", "h"]), feeds, intel_device)


def test_a_residual_block_with_squeeze_and_excite_stays_packed(intel_device):
    feeds = {"x": normal(2, 3, 6, 6)}
    weights = {
        "w0": normal(24, 3, 1, 1),
        "w1": normal(6, 24, 1, 1),
        "w2": normal(24, 6, 1, 1),
        "scales": np.float32([1, 1, 2, 2]),
    }
    nodes = [
        node("Conv", ["x", "w0"], ["a"]),
        node("GlobalAveragePool", ["a"], ["g"]),
        node("Conv", ["g", "w1"], ["s"]),
        node("Conv", ["s", "w2"], ["e"]),
        node("Sigmoid", ["e"], ["gate"]),
        node("Mul", ["a", "gate"], ["m"]),
        node("Add", ["m", "a"], ["r"]),
        node("Resize", ["r", "", "scales"], ["u"]),
        node("Softmax", ["u"], ["y"], axis=1),
    ]
    *inner, unpack = run(make_model(nodes, feeds, weights), feeds, intel_device).kernels
    assert [kernel.workload.get("packed", True) for kernel in inner] == [True] * 5
    assert inner[1].workload["operator"] == "excitation"
    assert unpack.flops == 0


@pytest.mark.parametrize(("batch", "widths", "copies"), [(1, (16, 32, 5), 0), (1, (8, 32, 5), 1), (2, (16, 32, 5), 1)])
def test_whole_blocks_are_concatenated_in_place(batch, widths, copies, intel_device):
    feeds = {"x": normal(batch, 3, 4, 4)}
    weights = {f"w{i}": normal(width, 3, 1, 1) for i, width in enumerate(widths)} | {"w": normal(4, sum(widths), 1, 1)}
    nodes = [node("Conv", ["x", f"w{i}"], [f"p{i}"]) for i in range(3)]
    nodes += [node("Concat", ["p0", "p1", "p2"], ["c"], axis=1), node("Conv", ["c", "w"], ["y"])]
    model = run(make_model(nodes, feeds, weights), feeds, intel_device)
    assert templates_of(model).count("elementwise") == copies + 1  # and the unpack


@pytest.mark.parametrize(("batch", "first", "copies"), [(1, 16, 0), (1, 8, 2), (2, 16, 2)])
def test_whole_blocks_are_split_in_place(batch, first, copies, intel_device):
    feeds = {"x": normal(batch, 3, 4, 4)}
    weights = {"w": normal(first + 16, 3, 1, 1), "v": normal(16, 16, 3, 3), "sizes": ints(first, 16)}
    nodes = [node("Conv", ["x", "w"], ["c"]), node("Split", ["c", "sizes"], ["a", "b"], axis=1)]
    nodes += [node("Conv", ["b", "v"], ["d"], pads=[1] * 4), node("Add", ["d", "b"], ["e"])]
    nodes += [node("Concat", ["a", "b", "e"], ["f"], axis=1), node("MaxPool", ["f"], ["y"], kernel_shape=[2, 2])]
    model = run(make_model(nodes, feeds, weights), feeds, intel_device)
    assert templates_of(model).count("elementwise") == copies + 1  # and the unpack


def test_a_split_of_flattened_parts_reads_the_parts(intel_device):
    feeds, nodes = {"x0": normal(1, 3, 4, 4), "x1": normal(1, 3, 2, 3)}, []
    weights = {"wa": normal(8, 3, 1, 1), "wb": normal(5, 3, 1, 1), "flat": ints(1, 13, -1), "sizes": ints(8, 5)}
    for n in "01":
        nodes += [node("Conv", [f"x{n}", f"w{head}"], [head + n]) for head in "ab"]
        nodes += [node("Concat", ["a" + n, "b" + n], ["c" + n], axis=1), node("Reshape", ["c" + n, "flat"], ["r" + n])]
    nodes += [node("Concat", ["r0", "r1"], ["all"], axis=2), node("Split", ["all", "sizes"], ["y", "z"], axis=1)]
    model = run(make_model(nodes, feeds, weights, outputs=["y", "z"]), feeds, intel_device)
    assert templates_of(model).count("elementwise") == 2


def test_a_long_chain_is_cut_into_few_kernels(intel_device):
    feeds = {"v0": normal(5, 7)}
    nodes = [node("Tanh" if i % 2 else "Softplus", [f"v{i}"], [f"v{i + 1}"]) for i in range(120)]
    model = make_model(nodes, feeds, outputs=["v120"])
    assert_matches(model, feeds)
    assert len(topi_intel.compile(model).kernels) == 3


def test_an_infinity_stays_in_its_own_group(intel_device):
    feeds = {"x": normal(1, 24, 3, 3)}
    feeds["x"][0, 12:] = np.inf
    for outputs in (6, 32):
        model = make_model([node("Conv", ["x", "w"], ["y"], group=2)], feeds, {"w": np.abs(normal(outputs, 12, 1, 1))})
        run(model, feeds, intel_device)


@pytest.mark.parametrize(("operator", "masked"), [("ReduceMax", -np.inf), ("ReduceMin", np.inf)])
@pytest.mark.parametrize("axis", [0, 1])
def test_an_extreme_of_infinities_is_infinite(operator, masked, axis, intel_device):
    data = normal(40, 300)
    data[3], data[:, 3] = masked, masked
    model = topi_intel.compile(make_model([node(operator, ["x", "axes"], ["y"])], {"x": data}, {"axes": ints(axis)}))
    expected = (np.max if masked < 0 else np.min)(data, axis, keepdims=True)
    np.testing.assert_array_equal(model.run([data])[0], expected)


def test_computed_indices_feed_a_gather(intel_device):
    feeds = {"x": np.float32([2.5, 0.1, 3.9, 1.0]), "table": normal(4)}
    nodes = [node("Cast", ["x"], ["i"], to=6), node("Gather", ["table", "i"], ["g"]), node("Relu", ["g"], ["y"])]
    run(make_model(nodes, feeds), feeds, intel_device)


@pytest.mark.parametrize(("other", "kept"), [(1, False), (1e-30, True)])
def test_subnormal_weights_are_dropped_beside_ordinary_ones(other, kept):
    weight = np.float32([[1e-40, other]])
    model = topi_intel.compile(make_model([node("MatMul", ["x", "w"], ["y"])], {"x": normal(1, 1)}, {"w": weight}))
    (packed,) = model.plan.constants.values()
    assert (weight[0, 0] in packed) == kept and weight[0, 1] in packed


def test_a_shared_weight_is_stored_once(intel_device):
    weight = normal(128, 128) / 11
    nodes = [node("MatMul", [a, w], [b]) for a, w, b in ["xwa", "awb", "bcy"]]
    feeds = {"x": normal(4, 128)}
    compiled = run(make_model(nodes, feeds, {"w": weight, "c": weight.copy()}), feeds, intel_device)
    assert stored_bytes(compiled) == weight.nbytes


def test_a_tied_embedding_is_stored_once(intel_device):
    table = normal(320, 64)
    nodes = [node("Gather", ["table", "x"], ["rows"]), node("MatMul", ["rows", "head"], ["y"])]
    feeds = {"x": ints(319, 0, 17)}
    compiled = run(make_model(nodes, feeds, {"table": table, "head": table.T.copy()}), feeds, intel_device)
    assert stored_bytes(compiled) == table.nbytes


def test_identical_subexpressions_are_computed_once(intel_device):
    nodes = [node("Softmax", ["x"], ["a"]), node("Softmax", ["x"], ["b"]), node("Mul", ["a", "b"], ["y"])]
    feeds = {"x": normal(3, 20)}
    assert templates_of(run(make_model(nodes, feeds, {}), feeds, intel_device)) == ["softmax"]
