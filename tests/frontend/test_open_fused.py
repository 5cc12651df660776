"""Attention and ONNX Runtime's fused forms, with open batches, lengths and caches."""

import numpy as np
import onnx
import pytest

import topi_intel
from tests.support.compiled import agrees, templates_of
from tests.support.models import ints, make_model, node, normal

pytestmark = pytest.mark.slow

OWN = {"domain": "com.microsoft"}
TURNS = {"cos": normal(60, 8), "sin": normal(60, 8, seed=1)}


def compiled(nodes, inputs, weights, outputs, **options):
    """Inputs that `inputs` gives as a tuple hold int32."""
    network = make_model(nodes, inputs, weights, outputs, **options)
    for value in network.graph.input:
        if isinstance(inputs[value.name], tuple):
            value.type.tensor_type.elem_type = onnx.TensorProto.INT32
    model = topi_intel.compile(network)
    assert "attention" in templates_of(model) and "generic" not in templates_of(model)
    return model, network


def test_a_fused_encoder():
    nodes = [
        node("EmbedLayerNormalization", ["ids", "", "words", "places", "", *"gb", "mask"], ["x", "ends"], **OWN),
        node("Attention", ["x", "w", "bias", "ends"], ["a"], num_heads=2, **OWN),
        node("SkipLayerNormalization", [*"axgb"], ["n"], **OWN),
        node("BiasGelu", "nb", "y", **OWN),
    ]
    weights = dict(words=normal(9, 32), places=normal(40, 32), g=normal(32), b=normal(32, seed=1))
    weights |= dict(w=normal(32, 96) / 6, bias=normal(96))
    model, network = compiled(nodes, dict.fromkeys(("ids", "mask"), ("batch", "length")), weights, "y")

    def sentences(batch, length):
        ids = np.random.default_rng(length).integers(9, size=(batch, length), dtype=np.int32)
        return {"ids": ids, "mask": np.int32(np.arange(length) < length - np.arange(batch)[:, None])}

    for shape in (1, 1), (3, 19), (2, 40):
        agrees(model, network, sentences(*shape))
    with pytest.raises(topi_intel.Error, match="only 40 positions"):
        model.run(sentences(1, 41))


@pytest.mark.parametrize("form", ["standard", "multi-head"])
def test_causal_attention_with_a_growing_cache(form):
    outputs, nodes = ["y", "keys", "values"], [node("RotaryEmbedding", ["x", "first", *TURNS], ["q"], **OWN)]
    if form == "standard":
        nodes += [node("Attention", [*"qqx", "", *"kv"], outputs, q_num_heads=2, kv_num_heads=2, is_causal=1)]
    else:
        nodes += [
            node("MultiHeadAttention", [*"qqx", "", "", "", *"kv"], outputs, num_heads=2, unidirectional=1, **OWN)
        ]
    inputs = {"x": ["batch", "new", 32], **dict.fromkeys("kv", ["batch", 2, "past", 16])}
    model, network = compiled(nodes, inputs, {**TURNS, "first": ints(3)}, outputs, opset=23)
    for batch, new, past in (1, 1, 20), (2, 18, 3):
        cache = {name: normal(batch, 2, past, 16, seed=seed) for seed, name in enumerate("kv")}
        agrees(model, network, {"x": normal(batch, new, 32), **cache})


def test_group_query_attention_from_the_prompt_on():
    outputs, heads = ["y", "keys", "values"], dict(num_heads=4, kv_num_heads=2, do_rotary=1)
    nodes = [
        node("ReduceSum", ["mask", "one"], ["count"], keepdims=0),
        node("Sub", ["count", "unit"], ["lasts"]),
        node("Shape", ["mask"], ["shape"]),
        node("Gather", ["shape", "unit"], ["length"]),
        node("Cast", ["length"], ["total"], to=onnx.TensorProto.INT32),
        node("GroupQueryAttention", ["x", "", "", *"kv", "lasts", "total", *TURNS], outputs, **heads, **OWN),
    ]
    inputs = {"x": ["batch", "new", 128], "mask": ("batch", "total"), **dict.fromkeys("kv", ["batch", 2, "past", 16])}
    model, network = compiled(nodes, inputs, {**TURNS, "one": ints(1), "unit": np.int32(1)}, outputs)
    for batch, new, past in (2, 18, 0), (2, 1, 18), (1, 5, 19):
        cache = {name: normal(batch, 2, past, 16, seed=seed) for seed, name in enumerate("kv")}
        agrees(model, network, {"x": normal(batch, new, 128), "mask": np.ones((batch, new + past), np.int32), **cache})
