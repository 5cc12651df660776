"""Attention is found in the forms that exporters write, and never stores its scores."""

import numpy as np
import pytest
from tvm import relax

import topi_intel
from tests.support.compiled import relax_module, run, templates_of
from tests.support.models import ints, make_model, node, normal
from topi_intel.workloads import Attention

LOWEST, SEEN = np.finfo(np.float32).min, np.tri(18, dtype=bool)
CONSTANTS = {"root": np.float32(4), "never": np.float32(-np.inf), "little": np.float32(-3), "zero": np.float32(0)}
CONSTANTS |= {"seen": SEEN, "future": np.where(SEEN, 0, LOWEST).astype(np.float32), "positions": normal(3, 18, 18)}
SOFTMAX = [node("Softmax", ["m"], ["p"])]
FORMS = {
    "padding": [node("Add", ["bias", "s"], ["m"]), *SOFTMAX],
    "causal bias": [node("Add", ["s", "future"], ["m"]), *SOFTMAX],
    "causal mask, then padding": [
        node("Where", ["seen", "s", "never"], ["w"]),
        node("Add", ["w", "bias"], ["m"]),
        *SOFTMAX,
    ],
    "positions, then a finite fill": [
        node("Add", ["s", "positions"], ["a"]),
        node("Where", ["mask", "little", "a"], ["w"]),
        node("Mul", ["w", "root"], ["m"]),
        *SOFTMAX,
    ],
    "torch's safe softmax": [
        node("Where", ["mask", "s", "never"], ["m"]),
        node("Softmax", ["m"], ["n"]),
        node("IsNaN", ["n"], ["bad"]),
        node("Where", ["bad", "zero", "n"], ["p"]),
    ],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_layer_is_three_launches(form, intel_device):
    nodes, weights = [], CONSTANTS | {"heads": ints(2, 18, 3, 16), "merged": ints(2, 18, 48)}
    for seed, (name, order) in enumerate({"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}.items()):
        weights |= {f"w{name}": normal(48, 48, seed=seed) / 7, f"b{name}": normal(48, seed=seed)}
        nodes += [
            node("MatMul", ["x", f"w{name}"], [f"{name}0"]),
            node("Add", [f"b{name}", f"{name}0"], [f"{name}1"]),
            node("Reshape", [f"{name}1", "heads"], [f"{name}2"]),
            node("Transpose", [f"{name}2"], [name], perm=order),
        ]
    nodes += [node("MatMul", "qk", "r"), node("Div", ["r", "root"], ["s"]), *FORMS[form], node("MatMul", "pv", "o")]
    nodes += [node("Transpose", "o", "t", perm=[0, 2, 1, 3]), node("Reshape", ["t", "merged"], ["u"])]
    feeds = {"x": normal(2, 18, 48), "bias": normal(2, 1, 1, 18), "mask": normal(2, 1, 18, 18) > 0}
    feeds["mask"][0, 0, 5], feeds["bias"][1, ..., 11:] = False, LOWEST
    model = run(make_model([*nodes, node("MatMul", ["u", "wq"], ["y"])], feeds, weights), feeds, intel_device)
    assert templates_of(model) == ["dense", "attention", "dense"]
    assert (model.kernels[1].workload["causal"] == 0) == ("causal" in form)


def test_one_query_with_grouped_keys_and_a_cache(intel_device):
    nodes = [node("Concat", ["past", "new"], ["all"], axis=2), node("Unsqueeze", ["all", "two"], ["u"])]
    nodes += [node("Expand", ["u", "groups"], ["e"]), node("Reshape", ["e", "heads"], ["v"])]
    nodes += [
        node("Transpose", "v", "k", perm=[0, 1, 3, 2]),
        node("MatMul", "qk", "m"),
        *SOFTMAX,
        node("MatMul", "pv", "y"),
    ]
    feeds = {"q": normal(1, 6, 1, 24), "past": normal(1, 2, 30, 24), "new": normal(1, 2, 1, 24)}
    weights = {"two": ints(2), "groups": ints(1, 2, 3, 31, 24), "heads": ints(1, 6, 31, 24)}
    model = run(make_model(nodes, feeds, weights, outputs=("y", "all")), feeds, intel_device)
    assert [kernel.workload["key"] for kernel in model.kernels if "key" in kernel.workload] == [[1, 2, 31, 24]]
    assert len(model.kernels) == 2


@pytest.mark.parametrize("leading", [(), (3,), (2, 2, 3)], ids=str)
def test_other_ranks(leading, intel_device):
    nodes = [node("MatMul", "qk", "s"), node("Add", "sb", "m"), *SOFTMAX, node("MatMul", "pv", "y")]
    feeds = {"q": normal(*leading, 5, 8), "k": normal(*leading, 8, 7), "v": normal(*leading, 7, 4)}
    feeds["b"] = normal(*leading[1:], 5, 7)
    assert "attention" in templates_of(run(make_model(nodes, feeds), feeds, intel_device))


def test_tvms_own_attention(intel_device):
    arrays = normal(2, 5, 3, 8), normal(2, 9, 3, 8), normal(2, 9, 3, 16), normal(2, 3, 5, 9)
    module = relax_module(lambda *args: relax.op.nn.attention(*args, causal_mask="BottomRight"), *arrays)
    model, (*heads, bias) = topi_intel.compile(module, device=intel_device), arrays
    heads = [each.transpose(0, 2, 1, 3) for each in heads]
    expected = Attention(*(each.shape for each in heads), 8**-0.5, causal=4).reference(*heads, bias.mT)
    np.testing.assert_allclose(model.run(arrays)[0], expected, atol=1e-5)
    assert templates_of(model) == ["attention"]


@pytest.mark.parametrize("target", ["intel/cpu", "intel/xe-lp"])
def test_later_chunks_outweigh_earlier_ones_and_memory_stays_linear(target, intel_device):
    shape = (1, 1, 1500, 16)
    attention = Attention(shape, shape, shape, bias=(1, 1, 1500, 1), causal=-1)
    inputs = attention.sample_inputs(np.random.default_rng(0))
    inputs["bias"] += np.linspace(-200, 200, 1500, dtype=np.float32)[:, None] % 150
    inputs["bias"][:, :, 1:700] = -np.inf
    model = topi_intel.compile(attention, target=target, device=intel_device)
    np.testing.assert_allclose(model.run(inputs), attention.expected(inputs), atol=1e-4)
    assert sum(model.plan.buffers) < 5 * inputs["query"].nbytes


@pytest.mark.parametrize("target, dtype", [("intel/cpu", "float32"), ("intel/xe2", "float16")])
def test_a_causal_mask_spares_the_hidden_chunks(target, dtype, intel_device):
    # A NaN among the values would reach every query that multiplies it by zero.
    attention = Attention((1, 2, 400, 16), (1, 1, 403, 16), (1, 1, 403, 16), 0.25, causal=3, dtype=dtype)
    config = {"template": "attention", "keys": 4, "rows": 4, "chunk": 64, "turns": 16}
    config = config if dtype == "float32" else {"template": "attention_dpas", "split": 2}
    model = topi_intel.compile(attention, target=target, device=intel_device, config=config)
    inputs = attention.sample_inputs(np.random.default_rng(0))
    (expected,) = attention.expected(inputs)
    np.testing.assert_allclose(model.run(inputs)[0], expected, atol=attention.tolerance)
    inputs["value"][:, :, 300] = np.nan
    np.testing.assert_allclose(model.run(inputs)[0][:, :200], expected[:, :200], atol=attention.tolerance)
