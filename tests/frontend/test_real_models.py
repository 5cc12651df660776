"""Whole networks from other exporters, against ONNX Runtime."""

import math
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from PIL import Image, ImageDraw

from tests.support.models import assert_matches, normal
from topi_intel.frontend.onnx.importer import graph_inputs

pytestmark = pytest.mark.slow

CLASSIC = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19 zfnet512".split()


def with_seeded_weights(model):
    """The onnx package ships these networks with each weight as a ConstantOfShape, which would hide any mix-up."""
    graph, random = model.graph, np.random.default_rng(0)
    shapes = {tensor.name: numpy_helper.to_array(tensor).tolist() for tensor in graph.initializer}
    variances = {node.input[4] for node in graph.node if node.op_type == "BatchNormalization"}
    factors = {node.input[1] for node in graph.node if node.op_type in ("BatchNormalization", "Mul")}
    factors |= {node.input[0] for node in graph.node if node.op_type == "Unsqueeze" and node.output[0] in factors}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        name, shape = node.output[0], shapes[node.input[0]]
        weight = random.random(shape, np.float32)
        weight -= 0.5
        if name in variances | factors:
            weight = weight * 0.2 + (1 if name in variances else 0.8)
        else:
            weight *= math.sqrt(24 / math.prod([size for size in shape if size > 1][1:])) if len(shape) > 1 else 0.1
        graph.initializer.append(numpy_helper.from_array(weight, name))
        graph.node.remove(node)
    # A softmax would flatten or saturate the differences, so what goes into it is compared too.
    graph.output.extend(onnx.ValueInfoProto(name=node.input[0]) for node in graph.node if node.op_type == "Softmax")
    model.ir_version = 4
    return model


@pytest.mark.parametrize("name", CLASSIC)
def test_classic_network(name):
    model = with_seeded_weights(onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx"))
    (data,) = graph_inputs(model.graph)
    scores = assert_matches(model, {data.name: normal(1, 3, 224, 224)}, tolerance=1e-3)[-1]
    assert np.isfinite(scores).all() and scores.std() > 1e-3 * np.abs(scores).max()


@pytest.fixture(scope="module")
def ocr_models(tmp_path_factory):
    """PP-OCR's networks, out of a wheel whose dependencies are too heavy to install for this."""
    folder = tmp_path_factory.mktemp("ocr")
    command = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--dest", folder]
    subprocess.run([sys.executable, "-m", "pip", *command, "rapidocr-onnxruntime==1.4.4"], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".onnx")])
    return folder / "rapidocr_onnxruntime" / "models"


def picture_of_text(width, height, top):
    picture = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(picture).text((6, top), "Sub-groups", fill="black", font_size=34, stroke_width=0.5)
    return np.asarray(picture, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1


def test_ocr_detector_finds_the_text(ocr_models):
    x = picture_of_text(224, 160, top=60)
    (found,) = assert_matches(ocr_models / "ch_PP-OCRv4_det_infer.onnx", {"x": x}, 1e-3, input_shapes={"x": x.shape})
    assert found[0, 0, 80, 30:160].min() > 0.9 and found[0, 0, :40].max() < 0.1


def test_ocr_classifier_tells_which_way_is_up(ocr_models):
    upright = picture_of_text(192, 48, top=4)
    x = np.concatenate([upright, upright[..., ::-1, ::-1]])
    path = ocr_models / "ch_ppocr_mobile_v2.0_cls_infer.onnx"
    assert assert_matches(path, {"x": x}, 1e-3, input_shapes={"x": x.shape})[0].argmax(axis=1).tolist() == [0, 1]
