"""Each template is compiled once with open sizes, and run at many, in checked mode."""

import itertools

import numpy as np
import pytest

import topi_intel
from tests.support.draws import NAMES, draw_workload
from tests.support.open_sizes import KINDS, at_drawn_sizes, opened
from topi_intel import registry
from topi_intel.kernels import lookup
from topi_intel.runtime import Executor
from topi_intel.workloads.draws import Draw

OPEN = [name for name in NAMES if registry.templates()[name].takes_open_sizes]


def check(name, seed, device, check=True):
    number = list(registry.templates()).index(name)
    draw, family, template = Draw(seed, number), KINDS[(seed + number) % len(KINDS)], registry.templates()[name]
    workloads = (opened(draw_workload(name, draw), draw) for _ in itertools.count())
    workload = next(each for each in workloads if each.symbols and template.declines(each) is None)
    fitted = (template.fit(workload, config) for config in template.space(workload.typical(), family))
    config = draw.one(*([c for c in fitted if not lookup.declines_config(workload, c, family)] or [None]))
    model = topi_intel.compile(workload, config=config, target=family, epilogue=lambda x: x * 0.5 + 1, check=check)
    executor = Executor(model.plan, device, poison=True, guard=True, cache=False)
    for fixed in itertools.islice(at_drawn_sizes(workload, draw), 6):
        inputs = fixed.sample_inputs(draw.rng)
        (result,), (expected,) = executor.run(inputs), fixed.expected(inputs)
        said = f"{workload} {fixed} {config} {family.name}"
        np.testing.assert_allclose(result, expected * 0.5 + 1, rtol=2e-5, atol=2e-5, err_msg=said)
        assert executor.damaged_buffers() == []


@pytest.mark.parametrize("name", ["conv2d_pixels", "dense", "norm", "attention", "elementwise"])
def test_one_draw(name, intel_device):
    check(name, 0, intel_device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", OPEN)
def test_more_draws(name, seed, intel_device):
    check(name, seed, intel_device)
