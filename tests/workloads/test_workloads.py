import json

import numpy as np
import pytest

import topi_intel
from tests.support.draws import NAMES, draw_workload
from topi_intel.kernels import lookup
from topi_intel.workloads import Conv2d, Dense, Matmul, Pool2d, Softmax, Workload
from topi_intel.workloads.draws import Draw

CONV = Conv2d((1, 64, 56, 56), (64, 64, 3, 3), padding=1)


def test_spellings_of_one_workload_are_equal():
    assert Conv2d([1, 64, 56, np.int64(56)], (64, 64, 3, 3), (1, 1), [1, 1]) == CONV
    assert Conv2d(CONV.data, CONV.weight, padding=(1, 2)).padding == (1, 2, 1, 2)
    assert (CONV.output, CONV.flops) == ((1, 64, 56, 56), 2 * 64 * 64 * 9 * 56 * 56)


@pytest.mark.parametrize("name", NAMES)
def test_workloads_and_configs_survive_json(name):
    workload = draw_workload(name, Draw(0))
    config = topi_intel.configs(workload, "intel/cpu")[-1]
    stored = json.loads(json.dumps([workload.to_json(), config.to_json()]))
    assert (Workload.from_json(stored[0]), lookup.config_from_json(stored[1])) == (workload, config)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Conv2d((1, 8, 5), (4, 8, 3, 3)), "data needs 4 numbers"),
        (lambda: Conv2d((1, 8, 5, 5), (4, 6, 3, 3)), "reads 6 channels"),
        (lambda: Conv2d((1, 8, 5, 5), (5, 4, 3, 3), groups=2), "2 groups do not divide"),
        (lambda: Conv2d((1, 8, 2, 2), (4, 8, 3, 3)), "leaves no output"),
        (lambda: Conv2d((1, 8, 5, 5), (4, 8, 3, 3), stride=0), "stride must be at least 1"),
        (lambda: Conv2d((1, 8, 5, 5), (4, 8, 3, 3), padding="same"), "padding must hold whole numbers"),
        (lambda: Dense((1, 8), (4, 9)), "differ in length"),
        (lambda: Dense((1, 8), (4, 8), dtype="float64"), "dtype must be one of"),
        (lambda: Matmul((2, 3, 4), (3, 4, 5)), "cannot multiply"),
        (lambda: Pool2d((1, 8, 5, 5), 2, "median"), "kind must be one of max, avg"),
        (lambda: Softmax((3, 4), 2), "axis must be one of"),
    ],
)
def test_an_impossible_workload_names_its_fault(make, message):
    with pytest.raises(topi_intel.Error, match=message):
        make()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (dict(template="dense"), "not a template for conv2d"),
        (dict(template="conv2d_lanewise"), "can share their inputs"),
        (dict(template="conv2d_rows", blocks=4, pixels=16), "registers"),
        (dict(template="conv2d_rows", share="direct"), "padding"),
        (dict(template="conv2d_rows", pixels=0), "at least 1"),
        (dict(template="conv2d_rows", pixels="7"), "of type int"),
        (dict(template="conv2d_rows", width=7), "no knob 'width'"),
    ],
)
def test_an_illegal_config_names_its_fault(config, message):
    with pytest.raises(topi_intel.Error, match=message):
        topi_intel.schedule(CONV, config, target="intel/xe-lp")
