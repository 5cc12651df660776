"""A tiny language model whose three layers each keep their cache in another way."""

import numpy as np
import onnx
import onnxruntime

from .models import normal

WORDS, HEADS, KV_HEADS, DEPTH, POSITIONS = 40, 4, 2, 32, 64
CACHES = [f"{layer}.{part}" for layer in range(3) for part in ("key", "value")]
STATE = {f"past_key_values.{name}": f"present.{name}" for name in CACHES}
_WIDTH, _SHARED = HEADS * DEPTH, KV_HEADS * DEPTH
_GRAPH = f"""
<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>
decoder (int64[batch, new] input_ids, int64[batch, total] attention_mask) => (float[batch, new, {WORDS}] logits) {{
    one = Constant<value_ints=[1]>()  widths = Constant<value_ints=[{_WIDTH}, {_SHARED}, {_SHARED}]>()
    count = ReduceSum<keepdims=0>(attention_mask, one)  last = Sub(count, one)  lasts = Cast<to=6>(last)
    length = Shape<start=1>(attention_mask)  keys = Cast<to=6>(length)
    x0 = Gather(embedding, input_ids)  packed0 = MatMul(x0, w)
    y0, present0k, present0v = com.microsoft.GroupQueryAttention<num_heads={HEADS}, kv_num_heads={KV_HEADS},
        do_rotary=1>(packed0, "", "", past0k, past0v, lasts, keys, cos, sin)
    x1 = Add(x0, y0)  packed1 = MatMul(x1, w)  q1, k1, v1 = Split<axis=2>(packed1, widths)
    y1, present1k, present1v = Attention<q_num_heads={HEADS}, kv_num_heads={KV_HEADS}, is_causal=1>(
        q1, k1, v1, "", past1k, past1v)
    x2 = Add(x1, y1)  packed2 = MatMul(x2, w)  q2, k2, v2 = Split<axis=2>(packed2, widths)
    split = Constant<value_ints=[0, 0, -1, {DEPTH}]>()  merged = Constant<value_ints=[0, 0, -1]>()
    q3 = Reshape(q2, split)  q4 = Transpose<perm=[0, 2, 1, 3]>(q3)
    k3 = Reshape(k2, split)  k4 = Transpose<perm=[0, 2, 1, 3]>(k3)  present2k = Concat<axis=-2>(past2k, k4)
    v3 = Reshape(v2, split)  v4 = Transpose<perm=[0, 2, 1, 3]>(v3)  present2v = Concat<axis=-2>(past2v, v4)
    y2 = Attention(q4, present2k, present2v)  y3 = Transpose<perm=[0, 2, 1, 3]>(y2)  y4 = Reshape(y3, merged)
    x3 = Add(x2, y4)  logits = MatMul(x3, head)
}}"""


def decoder():
    model = onnx.parser.parse_model(_GRAPH)
    graph, names = model.graph, {}
    for name in CACHES:
        for values, short, long, length in (
            (graph.input, "past", "past_key_values", "past"),
            (graph.output, "present", "present", "total"),
        ):
            names[f"{short}{name[0]}{name[2]}"] = f"{long}.{name}"
            values.append(onnx.helper.make_tensor_value_info(f"{long}.{name}", 1, ["batch", KV_HEADS, length, DEPTH]))
    for values in (each for node in graph.node for each in (node.input, node.output)):
        values[:] = [names.get(name, name) for name in values]
    angles = normal(POSITIONS, DEPTH // 2)
    weights = dict(embedding=normal(WORDS, _WIDTH, seed=1), w=normal(_WIDTH, _WIDTH + 2 * _SHARED, seed=2) / 10)
    weights |= dict(head=normal(_WIDTH, WORDS, seed=3) / 10, cos=np.cos(angles), sin=np.sin(angles))
    graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def feeds(past, count, batch=1):
    tokens = np.random.default_rng(past).integers(WORDS, size=(batch, count))
    return {"input_ids": tokens, "attention_mask": np.ones((batch, past + count), np.int64)}


class Reference:
    def __init__(self, network, batch=1):
        self.session = onnxruntime.InferenceSession(network.SerializeToString())
        self.cache = dict.fromkeys(STATE, np.zeros((batch, KV_HEADS, 0, DEPTH), np.float32))

    def run(self, inputs):
        logits, *cache = self.session.run(["logits", *STATE.values()], inputs | self.cache)
        self.cache = dict(zip(STATE, cache, strict=True))
        return logits
