"""Configs by size: one compile for few rows and for many."""

import numpy as np
import pytest

import topi_intel
from tests.support.compiled import parsed, stored_bytes
from tests.support.models import normal
from topi_intel.runtime import Executor
from topi_intel.shapes.sizes import symbol
from topi_intel.workloads import Attention, Dense
from topi_intel.workloads.draws import Draw

WEIGHT = normal(512, 1024) / 20


def layer():
    return parsed(
        "(float[batch, length, 512] x) => (float[batch, length, 1024] y) { m = MatMul(x, w) y = Relu(m) }", w=WEIGHT
    )


def test_each_call_runs_one_config_on_one_copy_of_the_weights(intel_device):
    model = topi_intel.compile(layer(), device=intel_device, untuned=True)
    (one,), (many,) = (model.launches({"batch": batch, "length": length}) for batch, length in ((1, 1), (3, 100)))
    assert one.config["pixels"] < many.config["pixels"]
    assert stored_bytes(model) < 1.1 * WEIGHT.nbytes
    executor = Executor(model.plan, intel_device, poison=True, guard=True)
    for shape in ((1, 1), (2, 1), (2, 4), (1, 9), (0, 3), (1, 64), (5, 13), (1, 1)):
        x = normal(*shape, 512)
        np.testing.assert_allclose(executor.run([x])[0], np.maximum(x @ WEIGHT, 0), atol=1e-4)
    assert not executor.damaged_buffers()


@pytest.mark.slow
def test_the_tuner_tunes_each_range(intel_device, tmp_path):
    log = tmp_path / "log.jsonl"
    topi_intel.tune(layer(), log, device=intel_device, dimensions={"batch": 1, "length": 1}, trials=2)
    model = topi_intel.compile(layer(), device=intel_device, tuning_log=log)
    (one,), (many,) = (model.launches({"batch": 1, "length": length}) for length in (1, 300))
    assert one.origin == "tuned" and many.origin != "tuned" and many.config["pixels"] > 1
    topi_intel.tune(layer(), log, device=intel_device, dimensions={"batch": 1, "length": 128}, trials=2)
    model = topi_intel.compile(layer(), device=intel_device, tuning_log=log)
    assert model.launches({"batch": 1, "length": 300})[0].origin == "tuned"
    assert stored_bytes(model) < 1.1 * WEIGHT.nbytes


def test_a_batch_times_a_length_is_typical_as_a_whole():
    batch, length = symbol("batch"), symbol("length")
    assert Dense((batch * length, 8), (8, 8)).typical().data == (448, 8)
    assert Dense((batch * 197, 8), (8, 8)).typical().data == (394, 8)


@pytest.mark.parametrize("group, depth, queries, keys", [(3, 64, 1, 100), (4, 24, 3, 33)])
def test_attention_for_few_queries(group, depth, queries, keys, intel_device):
    cache = (2, 2, keys, depth)
    attention = Attention((2, 2 * group, queries, depth), cache, cache, 0.2, keys - queries, bias=(2, 1, keys, 1))
    config = {"template": "attention_decoding", "heads": group, "parts": 4, "unroll": 2}
    model = topi_intel.compile(attention, config=config, device=intel_device, check=True)
    inputs = attention.sample_inputs(np.random.default_rng(0))
    inputs["bias"][:, :, :20] = -np.inf
    np.testing.assert_allclose(model.run(inputs), attention.expected(inputs), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("seed, target", list(enumerate(["intel/cpu", "intel/xe-lp", "intel/xe2"] * 2)))
def test_drawn_attention_for_few_queries(seed, target, intel_device):
    draw = Draw(seed, 25)
    attention = Attention.examples(draw)
    config = {"template": "attention_decoding", "heads": 3, "parts": draw.one(1, 3, 64), "unroll": draw.one(1, 4)}
    model = topi_intel.compile(attention, config=config, target=target, epilogue=lambda x: x + 1)
    inputs = attention.sample_inputs(draw.rng)
    (result,) = Executor(model.plan, intel_device, poison=True, guard=True).run(inputs)
    np.testing.assert_allclose(result, attention.expected(inputs)[0] + 1, atol=2e-5)
