"""The built-in networks, and reading pictures."""

from importlib import resources

import numpy as np
import pytest
from PIL import Image

from tests.support.models import assert_matches, normal, reference
from topi_intel import Error
from topi_intel.frontend import images, load, networks


@pytest.mark.parametrize(
    ("name", "parameters"), [("resnet18", 11_689_512), ("resnet50", 25_557_032), ("mobilenet_v2", 3_504_872)]
)
def test_seeded_network_is_the_published_one_and_keeps_its_scale(name, parameters):
    model = networks.build(name)
    learned = [tensor for tensor in model.graph.initializer if tensor.name.endswith((".weight", ".bias"))]
    assert sum(np.prod(tensor.dims) for tensor in learned) == parameters
    first, second = reference(model, {"input": normal(2, 3, 64, 64)})[0]
    assert 0.1 < first.std() < 10
    assert np.abs(first - second).max() > 0.01  # Or a comparison of outputs would not see the early layers.


def test_default_and_chosen_shapes():
    for given, shape in ((None, (1, 3, 224, 224)), ({"input": (2, 3, 65, 40)}, (2, 3, 65, 40))):
        assert tuple(map(int, load("mobilenet_v2", given).module["main"].params[0].ty.shape)) == shape
    assert networks.build("mobilenet_v2") == networks.build("mobilenet_v2")


def test_networks_that_do_not_exist():
    with pytest.raises(Error, match="resnet18, resnet50"):
        networks.build("vgg")
    with pytest.raises(Error, match="seeded weights only"):
        networks.build("mobilenet_v2", pretrained=True)


def test_failed_download(monkeypatch):
    def offline(*args):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(Error, match="cannot download.*timm/resnet18.*no route"):
        networks.build("resnet18", pretrained=True)


def test_picture_is_cropped_to_its_centre_and_normalised(tmp_path):
    picture = Image.new("RGBA", (300, 100), "blue")
    picture.paste("red", (90, 0, 210, 100))
    picture.save(tmp_path / "a.png")
    red = np.array([(1 - 0.485) / 0.229, -0.456 / 0.224, -0.406 / 0.225], np.float32)
    expected = np.broadcast_to(red[:, None, None], (2, 3, 32, 32))
    np.testing.assert_allclose(images.read_image(tmp_path / "a.png", (2, 3, 32, 32)), expected, 1e-5, strict=True)
    with pytest.raises(Error, match="batch, 3, height, width"):
        images.read_image(tmp_path / "a.png", (1, 10))
    (tmp_path / "a.png").write_bytes(b"text")
    for name in ("a.png", "missing.png"):
        with pytest.raises(Error, match="cannot read the picture"):
            images.read_image(tmp_path / name, (1, 3, 8, 8))


@pytest.mark.slow
def test_mobilenet_matches():
    assert_matches(networks.build("mobilenet_v2"), {"input": normal(1, 3, 224, 224)})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_trained_resnet_matches_and_knows_photographs(name):
    paths = [resources.files("skimage.data") / file for file in ("chelsea.png", "coffee.png")]
    pixels = np.concatenate([images.read_image(path, networks.DEFAULT_SHAPE) for path in paths])
    model = networks.build(name, pretrained=True)
    (scores,) = assert_matches(model, {"input": pixels}, input_shapes={"input": pixels.shape})
    cat, coffee = (images.class_names()[index] for index in scores.argmax(axis=1))
    assert cat.endswith(" cat") and coffee == "espresso"


def test_a_built_in_network_whose_size_was_fixed_keeps_it():
    model = networks.build("mobilenet_v2")
    for dimension, size in zip(model.graph.input[0].type.tensor_type.shape.dim, (2, 3, 32, 32), strict=True):
        dimension.dim_value = size
    assert [int(size) for size in load(model).module["main"].params[0].ty.shape.values] == [2, 3, 32, 32]
