"""Models with open dimensions: compiled once, and right at every size that they can take."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pyopencl.array
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import topi_intel
from tests.support.compiled import agrees, parsed
from tests.support.models import ints, normal
from topi_intel.runtime.memory import RECENT_CALLS

NUMBERS = {f"i{n}".replace("-", "_"): ints(n) for n in (-1, 0, 1, 2, 3, 16, 32)}
ENCODER = parsed(
    """(int64[batch, length] ids, float[rows, columns] mask) => (float[batch, length, 32] y, float[batch, 32] first) {
        shape = Shape(ids)  length = Gather(shape, i1)  position = Slice(positions, i0, length, i0)
        word = Gather(words, ids)  sum = Add(word, position)  x = LayerNormalization(sum, gain)
        heads = Concat<axis = 0>(shape, i2, i16)  merged = Concat<axis = 0>(shape, i_1)
        q0 = MatMul(x, wq)  q1 = Reshape(q0, heads)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
        k0 = MatMul(x, wk)  k1 = Reshape(k0, heads)  k = Transpose<perm = [0, 2, 3, 1]>(k1)
        v = Transpose<perm = [0, 2, 1, 3]>(k1)  bias = Unsqueeze(mask, middle)
        s = MatMul(q, k)  m = Add(s, bias)  p = Softmax(m)  o = MatMul(p, v)
        t = Transpose<perm = [0, 2, 1, 3]>(o)  u = Reshape(t, merged)  d = MatMul(u, wq)  y = Add(d, x)
        first = Gather<axis = 1>(y, zero)
    }""",
    **NUMBERS,
    **dict(
        positions=normal(90, 32), words=normal(50, 32, seed=1), gain=normal(32), middle=ints(1, 2), zero=np.int64(0)
    ),
    **dict(wq=normal(32, 32) / 6, wk=normal(32, 32, seed=2) / 6),
)
PYRAMID = parsed(
    """(float[n, 3, h, w] x) => (float[n, 20, a, b] y) {
        c1 = Conv<pads = [1, 1, 1, 1]>(x, w1)  r1 = Relu(c1)
        p = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(r1)  c2 = Conv(p, w2)
        mean = GlobalAveragePool(c2)  gated = Mul(c2, mean)
        up = Resize(gated, , two)
        sum = Add(up, r1)  both = Concat<axis = 1>(sum, r1)  y = Conv(both, w3)
    }""",
    **dict(w1=normal(32, 3, 3, 3), w2=normal(32, 32, 1, 1), w3=normal(20, 64, 3, 3), two=np.float32([1, 1, 2, 2])),
)
STEP = parsed(
    """(float[1, 2, new, 16] x, float[1, 2, past, 16] cache, float[1, total] bias)
        => (float[1, 2, new, 16] y, float[1, 2, total, 16] grown) {
        grown = Concat<axis = 2>(cache, x)  k = Transpose<perm = [0, 1, 3, 2]>(grown)
        s = MatMul(x, k)  m = Add(s, bias)  p = Softmax(m)  y = MatMul(p, grown)
    }"""
)


def sentences(batch, length):
    return {"ids": np.random.default_rng(length).integers(50, size=(batch, length)), "mask": normal(batch, length)}


@pytest.fixture(scope="module")
def encoder(intel_device):
    return topi_intel.compile(ENCODER, device=intel_device)


@pytest.fixture(scope="module")
def pyramid(intel_device):
    return topi_intel.compile(PYRAMID, device=intel_device, check=True)


def test_an_encoder_takes_any_batch_and_length(encoder):
    assert [str(port.shape) for port in encoder.inputs] == ["(batch, length)"] * 2
    assert "attention" in [kernel.config["template"] for kernel in encoder.kernels]
    for batch, length in (1, 17), (4, 18), (1, 1), (2, 90), (1, 17):
        agrees(encoder, ENCODER, sentences(batch, length))


@pytest.mark.slow
def test_a_pyramid_takes_any_picture_that_it_can_halve(pyramid):
    assert "generic" not in {kernel.origin for kernel in pyramid.kernels}
    for shape in (1, 3, 4, 4), (2, 3, 18, 30), (1, 3, 44, 6):
        agrees(pyramid, PYRAMID, {"x": normal(*shape)})


def test_float16(intel_device):
    model = topi_intel.compile(ENCODER, device=intel_device, precision="float16")
    for batch, length in (1, 3), (3, 40):
        agrees(model, ENCODER, sentences(batch, length), 3e-2)


def test_a_cache_grows_from_nothing_on_the_device(intel_device):
    model, session = (
        topi_intel.compile(STEP, device=intel_device),
        onnxruntime.InferenceSession(STEP.SerializeToString()),
    )
    assert str(model.inputs[2].shape) == "(1, new + past)"
    expected = np.zeros((1, 2, 0, 16), np.float32)
    cache = pyopencl.array.to_device(model.queue, expected)
    for seed, new in enumerate([5, 1, 0, 70, 1]):
        feeds = {"x": normal(1, 2, new, 16, seed=seed), "bias": normal(1, cache.shape[2] + new)}
        y, cache = model.run(feeds | {"cache": cache}, on_device=True)
        wanted, expected = session.run(None, feeds | {"cache": expected})
        assert_allclose(y.get(), wanted, atol=1e-4)
    assert_array_equal(cache.get(), expected)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        (sentences(2, 5) | {"mask": normal(2, 6)}, "disagree: axis 1 of 'mask' is 6, .* length, which is 5 in 'ids'"),
        (sentences(2, 5) | {"mask": normal(10)}, r"'mask' has shape \(10,\), but the model takes \(batch, length\)"),
        (sentences(1, 91), "length = 91: the Add node 'sum' has inputs whose sizes disagree"),
        (sentences(1, 0), "length = 0: the Gather node 'first' has an index out of range"),
        (sentences(1, 3) | {"ids": ints(0, 50, 0)[None]}, "out of range"),
        ({name: np.broadcast_to(np.int8(0), (2**24, 90)) for name in ("ids", "mask")}, "32-bit indexing"),
    ],
)
def test_a_bad_size_is_named_and_the_model_stays_usable(encoder, feeds, message):
    with pytest.raises(topi_intel.Error, match=message):
        encoder.run(feeds)
    agrees(encoder, ENCODER, sentences(2, 7))


@pytest.mark.parametrize(("side", "message"), [(2, "smaller than a window"), (7, "Add node 'sum' .* must be 7 is 8")])
def test_a_picture_that_does_not_fit(pyramid, side, message):
    with pytest.raises(topi_intel.Error, match=message):
        pyramid.run([normal(1, 3, side, 8)])


def test_a_size_past_the_devices_memory(encoder, monkeypatch):
    memory = encoder.prepare()._memory
    limits = dataclasses.replace(memory.device.limits, memory=1 << 20)
    monkeypatch.setattr(memory, "device", dataclasses.replace(memory.device, limits=limits))
    with pytest.raises(topi_intel.Error, match="of memory"):
        encoder.run(sentences(100, 90))
    agrees(encoder, ENCODER, sentences(1, 7))


def test_memory_follows_the_largest_recent_shape(encoder):
    encoder.run(sentences(60, 90))
    large = encoder.prepare().nbytes
    for length in range(1, 90):
        encoder.run(sentences(60, length))
        assert encoder.prepare().nbytes <= 1.3 * large
    for _ in range(RECENT_CALLS):
        agrees(encoder, ENCODER, sentences(1, 9))
    assert encoder.prepare().nbytes < large / 20


def test_a_saved_model_stays_open_without_tvm(encoder, tmp_path):
    encoder.save(tmp_path / "net.tpi")
    assert topi_intel.load(tmp_path / "net.tpi").plan.kernels == encoder.kernels
    script = (
        "import sys, numpy, topi_intel; x = numpy.zeros((3, 11), int); "
        "print(topi_intel.load(sys.argv[1]).run([x, x])[0].shape, 'tvm' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, tmp_path / "net.tpi"], text=True)
        == "(3, 11, 32) False\n"
    )


def test_format_version_2_still_opens():
    """Never make the fixture again. It is `STEP`, compiled for intel/portable."""
    model = topi_intel.load(Path(__file__).parents[1] / "runtime" / "fixtures" / "version2.tpi")
    agrees(model, STEP, {"x": normal(1, 2, 3, 16), "cache": normal(1, 2, 40, 16), "bias": normal(1, 43)})


@pytest.mark.parametrize(
    ("declared", "given", "shape"),
    [
        ("n, 3", None, "(1, 3)"),
        ("n, 3", (None, 3), "(n, 3)"),
        ("n, m", None, "(n, m)"),
        ("n, m", (2, None), "(2, m)"),
        ("?, ?", None, "(x[0], x[1])"),
    ],
)
def test_which_dimensions_stay_open(declared, given, shape):
    network = parsed(f"(float[{declared}] x) => (float[?, ?] y) {{ y = Relu(x) }}")
    model = topi_intel.compile(network, input_shapes=given and {"x": given}, target="intel/portable")
    assert str(model.inputs[0].shape) == str(model.outputs[0].shape) == shape


OPERATORS = {
    "shapes as numbers": "s = Shape(x)  c = Size(x)  t = Mul(s, c)  y = Cast<to = 1>(t)",
    "positions": "s = Shape(x)  n = Gather(s, three)  r = Range(zero, n, one)  f = Cast<to = 1>(r)  y = Add(x, f)",
    "causal mask": "s = Shape<start = 2>(x)  o = ConstantOfShape<value = float[1] {1}>(s)  m = Trilu(o)  y = Mul(x, m)",
    "slices": "a = Slice(x, i_1, end, i2)  b = Slice(x, i0, i3, i3)  c = Slice(b, i_1, start, i2, i_1)"
    "  d = Slice(a, i0, i3, i3)  y = Add(c, d)",
    "halves": "s = Shape<start = 3>(x)  h = Div(s, i2)  y = Slice(x, h, end, i3)",
    "reflect": 'y = Pad<mode = "reflect">(x, pads)',
    "linear": 'y = Resize<mode = "linear">(x, , scales)',
    "to a fixed size": 's = Shape<end = 2>(x)  t = Concat<axis = 0>(s, i3, i16)  y = Resize<mode = "linear">(x, , , t)',
    "ceil mode": "y = AveragePool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1>(x)",
    "flattened": "f = Flatten<axis = 2>(x)  c = CumSum(f, one)  y = Softmax(c)",
    "mean and spread": "m = ReduceMean(x, i3)  e = Shape(x)  w = Expand(m, e)  d = Sub(x, w)  y = ReduceL2(d, i2)",
    "recurrent": "m = ReduceMax<keepdims = 0>(x, i2)  t = Transpose<perm = [2, 0, 1]>(m)"
    '  y = LSTM<hidden_size = 5, direction = "reverse">(t, wx, wh)',
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operators(name, intel_device):
    weights = dict(zero=np.int64(0), one=np.int64(1), three=np.int64(3), end=ints(2**63 - 1), start=ints(-(2**63)))
    weights |= dict(pads=ints(0, 0, 1, 2, 0, 0, 2, 0), scales=np.float32([1, 1, 1.5, 2]))
    weights |= dict(wx=normal(1, 20, 3), wh=normal(1, 20, 5))
    network = parsed(f"(float[b, 3, h, v] x) => (float[] y) {{ {OPERATORS[name]} }}", **NUMBERS, **weights)
    model = topi_intel.compile(network, device=intel_device, check=True)
    for shape in (1, 3, 3, 3), (2, 3, 8, 37), (3, 3, 21, 16):
        agrees(model, network, {"x": normal(*shape)})


def test_an_operator_that_needs_fixed_sizes_says_so():
    network = parsed("(float[1, 1, h, w] x) => (float[] y) { s = Shape<start = 3>(x)  y = ReduceSum(x, s) }")
    with pytest.raises(topi_intel.Error, match="ReduceSum node 'y' with open dimensions: .* Fix 'h', 'w' with dim"):
        topi_intel.compile(network, target="intel/portable")


def test_a_slow_generic_kernel_is_named():
    network = parsed("(float[1, 8, h, w] x) => (float[] y) { y = LpPool<kernel_shape = [9, 9]>(x) }")
    with pytest.warns(UserWarning, match="no template takes lppool"):
        topi_intel.compile(network, target="intel/portable")


@pytest.mark.slow
def test_records_of_example_sizes_serve_the_open_model(intel_device, tmp_path):
    network = parsed("(float[n, m, 48] x) => (float[n, m, 64] y) { y = MatMul(x, w) }", w=normal(48, 64))
    topi_intel.tune(network, tmp_path / "log.jsonl", trials=2, device=intel_device)
    model = topi_intel.compile(network, tuning_log=tmp_path / "log.jsonl", device=intel_device)
    # Few rows may get a config of their own, depending on which one won.
    assert [kernel.origin for kernel in model.launches({"n": 3, "m": 100})] == ["tuned"]
    agrees(model, network, {"x": normal(2, 7, 48)})
