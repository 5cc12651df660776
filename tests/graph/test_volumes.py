"""3-D convolutions and pools on the 2-D templates, against ONNX Runtime."""

import numpy as np
import pytest
from tvm import relax

import topi_intel
from tests.support.compiled import agrees, parsed, relax_module, templates_of
from tests.support.models import make_model, node, normal, reference
from topi_intel.workloads.draws import Draw

UNET = """(float[{}] x) => (float[] y, float[] mean) {{
    c1 = Conv<pads = [1, 1, 1, 1, 1, 1]>(x, w1, b1)  r1 = Relu(c1)
    p = MaxPool<kernel_shape = [2, 2, 2], strides = [2, 2, 2]>(r1)
    c2 = Conv<pads = [1, 1, 1, 1, 1, 1]>(p, w2)  n = BatchNormalization(c2, b1, b1, b1, positive)  s = Add(n, p)
    y = ConvTranspose<strides = [2, 2, 2]>(s, w3)  mean = GlobalAveragePool(s)
}}"""
WEIGHTS = dict(w1=normal(16, 2, 3, 3, 3), w2=normal(16, 16, 3, 3, 3), w3=normal(16, 3, 2, 2, 2), b1=normal(16))
WEIGHTS["positive"] = np.exp(normal(16))


def test_a_layer_is_one_launch_and_stores_only_its_result(intel_device):
    network = parsed(UNET.format("2, 2, 4, 6, 8"), **WEIGHTS)
    model = topi_intel.compile(network, device=intel_device)
    agrees(model, network, {"x": normal(2, 2, 4, 6, 8)})
    kinds = sorted(kernel.workload["operator"] for kernel in model.kernels)
    assert kinds == ["conv2d", "conv2d", "conv2d", "elementwise", "global_pool", "pool2d"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"check": True}, {"target": "intel/portable"}, {"precision": "float16"}])
def test_open_sizes_and_other_modes(options):
    network = parsed(UNET.format("n, 2, d, h, w"), **WEIGHTS)
    model = topi_intel.compile(network, **options)
    assert "generic" not in templates_of(model)
    for shape in (1, 2, 2, 2, 2), (2, 2, 5, 7, 19):
        agrees(model, network, {"x": normal(*shape)}, 1e-2 if "precision" in options else 1e-4)
    with pytest.raises(topi_intel.Error, match="small"):
        model.run([normal(1, 2, 1, 1, 4)])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_any_window(seed, intel_device):
    draw, kind = Draw(seed), ("Conv", "ConvTranspose", "MaxPool", "AveragePool")[seed % 4]
    groups, inputs, outputs = draw.one((1, 3, 7), (1, 20, 32), (18, 1, 1), (2, 3, 4))
    kernel = draw.between(1, 3, 3)
    window = dict(kernel_shape=kernel, strides=draw.between(1, 3, 3), dilations=draw.between(1, 2, 3))
    window["pads"] = [draw.between(0, size - 1) for size in kernel * 2]
    feeds, weights = {"x": normal(draw.one(1, 2), groups * inputs, *draw.between(5, 8, 3))}, {}
    if kind == "Conv":
        weights["w"] = normal(groups * outputs, inputs, *kernel)
    elif kind == "ConvTranspose":
        weights["w"] = normal(groups * inputs, outputs, *kernel)
        window["output_padding"] = [draw.between(0, stride - 1) for stride in window["strides"]]
    else:
        window["ceil_mode"] = seed // 4 % 2
    window |= {"group": groups} if weights else {"count_include_pad": seed // 8} if kind == "AveragePool" else {}
    layer = node(kind, [*feeds, *weights], ["y"], **window)
    if seed < 2:
        feeds, weights = feeds | weights, {}
    network = make_model([layer], feeds, weights)
    model = topi_intel.compile(network, device=intel_device, check=True)
    agrees(model, network, feeds)
    assert "generic" not in templates_of(model)


@pytest.mark.slow
def test_an_average_at_the_edge_is_exact():
    x = np.arange(1, 101, dtype=np.float32).reshape(1, -1, 1, 1, 1) * np.ones((4, 5, 6), np.float32)
    network = make_model([node("AveragePool", "x", "y", kernel_shape=[3, 7, 3], pads=[1, 3, 1] * 2)], {"x": x})
    np.testing.assert_array_equal(topi_intel.compile(network).run([x])[0], x)


@pytest.mark.slow
def test_a_quantised_layer_runs_in_int8():
    network = parsed(
        """(uint8[1, 8, 4, 5, 6] x) => (float[] y) {
            a = DequantizeLinear(x, scale, zero)  b = DequantizeLinear<axis = 0>(w, scales)
            y = Conv<pads = [1, 1, 1, 1, 1, 1]>(a, b)
        }""",
        **dict(scale=np.float32(0.1), zero=np.uint8(100), scales=np.exp(normal(16))),
        w=np.int8(normal(16, 8, 3, 3, 3) * 20),
    )
    feeds, model = {"x": np.uint8(normal(1, 8, 4, 5, 6) * 20 + 120)}, topi_intel.compile(network)
    agrees(model, network, feeds)
    assert [k.workload["dtype"] for k in model.kernels if k.workload["operator"] == "conv2d"] == ["uint8"]


@pytest.mark.slow
def test_channels_last_and_adaptive_pools_from_relax():
    def layers(x, w):
        y = relax.op.nn.conv3d(x, w, data_layout="NDHWC", kernel_layout="DHWIO")
        return [relax.op.nn.adaptive_avg_pool3d(y, size, layout="NDHWC") for size in ((2, 1, 3), (1, 1, 1))]

    x, w = normal(1, 5, 6, 8, 3), normal(2, 3, 3, 3, 5)
    feeds = {"x": np.moveaxis(x, 4, 1), "w": w.transpose(4, 3, 0, 1, 2)}
    y = np.moveaxis(reference(make_model([node("Conv", "xw", "y")], feeds), feeds)[0], 1, 4)
    model = topi_intel.compile(relax_module(layers, x, w))
    parts, whole = model.run([x, w])
    np.testing.assert_allclose(parts, y.reshape(1, 2, 2, 1, 4, 3, 2, 5).mean((2, 4, 6)), atol=1e-4)
    np.testing.assert_allclose(whole, y.mean((1, 2, 3), keepdims=True), atol=1e-4)
    assert "generic" not in templates_of(model)


@pytest.mark.slow
@pytest.mark.parametrize(("side", "engines"), [(6, True), (256, False)])
def test_matrix_engines_take_rows_that_can_be_stored(side, engines):
    shape, window = (1, 16, side, side, side), {"pads": [1] * 6}
    nodes = [node("Conv", "xv", "a"), node("Conv", "aw", "y", **window)]
    network = make_model(nodes, {"x": shape}, {"v": normal(16, 16, 1, 1, 1), "w": WEIGHTS["w2"]})
    model = topi_intel.compile(network, target="intel/xe2", precision="float16")
    assert any("dpas" in kernel.name and "9x3" in kernel.name for kernel in model.kernels) == engines
    if engines:
        agrees(model, network, {"x": normal(*shape)}, 1e-2)
