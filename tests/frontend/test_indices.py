"""An index out of range at run time is an error, and the model stays usable."""

import numpy as np
import onnx
import pytest
from tvm import relax
from tvm.relax import op

import topi_intel
from tests.support.models import ints, make_model, node, normal, reference
from tests.support.tvm_build import module_of

X = normal(4, 5)


@pytest.mark.parametrize(
    ("operator", "good", "bad", "updates"),
    [
        ("Gather", ints(-4, 3), ints(0, 4), []),
        ("GatherElements", ints([-4, 3]), ints([2**32, 0]), []),
        ("GatherND", ints([3, -5]), ints([0, 5]), []),
        ("ScatterElements", ints([-4, 3]), ints([-5, 0]), [normal(1, 2)]),
        ("ScatterND", ints([3, 4]), ints([4, 0]), [normal(1)]),
    ],
)
def test_computed_indices(operator, good, bad, updates):
    weights = dict(zip("u", updates, strict=False))
    nodes = [node("Neg", ["negated"], ["i"]), node(operator, ["x", "i", *weights], ["y"], "pick")]
    model = make_model(nodes, feeds := {"x": X, "negated": -good}, weights)
    compiled = topi_intel.compile(model)
    with pytest.raises(topi_intel.Error, match=f"index of the {operator} node 'pick' is out of range"):
        compiled.run([X, -bad])
    np.testing.assert_array_equal(compiled.run(feeds)[0], reference(model, feeds)[0])


def test_an_input_is_tested_without_a_launch(tmp_path):
    model = make_model([node("Gather", ["table", "ids"], ["y"])], {"ids": ints(0, 0)}, {"table": X})
    topi_intel.compile(model).save(tmp_path / "net.tpi")
    loaded = topi_intel.load(tmp_path / "net.tpi")
    assert len(loaded.kernels) == 1
    with pytest.raises(topi_intel.Error, match="it takes -4 to 3; input 'ids' holds 4"):
        loaded.run([ints(1, 4)])
    np.testing.assert_array_equal(loaded.run([ints(-1, 1)])[0], X[[-1, 1]])


def test_a_branch_that_is_not_taken_raises_nothing():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 19]>
        guarded (float[4, 5] x, int64 i, bool wanted) => (float[5] y) <int64 first = {0}> {
            y = If(wanted) <
                then_branch = a () => (float[5] row) { row = Gather(x, i) },
                else_branch = b () => (float[5] top) { top = Gather(x, first) }>
        }""")
    compiled = topi_intel.compile(model)
    np.testing.assert_array_equal(compiled.run([X, 9, False])[0], X[0])
    with pytest.raises(topi_intel.Error, match="out of range"):
        compiled.run([X, 9, True])


def changed(index, value):
    x = X.copy()
    x[index] = value
    return x


@pytest.mark.parametrize(
    ("name", "call", "expected"),
    [
        ("take", lambda x, i: op.take(x, i, 1), X[:, [[3, 0]]]),
        ("gather_nd", op.gather_nd, X[[3], [0]]),
        ("index_tensor", lambda x, i: op.index_tensor(x, [i, i]), X[[[3, 0]], [[3, 0]]]),
        ("scatter_nd", lambda x, i: op.scatter_nd(x, i, op.zeros((1,), "float32")), changed((3, 0), 0)),
        (
            "scatter_elements",
            lambda x, i: op.scatter_elements(x, i, op.ones((1, 2), "float32")),
            changed(([3, 0], [0, 1]), 1),
        ),
        ("index_put", lambda x, i: op.index_put(x, [i, i], op.ones((1,), "float32")), changed(([3, 0], [3, 0]), 1)),
    ],
)
def test_relaxs_operators(name, call, expected):
    kinds = [X.shape, relax.TensorType((1, 2), "int64")]
    compiled = topi_intel.compile(module_of(main=(kinds, lambda _, x, i: call(x, i))))
    np.testing.assert_array_equal(compiled.run([X, [[3, 0]]])[0], expected)
    with pytest.raises(topi_intel.Error, match=f"relax.{name} is out of range"):
        compiled.run([X, [[5, 0]]])
