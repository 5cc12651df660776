"""A sum is stored over its residual, but only where nothing else needs that."""

import numpy as np
import pytest

from tests.support.layers import Net
from tests.support.models import normal, reference
from topi_intel import api, frontend
from topi_intel.choices import Chooser
from topi_intel.kernels import lookup
from topi_intel.runtime import Executor
from topi_intel.target import FAMILIES, cpu_family
from topi_intel.workloads import Conv2d
from topi_intel.workloads.draws import Draw

SHAPE = (1, 32, 9, 7)


def overwriting(model, device, chooser=None, precision="float32", tolerance=1e-4):
    """Check two runs. Returns the kernels that take one stretch of memory twice."""
    plan = api.build_plan(frontend.load(model, None), chooser or Chooser(device.family), precision=precision)
    executor, feeds = Executor(plan, device, poison=True, guard=True), {"x": normal(*SHAPE)}
    for _ in range(2):
        for result, expected in zip(executor.run(feeds), reference(model, feeds), strict=True):
            np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    found = [kernel for kernel in plan.kernels if len(set(kernel.args)) < len(kernel.args)]
    for kernel in found:
        params = kernel.source.split(f"{kernel.name}(")[-1].split(")")[0].split(", ")
        assert [kernel.args.count(view) == 1 for view in kernel.args] == ["restrict" in each for each in params]
    return found


def residual_block(net, taps=1):
    residual = net.op("Relu", net.conv("x", 32, 32))
    return residual, net.conv(net.op("Relu", net.conv(residual, 48, 32)), 32, 48, taps)


def test_a_chain_of_sums_stays_in_one_place(intel_device):
    net = Net()
    x = net.op("Add", *residual_block(net))
    x = net.op("Add", x, net.conv(net.op("Relu", net.conv(x, 48, 32)), 32, 48))
    first, second = overwriting(net.model(SHAPE, net.conv(x, 8, 32)), intel_device)
    assert max(first.args, key=first.args.count) == max(second.args, key=second.args.count)


def read_later(net, residual, y):
    return net.op("Mul", net.conv(net.op("Add", residual, y), 32, 32, 3), net.conv(residual, 32, 32, 3))


def read_elsewhere(net, residual, y):
    bounds = {"start": [-1], "end": [-100], "axis": [3], "step": [-1]}
    net.weights |= {name: np.array(value) for name, value in bounds.items()}
    return net.op("Add", net.op("Add", y, residual), net.op("Slice", residual, *bounds))


def read_as_data(net, residual, _):
    return net.op("Add", residual, net.conv(residual, 32, 32, 3))


@pytest.mark.parametrize("reader", [read_later, read_elsewhere, read_as_data])
def test_a_residual_with_another_reader_is_kept(reader, intel_device):
    net = Net()
    y = net.conv(reader(net, *residual_block(net)), 8, 32)
    found = overwriting(net.model(SHAPE, y), intel_device)
    assert len(found) == (reader is read_later)  # There, the product is stored over one of its factors.
    assert all(kernel.workload["weight"][2] == 3 for kernel in found)


def test_a_part_of_a_concatenation_is_kept(intel_device):
    net = Net()
    residual, y = residual_block(net)
    joined = net.op("Concat", residual, net.op("Add", residual, y), axis=1)
    assert overwriting(net.model(SHAPE, net.conv(joined, 8, 64), net.conv(joined, 8, 64, 3)), intel_device) == []


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_drawn_configs_store_each_element_once(seed, intel_device):
    draw, net = Draw(seed), Net()
    family = [cpu_family(16), FAMILIES["intel/xe-lp"], FAMILIES["intel/xe2"]][seed % 3]
    precision, tolerance = ("float16", 5e-3) if family.name == "intel/xe2" else ("float32", 1e-4)
    taps = draw.one(1, 3, 3)
    last = Conv2d((1, 48, *SHAPE[2:]), (32, 48, taps, taps), padding=taps // 2, dtype=precision)
    space = lookup.space(last, family)
    template = draw.one(*dict.fromkeys(config.template for config in space))
    config = draw.one(*(config for config in space if config.template == template))
    model = net.model(SHAPE, net.conv(net.op("Add", *residual_block(net, taps)), 8, 32))
    (kernel,) = overwriting(model, intel_device, Chooser(family, given={last: config}), precision, tolerance)
    assert kernel.config == config.to_json()
