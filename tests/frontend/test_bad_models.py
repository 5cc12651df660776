"""Each kind of bad model gets one Error that names the cause."""

import numpy as np
import onnx
import pytest
from onnx import helper

import topi_intel
from tests.support.compiled import parsed
from tests.support.models import ints, make_model, node, normal
from topi_intel import Error
from topi_intel.frontend import load

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def add_model(shape=(2, 300)):
    return make_model([node("Add", ["x", "w"], ["y"])], {"x": shape}, {"w": normal(300)})


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (POINTER, "git lfs pull"), (b"<html>Not found</html>", "not an ONNX model")],
)
def test_file_that_is_no_model(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(Error, match=message):
        load(tmp_path / "m.onnx")


def test_file_cut_off_anywhere(tmp_path):
    data = make_model([node("Add", ["x", "w"], ["y"])], {"x": [2]}, {"w": normal(2)}).SerializeToString()
    for length in range(1, len(data)):
        (tmp_path / "m.onnx").write_bytes(data[:length])
        with pytest.raises(Error, match="cut off"):
            load(tmp_path / "m.onnx")


def test_source_that_is_no_file(tmp_path):
    with pytest.raises(Error, match="no file 'resnet19'.*resnet18"):
        load("resnet19")
    with pytest.raises(Error, match="a folder"):
        load(tmp_path)
    with pytest.raises(Error, match="of type bytes"):
        load(b"model")
    with pytest.raises(Error, match="no outputs"):
        load(onnx.ModelProto())


def test_every_unknown_operator_is_listed_with_its_domain():
    branch = helper.make_graph([node("Frob", ["b"], ["c"])], "branch", [], [helper.make_empty_tensor_value_info("c")])
    nodes = [
        node("Relu", ["x"], ["a"], domain="acme"),
        node("Det", ["a"], ["b"]),
        node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch),
    ]
    with pytest.raises(Error, match="acme::Relu, ai.onnx::Det, ai.onnx::Frob"):
        load(make_model(nodes, {"x": [2, 2]}, {"yes": True}))


@pytest.fixture
def external(tmp_path):
    """A model in its own folder, and a function that saves it again with another place for its data."""
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "m.onnx"
    onnx.save(add_model(), path, save_as_external_data=True, location="w.bin", size_threshold=0)

    def relocate(location):
        model = onnx.load(path, load_external_data=False)
        next(entry for entry in model.graph.initializer[0].external_data if entry.key == "location").value = location
        path.write_bytes(model.SerializeToString())

    return path, relocate


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder(tmp_path, external, way):
    path, relocate = external
    outside = (path.parent / "w.bin").rename(tmp_path / "w.bin")
    (path.parent / "link.bin").symlink_to(outside)
    relocate({"parent": "../w.bin", "absolute": str(outside), "link": "link.bin"}[way])
    with pytest.raises(Error, match="outside the model's folder"):
        load(path)


def test_external_data_in_a_hugging_face_cache(tmp_path, external):
    blobs, snapshot = external[0].parent.rename(tmp_path / "blobs"), tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name, blob in (("m.onnx", "a1"), ("w.bin", "b2")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    (y,) = topi_intel.compile(snapshot / "m.onnx").run([np.zeros((2, 300))])
    np.testing.assert_array_equal(y[0], normal(300))
    (blobs / "b2").rename(tmp_path / "b2")
    (blobs / "b2").symlink_to("../b2")
    with pytest.raises(Error, match="outside the model's folder"):
        load(snapshot / "m.onnx")


def test_external_data_that_cannot_be_read(external):
    path, _ = external
    with pytest.raises(Error, match="give the model's path"):
        load(onnx.load(path, load_external_data=False))
    for content, message in ((b"1234", "cut off"), (POINTER, "git lfs pull")):
        (path.parent / "w.bin").write_bytes(content)
        with pytest.raises(Error, match=message):
            load(path)
    (path.parent / "w.bin").unlink()
    with pytest.raises(Error, match="'w.bin', which is missing"):
        load(path)


def test_weight_shorter_than_its_shape():
    model = add_model()
    model.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(Error, match="'w' is damaged"):
        load(model)


@pytest.mark.parametrize(
    ("declared", "given", "message"),
    [
        (None, None, "'x' has open dimensions.*--input-shape x=N"),
        ([2, 300], {"z": (2, 300)}, "'z', which is no input.*'x'"),
        ([2, 300], {"w": (300,)}, "'w', which is no input"),
        (["n", 300], {"x": (2, 301)}, r"the model's is \(n, 300\)"),
        (["n", 300], {"x": (300,)}, "only its open dimensions"),
        (["n", 300], {"x": (-1, 300)}, "none negative"),
        (["n", 300], {"x": (1.5, 300)}, "whole numbers"),
        (["n", 300], [(1, 300)], "must map"),
        (["n", "m"], {"x": (2, 7)}, r"the Add node 'y', with inputs of shape \(2, 7\), \(300,\)"),
        (["n", 300], {"x": (2**23, 300)}, "32-bit indexing"),
    ],
)
def test_bad_input_shapes(declared, given, message):
    with pytest.raises(Error, match=message):
        load(add_model(declared), given)


HUGE = ints(2**20, 2**20)
COLUMN, ROW = np.zeros((2**17, 1), np.float32), np.zeros((1, 2**17), np.float32)


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("ConstantOfShape", [HUGE]),
        ("Expand", ["x", HUGE]),
        ("Expand", [normal(1), HUGE]),
        ("Tile", ["x", HUGE]),
        ("Tile", [normal(1, 1), HUGE]),
        ("Add", [COLUMN, ROW]),
        ("MatMul", [COLUMN, ROW]),
        ("Pad", [normal(1, 1), np.tile(HUGE, 2)]),
        ("Range", [np.int64(0), np.int64(2**40), np.int64(1)]),
        ("Resize", ["x", "", "", HUGE]),
    ],
)
def test_huge_result_is_refused_before_it_is_made(op_type, inputs):
    names = [value if isinstance(value, str) else f"c{index}" for index, value in enumerate(inputs)]
    weights = {name: value for name, value in zip(names, inputs, strict=True) if not isinstance(value, str)}
    with pytest.raises(Error, match="32-bit indexing"):
        load(make_model([node(op_type, names, ["y"])], {"x": [1, 1]}, weights))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Relu", ["nowhere"], ["y"])], "gives a value to 'nowhere'"),
        ([node("Relu", ["x"], ["z"])], "gives a value to 'y'"),
        ([node("Relu", ["y"], ["a"]), node("Relu", ["a"], ["y"])], "cycle"),
        ([node("Relu", ["x"], ["y"]), node("Neg", ["x"], ["y"])], "two nodes"),
        ([node("Relu", ["x"], ["y"], slope=0.1)], "attribute 'slope' is unknown"),
        ([node("Relu", ["x", "x"], ["y"])], "2 inputs"),
        ([node("MaxPool", ["x"], ["y"])], "'kernel_shape' is missing"),
        ([node("MaxPool", ["x"], ["y"], kernel_shape=[9, 9])], "does not fit"),
        ([node("MaxPool", ["x"], ["y"], kernel_shape=[2, 2], strides=[0, 1])], "strides"),
        ([node("Conv", ["x", "w"], ["y"], "stem")], "Conv node 'stem'.*expect 3 channels"),
        ([node("Reshape", ["x", "seven"], ["y"])], r"cannot take the shape \(7,\)"),
        ([node("Unsqueeze", ["x", "shape"], ["y"])], "known at compile time.*'shape'. Give those in params"),
        ([node("Gather", ["x", "seven"], ["y"])], "index out of range"),
        ([node("Softmax", ["x"], ["y"], axis=4)], "axis 4 is out of range"),
        ([node("Add", ["x", "shape"], ["y"])], r"Add node 'y', with inputs of shape .*: B has inconsistent type"),
        ([node("Cast", ["x"], ["y"], to=onnx.TensorProto.STRING)], "type string"),
    ],
)
def test_malformed_graph(nodes, message):
    weights = {"w": normal(4, 3, 1, 1), "seven": ints(7)}
    with pytest.raises(Error, match=message):
        load(make_model(nodes, {"x": [1, 2, 4, 4], "shape": ints(0)}, weights))


def test_every_obstacle_is_listed_at_once():
    nodes = [
        node("Det", ["x"], ["a"]),
        node("Softmax", ["a"], ["b"], axis=5),
        node("Frob", ["x"], ["c"], domain="acme"),
        node("Relu", ["c"], ["d"], slope=1.0),
        node("Relu", ["d"], ["e"], slope=1.0),
        node("Unsqueeze", ["x", "shape"], ["f"]),
    ]
    with pytest.raises(Error, match="5 obstacles") as refusal:
        load(make_model(nodes, {"x": [3, 2, 2], "shape": ints(0)}, outputs="bef"))
    expected = "acme::Frob, ai.onnx::Det", "axis 5", "and 1 more Relu node", "known at compile time"
    assert all(part in line for part, line in zip(expected, str(refusal.value).splitlines()[1:], strict=True))


def test_opset_from_the_future():
    with pytest.raises(Error, match="opset 999"):
        load(make_model([node("Relu", ["x"], ["y"])], {"x": [2]}, opset=999))


def test_attribute_that_a_converter_would_ignore():
    nodes = [node("FastGelu", ["x"], ["y"], domain="com.microsoft", scale=0.5)]
    with pytest.raises(Error, match="scale=0.5 is not supported"):
        load(make_model(nodes, {"x": [3]}))


def test_a_refusal_goes_on_past_open_sizes_and_into_branches():
    network = parsed(
        """(float[n, m, m] x, bool flag) => (a, b, c) {
            d = Det(x)  a = Softmax<axis = 7>(d)
            found = NonZero(x)  count = Shape<start = 1>(found)  b = Unsqueeze(x, count)
            lost = acme.Frob(x)  unsure = Cast<to = 9>(lost)
            c = If(unsure) <then_branch = p () => (u) { u = LogSoftmax<axis = 9>(x) },
                            else_branch = q () => (v) { v = Relu(lost) }>
        }"""
    )
    network.opset_import.append(onnx.helper.make_opsetid("acme", 1))
    with pytest.raises(Error, match="4 obstacles") as refusal:
        load(network)
    expected = "acme::Frob, ai.onnx::Det", "Softmax node 'a'", "Unsqueeze node 'b'", "LogSoftmax node 'u'", "3 later"
    lines = str(refusal.value).splitlines()[1:]
    assert all(part in line for part, line in zip(expected, lines, strict=True))
    assert "extract_model" in lines[2] and "--dimension" not in lines[2]
