"""State, against ONNX Runtime with the same tensors passed back by hand."""

import pathlib

import numpy as np
import pytest

import topi_intel
from tests.support.compiled import parsed
from tests.support.decoders import STATE, Reference, decoder, feeds
from tests.support.models import normal
from topi_intel.runtime import Executor

FIXTURE = pathlib.Path(__file__).parent / "fixtures" / "version3_state.tpi"


def follows(run, reference, counts, past=0, batch=1, tolerance=1e-4):
    for count in counts:
        inputs = feeds(past, count, batch)
        expected = reference.run(inputs)
        np.testing.assert_allclose(run(inputs)[0], expected, atol=tolerance * np.abs(expected).max())
        past += count


@pytest.fixture(scope="module")
def model(intel_device):
    return topi_intel.compile(decoder(), device=intel_device, state=STATE, dimensions={"batch": 1})


def test_three_kinds_of_cache_grow_in_place(model, intel_device):
    assert [port.name for port in (*model.inputs, *model.outputs)] == ["input_ids", "attention_mask", "logits"]
    assert all(each.in_place for each in model.plan.state)
    executor = Executor(model.plan, intel_device, poison=True, guard=True)
    follows(executor.run, Reference(decoder()), [5, 1, 1, 3, 20, 1])
    assert not executor.damaged_buffers()

    def writers(past):
        launches = model.launches({"new": 1, "past": past, "total": past + 1})
        return [each for each in launches if "append" in each.name]

    assert [each.global_size for each in writers(3)] == [each.global_size for each in writers(50)]
    assert len(writers(3)) == 5 and all(each.arguments[0].kind != "output" for each in writers(3))
    assert all("state" in {getattr(argument, "kind", "") for argument in each.arguments} for each in writers(3))


@pytest.mark.parametrize("on_device", [False, True])
def test_a_failed_call_leaves_the_state(model, on_device):
    def run(inputs):
        return [each.get() if on_device else each for each in model.run(inputs, on_device=on_device)]

    model.reset()
    follows(run, reference := Reference(decoder()), [4])
    good = feeds(4, 1)
    for bad, message in [
        ({"attention_mask": good["attention_mask"] * 0}, "out of range"),
        ({"input_ids": good["input_ids"] + 1000}, "out of range"),
        (feeds(4, 100), "positions"),
    ]:
        with pytest.raises(topi_intel.Error, match=message):
            model.run(good | bad, on_device=on_device)
    follows(run, reference, [1, 1], past=4)


def test_a_saved_model_declares_its_state_and_holds_none(model, intel_device, tmp_path):
    model.reset()
    model.run(feeds(0, 3))
    model.save(tmp_path / "step.tpi")
    follows(topi_intel.load(tmp_path / "step.tpi", intel_device).run, Reference(decoder()), [2, 1])


@pytest.mark.slow
def test_an_open_batch_in_half_precision(intel_device):
    model = topi_intel.compile(decoder(), device=intel_device, state=STATE, precision="float16")
    assert all(each.in_place and each.input.stored == "float16" for each in model.plan.state)
    follows(model.run, Reference(decoder(), 2), [3, 1, 1], batch=2, tolerance=2e-2)
    with pytest.raises(topi_intel.Error, match="reset"):
        model.run(feeds(5, 1))
    model.reset()
    follows(model.run, Reference(decoder()), [3, 1], tolerance=2e-2)


def recurrence():
    return parsed("""(float[n, 4] x, float[n, 4] a, float[n, 4] b, float[n, seen] log)
        => (float[n, 4] y, float[n, 4] a2, float[n, 4] b2, float[n, longer] log2, float[n, 1] total) {
        a2 = Add(b, x)  b2 = Identity(a)  y = Mul(a2, x)  log2 = Concat<axis=1>(log, y)
        axes = Constant<value_ints=[1]>()  total = ReduceSum(log2, axes) }""")


@pytest.mark.parametrize("saved", [False, True])
def test_other_state_starts_as_zeros_and_is_replaced_all_at_once(intel_device, saved):
    state = {"a": "a2", "b": "b2", "log": "log2"}
    model = (
        topi_intel.load(FIXTURE, intel_device)
        if saved
        else topi_intel.compile(recurrence(), device=intel_device, state=state)
    )
    for batch in (2, 3):
        a = b = total = 0
        for seed in range(4):
            x = normal(batch, 4, seed=seed)
            a, b = b + x, a
            total = total + (a * x).sum(1, keepdims=True)
            for result, expected in zip(model.run([x]), (a * x, total), strict=True):
                np.testing.assert_allclose(result, expected, atol=1e-5)
        model.reset()


@pytest.mark.parametrize(
    "state, message",
    [
        (["a"], "must map"),
        ({"c": "a2"}, "no input"),
        ({"a": "c"}, "no output"),
        ({"a": "total"}, "cannot replace"),
        ({"x": "y", "a": "a2", "b": "b2", "log": "log2"}, "give it in dimensions"),
    ],
)
def test_state_that_cannot_be_is_refused(state, message):
    with pytest.raises(topi_intel.Error, match=message):
        topi_intel.compile(recurrence(), target="intel/xe2", state=state)
