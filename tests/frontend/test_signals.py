"""Fourier transforms, windows and random numbers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import topi_intel
from tests.support.compiled import agrees_at_each, parsed
from tests.support.models import make_model, node, normal


def as_parts(spectrum):
    return np.stack([spectrum.real, spectrum.imag], -1)


@pytest.mark.parametrize("length", [12, *(pytest.param(each, marks=pytest.mark.slow) for each in (1000, "n"))])
def test_transforms_against_numpy(length):
    nodes = [
        node("DFT", ["real"], ["half"], onesided=1),
        node("DFT", ["both"], ["back"], inverse=1),
        node("DFT", ["half", "points"], ["again"], inverse=1, onesided=1),
        node("DFT", ["both", "five", "first"], ["padded"]),
    ]
    shapes = {"real": (2, length, 1), "both": (2, length, 2)}
    weights = {"five": np.int64(5), "first": np.int64(0), "points": np.int64(12)}
    model = topi_intel.compile(make_model(nodes, shapes, weights, ("half", "back", "again", "padded"), opset=20))
    for size in (33, 1, 12) if length == "n" else (length,):
        real, both = normal(2, size, 1), normal(2, size, 2)
        half, signal = np.fft.rfft(real[..., 0]), both[..., 0] + 1j * both[..., 1]
        again = np.fft.irfft(half, 12)[..., None]
        wanted = as_parts(half), as_parts(np.fft.ifft(signal)), again, as_parts(np.fft.fft(signal, 5, 0))
        for result, expected in zip(model.run([real, both]), wanted, strict=True):
            assert_allclose(result, expected, atol=1e-5 * np.abs(expected).max())


def test_short_time_transforms_and_windows():
    network = parsed(
        """(float[b, n, 1] x, int64 size) => (float[] y, float[] z, float[] h, float[] k, float[] mel, float[] w) {
            window = HannWindow(frame)  y = STFT(x, hop, window)  z = STFT<onesided = 0>(x, hop, , frame)
            h = HammingWindow<periodic = 0>(size)  k = BlackmanWindow(size)
            w = STFT(x, hop, k)  mel = MelWeightMatrix(hop, frame, rate, low, high)
        }""",
        **dict(frame=np.int64(20), hop=np.int64(5), rate=np.int64(8000), low=np.float32(0), high=np.float32(4000)),
    )
    agrees_at_each(network, *({"x": normal(b, n, 1), "size": np.array(n)} for b, n in ((1, 20), (2, 133))))


def test_random_numbers_have_their_distributions_and_honour_a_seed(tmp_path):
    network = parsed(
        """(float[1, n] x, float[2, 3] logits) => (float[] a, float[] b, float[] c, float[] d, float[] e, int32[] f) {
            a = RandomNormalLike<seed = 1.0, mean = 2.0, scale = 3.0>(x)
            b = RandomNormalLike<seed = 2.0, mean = 2.0, scale = 3.0>(x)
            c = RandomUniform<seed = 0.0, low = -1.0, high = 3.0, shape = [200, 100]>()
            d = RandomUniformLike(x)  e = Bernoulli<seed = 3.0>(x)
            f = Multinomial<seed = 4.0, sample_size = 20000>(logits)
        }"""
    )
    topi_intel.compile(network).save(tmp_path / "net.tpi")
    shares = np.float32([[0.2, 0.5, 0.3], [0.9, 0.1, 0]])
    with np.errstate(divide="ignore"):
        feeds = [np.full((1, 20000), 0.25, np.float32), np.log(shares) + 5]
    model = topi_intel.load(tmp_path / "net.tpi")
    first, second, reloaded = model.run(feeds), model.run(feeds), topi_intel.load(tmp_path / "net.tpi").run(feeds)
    a, b, c, _, e, f = first
    assert_allclose([a.mean(), a.std(), (a > 5).mean() * 10, c.mean(), e.mean() * 4], [2, 3, 1.587, 1, 1], atol=0.08)
    assert -1 <= c.min() < -0.99 and 2.99 < c.max() <= 3
    assert np.abs(np.corrcoef([a[0, 1:], a[0, :-1], b[0, 1:], second[0][0, 1:]]) - np.eye(4)).max() < 0.03
    assert_allclose([np.bincount(row, minlength=3) / 20000 for row in f], shares, atol=0.015)
    assert not any(map(np.array_equal, first, second))
    assert_array_equal([*map(np.array_equal, first, reloaded)], [True, True, True, False, True, True])
