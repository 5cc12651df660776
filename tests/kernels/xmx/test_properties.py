"""Drawn shapes, types and configs for each template on the matrix engines, under emulation, against numpy."""

import dataclasses
import itertools

import numpy as np
import pytest

import topi_intel
from tests.support.open_sizes import at_drawn_sizes, opened
from topi_intel import registry
from topi_intel.kernels import lookup
from topi_intel.runtime import Executor
from topi_intel.shapes.symbolic import new_dimension
from topi_intel.target import FAMILIES, MATRIX_ENGINES
from topi_intel.workloads import BYTES, Attention, Conv2d, Dense
from topi_intel.workloads.draws import Draw

TEMPLATES = [template for template in registry.templates().values() if MATRIX_ENGINES in template.requires]
FORMS = [
    pytest.param(template, FAMILIES[target], id=f"{template.name}-{min(FAMILIES[target].lanes)}")
    for template in TEMPLATES
    for target in ("intel/xe-hpg", "intel/xe2")
    if template.declines_family(FAMILIES[target]) is None
]


def draw_workload(template, draw):
    while True:
        try:
            workload = draw.one(*template.operators).examples(draw)
            fields = {"dtype": draw.one("float16", "float16", *BYTES)}
            if fields["dtype"] in BYTES and isinstance(workload, Conv2d | Dense):
                fields["asymmetric"] = draw.one(False, True)
                fields |= {"pad_value": draw.one(0, 5, 127)} if isinstance(workload, Conv2d) else {}
            workload = dataclasses.replace(workload, **fields)
        except topi_intel.Error:
            continue
        if template.declines(workload) is None:
            return workload


def check(template, family, seed, device):
    draw = Draw(seed, min(family.lanes), *template.name.encode())
    workload = draw_workload(template, draw)
    config = draw.one(*template.space(workload, family))
    # A log from another release may hold a legal config that is not in the space.
    other = dataclasses.replace(config, **{k: draw.between(1, 3) for k in ("split", "depth") if hasattr(config, k)})
    config = draw.one(config, config if lookup.declines_config(workload, other, family) else other)
    # The epilogue is not zero at zero, so it shows a lane or a pixel that should have been left alone.
    model = topi_intel.compile(workload, config=config, target=family, epilogue=lambda x: x + 1, check=seed % 2 == 0)
    assert any("matrix_mad" in kernel.source for kernel in model.kernels)
    assert_right(Executor(model.plan, device, poison=True, guard=True, cache=False), workload, config, draw)


def check_open(template, family, seed, device):
    draw = Draw(seed, min(family.lanes), *template.name.encode())
    workloads = (opened(draw_workload(template, draw), draw) for _ in itertools.count())
    workload = next(each for each in workloads if each.symbols and template.declines(each) is None)
    fitted = (template.fit(workload, config) for config in template.space(workload.typical(), family))
    legal = [config for config in fitted if not lookup.declines_config(workload, config, family)]
    # An open axis cuts no tile down, and the driver takes minutes to build the emulation of a large one.
    registers = {config: template.effort(workload.typical(), config).registers for config in legal}
    config = draw.one(*(config for config in legal if registers[config] <= 1.6 * min(registers.values())))
    model = topi_intel.compile(workload, config=config, target=family, epilogue=lambda x: x + 1, check=True)
    executor = Executor(model.plan, device, poison=True, guard=True, cache=False)
    for fixed in itertools.islice(at_drawn_sizes(workload, draw), 4):
        assert_right(executor, fixed, f"as {workload} {config}", draw)


def assert_right(executor, workload, config, draw):
    inputs = workload.sample_inputs(draw.rng)
    (result,), expected = executor.run(inputs), workload.expected(inputs)[0] + 1
    # Sums are float32, so only the result and the epilogue are rounded. Those of bytes are exact.
    error = 0 if workload.dtype in BYTES else 2e-3 * np.abs(expected).max()
    np.testing.assert_allclose(result, expected, rtol=0, atol=error, err_msg=f"{workload} {config}")
    assert executor.damaged_buffers() == []


@pytest.mark.parametrize(("template", "family"), FORMS)
def test_a_draw(template, family, intel_device):
    check(template, family, 1, intel_device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2, 5))
@pytest.mark.parametrize(("template", "family"), FORMS)
def test_many_draws(template, family, seed, intel_device):
    check(template, family, seed, intel_device)


@pytest.mark.slow
@pytest.mark.parametrize(("template", "family"), FORMS)
def test_open_sizes(template, family, intel_device):
    check_open(template, family, 2, intel_device)


@pytest.mark.parametrize("target", ["intel/xe2", pytest.param("intel/xe-hpg", marks=pytest.mark.slow)])
@pytest.mark.parametrize("bias", [(), (1, 1, 40, 20)])
def test_attention_takes_extreme_scores(bias, target, intel_device):
    """Scores far past half's range, a query that sees no key, and a NaN that stays in its query."""
    workload = Attention((1, 1, 20, 16), *[(1, 1, 40, 16)] * 2, 0.3, bias=bias, dtype="float16")
    inputs = workload.sample_inputs(np.random.default_rng(0))
    inputs["query"][0, 0, :8] *= 1e4
    inputs["key"][0, 0, ::3] *= 1e4
    inputs["query"][0, 0, 9, 3] = np.nan
    if bias:
        inputs["bias"][0, 0, :, 10], inputs["bias"][0, 0, :35, 11] = -np.inf, np.finfo(np.float32).min
    config = dict(template="attention_dpas", lanes=min(FAMILIES[target].lanes), split=2)
    (result,) = topi_intel.compile(workload, config=config, target=target, device=intel_device).run(inputs)
    (expected,) = workload.expected(inputs)
    np.testing.assert_allclose(result, expected, rtol=0, atol=2e-3 * np.nanmax(np.abs(expected)))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["intel/xe-hpg", "intel/xe2"])
def test_causal_attention_splits_the_keys_of_a_growing_cache(target, intel_device):
    def attention(length, total):
        return Attention((1, 2, length, 16), *[(1, 1, total, 16)] * 2, 0.3, causal=total - length, dtype="float16")

    config = dict(template="attention_dpas", lanes=min(FAMILIES[target].lanes), split=2)
    workload = attention(new_dimension("length"), new_dimension("total"))
    model = topi_intel.compile(workload, config=config, target=target, device=intel_device)
    for fixed in (attention(1, 1), attention(70, 70), attention(37, 87)):
        inputs = fixed.sample_inputs(np.random.default_rng(0))
        np.testing.assert_allclose(model.run(inputs), fixed.expected(inputs), atol=5e-3)
