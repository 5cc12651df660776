"""A small workload for every template and way of sharing, with ragged edges, for runs that are slow or checked."""

import numpy as np

from topi_intel import workloads

_PADDED = workloads.Conv2d((1, 24, 4, 5), (20, 24, 3, 3), padding=1)
_POINTWISE = workloads.Conv2d((2, 48, 3, 3), (40, 48, 1, 1))
_WINOGRAD = workloads.Conv2d((1, 32, 5, 5), (40, 32, 3, 3), padding=1)
_HALF = workloads.Conv2d((1, 64, 2, 5), (16, 64, 3, 3), padding=1, dtype="float16")
_ATTENTION = workloads.Attention((1, 2, 19, 8), (1, 1, 21, 8), (1, 1, 21, 20), causal=2, bias=(1, 1, 21, 19))

_SAMPLES = [
    (workloads.Conv2d((1, 3, 7, 9), (20, 3, 5, 5), stride=2, padding=2), "conv2d_first", {"pixels": 3, "split": 3}),
    (workloads.Conv2d((1, 3, 5, 6), (16, 3, 3, 3), padding=1), "conv2d_first", {"pixels": 4, "share": "line"}),
    (_PADDED, "conv2d_rows", {"blocks": 2, "pixels": 2}),
    (_PADDED, "conv2d_rows", {"pixels": 3, "split": 2}),
    (_PADDED, "conv2d_rows", {"pixels": 3, "share": "line", "unroll": 2}),
    (_PADDED, "conv2d_rows", {"pixels": 3, "share": "patch", "unroll": 2, "cache_kb": 64}),
    (_HALF, "conv2d_rows", {"pixels": 3, "split": 2}),
    (_PADDED, "conv2d_pixels", {"pixels": 3}),
    (_POINTWISE, "conv2d_pixels", {"blocks": 2, "pixels": 2, "split": 3, "cache_kb": 64}),
    (_POINTWISE, "conv2d_pixels", {"pixels": 4, "share": "direct", "unroll": 2, "cache_kb": 64}),
    (_WINOGRAD, "conv2d_winograd", {"size": 2, "pixels": 4, "split": 2}),
    (_WINOGRAD, "conv2d_winograd", {"size": 4, "pixels": 3}),
    (_WINOGRAD, "conv2d_winograd", {"size": 2, "pixels": 2, "fused": True, "unroll": 2}),
    (workloads.Conv2dTranspose((1, 20, 3, 3), (20, 20, 3, 3), stride=2, padding=1), "conv2d_phases", {"pixels": 2}),
    (workloads.Conv2d((1, 20, 5, 7), (20, 1, 3, 3), stride=2, padding=1, groups=20), "conv2d_lanewise", {"pixels": 3}),
    (workloads.Conv2d((1, 12, 4, 4), (18, 4, 3, 3), padding=1, groups=3), "conv2d_lanewise", {"repeat": 2}),
    (workloads.Dense((3, 50), (21, 50)), "dense", {"pixels": 2, "split": 4}),
    (workloads.Matmul((2, 5, 19), (2, 19, 21)), "matmul", {"blocks": 2, "pixels": 2}),
    (workloads.Pool2d((1, 20, 5, 7), 3, "max", 2, 1), "pool2d", {"pixels": 3}),
    (workloads.Pool2d((1, 5, 6, 6), 3, "avg", 2, 1, ceil_mode=True), "pool2d", {"pixels": 3}),
    (workloads.GlobalPool((2, 20, 5, 3)), "global_pool", {"split": 4}),
    (workloads.Softmax((3, 37)), "softmax", {"repeat": 3}),
    (workloads.Softmax((1, 20, 2, 3), axis=1, packed=True), "softmax", {}),
    (workloads.Reduce((3, 5, 37), (0, 2), "max"), "reduce", {"split": 2}),
    (workloads.Reduce((1, 20, 2, 3), 1, "argmin", packed=True), "reduce", {"repeat": 2}),
    (workloads.ByteRange((3, 37)), "byte_range", {"split": 3}),
    (workloads.Norm((4, 37)), "norm", {"split": 2, "repeat": 2}),
    (workloads.Norm((1, 20, 5, 3), (1, 2, 3), packed=True, groups=4), "norm_bands", {"bands": 2}),
    (_ATTENTION, "attention", {"keys": 2, "rows": 4, "split": 2, "chunk": 8}),
    (_ATTENTION, "attention", {"keys": 4, "rows": 8, "turns": 4}),
    (workloads.NarrowDense((3, 50), (21, 50), zero_dtype="uint8"), "narrow_dense", {"pixels": 2, "split": 2}),
    (workloads.Elementwise((3, 37)), "elementwise", {"repeat": 4}),
    (workloads.Elementwise((1, 20, 2, 5), packed=True), "elementwise", {"repeat": 2}),
    (workloads.FlattenAndUnpad((2, 3, 37), 4), "flatten_and_unpad", {"blocks": 2}),
    (workloads.PadAndUnflatten((4, 37), (2, 3)), "pad_and_unflatten", {"blocks": 2, "owners": 2}),
    (workloads.Excitation((2, 40, 3, 2), 20, 40), "excitation", {"split": 2, "unroll": 4}),
]


def _name(workload, template, knobs):
    return "-".join([template, workload.dtype, *(f"{knob}={value}" for knob, value in knobs.items())])


SAMPLES = {
    f"{index}-{_name(workload, template, knobs)}": (workload, {"template": template, **knobs})
    for index, (workload, template, knobs) in enumerate(_SAMPLES)
}


def reference(workload, inputs):
    return workload.expected(inputs)[0]


def inputs_of(workload):
    return workload.sample_inputs(np.random.default_rng(0))


def assert_right(workload, inputs, result):
    expected = reference(workload, inputs)
    np.testing.assert_allclose(result, expected, rtol=0, atol=workload.tolerance * np.abs(expected).max())
