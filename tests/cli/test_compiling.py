"""The commands on ONNX files."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from topi_intel import load
from topi_intel.runtime import devices

# Scores are each colour's mean, so the class of a picture is its strongest colour.
MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
colours (float[n, 3, height, width] x) => (float[n, 3] y) {
    pooled = GlobalAveragePool(x)
    y = Flatten(pooled)
}"""
X = np.random.default_rng(0).standard_normal((2, 3, 4, 5), np.float32)


@pytest.fixture(autouse=True)
def files(command):
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    np.save("x.npy", X)


def test_the_input_file_settles_open_dimensions(command):
    assert command("run", "model.onnx", "--input", "x.npy", "-o", "y.npy")[0] == 0
    assert_allclose(np.load("y.npy"), X.mean(axis=(2, 3)), atol=1e-6)


def test_compiling_for_a_target_needs_no_device(command, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(devices, "_all_devices", tuple)
        options = "--target intel/portable --input-shape x=2,3,4,5 --untuned -o net.tpi --json"
        status, out, _ = command("compile", "model.onnx", *options.split())
    assert status == 0 and json.loads(out)["target"] == "intel/portable"
    assert_allclose(load("net.tpi").run([X])[0], X.mean(axis=(2, 3)), atol=1e-6)


def test_commands_take_open_models(command):
    assert command("compile", "model.onnx", "--input-shape", "x=?,3,?,5", "-o", "net.tpi")[0] == 0
    assert command("run", "net.tpi", "--input", "x.npy", "-o", "y.npy")[0] == 0
    assert_allclose(np.load("y.npy"), X.mean(axis=(2, 3)), atol=1e-6)
    _, out, _ = command("bench", "net.tpi", "--input-shape", "7,3,?,5", "--repeats", "1", "--json")
    assert json.loads(out)["input_shapes"] == {"x": [7, 3, 128, 5]}
    assert "(n, 3, height, 5)" in command("run", "net.tpi", "--input-shape", "1,3,4,4")[2]
    assert command("run", "model.onnx", "--check")[0] == 0


def test_a_picture_gets_its_class(command):
    Image.new("RGB", (20, 10), (0, 255, 100)).save("green.png")
    _, out, _ = command("run", "model.onnx", "--input-shape", "x=1,3,4,4", "--image", "green.png", "--json")
    classes = json.loads(out)["classes"]
    assert [entry["index"] for entry in classes] == [1, 2, 0]
    assert sum(entry["probability"] for entry in classes) == pytest.approx(1)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("run absent.onnx", "absent.onnx"),
        ("run x.npy --input x.npy", "x.npy"),
        ("run model.onnx --input-shape ?,?,4,4", "the model's is (n, 3, height, width)"),
        ("run model.onnx --input-shape z=1,3,4,4", "'z'"),
        ("run model.onnx --input x.npy --target intel/nothing", "unknown target"),
        ("run model.onnx --input x.npy --log absent.jsonl", "absent.jsonl"),
        ("run model.onnx --pretrained", "built-in"),
        ("compile model.onnx -o model.onnx", "would destroy"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_no_file(command, arguments, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, out, err = command(*arguments.split())
    assert (status, out) == (1, "") and message in err.partition("topi-intel: error: ")[2]
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
