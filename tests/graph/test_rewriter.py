"""Rewriting ends, and a pass that fails says so briefly."""

import traceback

import numpy as np
import pytest
from tvm import relax

import topi_intel
from tests.support.compiled import relax_module, run, templates_of
from tests.support.models import ints, make_model, node, normal
from topi_intel.graph import simplify
from topi_intel.graph.rewriter import Rewriter, rewrite
from topi_intel.ir import op_name


@pytest.mark.parametrize("order", ["rn", "nr"])
def test_a_residual_around_a_flattened_product_joins_that_product(order, intel_device):
    nodes = [node("LayerNormalization", "xg", "n"), node("Reshape", ["n", "flat"], "f"), node("Gemm", "fw", "p")]
    nodes += [node("Reshape", ["p", "back"], "r"), node("Add", order, "y")]
    weights = dict(g=normal(32), w=normal(32, 32), flat=ints(4, 32), back=ints(1, 4, 32))
    feeds = {"x": normal(1, 4, 32)}
    assert templates_of(run(make_model(nodes, feeds, weights), feeds, intel_device)) == ["norm", "dense"]


def test_a_rule_that_feeds_itself_ends_and_keeps_the_meaning():
    def halves(rewriter, call):
        if op_name(call) != "nn.relu":
            return None
        return rewriter.emit(relax.op.maximum(*(rewriter.emit(relax.op.nn.relu(call.args[0])) for _ in range(2))))

    x = normal(5)
    module = relax.transform.ConvertToDataflow(1)(relax_module(relax.op.nn.relu, x))
    module = rewrite(module, lambda: Rewriter(module, [halves]))
    np.testing.assert_array_equal(topi_intel.compile(module).run([x])[0], np.maximum(x, 0))


def test_an_internal_failure_names_its_pass_in_a_few_lines(monkeypatch):
    def endless(rewriter, call):
        return endless(rewriter, call)

    monkeypatch.setattr(simplify, "_RULES", (endless,))
    with pytest.raises(topi_intel.Error, match="pass topi_intel.Simplify, with .* at test_rew") as caught:
        topi_intel.compile(relax_module(relax.op.nn.relu, normal(5)))
    assert "".join(traceback.format_exception(caught.value)).count("\n") < 50
