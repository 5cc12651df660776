"""Inputs, shapes and pictures as users give them."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import topi_intel
from tests.support.models import make_model, node, normal
from topi_intel.cli import main
from topi_intel.support.images import read_image

A, B = normal(1, 3, 4, 5), normal(1, 3, 4, 5, seed=1)


@pytest.fixture
def files(command):
    onnx.save(make_model([node("Identity", ["x"], ["y"])], {"x": ["n", 3, "h", "w"]}), "one.onnx")
    nodes = [node("Identity", [name], [name.upper()]) for name in "ab"]
    onnx.save(make_model(nodes, {"a": A, "b": B}, outputs="AB"), "two.onnx")
    for name, array in {"a": A, "b": B, "p": A, "q=1": B, "nhwc": A.transpose(0, 2, 3, 1), "single": A[0]}.items():
        np.save(f"{name}.npy", array)
    np.savez("unnamed.npz", A)
    np.savez("both.npz", A, B)
    onnx.save_tensor(onnx.numpy_helper.from_array(A), "input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(B, "b"), "input_1.pb")


@pytest.mark.parametrize(
    "given",
    ["p.npy q=1.npy", "b=q=1.npy a=p.npy", "b.npy a.npy", "b=b.npy unnamed.npz", "both.npz", "input_0.pb input_1.pb"],
)
def test_ways_to_give_two_inputs(command, files, given):
    assert command("run", "two.onnx", *(f"--input={each}" for each in given.split()), "-o", "y.npz")[0] == 0
    with np.load("y.npz") as written:
        assert_array_equal([written["A"], written["B"]], [A, B])


@pytest.mark.parametrize(
    "shape", ["2,3,4,5", "x=[2, 3, 4, 5]", "(2,3,4,5)", "x=2x3x4x5", "x=2,|3,|4,|5", "2|3|4|5", "x|=|2,3,4,5"]
)
def test_ways_to_write_a_shape(command, files, shape):
    _, out, _ = command("run", "--input-shape", *shape.split("|"), "one.onnx", "--json")
    assert json.loads(out)["outputs"][0]["shape"] == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("one.onnx --input a.npy --input b.npy", "got 2 arrays, and the model takes 'x'"),
        ("two.onnx --input a=a.npy", "missing input 'b'"),
        ("two.onnx --input a=a.npy --input a=b.npy", "both 'a.npy' and 'b.npy'"),
        ("two.onnx --input b.npy --input p.npy", "stands in the place of 'a'"),
        ("two.onnx --input-shape 1,3,4,5", "needs a name"),
        ("one.onnx --input-shape 1,3,4,5 --input-shape x=1,3,4,4", "both"),
        ("one.onnx --input nhwc.npy", "array.transpose(0, 3, 1, 2)"),
        ("one.onnx --input single.npy", "array[None]"),
    ],
)
def test_mistakes(command, files, arguments, message):
    status, _, err = command("run", *arguments.split())
    assert status == 1 and message in err and "input_shapes" not in err


def test_a_second_output_file_is_not_dropped(files):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "two.onnx", "-o", "a.npz", "-o", "b.npz"])


GREY = np.random.default_rng(0).integers(0, 256, (12, 12), np.uint8)
INK = np.dstack([0 * GREY, 255 - GREY])


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("deep.png", GREY.astype(np.uint16) * 257),
        ("unit.tiff", GREY / np.float32(255)),
        ("whole.tiff", GREY.astype(np.float32)),
        ("dark_ink.png", INK),
        ("white_ink.png", 255 - INK),
    ],
)
def test_a_picture_in_another_form(tmp_path, name, pixels):
    Image.fromarray(GREY).save(tmp_path / "plain.png")
    Image.fromarray(pixels).save(tmp_path / name)
    assert_allclose(*(read_image(tmp_path / each, (1, 3, 8, 8)) for each in (name, "plain.png")), atol=1e-6)


def test_a_picture_without_a_scale(tmp_path):
    Image.fromarray(GREY * np.float32(-0.3)).save(tmp_path / "depth.tiff")
    with pytest.raises(topi_intel.Error, match="which is white"):
        read_image(tmp_path / "depth.tiff", (1, 3, 8, 8))


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def test_a_saved_model_reads_a_picture_without_tvm(command, files):
    assert command("compile", "one.onnx", "--input-shape", "1,3,4,4", "-o", "net.tpi")[0] == 0
    Image.fromarray(GREY).save("grey.png")
    result = python("""
import sys
sys.modules["tvm"] = sys.modules["onnx"] = None
from topi_intel.cli import main
sys.exit(main(["run", "net.tpi", "--image", "grey.png"]))""")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "when",
    [
        'event == "call" and "numpy" in frame.f_code.co_filename',
        'event == "call" and frame.f_code.co_name == "simplify"',
    ],
    ids=["at start-up", "inside a pass"],
)
def test_ctrl_c(files, when):
    result = python(f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def press(frame, event, _):
    if {when}:
        sys.settrace(None)
        signal.raise_signal(signal.SIGINT)
sys.settrace(press)
from topi_intel.cli import main
sys.exit(main(["run", "two.onnx"]))""")
    assert (result.returncode, result.stderr) == (130, "topi-intel: interrupted\n")
