"""FlattenAndUnpad and PadAndUnflatten: as workloads, as ONNX operators and as TE definitions."""

import dataclasses

import numpy as np
import pytest
import tvm
from onnx import helper
from tvm import te

import topi_intel
from tests.support.models import ints, make_model, node, normal
from tests.support.samples import reference
from topi_intel import compute
from topi_intel.runtime.executor import Executor
from topi_intel.workloads import INTEGERS, FlattenAndUnpad, PadAndUnflatten, Workload

REPEATS = [11, 0, 7, 7, 3, 11, 7]


def pair(dims, row, count, **types):
    return FlattenAndUnpad((*dims, *row), count, **types), PadAndUnflatten((count, *row), dims, **types)


def run(model, inputs):
    """On buffers that start as NaN, between guard bands."""
    executor = Executor(model.plan, model.device, poison=True, guard=True)
    results = executor.run(inputs)
    assert not executor.damaged_buffers()
    return results


def assert_right(workload, indices, **options):
    rng = np.random.default_rng(0)
    if np.dtype(workload.dtype).kind == "f":
        data = rng.integers(-200, 200, workload.data).astype(workload.dtype) / 4  # Their sums are exact.
    else:
        limits = np.iinfo(workload.dtype)
        data = rng.integers(limits.min, limits.max, workload.data, workload.dtype)
    inputs = {"data": data, "indices": np.array(indices, workload.index_dtype)}
    model = topi_intel.compile(workload, **options)
    (result,) = run(model, inputs)
    np.testing.assert_array_equal(result, reference(workload, inputs).astype(workload.dtype), strict=True)
    assert all(kernel.origin != "generic" for kernel in model.kernels)
    return model


def onnx_model(nodes, feeds, weights=None, outputs=("y",)):
    for each in nodes:
        each.domain = "com.microsoft" if each.op_type in ("FlattenAndUnpad", "PadAndUnflatten") else ""
    model = make_model(nodes, feeds, weights, outputs)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def test_the_reference_on_a_worked_example():
    unpad, pad = pair((2, 2), (), 3)
    assert reference(unpad, {"data": [[1.0, 2], [3, 4]], "indices": [3, 0, 3]}).tolist() == [4, 1, 4]
    assert reference(pad, {"data": [1.0, 2, 4], "indices": [3, 0, 3]}).tolist() == [[2, 0], [0, 5]]
    assert [Workload.from_json(each.to_json()) for each in (unpad, pad)] == [unpad, pad]


@pytest.mark.parametrize("row", [(), (5,), (2, 11), (3, 2, 8)])
def test_rows_of_any_shape(row):
    for workload in pair((3, 4), row, len(REPEATS), index_dtype="int32" if len(row) % 2 else "int64"):
        assert_right(workload, REPEATS)


QUICK_TYPES = ("float16", "int8", "int64")


@pytest.mark.parametrize(
    "dtype", [*QUICK_TYPES, *(pytest.param(t, marks=pytest.mark.slow) for t in INTEGERS if t not in QUICK_TYPES)]
)
def test_types(dtype):
    for workload in pair((3, 4), (32,), len(REPEATS), dtype=dtype):
        assert_right(workload, REPEATS)


def test_gpu_schedules_move_blocks(intel_device):
    indices = np.random.default_rng(1).integers(0, 301, 1100)
    for workload in pair((7, 43), (128,), len(indices)):
        source = assert_right(workload, indices, target="intel_graphics", device=intel_device).kernels[-1].source
        assert "intel_sub_group_block_read" in source and "intel_sub_group_block_write" in source


def test_without_sub_groups(pocl):
    for workload in pair((3, 4), (20,), len(REPEATS)):
        assert_right(workload, REPEATS, device=pocl)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dims, row, count", [((1, 1), (), 1), ((1, 1), (16,), 3), ((5, 7), (96,), 50), ((9, 1), (3,), 20)]
)
@pytest.mark.parametrize("target", ["intel/cpu", "intel/xe-lp"])
def test_configs(intel_device, target, dims, row, count):
    rng = np.random.default_rng(count)
    for workload in pair(dims, row, count):
        configs = topi_intel.configs(workload, target)
        for index in rng.permutation(len(configs))[:3]:
            indices = rng.integers(0, workload.rows, count)
            assert_right(workload, indices, config=configs[index], target=target, device=intel_device)


def test_each_is_the_others_gradient_on_many_rows():
    unpad, pad = pair((200, 250), (8,), 40_000)
    x, gradient, indices = normal(*unpad.data), normal(*pad.data), np.random.default_rng(2).integers(0, 50_000, 40_000)
    (rows,), (padded,) = topi_intel.compile(unpad).run([x, indices]), topi_intel.compile(pad).run([gradient, indices])
    assert np.vdot(rows, gradient.astype(float)) == pytest.approx(np.vdot(x, padded.astype(float)), abs=1e-3)
    np.testing.assert_allclose(padded, reference(pad, {"data": gradient, "indices": indices}), atol=1e-5)


@pytest.mark.parametrize("workload", pair((3, 4), (16,), 3), ids=lambda workload: workload.operator)
def test_an_index_out_of_range(workload, tmp_path):
    topi_intel.compile(workload).save(tmp_path / "model.tpi")
    model, data = topi_intel.load(tmp_path / "model.tpi"), normal(*workload.data)
    unchecked = tuple(dataclasses.replace(port, ranges=()) for port in model.inputs)
    executor = Executor(dataclasses.replace(model.plan, inputs=unchecked), guard=True)
    for index in (12, -1, 2**31, 2**32 + 1, -(2**32) + 1, 2**63 - 1, -(2**63)):
        with pytest.raises(topi_intel.Error, match="out of range.* 0 to 11"):
            model.run([data, ints(0, 5, index)])
        # To the kernels, the bad index is as good as absent.
        executor.run([data, ints(0, 5, index)])
        left = executor.read(model.outputs[0].view, np.float32).reshape(-1, 16)
        assert np.count_nonzero(left.any(axis=1)) == 2 and not executor.damaged_buffers()
    inputs = {"data": data, "indices": ints(0, 5, 11)}
    np.testing.assert_array_equal(executor.run(inputs)[0], reference(workload, inputs))


def test_no_indices():
    unpad, pad = pair((3, 4), (5,), 0)
    assert_right(unpad, [])
    assert_right(pad, [])
    feeds = {"x": normal(3, 4, 5), "i": ints()}
    nodes = [node("FlattenAndUnpad", ["x", "i"], ["a", "d"]), node("PadAndUnflatten", ["a", "i", "d"], ["y"])]
    rows, padded = run(topi_intel.compile(onnx_model(nodes, feeds, outputs=["a", "y"])), feeds)
    assert rows.shape == (0, 5)
    np.testing.assert_array_equal(padded, np.zeros((3, 4, 5)))


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_onnx_round_trip_with_computed_indices(precision):
    feeds = {"x": normal(3, 4, 16), "i": ints(*REPEATS) - 1}
    nodes = [
        node("Add", ["i", "one"], ["j"]),
        node("FlattenAndUnpad", ["x", "j"], ["a", "dims"]),
        node("Relu", ["a"], ["b"]),
        node("PadAndUnflatten", ["b", "j", "dims"], ["c"]),
        node("Sigmoid", ["c"], ["d"]),
        node("Concat", ["dims", "rest"], ["shape"], axis=0),
        node("Reshape", ["d", "shape"], ["y"]),
    ]
    model = onnx_model(nodes, feeds, {"one": ints(1), "rest": ints(2, 8)}, ["y", "dims"])
    model = topi_intel.compile(model, precision=precision)
    result, dims = run(model, feeds)
    uses = np.bincount(REPEATS, minlength=12).reshape(3, 4, 1)
    expected = 1 / (1 + np.exp(-uses * np.maximum(feeds["x"], 0)))
    np.testing.assert_allclose(result, expected.reshape(3, 4, 2, 8), atol=1e-6 if precision == "float32" else 2e-3)
    np.testing.assert_array_equal(dims, ints(3, 4), strict=True)
    # The addition, one test of the indices, the gather, the sort and the rows: both activations are epilogues.
    kernels = [kernel for kernel in model.kernels if kernel.workload["operator"] != "elementwise"]
    assert len(kernels) == 4 and (precision == "float16" or len(model.kernels) == 5)
    with pytest.raises(topi_intel.Error, match="out of range"):
        model.run({**feeds, "i": feeds["i"] + 1})


def test_packed_data_and_constant_indices():
    feeds = {"x": normal(2, 20, 3, 6)}
    nodes = [node("MaxPool", ["x"], ["a"], kernel_shape=[1, 1]), node("FlattenAndUnpad", ["a", "i"], ["y", "dims"])]
    model = topi_intel.compile(onnx_model(nodes, feeds, {"i": ints(39, 17, 20)}))
    np.testing.assert_array_equal(run(model, feeds)[0], feeds["x"].reshape(40, 3, 6)[[39, 17, 20]])
    assert not model.plan.checks


def test_indices_that_are_their_own_data():
    feeds = {"i": ints(2, 5, 2)}
    model = topi_intel.compile(onnx_model([node("PadAndUnflatten", ["i", "i", "d"], ["y"])], feeds, {"d": ints(2, 3)}))
    assert run(model, feeds)[0].tolist() == [[0, 0, 4], [0, 0, 5]]
    with pytest.raises(topi_intel.Error, match="out of range"):
        model.run([ints(2, 6, 2)])


@pytest.mark.parametrize(
    "operator, feeds, weights, message",
    [
        ("FlattenAndUnpad", {"x": normal(2, 3)}, {"i": ints(6)}, "index 6 is out of range"),
        ("FlattenAndUnpad", {"x": normal(2), "i": ints(0)}, {}, "2 or more axes"),
        ("FlattenAndUnpad", {"x": normal(2, 3), "i": normal(2)}, {}, "int64, int32"),
        ("FlattenAndUnpad", {"x": normal(2, 3), "i": ints(0)[None]}, {}, "one axis"),
        ("FlattenAndUnpad", {"x": normal(2, 0), "i": ints(0)}, {}, "out of range"),
        ("PadAndUnflatten", {"x": normal(2, 3), "i": ints(0)}, {"d": ints(2, 2)}, "1 indices for 2 rows"),
        ("PadAndUnflatten", {"x": normal(1, 3), "i": ints(0)}, {"d": ints(2, -2)}, "two sizes"),
        ("PadAndUnflatten", {"x": normal(1, 3), "i": ints(0)}, {"d": ints(2**20, 2**20)}, "32-bit"),
        ("PadAndUnflatten", {"x": normal(1, 3), "i": ints(0), "d": ints(2, 2)}, {}, "known at compile time"),
        ("PadAndUnflatten", {"x": normal(1, 3), "i": ints(0)}, {}, "takes 3 inputs"),
    ],
)
def test_bad_nodes(operator, feeds, weights, message):
    with pytest.raises(topi_intel.Error, match=message):
        topi_intel.compile(onnx_model([node(operator, [*feeds, *weights], ["y"])], feeds, weights))


def test_the_definitions_need_no_template():
    x, indices = te.placeholder((3, 4, 2), "float32"), te.placeholder((8,), "int64")
    padded = compute.pad_and_unflatten(compute.flatten_and_unpad(x, indices), indices, (3, 4))
    result = tvm.runtime.tensor(np.full((3, 4, 2), np.nan, "float32"))
    arrays = normal(3, 4, 2), ints(*REPEATS, 2**32 + 1)
    tvm.compile(te.create_prim_func([x, indices, padded]), "llvm")(*map(tvm.runtime.tensor, arrays), result)
    np.testing.assert_allclose(result.numpy(), np.bincount(REPEATS).reshape(3, 4, 1) * arrays[0], rtol=1e-6)
