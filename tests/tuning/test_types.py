"""Both types tune, and their logs are read back."""

import numpy as np
import pytest

import topi_intel
from tests.support.models import make_model, node, normal
from tests.support.quantized import check, dequantize, integers, parameters, quantize
from topi_intel.choices.log import read_log
from topi_intel.workloads import Conv2d

pytestmark = pytest.mark.slow


def tuned(source, log, **options):
    report = topi_intel.tune(source, log, trials=2, device="cpu", **options)
    assert all(result.trials and None not in result.trials for result in report.results)
    return report


def test_float16(tmp_path):
    x, w = normal(4, 64), normal(64, 32)
    model, log = make_model([node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"w": w}), tmp_path / "log.jsonl"
    tuned(model, log, precision="float16")
    half = topi_intel.compile(model, precision="float16", tuning_log=log, device="cpu")
    assert [kernel.origin for kernel in half.kernels] == ["tuned"]
    np.testing.assert_allclose(half.run([x])[0], x @ w, rtol=0, atol=4e-3 * np.abs(x @ w).max())
    assert {record.workload.dtype for record in read_log(log)} == {"float16"}


def test_a_quantised_model(tmp_path):
    nodes = [dequantize("x"), dequantize("w"), node("MatMul", ["x_real", "w_real"], ["real"]), quantize("real")]
    weights = {"w": integers("int8", 64, 32)} | parameters("w", 0.01, np.int8(0))
    weights |= parameters("x", 0.02, np.uint8(100)) | parameters("y", 0.2, np.uint8(128))
    feeds, log = {"x": integers("uint8", 4, 64)}, tmp_path / "log.jsonl"
    tuned(make_model(nodes, feeds, weights), log)
    assert [kernel.origin for kernel in check(nodes, feeds, weights, tuning_log=log, device="cpu").kernels] == ["tuned"]


def test_a_workload_with_both_zero_points(tmp_path):
    conv = Conv2d((1, 16, 4, 4), (16, 16, 3, 3), padding=1, dtype="uint8", pad_value=9, asymmetric=True)
    tuned(conv, tmp_path / "log.jsonl")
    kernels = topi_intel.compile(conv, tuning_log=tmp_path / "log.jsonl", device="cpu").kernels
    assert [kernel.origin for kernel in kernels if kernel.flops] == ["tuned"]
