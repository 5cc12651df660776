"""Each template is compiled once with open sizes, and run at many, in checked mode."""

import dataclasses
import itertools

import numpy as np
import pytest

import topi_intel
from tests.templates.draws import NAMES, draw_workload
from tests.templates.test_properties import KINDS
from topi_intel import registry
from topi_intel.kernels import lookup
from topi_intel.runtime import Executor
from topi_intel.shapes.symbolic import new_dimension
from topi_intel.workloads import Attention, Matmul, Norm
from topi_intel.workloads.draws import Draw

OPEN = [name for name in NAMES if registry.templates()[name].takes_open_sizes]


def opened(workload, draw):
    """The workload with some of the axes open that may be."""
    named = {name: new_dimension(name) for name in "abcdefgh"}
    a, b, c = (draw.one(named[name], named[name], None) for name in "abc")
    if isinstance(workload, Attention):
        batch, queries, keys = a or workload.query[0], b or workload.query[2], c or workload.key[2]
        fields = {n: (batch, x[1], queries if n == "query" else keys, x[3]) for n, x in workload.inputs.items()}
        for name in {"bias", "mask"} & set(fields):
            whole = batch, workload.query[1], keys, queries
            fields[name] = [1 if own == 1 else size for own, size in zip(workload.inputs[name], whole, strict=True)]
        return dataclasses.replace(workload, **fields, causal=workload.causal and keys - queries)
    if isinstance(workload, Matmul):
        *left, rows, depth = workload.data
        weight = (*workload.weight[:-2], b or depth, c or workload.weight[-1])
        return dataclasses.replace(workload, data=(*left, a or rows, b or depth), weight=weight)
    axes = workload._open["data"] or range(len(workload.data))
    fixed = 1 if getattr(workload, "packed", False) or (isinstance(workload, Norm) and workload.groups > 1) else None
    chosen = {axis: draw.one(own, own, None) for axis, own in zip(axes, named.values(), strict=False) if axis != fixed}
    return dataclasses.replace(workload, data=[chosen.get(axis) or size for axis, size in enumerate(workload.data)])


def at_drawn_sizes(workload, draw):
    """Fixed forms of an open workload, without end."""
    most = {1: 90, 2: 40}.get(len(workload.symbols), 18)
    while True:
        sizes = {each: draw.one(1, 16, *draw.between(1, most, 3)) for each in workload.symbols}
        try:
            fixed = workload.with_sizes(sizes.get)
        except topi_intel.Error:  # The kernel is larger than the image.
            continue
        yield fixed


def check(name, seed, device, check=True):
    number = list(registry.templates()).index(name)
    draw, family, template = Draw(seed, number), KINDS[(seed + number) % len(KINDS)], registry.templates()[name]
    workloads = (opened(draw_workload(name, draw), draw) for _ in itertools.count())
    workload = next(each for each in workloads if each.symbols and template.declines(each) is None)
    fitted = (template.fit(workload, config) for config in template.space(workload.typical(), family))
    config = draw.one(*([c for c in fitted if not lookup.illegal(workload, c, family)] or [None]))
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
