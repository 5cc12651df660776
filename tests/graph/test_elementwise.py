"""Any elementwise operator moves past a change of layout or a reshape, and so fuses. Nothing else moves."""

import pytest
from tvm import ir, relax

from tests.support.compiled import parsed, run
from tests.support.models import ints, normal
from topi_intel.graph.elementwise import is_elementwise
from topi_intel.graph.rewriter import Rewriter

ACTIVATIONS = "a = HardSwish(h) b = Mish(a) c = PRelu(b, slope) d = Softsign(c) e = Sin(d) f = Elu(e)"
NETWORKS = {
    "conv1d": ((1, 16, 20), "h = Conv(x, w1) {} y = Conv(f, w1)", (16, 1)),
    "conv3d": ((1, 16, 4, 4, 5), "h = Conv(x, w3) {} y = Conv(f, w3)", (16, 1, 1, 1)),
    "gemm": ((6, 16), "g = Gemm(x, w) h = Reshape(g, shape) {} y = Identity(f)", (16,)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_activations_with_no_relax_operator_fuse_as_relu_does(name, intel_device):
    shape, layers, slope = NETWORKS[name]
    weights = dict(w=normal(16, 16), w1=normal(16, 16, 3) / 4, w3=normal(16, 16, 1, 1, 3) / 4, shape=ints(2, 3, 16))
    counts = []
    for between in ("f = Relu(h)", ACTIVATIONS):
        text = f"(float{list(shape)} x) => (y) {{ {layers.format(between)} }}"
        network = parsed(text, slope=normal(*slope), **weights)
        counts.append(len(run(network, {"x": normal(*shape)}, intel_device).kernels))
    assert counts[0] == counts[1]


def test_operators_that_tell_axes_apart_are_not_elementwise():
    op, x, slope = relax.op, *(relax.Var("x", relax.TensorType(shape, "float32")) for shape in ((1, 5), (5,)))
    wanted = [op.cos(x), op.add(x, slope), op.astype(x, "float16"), op.clip(x, 0, 1), op.less(x, x)]
    others = [op.nn.prelu(x, slope), op.flip(x, 0), op.sum(x, 0, True), op.tril(x), op.strided_slice(x, [1], [0], [9])]
    others += [op.nn.softmax(x), op.broadcast_to(x, (1, 5)), op.cumsum(x, 0), op.permute_dims(x, [0, 1])]
    found = [is_elementwise(Rewriter(ir.IRModule()), relax.BlockBuilder().normalize(call)) for call in wanted + others]
    assert found == [True] * len(wanted) + [False] * len(others)
