"""What `benchmarks/compare.py` runs, and beside which peer. No test looks at a time."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import pytest

FOLDER = Path(__file__).resolve().parent.parent / "benchmarks"
MODEL = """
    <ir_version: 9, opset_import: ["" : 19]>
    lookup (int64[batch, length] ids, float[batch, length] weights) => (float[batch, length] y, int64[batch, length] z)
    <float[4] table = {1, 2, 3, 4}> {
        found = Gather(table, ids)
        y = Mul(found, weights)
        z = Add(ids, ids)
    }
"""
INPUTS = {"weights": np.arange(6.0).reshape(2, 3), "ids": np.array([[0, 1, 2], [3, 2, 1]], np.int32)}


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


@pytest.fixture
def source(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "lookup.onnx")
    np.savez(tmp_path / "lookup.npz", **INPUTS)
    return str(tmp_path / "lookup.onnx")


def test_arrays_beside_a_file_fix_its_sizes(benchmark, source, tmp_path):
    case = benchmark("cases").make_case(source, tmp_path)
    assert [(name, x.dtype) for name, x in case.inputs.items()] == [("ids", np.int64), ("weights", np.float32)]
    assert (case.inputs["ids"] == INPUTS["ids"]).all() and case.declared["ids"] == (None, None)
    assert [dim.dim_value for dim in onnx.load(case.path).graph.input[1].type.tensor_type.shape.dim] == [2, 3]


@pytest.mark.parametrize(
    ("change", "cause"), [({"mask": 1}, "holds"), ({"ids": np.ones(3, int)}, r"\(3,\)"), ({"ids": [[0.5]]}, "float64")]
)
def test_arrays_that_do_not_fit_are_named(benchmark, source, tmp_path, change, cause):
    np.savez(tmp_path / "lookup.npz", **INPUTS | change)
    with pytest.raises(SystemExit, match=f"lookup.npz.*{cause}"):
        benchmark("cases").make_case(source, tmp_path)


def test_on_a_gpu_the_peer_is_openvino_on_that_gpu(benchmark, source, tmp_path, monkeypatch):
    compare, harness = benchmark("compare"), benchmark("harness")
    case, ids = benchmark("cases").make_case(source, tmp_path), {"GPU.0": "0x7d55", "GPU.1": "0xe20b"}
    core = mock.Mock(available_devices=["CPU", *ids])
    core.get_property = lambda gpu, name: {"FULL_DEVICE_NAME": "Graphics (dGPU)", "GPU_DEVICE_ID": ids[gpu]}[name]
    device = SimpleNamespace(kind="gpu", name="Graphics", device_id=0xE20B)
    monkeypatch.setattr(compare, "find_device", lambda _: device)

    def race(makers, args, optional):
        with mock.patch.dict(sys.modules, openvino=SimpleNamespace(Core=lambda: core, __version__="1")):
            makers["openvino"]()
        return {name: harness.Result("", 0, 0, [], [place]) for place, name in enumerate(makers, 1)}

    monkeypatch.setattr(harness, "race", race)
    args = SimpleNamespace(device=None, precision="float32", log=None, threads=1, engines=compare.PEERS, open=False)
    assert compare.measure(case, args)["baseline"] == "openvino"
    _, chosen, config = core.compile_model.call_args.args
    assert (chosen, config) == ("GPU.1", {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"})
    device.device_id = 0x56A0
    with pytest.raises(RuntimeError, match="does not list Graphics"):
        compare.measure(case, args)


@pytest.mark.slow
def test_engines_agree_with_sizes_fixed_and_open(source, intel_device):
    options = "--engines untuned onnxruntime openvino --open --rounds 1 --seconds 0 --json".split()
    result = subprocess.run([sys.executable, FOLDER / "compare.py", source, *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    (case,) = json.loads(result.stdout)["cases"]
    errors = {name: report["error"] for name, report in case["engines"].items()}
    assert errors == dict.fromkeys(["untuned", "onnxruntime", "openvino", "open"], 0)


@pytest.mark.slow
def test_a_saved_model_is_right_at_each_new_shape(source, intel_device):
    options = "--shapes 1,2 3,7 --rounds 1 --json".split()
    command = [sys.executable, FOLDER / "new_shapes.py", source, *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert [(case["sizes"], case["error"]) for case in json.loads(result.stdout)["cases"]] == [([1, 2], 0), ([3, 7], 0)]
