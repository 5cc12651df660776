"""Two dense layers of one input, and the formula in which they meet, as one launch."""

import dataclasses

import numpy as np
import pytest

import topi_intel
from tests.support.compiled import agrees_at_each
from tests.support.layers import Net
from tests.support.models import normal
from tests.support.open_sizes import KINDS
from topi_intel.choices.log import append
from topi_intel.choices.records import Record
from topi_intel.kernels import lookup
from topi_intel.runtime import Executor
from topi_intel.target import FAMILIES
from topi_intel.workloads import Dense, NarrowDense
from topi_intel.workloads.draws import Draw

TARGET = "intel/xe-lp"


def feed_forward(meet, shape=(3, 40), outputs=48):
    net = Net()
    gate, up = (net.op("MatMul", "x", net.constant(40, outputs, scale=0.2)) for _ in range(2))
    return net.model(shape, *meet(net, gate, up))


def swish_gate(net, gate, up):
    return [net.op("Mul", net.activated(gate, "swish", 0), up)]


def biased(net, gate, up):
    return [net.op("Sub", net.op("Add", up, net.constant(48)), net.op("Tanh", net.op("Add", gate, net.constant(48))))]


@pytest.mark.parametrize("meet", [swish_gate, biased])
def test_they_are_one_launch(meet, intel_device):
    model = agrees_at_each(feed_forward(meet), {"x": normal(3, 40)}, target=TARGET)
    assert [kernel.workload["gated"] for kernel in model.kernels] == [True]


@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 5e-3), ("bfloat16", 3e-2)])
@pytest.mark.parametrize("target", [TARGET, pytest.param("intel/xe2", marks=pytest.mark.slow)])
def test_in_16_bits(precision, tolerance, target, intel_device):
    options = dict(tolerance=tolerance, target=target, precision=precision)
    model = agrees_at_each(feed_forward(biased, (20, 40)), {"x": normal(20, 40)}, **options)
    assert any(kernel.workload.get("gated") for kernel in model.kernels if kernel.workload)


def test_one_launch_serves_every_length(intel_device):
    feeds = ({"x": normal(2, length, 40)} for length in (1, 37, 0))
    model = agrees_at_each(feed_forward(swish_gate, (2, "length", 40)), *feeds, target=TARGET)
    assert len(model.launches({"length": 1})) == len(model.launches({"length": 37})) == 1


@pytest.mark.parametrize("outputs", [48, 20])
def test_they_stay_apart_if_both_are_kept_or_not_in_whole_blocks(outputs, intel_device):
    def meet(net, gate, up):
        return [*swish_gate(net, gate, up), *[gate, up] * (outputs == 48)]

    model = agrees_at_each(feed_forward(meet, outputs=outputs), {"x": normal(3, 40)}, target=TARGET)
    assert sum(kernel.workload["operator"] == "dense" for kernel in model.kernels) == 2


def test_a_log_of_one_layer_still_applies(tmp_path):
    layer = Dense((3, 40), (48, 40))
    config = topi_intel.configs(layer, TARGET)[1]
    append(tmp_path / "log.jsonl", [Record("a GPU", TARGET, layer, config, 1e-3)])
    model = topi_intel.compile(feed_forward(swish_gate), target=TARGET, tuning_log=tmp_path / "log.jsonl")
    assert [(kernel.config, kernel.origin) for kernel in model.kernels] == [(config.to_json(), "tuned")] * 2


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
def test_drawn_configs(seed, intel_device):
    draw, family = Draw(seed), [*KINDS[1:], FAMILIES["intel/xe-hpg"]][seed % 5]
    engines = bool(family.features)
    layer = (Dense, NarrowDense)[seed % 2].examples(draw)
    weight, dtype = (draw.one(32, 96, 128), layer.weight[1]), "float16" if engines else "float32"
    fields = {"zero_dtype": draw.one("", "uint8")} if seed % 2 else {}
    layer = dataclasses.replace(layer, weight=weight, dtype=dtype, gated=True, **fields)
    config = draw.one(*(each for each in lookup.space(layer, family) if ("dpas" in each.template) == engines))
    model = topi_intel.compile(layer, config=config, target=family, epilogue=lambda x: x + 1, check=True)
    inputs = layer.sample_inputs(draw.rng)
    (result,), (expected,) = Executor(model.plan, intel_device, poison=True).run(inputs), layer.expected(inputs)
    error = (4e-3 if engines else 2e-5) * np.abs(expected + 1).max()
    np.testing.assert_allclose(result, expected + 1, rtol=0, atol=error, err_msg=f"{layer} {config}")
