"""The attention converters against ONNX Runtime, in the corners of their schemas."""

import numpy as np
import pytest

import topi_intel
from tests.support.compiled import agrees, check, templates_of
from tests.support.models import make_model, node, normal
from topi_intel.analysis import verify

OWN = {"domain": "com.microsoft"}
GROUPED = dict(num_heads=2, kv_num_heads=1, **OWN)
TABLES = normal(40, 8), normal(40, 8, seed=1)


def grouped(last, total, *rest, new="kv", query="q", **attributes):
    inputs = [query, *new, "pk", "pv", np.int32(last), np.array(total, np.int32), *rest]
    return "GroupQueryAttention", inputs, GROUPED | attributes, 3


def test_group_query_attention_on_a_prompt():
    feeds = {"q": normal(2, 4, 32), "k": normal(2, 4, 16), "v": normal(2, 4, 16, seed=1), "none": normal(2, 0, 16)}
    feeds |= {
        "pk": normal(2, 1, 6, 16),
        "pv": normal(2, 1, 6, 16, seed=1),
        "ids": np.int64([[7, 3, 9, 1], [2, 2, 5, 0]]),
    }
    check(
        feeds,
        grouped([3, 2], 4, *TABLES, new=["none", "none"], do_rotary=1),
        grouped([3, 3], 4, *TABLES, "ids", do_rotary=1, softcap=1.5),
        grouped([3, 2], 4, "", "", "", normal(1, 2, 4, 4), np.float32([-1, 2]), local_window_size=2),
        grouped([3, 2], 4, causal=0, smooth_softmax=1, k_quant_type="NONE", v_quant_type="NONE", qk_norm_epsilon=1e-6),
    )


def test_group_query_attention_on_one_token():
    feeds = {"q": normal(2, 1, 32), "k": normal(2, 1, 16), "v": normal(2, 1, 16, seed=1), "none": normal(2, 0, 16)}
    feeds |= {"pk": normal(2, 1, 6, 16), "pv": normal(2, 1, 6, 16, seed=1), "ids": np.int64([[7], [2]])}
    check(
        feeds,
        grouped([3, 1], 4, new=["none", "none"]),
        grouped([3, 1], 4, *TABLES, "ids", normal(2, 1, 1, 4), np.float32([200, -200]), do_rotary=1),
    )


def test_the_last_query_of_unidirectional_attention_sees_every_key():
    feeds = {"one": normal(1, 1, 16), "three": normal(1, 3, 16), "five": normal(1, 5, 16)}
    pairs = ("one", "five"), ("three", "five"), ("five", "three")
    check(feeds, *(("MultiHeadAttention", [q, k, k], dict(num_heads=2, unidirectional=1, **OWN)) for q, k in pairs))


@pytest.mark.parametrize("target, precision", [(None, "float32"), ("intel/xe2", "float16")])
def test_only_a_query_that_sees_no_key_gives_zeros(target, precision, intel_device):
    feeds = {"q": normal(1, 1, 40, 16), "k": normal(1, 1, 40, 16, seed=1), "mask": normal(40, 40) > -1}
    feeds["q"][0, 0, 0, 0], feeds["mask"][1] = np.nan, False
    network = make_model(
        [node("Attention", [*"qkk", "mask"], ["y", "", "", "p"], qk_matmul_output_mode=3)],
        feeds,
        outputs="yp",
        opset=23,
    )
    results = topi_intel.compile(network, target=target, device=intel_device, precision=precision).run(feeds)
    for rows in (result[0, 0] for result in results):
        assert np.isnan(rows[0]).all() and not rows[1].any() and np.isfinite(rows[2:]).all() and rows[2:].any(1).all()


def test_is_causal_needs_no_mask_where_the_lengths_are_open():
    nodes = [node("Attention", [*"xxx", "", *"pp"], [*"ykv"], is_causal=1)]
    network = make_model(nodes, {"x": [1, 2, "new", 16], "p": [1, 2, "past", 16]}, outputs="ykv", opset=23)
    model = topi_intel.compile(network)
    workload = model.kernels[templates_of(model).index("attention")].workload
    assert workload["causal"] is not None and not workload["mask"]
    feeds = {"x": normal(1, 2, 18, 16), "p": normal(1, 2, 3, 16)}
    agrees(model, network, feeds)
    verify.compare(model.outputs, model.run(feeds), verify.reference(network, list(feeds.values())))


@pytest.mark.parametrize(
    "attributes, cause",
    [({"k_quant_type": "PER_TENSOR"}, "cache is quantised"), ({"sliding_window_cache": 1}, "sliding_window_cache=1")],
)
def test_what_is_not_honoured_is_refused(attributes, cause):
    feeds = {"q": normal(1, 1, 16), "k": normal(1, 1, 8), "v": normal(1, 1, 8)}
    with pytest.raises(topi_intel.Error, match=cause):
        check(feeds | dict.fromkeys(("pk", "pv"), normal(1, 1, 6, 8)), grouped([3], 4, **attributes))
