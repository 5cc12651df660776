"""Whole networks and the tuner on the engines' templates, under emulation."""

import dataclasses
import logging

import numpy as np
import pytest

import topi_intel
from tests.support.compiled import layers, parsed
from tests.support.devices import WIDE_ENGINES, fake, ip
from tests.support.models import make_model, node, normal, reference
from tests.support.quantized import quantized_by_onnx_runtime
from topi_intel.choices.log import read_log
from topi_intel.frontend import networks
from topi_intel.runtime import Executor
from topi_intel.workloads import Dense, Softmax

both_widths = pytest.mark.parametrize("target", ["intel/xe-hpg", "intel/xe2"])


def check(model, feeds, device, **options):
    compiled = topi_intel.compile(model, device=device, precision="float16", **options)
    flops = [(kernel.flops, "matrix_mad" in kernel.source) for kernel in compiled.kernels]
    assert sum(count for count, engines in flops if engines) > 0.8 * sum(count for count, _ in flops)
    for result, expected in zip(compiled.run(feeds), reference(model, feeds), strict=True):
        np.testing.assert_allclose(result, expected, rtol=0, atol=2e-2 * np.abs(expected).max())
    return compiled


@pytest.mark.slow
@both_widths
def test_each_kind_of_layer_in_checked_mode(target, intel_device):
    check(layers(), {"x": normal(1, 3, 112, 112)}, intel_device, target=target, check=True)


@pytest.mark.slow
def test_resnet18(intel_device):
    """At 8 lanes only: the emulation of its 2-D block reads takes minutes to build."""
    check(networks.build("resnet18"), {"input": normal(*networks.DEFAULT_SHAPE)}, intel_device, target="intel/xe-hpg")


@pytest.mark.slow
@both_widths
def test_a_quantised_network_gives_the_same_bytes_as_without_engines(target, intel_device, tmp_path):
    feeds = {"x": normal(1, 3, 112, 112)}
    path = quantized_by_onnx_runtime(layers(), [feeds], tmp_path, per_channel=True)
    engines, plain = (topi_intel.compile(path, target=t, device=intel_device) for t in (target, "intel/xe-lp"))
    assert any("matrix_mad_k32" in kernel.source for kernel in engines.kernels)
    for result, expected in zip(engines.run(feeds), plain.run(feeds), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.slow
@both_widths
def test_an_open_length_stays_on_the_engines(target, intel_device):
    nodes = []
    for name, order in dict(q=[0, 2, 1, 3], k=[0, 2, 3, 1], v=[0, 2, 1, 3]).items():
        nodes.append(node("MatMul", ["x", f"{name}.w"], [f"{name}.flat"]))
        nodes.append(node("Reshape", [f"{name}.flat", "heads"], [f"{name}.heads"]))
        nodes.append(node("Transpose", [f"{name}.heads"], [name], perm=order))
    nodes += [node("MatMul", ["q", "k"], ["scores"]), node("Softmax", ["scores"], ["powers"])]
    nodes.append(node("MatMul", ["powers", "v"], ["y"]))
    weights = {f"{name}.w": normal(512, 32) / 32 for name in "qkv"} | {"heads": np.array([0, 0, 2, 16])}
    model = make_model(nodes, {"x": ("batch", "length", 512)}, weights)
    compiled = topi_intel.compile(model, target=target, device=intel_device, precision="float16")
    assert {kernel.config["template"] for kernel in compiled.kernels if kernel.flops} == {
        "dense_dpas",
        "attention_dpas",
    }
    for feeds in ({"x": normal(*shape, 512)} for shape in ((1, 1), (2, 37), (1, 64))):
        (result,), (expected,) = compiled.run(feeds), reference(model, feeds)
        np.testing.assert_allclose(result, expected, rtol=0, atol=2e-2 * np.abs(expected).max())


def test_a_view_is_stored_for_a_loop_that_reads_in_place(intel_device):
    nodes = [node("Transpose", ["x"], ["turned"]), node("MatMul", ["turned", "w"], ["y"])]
    model = make_model(nodes, {"x": (256, 96)}, {"w": normal(256, 128) / 16})
    *_, stored, product = check(model, {"x": normal(256, 96)}, intel_device, target="intel/xe2").kernels
    assert stored.name.startswith("store_view") and "2d_block_read_16b" in product.source


@pytest.mark.slow
@both_widths
def test_the_tuner_runs_them(target, intel_device, tmp_path):
    workload, log = Dense((32, 256), (256, 256), "int8"), tmp_path / "log.jsonl"
    topi_intel.tune(workload, log, trials=6, target=target, device=intel_device)
    trials = [record for record in read_log(log) if record.config.template == "dense_dpas" and not record.final]
    assert any(record.seconds for record in trials) and {record.failure for record in trials} <= {None, "spill"}


def test_float32_on_a_device_with_engines_says_so_once(caplog):
    device = fake("Arc for a notice", ip_version=ip(20, 1), compute_units=160, **WIDE_ENGINES)
    extensions = {"cl_khr_fp16", "cl_intel_subgroups_short"}
    device, dense = dataclasses.replace(device, extensions=device.extensions | extensions), Dense((1, 16), (16, 16))
    with caplog.at_level(logging.WARNING, "topi_intel"):
        topi_intel.compile(dense, device=device, precision="float16")
        topi_intel.compile(Softmax((1, 16)), device=device)
        assert not caplog.messages
        nodes = [node("MatMul", ["x", "v"], ["hidden"]), node("Relu", ["hidden"], ["positive"])]
        nodes.append(node("MatMul", ["positive", "w"], ["y"]))
        topi_intel.compile(make_model(nodes, {"x": (8, 16)}, {"v": normal(16, 32), "w": normal(32, 16)}), device=device)
    assert len(caplog.messages) == 1 and 'precision "float16"' in caplog.messages[0]


CHAINS = {
    "convolutions": """(float[2,120,13,11] x) => (y) { a = Conv(x, w1) b = Relu(a) c = Conv<pads=[1,1,1,1]>(b, w3)
        d = Add(c, b) e = Conv<pads=[1,1,1,1], strides=[2,2]>(d, w3) f = Sigmoid(e)
        y = Conv<pads=[0,1,2,1]>(f, w3) }""",
    "dense layers": """(float[2,99,256] x) => (y) { a = LayerNormalization(x, ones) b = MatMul(a, w) c = Tanh(b)
        d = Reshape(c, rows) e = MatMul(d, w) f = Add(e, d) y = MatMul(f, w) }""",
}


@pytest.mark.parametrize("name", CHAINS)
def test_on_arc_a_a_producer_stores_the_layout_that_its_reader_needs(name, intel_device, tmp_path):
    weights = dict(w1=normal(120, 120, 1, 1) / 11, w3=normal(120, 120, 3, 3) / 33, w=normal(256, 256) / 16)
    network = parsed(CHAINS[name], ones=np.ones(256, np.float32), rows=np.array([198, 256]), **weights)
    model = topi_intel.compile(network, target="intel/arc-a770", precision="float16")
    assert sum("matrix_mad" in kernel.source for kernel in model.kernels) >= 3
    assert not [kernel.name for kernel in model.kernels if "_halo_" in kernel.name[20:] or "_rows_" in kernel.name]
    model.save(tmp_path / "saved.tpi")
    executor = Executor(topi_intel.load(tmp_path / "saved.tpi").plan, intel_device, poison=True, guard=True)
    for scale in (100, 1):  # The padding is still zeros in a second run.
        feeds = {"x": normal(*model.inputs[0].shape) * scale}
        (result,), (expected,) = executor.run(feeds), reference(network, feeds)
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-2 * np.abs(expected).max())
    assert executor.damaged_buffers() == []
