import json

import numpy as np
import pytest

import topi_intel
from tests.support.cases import CASES, read
from topi_intel.analysis import verify
from topi_intel.lowering.intrinsics import BlockAccess
from topi_intel.runtime.plan import Port, View

CONV = next(case for case in CASES if case.name == "batchnorm_conv_bias") / "model.onnx"


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_reference_is_right_where_others_have_been_wrong(case):
    results = verify.reference(case / "model.onnx", read(case, "input"))
    for result, expected in zip(results, read(case, "output"), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    ("got", "expected", "passes"),
    [
        ([100.0, 0.005], [100.0, 0.0], True),
        ([100.0, 0.02], [100.0, 0.0], False),
        ([np.nan, np.inf, 0.0], [np.nan, np.inf, 0.0], True),
        ([np.nan, 1.0], [1.0, 1.0], False),
        ([0.0, 1.0], [np.nan, 1.0], False),
        ([np.inf], [-np.inf], False),
        ([10**6, 1], [10**6, 0], False),
        ([], [], True),
    ],
)
def test_comparison(got, expected, passes):
    got, expected = np.array(got), np.array(expected)
    ports = [Port("y", got.shape, got.dtype.name, got.dtype.name, View(0, 0, 0))]
    if passes:
        assert verify.compare(ports, [got], [expected])[0] <= 1e-4
    else:
        with pytest.raises(topi_intel.Error, match="output 'y' differs"):
            verify.compare(ports, [got], [expected])


def test_run_check_passes(command, intel_device):  # noqa: F811
    status, out, _ = command("run", CONV, "--check", "--target", "intel/xe-lp", "--json")
    assert status == 0
    assert 0 <= json.loads(out)["outputs"][0]["error"] < 1e-5


def test_run_check_finds_a_wrong_result_of_lawful_accesses(command, intel_device, monkeypatch):  # noqa: F811
    call = BlockAccess.call

    def doubled(self, data, base, *values):
        return call(self, data, base, *(value + value for value in values))

    monkeypatch.setattr(BlockAccess, "call", doubled)
    status, _, err = command("run", CONV, "--check")
    assert status == 1
    assert "differs from the CPU reference" in err


def test_run_check_needs_the_model_itself(command):  # noqa: F811
    assert "give its ONNX file" in command("run", "net.tpi", "--check")[2]
