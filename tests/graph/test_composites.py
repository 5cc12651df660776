"""Chains of layers in one kernel: which are found, and that each layer keeps its own epilogue."""

import numpy as np
import pytest

import topi_intel
from tests.support.compiled import templates_of
from tests.support.layers import Net
from tests.support.models import normal, reference
from topi_intel import api, frontend
from topi_intel.choices import Chooser
from topi_intel.choices.log import append
from topi_intel.choices.records import Record
from topi_intel.choices.tables import best_fused
from topi_intel.runtime import Executor
from topi_intel.target import FAMILIES, cpu_family
from topi_intel.workloads import Composite, InvertedResidual

CPU = cpu_family(16)


def fused(model, device, *shapes, family=CPU, precision="float32", tolerance=1e-4):
    """Compile with every composite in one kernel, and check at each shape. Returns the templates, without copies."""
    chooser = Chooser(family, lambda w: [best_fused(w, family)] if isinstance(w, Composite) else [])
    plan = api.build_plan(frontend.load(model, None), chooser, precision=precision)
    executor = Executor(plan, device, poison=True, guard=True)
    for shape in shapes:
        feeds = {"x": normal(*shape)}
        for result, expected in zip(executor.run(feeds), reference(model, feeds), strict=True):
            np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max())
        assert executor.damaged_buffers() == []
    return [name for name in templates_of(plan) if name != "elementwise"]


def block(shape, activation="Clip", taps=3, stride=1):
    net = Net()
    y = net.conv(net.hidden("x", shape[1], 40, activation, taps, stride), shape[1], 40)
    return net.model(shape, net.op("Add", "x", y) if stride == 1 else y)


@pytest.mark.parametrize(
    ("activation", "taps", "stride"),
    [
        ("Clip", 3, 1),
        ("Sigmoid", 5, 2),  # It is not zero at zero, and the padding after it must be.
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("swish", 5, 1), ("PRelu", 3, 2), ("HardSwish", 3, 1)]
        ),
    ],
)
def test_an_inverted_residual_is_one_kernel(activation, taps, stride, intel_device):
    shape = (2, 12, 9, 11)
    assert fused(block(shape, activation, taps, stride), intel_device, shape) == ["inverted_residual"]


@pytest.mark.parametrize(
    ("target", "precision", "tolerance"),
    [
        ("intel/xe2", "float16", 5e-3),
        pytest.param("intel/xe-hpg", "float16", 5e-3, marks=pytest.mark.slow),
        pytest.param("intel/xe2", "bfloat16", 3e-2, marks=pytest.mark.slow),
    ],
)
def test_it_runs_on_the_matrix_engines(target, precision, tolerance, intel_device):
    shape, options = (1, 12, 5, 6), dict(family=FAMILIES[target], precision=precision, tolerance=tolerance)
    assert fused(block(shape, "Sigmoid"), intel_device, shape, **options) == ["inverted_residual_dpas"]


def test_one_kernel_serves_every_picture_size(intel_device):
    shapes = (1, 12, 1, 1), (2, 12, 19, 7), (1, 12, 5, 61)
    assert fused(block(("n", 12, "h", "w"), "Sigmoid"), intel_device, *shapes) == ["inverted_residual"]


def test_either_side_of_an_excitation_is_fused(intel_device):
    net, shape = Net(), (2, 12, 8, 7)
    y = net.conv(net.excited(net.hidden("x", 12, 40, "HardSwish", 5), 40), 12, 40)
    templates = fused(net.model(shape, net.op("Add", "x", y)), intel_device, shape)
    assert templates == ["inverted_residual", "excitation", "inverted_residual"]


def test_a_first_layer_takes_its_pool(intel_device):
    net, shape = Net(), (1, 3, 37, 30)
    first = net.op("LeakyRelu", net.conv("x", 24, 3, 7, 2))
    pooled = net.op("MaxPool", first, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    assert fused(net.model(shape, net.op("Neg", pooled)), intel_device, shape) == ["pooled_conv2d"]


def test_a_hidden_tensor_with_another_reader_is_stored(intel_device):
    net, shape = Net(), (1, 12, 6, 6)
    hidden = net.hidden("x", 12, 40)
    templates = fused(net.model(shape, net.conv(hidden, 12, 40), hidden), intel_device, shape)
    assert templates[0] == "inverted_residual" and len(templates) == 2


def test_an_inner_layer_may_add_a_tensor(intel_device):
    net, shape = Net(), (1, 24, 7, 6)
    expanded = net.op("Add", net.conv("x", 24, 24), "x")
    y = net.conv(net.op("Mul", net.conv(expanded, 24, 24, 3, 1, 24), "x"), 10, 24)
    assert fused(net.model(shape, y), intel_device, shape) == ["inverted_residual"]


def test_only_a_bias_that_nothing_goes_before_starts_a_sum(intel_device):
    net, shape = Net(), (1, 24, 5, 6)
    bare = net.op("Conv", "x", net.constant(24, 24, 1, 1, scale=0.2))
    expanded = net.op("Mul", net.op("Add", bare, net.constant(24, 1, 1)), bare)
    window = net.op("Conv", expanded, net.constant(24, 1, 3, 3), pads=[1] * 4, group=24)
    y = net.conv(net.op("Add", window, net.constant(24, 5, 6)), 10, 24)
    assert fused(net.model(shape, y), intel_device, shape) == ["inverted_residual"]


def test_a_log_of_the_parts_applies_until_the_whole_has_a_record(tmp_path, intel_device):
    shape, family, log = (1, 16, 56, 56), intel_device.family, tmp_path / "log.jsonl"
    whole, model = InvertedResidual(shape, (40, 16, 1, 1), 3, 16, padding=1), block(shape)

    def kernels(*records):
        append(log, [Record(intel_device.identity, family.name, *record, 1e-3) for record in records])
        compiled = topi_intel.compile(model, device=intel_device, tuning_log=log)
        return [(k.config, k.origin) for k in compiled.kernels if k.config["template"] != "elementwise"]

    parts = [(part, topi_intel.configs(part, family)[1]) for part in whole.parts()]
    assert kernels(*parts) == [(config.to_json(), "tuned") for _, config in parts]
    config = best_fused(whole, family)
    assert kernels((whole, config)) == [(config.to_json(), "tuned")]
