"""Attention and recurrent layers, and the forms that ONNX Runtime's optimiser writes, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import topi_intel
from tests.support.compiled import agrees, check
from tests.support.models import assert_matches, ints, make_model, node, normal, reference
from topi_intel.analysis import verify

OWN = {"domain": "com.microsoft"}
LENGTHS = np.int32([5, 2])


def test_attention_with_grouped_keys_a_cache_and_a_row_that_sees_nothing():
    seen = np.arange(7) < np.array([[7], [0], [3]])
    feeds = {"q": normal(2, 3, 32), "k": normal(2, 3, 16), "v": normal(2, 3, 12), "seen": seen}
    heads = {"q_num_heads": 4, "kv_num_heads": 2, "is_causal": 1}
    check(feeds, ("Attention", [*feeds, normal(2, 2, 4, 8), normal(2, 2, 4, 6)], heads, 3), opset=23)


@pytest.mark.slow
def test_onnx_runtimes_attention():
    weights, heads = ["x", normal(16, 48) / 4, normal(48)], {**OWN, "num_heads": 2}
    raw = (np.arange(5) < LENGTHS[:, None]).astype(np.int32)
    past = normal(2, 2, 2, 3, 8)
    check(
        {"x": normal(2, 5, 16), "z": normal(2, 5, 16, seed=1), "ends": LENGTHS, "raw": raw},
        ("Attention", [*weights, "ends"], heads),
        ("Attention", [*weights, np.int32([5, 4, 1, 2]), "", normal(1, 2, 5, 5)], {**heads, "scale": 0.5}),
        ("Attention", [*weights, "", past], {**heads, "unidirectional": 1}, 2),
        ("Attention", [*weights, np.tile(raw[:, None], (1, 5, 1))], {**heads, "qkv_hidden_sizes": [12, 12, 24]}),
        ("MultiHeadAttention", ["x", "z", "z", normal(48), "raw", normal(2, 2, 5, 5)], heads),
        ("MultiHeadAttention", ["x", "z", "x", "", "", "", *past], {**heads, "unidirectional": 1}, 3),
        ("MultiHeadAttention", ["x", *past, normal(48)], heads),
        ("RotaryEmbedding", ["x", ints(2), normal(9, 4), normal(9, 4, seed=1)], {**OWN, "interleaved": 1}),
    )


@pytest.mark.slow
def test_onnx_runtimes_fused_layers():
    scale, shift, ids = normal(16), normal(16, seed=1), np.int32([[3, 1, 4, 1, 5], [8, 2, 0, 0, 0]])
    tables = [normal(9, 16), normal(7, 16), normal(2, 16)]
    conv = {**OWN, "activation": "HardSigmoid", "activation_params": [0.3, 0.4]}
    gemm = {**OWN, "transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.3}
    check(
        {"x": normal(2, 5, 16), "rows": normal(3, 16), "image": normal(1, 3, 4, 4), "ids": ids},
        ("FusedConv", ["image", normal(3, 3, 1, 1), normal(3), "image"], conv),
        ("FusedGemm", ["rows", normal(7, 16), normal(7)], gemm),
        ("FusedMatMul", ["x", "x"], {**OWN, "transB": 1, "alpha": 0.25}),
        ("FusedMatMul", ["x", normal(5, 2, 3)], {**OWN, "transA": 1, "transBatchA": 1}),
        ("FastGelu", ["x", shift], OWN),
        ("BiasGelu", ["x", shift], OWN),
        ("QuickGelu", ["x"], OWN),
        ("SkipLayerNormalization", ["x", normal(1, 5, 16), scale, "", shift], OWN),
        ("SkipSimplifiedLayerNormalization", ["x", "x", scale], OWN),
        ("EmbedLayerNormalization", ["ids", ids % 2, *tables, scale, shift, np.sign(ids)], OWN, 3),
    )


def grouped(inputs, past, lasts, total, *more, **attributes):
    caches = [normal(2, 2, past, 16, seed=seed) if past else "" for seed in range(2)]
    heads = {**OWN, "num_heads": 4, "kv_num_heads": 2, **attributes}
    return "GroupQueryAttention", [*inputs, *caches, lasts, np.int32(total), *more], heads, 3


def test_a_decoders_step_for_sentences_of_different_lengths():
    feeds = {"qkv": normal(2, 1, 128), "lasts": LENGTHS}
    check(feeds, grouped(["qkv", "", ""], 5, "lasts", 6, normal(9, 8), normal(9, 8, seed=1), do_rotary=1))


@pytest.mark.slow
def test_group_query_attention():
    feeds = {"q": normal(2, 5, 64), "k": normal(2, 5, 32), "v": normal(2, 5, 32, seed=1), "qkv": normal(2, 1, 128)}
    tables = normal(9, 8), normal(9, 8, seed=1)
    check(
        feeds,
        grouped("qkv", 0, np.int32([4, 4]), 5, *tables, do_rotary=1, rotary_interleaved=1, softcap=2.0),
        grouped("qkv", 0, np.int32([4, 4]), 5, local_window_size=2, scale=0.1),
        grouped(["qkv", "", ""], 8, LENGTHS, 6, local_window_size=3),
    )


@pytest.mark.slow
def test_onnx_runtimes_quantised_layers():
    def numbers(*shape, dtype=np.int8):
        return np.random.default_rng(shape).integers(0, 60, shape).astype(dtype)

    def int4(*shape):
        return (numbers(*shape) % 16 - 8).astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4))

    weight, scale, ids = numbers(16, 48) - 30, np.float32(0.01), np.int32([[3, 1, 4, 1, 5], [8, 2, 0, 0, 0]])
    tables = [numbers(*shape, dtype=np.uint8) for shape in ((9, 16), (7, 16), (2, 16), (16,), (16,))]
    parameters = [*(scale * n for n in range(1, 6)), *map(np.uint8, range(20, 25))]
    packed, blocks = numbers(9, 24, dtype=np.uint8) * 4, {**OWN, "block_size": 16}
    check(
        {"x": normal(2, 5, 16), "bytes": numbers(2, 5, 16, dtype=np.uint8), "ids": ids, "ends": LENGTHS},
        ("DynamicQuantizeMatMul", ["x", weight, normal(48), numbers(48) % 3, normal(48)], OWN),
        ("MatMulIntegerToFloat", ["bytes", weight, scale, normal(48), np.uint8(30), "", normal(48)], OWN),
        ("QAttention", ["bytes", weight, normal(48), scale, scale, "ends", np.uint8(30)], {**OWN, "num_heads": 2}),
        ("QEmbedLayerNormalization", ["ids", ids % 2, *tables, np.sign(ids), *parameters], OWN, 2),
        ("GatherBlockQuantized", [int4(9, 48), "ids", normal(9, 3), int4(9, 3)], blocks),
        ("GatherBlockQuantized", [packed, "ids", normal(9, 3)], blocks),
        ("GatherBlockQuantized", [packed, "ids", normal(9, 3), packed[:, :2]], blocks),
    )


@pytest.mark.slow
def test_an_lstm_with_quantised_weights():
    """ONNX Runtime also rounds the input and the state to bytes."""
    weights = {name: np.int8(normal(2, rows, 24).clip(-2, 2) * 30) for name, rows in (("w", 3), ("r", 6))}
    weights |= {"b": normal(2, 48), "s": np.float32([0.01, 0.02]), "z": np.int8([0, 0])}
    inputs, both = [*"xwrb", *[""] * 4, *"szsz"], {**OWN, "direction": "bidirectional", "hidden_size": 6}
    feeds = {"x": normal(5, 2, 3)}
    assert_matches(make_model([node("DynamicQuantizeLSTM", inputs, ["y"], **both)], feeds, weights), feeds, 2e-2)


def recurrent(kind, size, directions=2):
    width = {"RNN": 1, "GRU": 3, "LSTM": 4}[kind] * size
    weights = [normal(directions, width, 3), normal(directions, width, size) / size**0.5, normal(directions, 2 * width)]
    return ["x", *(each.astype(np.float32) for each in weights), "lengths", normal(directions, 2, size)]


def test_sentences_of_different_lengths():
    both = {"direction": "bidirectional", "hidden_size": 6}
    check(
        {"x": normal(5, 2, 3), "lengths": LENGTHS},
        ("LSTM", [*recurrent("LSTM", 6), normal(2, 2, 6, seed=1), normal(2, 18)], both, 3),
        ("GRU", recurrent("GRU", 6), both, 2),
    )


def test_a_long_sequence_takes_several_launches_of_bounded_work(monkeypatch):
    monkeypatch.setattr("topi_intel.kernels.recurrent.WORK_PER_LAUNCH", 3 * 4 * 128 * 128)
    feeds, inputs = {"x": ["steps", 2, 3], "lengths": LENGTHS}, recurrent("LSTM", 6)
    weights = dict(zip("wrbh", (each for each in inputs if not isinstance(each, str)), strict=True))
    layer = node("LSTM", ["x", *"wrb", "lengths", "h"], [*"yzc"], hidden_size=6, direction="bidirectional")
    network = make_model([layer], feeds, weights, "yzc")
    model = topi_intel.compile(network, input_shapes={"x": (None, 2, 3)})
    for steps, lengths, launches in (8, [8, 4], 3), (2, [0, 2], 1), (6, [5, 6], 2):
        agrees(model, network, {"x": normal(steps, 2, 3), "lengths": np.int32(lengths)})
        assert sum("recur" in launch.name for launch in model.launches({"steps": steps})) == launches
    check(
        {"x": normal(7, 2, 3), "lengths": LENGTHS},
        ("GRU", recurrent("GRU", 6, 1), dict(hidden_size=6, direction="reverse"), 2),
    )


@pytest.mark.slow
def test_other_cells():
    own = {"activations": ["LeakyRelu", "HardSigmoid"], "activation_alpha": [0.1, 0.3], "activation_beta": [0.0, 0.6]}
    check(
        {"x": normal(5, 2, 3), "lengths": LENGTHS},
        ("LSTM", recurrent("LSTM", 150, 1), {"hidden_size": 150, "input_forget": 1, "clip": 0.7}, 3),
        ("GRU", recurrent("GRU", 70, 1), {"hidden_size": 70, "direction": "reverse", "linear_before_reset": 1}, 2),
        ("RNN", recurrent("RNN", 6), {"hidden_size": 6, "direction": "bidirectional", **own}, 2),
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"check": True}, {"target": "intel/portable"}, {"precision": "float16"}])
def test_a_recurrence_in_other_modes(options):
    feeds, inputs = {"x": normal(5, 2, 3), "lengths": LENGTHS}, recurrent("GRU", 70, 1)
    weights = dict(zip("wrbh", (each for each in inputs if not isinstance(each, str)), strict=True))
    model = make_model([node("GRU", ["x", *"wrb", "lengths", "h"], ["y"], hidden_size=70)], feeds, weights)
    (result,) = assert_matches(model, feeds, 5e-3 if "precision" in options else 1e-5, **options)
    np.testing.assert_allclose(verify.reference(model, list(feeds.values()))[0], result, atol=1e-2)
    with pytest.raises(topi_intel.Error, match="it takes 0 to 5"):
        topi_intel.compile(model, **options).run({**feeds, "lengths": LENGTHS + 1})


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "size"), [("GRU", 20), ("LSTM", 133)])
def test_a_recurrence_has_no_race(oclgrind, kind, size):  # noqa: F811
    feeds, inputs = {"x": normal(2, 2, 3), "lengths": np.int32([2, 1])}, recurrent(kind, size, 1)
    weights = dict(zip("wrbh", (each for each in inputs if not isinstance(each, str)), strict=True))
    model = make_model([node(kind, ["x", *"wrb", "lengths", "h"], ["y"], hidden_size=size)], feeds, weights)
    compiled = topi_intel.compile(model, target="intel/portable")
    result, found = oclgrind(compiled, feeds)
    assert not found and len(compiled.kernels) == 2
    np.testing.assert_allclose(result, reference(model, feeds)[0], atol=1e-5)
