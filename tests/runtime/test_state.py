"""State, against ONNX Runtime with the same tensors passed back by hand."""

import pathlib

import numpy as np
import onnxruntime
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


def test_a_cache_of_a_model_that_branches(intel_device):
    network = parsed("""(float[1, new] x, bool twice, float[1, old] seen)
        => (float[1, total] y, float[1, total] longer) {
        longer = Concat<axis=1>(seen, x)
        y = If(twice) <then_branch = a () => (float[1, total] p) { p = Add(longer, longer) },
                       else_branch = b () => (float[1, total] q) { q = Neg(longer) }> }""")
    model = topi_intel.compile(network, device=intel_device, state={"seen": "longer"})
    assert model.run([np.array([[1, 2]]), np.array(True)])[0].tolist() == [[2, 4]]
    assert model.run([np.array([[3]]), np.array(False)])[0].tolist() == [[-1, -2, -3]]


@pytest.mark.slow
@pytest.mark.parametrize("rows, positions", [("past", ""), (12, ", ids")], ids=["growing", "fixed with position_ids"])
def test_padded_sequences_write_at_their_own_ends(rows, positions, intel_device):
    angles, cache = normal(16, 8), f"float[2, 1, {rows}, 16]"
    network = parsed(
        f"""(float[2, new, 64] x, int32[2] lasts, int64[2, total] mask, int64[2, new] ids, {cache} k, {cache} v)
        => (float[2, new, 32] y, float[2, 1, n, 16] k2, float[2, 1, n, 16] v2) {{
        length = Shape<start=1>(mask)  total = Cast<to=6>(length)
        y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1, rotary_interleaved=1>(
            x, "", "", k, v, lasts, total, cos, sin{positions}) }}""",
        cos=np.cos(angles),
        sin=np.sin(angles),
    )
    network.opset_import.add(domain="com.microsoft", version=1)
    model = topi_intel.compile(network, device=intel_device, state={"k": "k2", "v": "v2"})
    assert all(each.in_place for each in model.plan.state)
    assert any(kernel.name.startswith("attention") for kernel in model.kernels)
    session, total = onnxruntime.InferenceSession(network.SerializeToString()), 0
    k = v = np.zeros((2, 1, 0 if rows == "past" else rows, 16), np.float32)
    for new in (5, 1, 1):
        total += new
        inputs = {"x": normal(2, new, 64, seed=total), "lasts": np.array([total - 1, total - 3], np.int32)}
        inputs |= {"mask": np.ones((2, total), np.int64), "ids": np.tile(np.arange(total - new, total), (2, 1))}
        y, k, v = session.run(None, inputs | {"k": k, "v": v})
        (result,) = model.run(inputs)
        np.testing.assert_allclose(result[0], y[0], atol=1e-4)
        np.testing.assert_allclose(result[1, :3], y[1, :3], atol=1e-4)
