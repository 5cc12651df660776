import dataclasses

import pytest
from onnx import parser

import topi_intel
from topi_intel import Error
from topi_intel.target import FAMILIES, GPUS, family_of, gpu_of

TEXT = """<ir_version: 9, opset_import: ["": 18]> g (float[length, 2] x) => (float[length, 2] y)
<float[2, 2] w = {1, 2, 3, 4}> { product = MatMul(x, w)  y = Softmax(product) }"""


@pytest.fixture(scope="module")
def model():
    return topi_intel.compile(parser.parse_model(TEXT), target="intel/arc-b580", input_shapes={"x": (None, 2)})


def test_launches_have_numbers_and_kinds(model):
    launches = model.launches({"length": 37, "a name that the others settle": 5})
    assert [each.name for each in launches] == [kernel.name for kernel in model.kernels]
    assert all(type(size) is int for each in launches for size in (*each.global_size, each.flops))
    arguments = [argument for each in launches for argument in each.arguments]
    buffers = {argument.kind: argument.nbytes for argument in arguments if not isinstance(argument, int)}
    assert buffers.keys() == {"input", "weight", "temporary", "output"}
    assert buffers["input"] == buffers["output"] == 37 * 2 * 4
    assert 37 in arguments


@pytest.mark.parametrize("sizes", [None, {"lenght": 3}, {"length": -1}, {"length": 1.5}])
def test_a_missing_or_bad_size_is_named(model, sizes):
    with pytest.raises(Error, match="'length'"):
        model.launches(sizes)


def test_a_gpus_target_is_its_family_with_its_threads(model):
    assert model.target == "intel/arc-b580"
    assert family_of(model.target).threads == 1280
    for name, gpu in GPUS.items():
        assert family_of(name) == dataclasses.replace(FAMILIES[gpu.family], threads=gpu.threads, gpu_name=name)
        assert gpu_of(family_of(name)) is gpu
    assert gpu_of(FAMILIES["intel/cpu"]) is None
