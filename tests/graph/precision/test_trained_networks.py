"""Trained networks, most on scikit-image's photographs. With `-s`, prints the figures of docs/precision.md."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import skimage.data
from onnxruntime.quantization import quant_pre_process

import topi_intel
from tests.support.models import reference
from tests.support.quantized import operators, quantized_by_onnx_runtime
from topi_intel.frontend import networks
from topi_intel.frontend.images import read_image
from topi_intel.support import hub

pytestmark = pytest.mark.slow

PHOTOGRAPHS = "astronaut.png camera.png chelsea.png coffee.png motorcycle_left.png rocket.jpg".split()


@pytest.fixture(scope="module")
def photographs():
    folder = Path(skimage.data.data_dir)
    return {name: {"input": read_image(folder / name, networks.DEFAULT_SHAPE)} for name in PHOTOGRAPHS}


def worst_error(compiled, model, photographs):
    """The largest difference from ONNX Runtime, as a share of its largest score. The top classes must agree."""
    errors = []
    for name, feeds in photographs.items():
        (result,), (expected,) = compiled.run(feeds), reference(model, feeds)
        errors.append(np.abs(result - expected).max() / np.abs(expected).max())
        print(f"{name}: class {result.argmax()} against {expected.argmax()}, error {errors[-1]:.2e}")
        assert result.argmax() == expected.argmax()
    return max(errors)


def test_resnet50_in_float16(photographs):
    model = networks.build("resnet50", pretrained=True)
    compiled = topi_intel.compile(model, precision="float16")
    assert {dtype for _, dtype in operators(compiled)} == {"float16"}
    assert worst_error(compiled, model, photographs) < 2e-2


def test_resnet18_quantised_by_onnx_runtime(photographs, tmp_path):
    quant_pre_process(networks.build("resnet18", pretrained=True), tmp_path / "folded.onnx", skip_symbolic_shape=True)
    path = quantized_by_onnx_runtime(
        onnx.load(tmp_path / "folded.onnx"), photographs.values(), tmp_path, per_channel=True
    )
    compiled = topi_intel.compile(path, input_shapes={"input": networks.DEFAULT_SHAPE})
    worst_error(compiled, path, photographs)
    assert operators(compiled).count(("conv2d", "int8")) == 20 and operators(compiled)[-1] == ("dense", "int8")
    assert len(compiled.kernels) == 24  # Those, the two pools, and the quantising of the picture.


def test_dynamic_int8_minilm_differs_only_by_rounding():
    """Each quantiser is given ONNX Runtime's own input, so that no flipped byte is carried on."""
    path, ids = hub.download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), np.arange(1000, 20000, 149)[None]
    model, feeds = onnx.load(path), dict(input_ids=ids, attention_mask=0 * ids + 1, token_type_ids=0 * ids)
    quantisers = [each for each in model.graph.node if each.op_type == "DynamicQuantizeLinear"]
    names = [each.input[0] for each in quantisers] + [each.output[0] for each in quantisers]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    expected = reference(model, feeds)
    for each, given in zip(quantisers, expected[1:], strict=False):
        each.input[0] = name = f"input of {each.name}"
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, given.shape))
        feeds[name] = given
    results = topi_intel.compile(model, input_shapes={name: x.shape for name, x in feeds.items()}).run(feeds)
    assert len(quantisers) == 24
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())
