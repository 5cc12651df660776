"""Drawn shapes, attributes and configs for every template, against numpy."""

import dataclasses

import numpy as np
import pytest

import topi_intel
from tests.support.draws import CPU_NAMES, NAMES, draw_workload
from tests.support.open_sizes import KINDS
from tests.support.samples import reference
from topi_intel import registry
from topi_intel.choices.tables import hand_written
from topi_intel.kernels import lookup
from topi_intel.kernels.gemm.simd import SHARING, TileConfig
from topi_intel.runtime import Executor
from topi_intel.target import FAMILIES, cpu_family
from topi_intel.workloads import Dense
from topi_intel.workloads.draws import Draw

EVERY_FAMILY = [*FAMILIES.values(), cpu_family(8)]


def draw_config(name, workload, family, draw):
    """A config of the space, or a legal one beside it, as a log from another release may hold."""
    template = registry.templates()[name]
    config = draw.one(*(template.space(workload, family) or [template.config()]))
    if isinstance(config, TileConfig):
        other = dataclasses.replace(
            config, share=draw.one(*SHARING), split=draw.between(1, 3), unroll=draw.between(1, 16)
        )
        config = draw.one(config, config if lookup.declines_config(workload, other, family) else other)
    return config


def check(name, seed, device):
    number = NAMES.index(name)
    check_on(name, Draw(seed, number), KINDS[(seed + number) % len(KINDS)], seed, device)


def check_on(name, draw, family, seed, device):
    workload = draw_workload(name, draw)
    config = draw_config(name, workload, family, draw)
    # The epilogue is not zero at zero, so it shows a lane or a pixel that should have been left alone.
    model = topi_intel.compile(
        workload, config=config, target=family, epilogue=lambda x: x * 0.5 + 1, check=seed % 2 == 0
    )
    inputs = workload.sample_inputs(draw.rng)
    executor = Executor(model.plan, device, poison=True, guard=True, cache=False)
    (result,) = executor.run(inputs)
    np.testing.assert_allclose(
        result,
        reference(workload, inputs) * 0.5 + 1,
        rtol=2e-5,
        atol=2e-5,
        err_msg=f"{workload} {config} {family.name}",
    )
    assert executor.damaged_buffers() == []


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", NAMES)
def test_a_few_draws(name, seed, intel_device):
    check(name, seed, intel_device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2, 17))
@pytest.mark.parametrize("name", NAMES)
def test_many_draws(name, seed, intel_device):
    check(name, seed, intel_device)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
@pytest.mark.parametrize("name", CPU_NAMES)
def test_draws_of_the_templates_for_the_cpu_runtime(name, seed, intel_device):
    check_on(name, Draw(seed, *name.encode()), cpu_family((16, 16, 8)[seed % 3]), seed, intel_device)


@pytest.mark.parametrize("family", EVERY_FAMILY, ids=lambda family: family.table)
def test_every_workload_has_a_legal_hand_written_config(family):
    workloads = [draw_workload(name, Draw(seed, 99)) for name in NAMES for seed in range(10)]
    kinds = topi_intel.workloads
    workloads += [
        kinds.Conv2d((1, 3, 8, 4000), (8, 3, 1, 5), dilation=(1, 900)),
        kinds.Conv2d((1, 4096, 40, 40), (16, 4096, 31, 31), padding=2),
        kinds.Conv2d((1, 32, 4, 900), (32, 1, 1, 301), groups=32),
        kinds.Pool2d((1, 8, 300, 300), 150, stride=150),
        kinds.Dense((3, 100_003), (5, 100_003)),
    ]
    for workload in workloads:
        for dtype in ("float32", "float16"):
            typed = workload.at_precision(dtype)
            assert lookup.declines_config(typed, hand_written(typed, family), family) is None


@pytest.mark.parametrize("steps", [1, 3, 7, 8])
def test_one_row_reads_its_weights_in_streams_that_divide_them(steps, intel_device):
    workload = Dense((1, 16 * steps), (80, 16 * steps))
    config = dict(template="dense", blocks=3, share="direct", unroll=4)
    inputs = workload.sample_inputs(np.random.default_rng(steps))
    (result,) = topi_intel.compile(workload, config=config, device=intel_device, check=True).run(inputs)
    np.testing.assert_allclose(result, reference(workload, inputs), rtol=2e-5, atol=2e-5)
