"""Convolution and dense on bytes are exact in int32, in every template and way of sharing inputs."""

import numpy as np
import pytest

import topi_intel
from tests.support.samples import reference
from topi_intel.workloads import Conv2d, Conv2dTranspose, Dense, Workload

U8, S8 = dict(dtype="uint8", pad_value=131), dict(dtype="int8", pad_value=-7)
CASES = {
    "first": (Conv2d((1, 3, 9, 9), (20, 3, 5, 5), stride=2, padding=2, **U8), None),
    "first, asymmetric": (Conv2d((1, 1, 6, 6), (20, 1, 3, 3), padding=1, asymmetric=True, **S8), None),
    "rows": (Conv2d((1, 37, 5, 7), (24, 37, 3, 3), padding=1, **S8), dict(template="conv2d_rows", pixels=3)),
    "rows, asymmetric, split": (
        Conv2d((1, 30, 5, 7), (40, 30, 3, 3), stride=2, padding=2, dilation=2, asymmetric=True, **U8),
        dict(template="conv2d_rows", blocks=2, pixels=1, split=2),
    ),
    "pixels": (Conv2d((2, 48, 3, 3), (17, 48, 1, 1), **U8), dict(template="conv2d_pixels", pixels=5, share="line")),
    "groups that end inside a word": (
        Conv2d((1, 14, 4, 4), (32, 7, 3, 3), padding=1, groups=2, asymmetric=True, **U8),
        None,
    ),
    "depthwise": (Conv2d((1, 20, 6, 6), (20, 1, 3, 3), padding=1, groups=20, **U8), None),
    "narrow groups": (Conv2d((1, 6, 5, 5), (9, 2, 5, 2), padding=3, dilation=2, groups=3, asymmetric=True, **S8), None),
    "dense": (Dense((3, 201), (35, 201), "int8"), None),
    "dense, asymmetric": (Dense((5, 7), (18, 7), "uint8", asymmetric=True), None),
}


def random_inputs(workload):
    random, inputs = np.random.default_rng(0), {}
    for name, shape in workload.inputs.items():
        limits = np.iinfo(workload.input_dtype(name))
        inputs[name] = random.integers(limits.min, limits.max, shape, limits.dtype, endpoint=True)
        inputs[name].flat[:2] = limits.min, limits.max
    return inputs


def check(workload, **options):
    inputs = random_inputs(workload)
    (result,) = topi_intel.compile(workload, **options).run(inputs)
    assert result.dtype == np.int32
    np.testing.assert_array_equal(result, reference(workload, inputs))


@pytest.mark.parametrize("name", CASES)
def test_template(name, intel_device):
    workload, config = CASES[name]
    check(workload, config=config, device=intel_device)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_gpu_kernels_keep_the_rules_of_sub_groups(name, intel_device):
    check(CASES[name][0], target="intel/xe-lp", device=intel_device, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_without_sub_groups(name, pocl):
    check(CASES[name][0], device=pocl)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["intel/xe-lp", "intel/cpu"])
@pytest.mark.parametrize("name", ["first, asymmetric", "rows", "groups that end inside a word", "dense"])
def test_configs_from_the_search_space(name, target, intel_device):
    workload = CASES[name][0]
    configs = topi_intel.configs(workload, target)
    for index in np.random.default_rng(0).permutation(len(configs))[:3]:
        check(workload, config=configs[index], target=target, device=intel_device)


def test_a_sum_past_what_float32_holds_is_exact(intel_device):
    model = topi_intel.compile(Dense((1, 4099), (16, 4099), "uint8"), device=intel_device)
    (result,) = model.run([np.full((1, 4099), 255, np.uint8), np.full((16, 4099), -127, np.int8)])
    assert result.tolist() == [[4099 * 255 * -127] * 16]


def test_records_name_the_quantised_fields_only_where_they_are_set():
    workload = CASES["first, asymmetric"][0]
    assert Workload.from_json(workload.to_json()) == workload
    assert set(Dense((1, 4), (4, 4)).to_json()) == {"operator", "data", "weight", "dtype"}


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (Conv2d, dict(dtype="int8", pad_value=128), "from -128 to 127"),
        (Conv2d, dict(pad_value=1), "must be 0 for float32"),
        (Conv2d, dict(asymmetric=True), "only int8 weights"),
        (Conv2dTranspose, dict(dtype="int8"), "float32, float16, bfloat16, not 'int8'"),
    ],
)
def test_bad_fields(kind, fields, message):
    with pytest.raises(topi_intel.Error, match=message):
        kind((1, 4, 4, 4), (4, 4, 3, 3), padding=1, **fields)
