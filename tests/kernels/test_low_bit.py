"""int4 and int8 weights of float products stay narrow."""

import numpy as np
import onnx
import pytest

import topi_intel
from tests.support.compiled import run, stored_bytes, templates_of
from tests.support.models import ints, make_model, node, normal, reference
from topi_intel.choices.log import append
from topi_intel.choices.records import Record
from topi_intel.workloads import NarrowDense

INT4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("dtype", "bits"), [(INT4, 4), (np.int8, 8)], ids=str)
@pytest.mark.parametrize("block", [0, 32])
def test_dequantized_weights(block, dtype, bits, intel_device):
    shape = (4, 64) if block else (64,)
    weights = {"q": RNG.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (112, 64)).astype(dtype)}
    weights |= {"s": normal(*shape) / 2**bits, "z": RNG.integers(-3, 3, shape).astype(dtype)}
    nodes = [node("DequantizeLinear", "qsz", "w", axis=0 if block else 1, block_size=block), node("MatMul", "xw", "y")]
    feeds = {"x": normal(2, 3, 112)}
    model = run(make_model(nodes, feeds, weights, opset=21), feeds, intel_device)
    assert templates_of(model) == ["narrow_dense"]
    assert stored_bytes(model) <= 112 * 64 * bits // 8 + 5 * weights["s"].size


def test_an_embedding_widens_only_the_rows_that_are_read(intel_device):
    weights = {"q": RNG.integers(-8, 8, (300, 64)).astype(INT4), "s": normal(300, 2)}
    nodes = [node("DequantizeLinear", "qs", "w", axis=1, block_size=32), node("Gather", "wx", "y")]
    feeds = {"x": ints(299, 0, 7)}
    assert sum(run(make_model(nodes, feeds, weights, opset=21), feeds, intel_device).plan.buffers) < 300 * 64


def n_bits(**changes):
    attributes = dict(K=40, N=5, bits=4, block_size=16) | changes
    weights = {"q": RNG.integers(256, size=(5, 3, 8)).astype(np.uint8), "s": normal(15) / 8, "b": normal(5)}
    product = node("MatMulNBits", ["x", "q", "s", "", "", "b"], ["y"], domain="com.microsoft", **attributes)
    model = make_model([product], {"x": (3, 40)}, weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def test_matmul_n_bits_with_a_short_last_block(intel_device):
    assert templates_of(run(n_bits(), {"x": normal(3, 40)}, intel_device)) == ["narrow_dense"]


@pytest.mark.parametrize("length", [3, "length"])
def test_layers_of_one_input_that_are_split_into_heads_share_a_launch(length, intel_device, tmp_path):
    """The third has other blocks, and so stays apart."""
    nodes, weights = [], {"heads": np.array([0, 0, -1, 8]), "bias": normal(16)}
    for name, outputs, block in (("q", 32, 16), ("k", 16, 16), ("v", 16, 32)):
        weights[f"{name}.w"] = RNG.integers(256, size=(outputs, 64 // block, block // 2)).astype(np.uint8)
        weights[f"{name}.s"] = normal(outputs, 64 // block) / 8
        inputs = ["x", f"{name}.w", f"{name}.s", *["", "", "bias"] * (name == "k")]
        sizes = dict(K=64, N=outputs, block_size=block, domain="com.microsoft")
        nodes += [
            node("MatMulNBits", inputs, [f"{name}.flat"], **sizes),
            node("Reshape", [f"{name}.flat", "heads"], [name]),
        ]
    network = make_model(nodes, {"x": (1, length, 64)}, weights, "qkv")
    network.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    model, feeds = topi_intel.compile(network, device=intel_device), {"x": normal(1, 3, 64)}
    products = [each.workload for each in model.launches({"length": 3} if length != 3 else None) if each.flops]
    assert sorted(each["weight"][0] for each in products) == [16, 48]
    for result, expected in zip(model.run(feeds), reference(network, feeds), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-4)

    # A record of one of them, as in a log from before they shared a launch, still applies.
    keys, family = NarrowDense((3, 64), (16, 64), block=16), intel_device.family
    append(
        tmp_path / "log", [Record(intel_device.identity, family.name, keys, topi_intel.configs(keys, family)[1], 1.0)]
    )
    model = topi_intel.compile(network, device=intel_device, tuning_log=tmp_path / "log")
    origins = [each.origin for each in model.launches({"length": 3} if length != 3 else None) if each.flops]
    assert len(origins) == 3 and origins.count("tuned") == 1


def test_g_idx_with_groups_of_any_size_and_an_omitted_projection(intel_device):
    sizes = dict(K=40, N=5, block_size=16, domain="com.microsoft")
    weights = {"q": RNG.integers(256, size=(5, 3, 8)).astype(np.uint8), "s": normal(5, 3) / 8, "b": normal(5)}
    weights |= {"g": np.int32(RNG.permutation([0] * 21 + [2] * 19)), "e": np.zeros((0, 3, 8), np.uint8)}
    nodes = [
        node("MatMulNBits", [*"xqs", "", "g"], "y", **sizes),
        node("MatMulNBits", [*"xes", "", "", "b"], "z", **sizes),
    ]
    feeds = {"x": normal(3, 40)}
    y, z = topi_intel.compile(make_model(nodes, feeds, weights, "yz"), device=intel_device).run(feeds)
    numbers = np.stack([weights["q"] & 15, weights["q"] >> 4], -1).reshape(5, -1)[:, :40]
    np.testing.assert_allclose(y, feeds["x"] @ ((numbers - 8.0) * weights["s"][:, weights["g"]]).T, atol=1e-4)
    np.testing.assert_array_equal(z, np.tile(weights["b"], (3, 1)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bits": 3}, "3 bits"),
        ({"weight_prepacked": 1}, "weight_prepacked=1"),
        ({"K": 48}, "K and N"),
        ({"N": 6}, "6 x 3"),
    ],
)
def test_a_bad_matmul_n_bits_names_its_fault(changes, message):
    with pytest.raises(topi_intel.Error, match=message):
        topi_intel.compile(n_bits(**changes), target="intel/cpu")


def test_dynamic_quantisation_takes_two_launches(intel_device):
    nodes = [node("DynamicQuantizeLinear", "x", "qsz"), node("MatMulInteger", "qwz", "i"), node("Cast", "i", "f", to=1)]
    nodes += [node("Mul", "sv", "t"), node("Mul", "ft", "y")]
    feeds, weights = {"x": normal(5, 32)}, {"w": RNG.integers(-60, 60, (32, 20)).astype(np.int8), "v": normal(20)}
    kinds = templates_of(run(make_model(nodes, feeds, weights), feeds, intel_device))
    assert kinds == ["byte_range", "elementwise", "dense"]
