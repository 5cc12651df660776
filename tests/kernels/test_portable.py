"""The target without sub-groups: on PoCL, and under Oclgrind, which finds races and accesses out of bounds."""

import dataclasses

import numpy as np
import pytest
from tvm import tirx

import topi_intel
from tests.support import tir as kernels
from tests.support.cases import CASES, read
from tests.support.draws import NAMES
from tests.support.models import normal, reference
from tests.support.samples import SAMPLES, assert_right, inputs_of
from topi_intel.frontend import networks
from topi_intel.kernels.gemm.simd import SHARING
from topi_intel.runtime import Model

PORTABLE = "intel/portable"
IN_HALVES = [case for case in CASES if case.name in ("l2norm_fp16_sum", "nbits_fp16_partial_sums")]


def test_samples_cover_every_template_and_way_of_sharing():
    configs = [config for _, config in SAMPLES.values()]
    assert {config["template"] for config in configs} == set(NAMES)
    assert {config.get("share", "shuffle") for config in configs} == set(SHARING)


def test_a_device_without_sub_groups_gets_the_target(pocl):
    conv = topi_intel.workloads.Conv2d((1, 24, 4, 3), (20, 24, 3, 3), padding=1)
    model, inputs = topi_intel.compile(conv, device=pocl), inputs_of(conv)
    assert (model.target, model.plan.extensions) == (PORTABLE, ())
    assert_right(conv, inputs, model.run(inputs)[0])


def racy(x, y, lane):
    return kernels.store(y, lane // 2, x[lane])


def unguarded(x, y, lane):
    return kernels.store(y, lane, x[kernels.SIZE - 15 + lane])


def divergent(x, y, lane):
    wait = tirx.Evaluate(tirx.call_extern("void", "barrier", 1))
    return kernels.seq(kernels.store(y, lane, x[lane]), kernels.when(lane < 3, wait))


@pytest.mark.parametrize(("body", "found"), [(racy, "data race"), (unguarded, "Invalid read"), (divergent, "diverg")])
def test_oclgrind_notices_a_faulty_kernel(oclgrind, body, found):
    model = Model(kernels.plan_of(kernels.build(body, target=PORTABLE)))
    assert found in oclgrind(model, {"x": normal(kernels.SIZE)})[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (workload, _) in SAMPLES.items() if workload.dtype != "float16"])
def test_template_under_oclgrind(oclgrind, name):
    workload, config = SAMPLES[name]
    inputs = inputs_of(workload)
    result, found = oclgrind(topi_intel.compile(workload, target=PORTABLE, config=config), inputs)
    assert not found
    assert_right(workload, inputs, result)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case not in IN_HALVES], ids=lambda case: case.name)
def test_case_on_pocl(pocl, case):
    results = topi_intel.compile(case / "model.onnx", device=pocl).run(read(case, "input"))
    for result, expected in zip(results, read(case, "output"), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4, equal_nan=True, strict=True)


@pytest.mark.parametrize("case", IN_HALVES, ids=lambda case: case.name)
def test_a_file_in_float16_is_refused_where_there_is_none(pocl, case):
    device = dataclasses.replace(pocl, extensions=pocl.extensions - {"cl_khr_fp16"})
    with pytest.raises(topi_intel.Error, match="needs cl_khr_fp16.*a float32 model"):
        topi_intel.compile(case / "model.onnx", device=device)


@pytest.mark.slow
def test_resnet18_on_pocl(pocl):
    network, feeds = networks.build("resnet18"), {"input": normal(1, 3, 224, 224)}
    (result,), (expected,) = topi_intel.compile(network, device=pocl).run(feeds), reference(network, feeds)
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
