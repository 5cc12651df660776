import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from tests.support.plans import SIZE, WEIGHTS, WHOLE, affine, expected, identity, kernel, port, sample
from topi_intel import Error, Model
from topi_intel.runtime.plan import Check, Plan, View


@pytest.fixture(scope="module")
def model():
    return Model(affine())


def test_runs_on_each_runtime(intel_device, pocl):
    for device in (intel_device, pocl):
        assert_array_equal(Model(affine(), device).run({"x": sample()})[0], expected(sample()))


def test_touches_no_device_before_it_runs():
    model = Model(affine(), "no such device")
    assert [k.name for k in model.kernels] == ["multiply", "add"]
    assert (model.target, model.inputs[0].shape, model.outputs[0].name) == ("intel/portable", (4, 16), "y")
    with pytest.raises(Error, match="no such device"):
        model.prepare()


@pytest.mark.parametrize(
    "form",
    [
        lambda x: [x],
        lambda x: x,
        lambda x: {"x": x.astype(np.float64)},
        lambda x: {"x": np.asfortranarray(x)},
        lambda x: {"x": np.repeat(x, 2, axis=1)[:, ::2]},
        lambda x: {"x": x.astype(">f4")},
        lambda x: {"x": np.frombuffer(x.tobytes(), np.float32).reshape(x.shape)},
        lambda x: {"x": x.tolist()},
    ],
)
def test_forms_of_input(model, form):
    assert_array_equal(model.run(form(sample()))[0], expected(sample()), strict=True)


@pytest.mark.parametrize(
    "inputs, message",
    [
        ({"z": sample()}, "unknown input 'z', missing input 'x'; the model takes 'x'"),
        ({"x": sample(), "z": sample()}, "unknown input 'z'"),
        ({}, "missing input 'x'"),
        ([sample(), sample()], "got 2 inputs"),
        (None, "dict or a list"),
        ("x", "dict or a list"),
        ({"x": sample().T}, r"shape \(16, 4\).*compiled for \(4, 16\)"),
        ({"x": 1.0}, r"shape \(\)"),
        ({"x": sample() * 1j}, "complex"),
        ({"x": np.full((4, 16), "1")}, "not real numbers"),
        ({"x": None}, "not real numbers"),
        ({"x": [[1], [1, 2]]}, "not an array"),
    ],
)
def test_bad_input_is_named_and_the_model_still_runs(model, inputs, message):
    with pytest.raises(Error, match=message):
        model.run(inputs)
    assert_array_equal(model.run([sample()])[0], expected(sample()))


@pytest.mark.parametrize(
    "dtype, stored, value",
    [
        ("int64", "int32", np.int64(2**32 + 1)),
        ("int32", None, np.float32(1.5)),
        ("int32", None, np.float32("nan")),
        ("uint8", None, np.int8(-1)),
        ("int64", None, np.uint64(2**63)),
        ("bool", None, np.int64(2)),
        ("float32", None, np.int64(2**24 + 1)),
    ],
)
def test_lossy_casts_of_integers_are_refused(dtype, stored, value):
    with pytest.raises(Error, match="input 'x' holds"):
        Model(identity((1,), dtype, stored)).run([np.array([value])])


@pytest.mark.parametrize("dtype, stored", [("int64", "int32"), ("float32", "float16"), ("bool", "int8")])
@pytest.mark.parametrize("shape", [(), (3,), (2, 0)])
def test_callers_see_the_models_types_and_shapes(dtype, stored, shape):
    (output,) = Model(identity(shape, dtype, stored)).run([np.ones(shape, np.uint8)])
    assert isinstance(output, np.ndarray)
    assert_array_equal(output, np.ones(shape, dtype), strict=True)


def test_outputs_that_share_a_view_do_not_share_an_array():
    plan = affine()
    outputs = (*plan.outputs, port("again", WHOLE[3]), port("weights", WHOLE[1], (SIZE,)))
    model = Model(dataclasses.replace(plan, outputs=outputs))
    y, again, weights = model.run([sample()])
    y[:] = weights[:] = 0
    assert_array_equal(again, expected(sample()))
    assert_array_equal(model.run([sample()])[2], WEIGHTS)


def test_a_check_raises_and_is_cleared_for_the_next_call():
    x, flag = WHOLE[0], View(1, 0, 4)
    look = kernel("look", "__global float* x, __global int* bad", "if (x[i] < 0) *bad = 1;", (x, flag))
    ports = (port("x", x),)
    model = Model(Plan("intel/portable", (), (x.size, 4), {}, ports, ports, (look,), (Check(flag, "x is negative"),)))
    with pytest.raises(Error, match="x is negative"):
        model.run([sample()])
    assert_array_equal(model.run([abs(sample())])[0], abs(sample()))


def test_threads_get_their_own_results_and_keep_them():
    model = Model(affine())
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda seed: model.run([sample(seed)]), range(400)))
    for seed, (output,) in enumerate(results):
        assert_array_equal(output, expected(sample(seed)))


def test_memory_stays_flat_over_10000_calls(model):
    def resident_after(calls):
        x = sample()
        for _ in range(calls):
            model.run([x])
        return psutil.Process().memory_info().rss

    before = resident_after(1000)
    assert resident_after(10_000) - before < 1 << 20
