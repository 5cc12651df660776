"""Norms and reductions are found in the forms that exporters write, and stay right on hard data."""

import numpy as np
import pytest
from tvm import relax

import topi_intel
from tests.support.compiled import parsed, relax_module, run, templates_of
from tests.support.models import ints, make_model, node, normal
from topi_intel.workloads import Norm, Reduce

NUMBERS = {name: np.float32(value) for name, value in dict(eps=1e-5, one=1, two=2, floor=0.5).items()}
NUMBERS |= {"last": ints(-1), "g": normal(40), "b": normal(40, seed=1), "shape": ints(2, 3, 40)}
CENTRED = [node("ReduceMean", ["x", "last"], ["m"]), node("Sub", ["x", "m"], ["c"])]


def root_mean_square(source):
    square = [node("Pow", [source, "two"], ["s"]), node("ReduceMean", ["s", "last"], ["v"])]
    return [*square, node("Add", ["v", "eps"], ["e"]), node("Sqrt", ["e"], ["d"])]


FORMS = {
    "layer": [
        node("Add", ["x", "x"], ["r"]),
        node("LayerNormalization", ["r", "g", "b"], ["n"]),
        node("Relu", "n", "y"),
    ],
    "spelt-out layer": [*CENTRED, *root_mean_square("c"), node("Div", ["c", "d"], ["n"]), node("Mul", "ng", "y")],
    "spelt-out rms": [*root_mean_square("x"), node("Div", ["one", "d"], ["i"]), node("Mul", "ix", "y")],
    "l1": [node("LpNormalization", ["x"], ["y"], p=1)],
    "l2": [node("LpNormalization", ["x"], ["y"], axis=1)],
    "torch's normalize": [
        node("ReduceL2", ["x", "last"], ["n"]),
        node("Clip", ["n", "floor"], ["c"]),
        node("Expand", ["c", "shape"], ["e"]),
        node("Div", "xe", "y"),
    ],
    "instance": [node("InstanceNormalization", ["x", "three", "three"], ["y"])],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_norm_is_one_launch(form, intel_device):
    x = normal(2, 3, 40)
    x[1], x[0, 1] = 0, x[0, 1] / 100
    model = make_model(FORMS[form], {"x": x}, NUMBERS | {"three": normal(3)})
    assert templates_of(run(model, {"x": x}, intel_device)) == ["norm"]


def test_a_quotient_by_another_tensors_size_is_no_norm(intel_device):
    nodes = [*CENTRED, *root_mean_square("c"), node("Div", ["x", "d"], ["y"])]
    feeds = {"x": normal(2, 3, 40) + 1}
    assert set(templates_of(run(make_model(nodes, feeds, NUMBERS), feeds, intel_device))) == {"reduce", "elementwise"}


def test_an_exported_group_norm_stays_packed(intel_device):
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("Reshape", ["c", "groups"], ["r"]),
        node("InstanceNormalization", ["r", "ones", "zeros"], ["n"]),
        node("Reshape", ["n", "image"], ["i"]),
        node("Mul", ["i", "g"], ["h"]),
        node("Conv", ["h", "v"], ["y"]),
    ]
    weights = {"w": normal(40, 3, 1, 1), "v": normal(8, 40, 1, 1), "g": normal(40, 1, 1), "groups": ints(0, 4, -1)}
    weights |= {"ones": np.ones(4, np.float32), "zeros": np.zeros(4, np.float32), "image": ints(2, 40, 5, 6)}
    feeds = {"x": normal(2, 3, 5, 6)}
    kinds = templates_of(run(make_model(nodes, feeds, weights), feeds, intel_device))
    assert kinds[1:4] == ["norm_bands"] * 3 and len(kinds) == 6


def test_channels_last_layers_need_no_transposition(intel_device):
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("Transpose", ["c"], ["t"], perm=[0, 2, 3, 1]),
        node("LayerNormalization", ["t", "g", "b"], ["n"]),
        node("MatMul", ["n", "v"], ["m"]),
        node("Add", ["m", "b"], ["a"]),
        node("Transpose", ["a"], ["u"], perm=[0, 3, 1, 2]),
        node("Add", ["u", "c"], ["y"]),
    ]
    feeds, weights = {"x": normal(1, 3, 5, 6)}, NUMBERS | {"w": normal(40, 3, 1, 1), "v": normal(40, 40) / 6}
    kinds = templates_of(run(make_model(nodes, feeds, weights), feeds, intel_device))
    assert [kind.partition("_")[0] for kind in kinds] == ["conv2d", "norm", "conv2d", "elementwise"]


def test_tvms_own_norms(intel_device):
    def norms(x, g, b):
        nn = relax.op.nn
        return [nn.layer_norm(x, g, b, 1), nn.rms_norm(x, g, 1), nn.group_norm(x, g, b, 4, 1, [2]), nn.log_softmax(x)]

    x, g, b = arrays = normal(2, 40, 3), normal(40), normal(40, seed=1)
    model = topi_intel.compile(relax_module(norms, *arrays), device=intel_device)
    kinds = Norm(x.shape, 1), Norm(x.shape, 1, "rms"), Norm(x.shape, (1, 2), groups=4)
    expected = [norm.reference(x) * g[:, None] + b[:, None] * (norm.kind == "layer") for norm in kinds]
    expected.append(x - np.log(np.exp(x).sum(-1, keepdims=True)))
    np.testing.assert_allclose(model.run(arrays), expected, atol=1e-5)
    assert "generic" not in templates_of(model)


@pytest.mark.parametrize("norm", [Norm((3, 20_000)), Norm((1, 20, 9, 50), (1, 2, 3), packed=True, groups=2)], ids=str)
def test_a_mean_that_dwarfs_the_spread(norm, intel_device):
    inputs = {"data": normal(*norm.data) + np.float32(1e6)}
    np.testing.assert_allclose(
        topi_intel.compile(norm, device=intel_device).run(inputs), norm.expected(inputs), atol=1e-5
    )


@pytest.mark.parametrize("dtype", ["int8", "int64", "float16"])
@pytest.mark.parametrize("kind", ["sum", "min", "argmax"])
def test_other_types(kind, dtype, intel_device):
    reduce = Reduce((3, 50), 1, kind, dtype=dtype)
    inputs = {"data": np.rint(normal(3, 50) * 20).astype(dtype)}
    np.testing.assert_array_equal(topi_intel.compile(reduce, device=intel_device).run(inputs), reduce.expected(inputs))


def test_a_long_sum_keeps_its_digits(intel_device):
    x = np.full((2, 1 << 20), 0.1, np.float32)
    model = topi_intel.compile(relax_module(lambda x: relax.op.mean(x * x, 1), x), device=intel_device)
    np.testing.assert_allclose(model.run([x])[0], [0.01, 0.01], rtol=1e-5)
    assert templates_of(model) == ["reduce", "reduce"]


@pytest.mark.parametrize("sides", [(30,), (4, 6, 8)], ids=["1-D", "3-D"])
def test_a_norm_between_convolutions_of_any_rank_stays_packed(sides, intel_device):
    window = dict(pads=[1] * 2 * len(sides))
    nodes = [node("Conv", "xw", "c", **window), node("InstanceNormalization", "cgg", "n"), node("Relu", "n", "r")]
    feeds, weights = {"x": normal(1, 16, *sides)}, {"w": normal(16, 16, *[3] * len(sides)) / 20, "g": normal(16)}
    model = run(make_model([*nodes, node("Conv", "rw", "y", **window)], feeds, weights), feeds, intel_device)
    templates = templates_of(model)
    assert [name[:4] for name in templates[templates.index("norm") - 1 :][:3]] == ["conv", "norm", "conv"]


def test_merged_heads_of_an_open_length_are_not_taken_for_groups():
    nodes = [node("Reshape", ["x", "merged"], "r"), node("LayerNormalization", "rg", "y")]
    network = make_model(nodes, {"x": [1, "n", 4, 8]}, {"merged": np.int64([1, -1, 32]), "g": normal(32)})
    assert templates_of(topi_intel.compile(network)) == ["norm"]


def test_on_a_gpu_few_open_rows_get_many_threads_each(intel_device):
    network = parsed("(float[1,n,2048] x) => (y) { y = LayerNormalization(x, g) }", g=np.ones(2048, np.float32))
    model = topi_intel.compile(network, target="intel/xe-lp", device=intel_device)
    (few,), (many,) = (model.launches({"n": rows}) for rows in (1, 500))
    assert few.config["split"] == 16 > many.config["split"]
    for x in (normal(1, rows, 2048) for rows in (1, 40, 70)):
        expected = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        np.testing.assert_allclose(model.run([x])[0], expected, atol=1e-4)
