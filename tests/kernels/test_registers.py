"""The layers of transformers stay in registers on every GPU family, by Intel's compiler."""

import dataclasses

import pytest

import topi_intel
from tests.support.compiled import parsed
from tests.support.models import normal
from tests.support.tools import GPUS, needs_tools
from topi_intel.analysis import gpu_compiler
from topi_intel.dtypes import FLOATS
from topi_intel.shapes.symbolic import new_dimension
from topi_intel.workloads import Attention, ByteRange, Conv2d, Dense, NarrowDense, Norm, Reduce, Softmax

pytestmark = [needs_tools, pytest.mark.slow]

BATCH, LENGTH, PAST = map(new_dimension, ("batch", "length", "past"))
ENCODER = Attention(*[(1, 12, 128, 32)] * 3, 0.2, bias=(1, 1, 128, 1))
DECODER = Attention((1, 8, 300, 128), *[(1, 2, 300, 128)] * 2, 0.1, causal=0, mask=(1, 1, 300, 300))
OPEN = Attention(
    (BATCH, 12, LENGTH, 64), *[(BATCH, 12, PAST + LENGTH, 64)] * 2, 0.1, PAST, (BATCH, 1, PAST + LENGTH, 1)
)
FAMILIES = {
    "norms": [
        Norm((1, 257, 384)),
        Norm((1, 4096), kind="rms", dtype="float16"),
        Norm((1, 96, 56, 56), 1, packed=True),
        Norm((1, 320, 64, 64), (1, 2, 3), packed=True, groups=32),
    ],
    "reductions": [
        Reduce((1, 128, 384), 1, "mean"),
        Reduce((1, 50257), 1, "argmax"),
        Reduce((1, 21, 128, 128), 1, "argmax", packed=True),
        ByteRange((128, 1536)),
    ],
    "attention": [ENCODER, DECODER, Attention((1, 12, 1, 64), *[(1, 12, 1000, 64)] * 2, 0.1)],
    "half attention": [dataclasses.replace(each, dtype="float16") for each in (ENCODER, DECODER, OPEN)],
    "low-bit weights": [
        NarrowDense((128, 384), (1536, 384)),
        NarrowDense((1, 2048), (2048, 2048), "float16", scale_dtype="float16", zero_dtype="uint8"),
        NarrowDense((512, 1024), (1024, 1024), "float16", scale_dtype="float16"),
        NarrowDense((200, 768), (768, 768), bits=8, block=128, zero_dtype="float32"),
    ],
    "windows": [
        Conv2d((1, 64, 56, 56), (128, 64, 3, 3), stride=2, padding=1),
        Conv2d((1, 64, 28, 28), (64, 64, 5, 5), padding=2),
        Norm((1, 64, 64, 64), (1, 2, 3), groups=8, packed=True, dtype="float16"),
    ],
    "open sizes": [
        OPEN,
        Norm((BATCH, LENGTH, 384)),
        Softmax((BATCH, LENGTH)),
        Dense((BATCH * LENGTH, 384), (1536, 384)),
        Dense((BATCH * LENGTH, 384), (1536, 384), "float16"),
        Conv2d((BATCH, 64, LENGTH, PAST), (64, 64, 1, 1)),
        Conv2d((BATCH, 64, LENGTH, PAST), (64, 64, 3, 3), stride=2, padding=1),
        Conv2d((BATCH, 3, LENGTH, PAST), (64, 3, 7, 7), stride=2, padding=3),
    ],
}


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("family", FAMILIES)
def test_no_kernel_spills(family, target):
    kernels = [kernel for each in FAMILIES[family] for kernel in gpu_compiler.report(each, target=target).kernels]
    assert [kernel.name for kernel in kernels if kernel.spills] == []


@pytest.mark.parametrize("target", ["intel/xe-lp", "intel/xe-hpg", "intel/xe2"])
def test_winograd_at_stride_2_and_volumes_do_not_spill(target):
    strided, config = FAMILIES["windows"][0], dict(template="conv2d_winograd", size=2, blocks=2, pixels=7)
    text = "(float[1,32,8,14,14] x) => (y) { h = Conv<pads=[1,1,1,1,1,1]>(x, w) y = MaxPool<kernel_shape=[2,2,2]>(h) }"
    volumes = parsed(text, w=normal(32, 32, 3, 3, 3))
    reports = [gpu_compiler.report(strided, target=target, config=config)]
    reports += [gpu_compiler.report(topi_intel.compile(volumes, target=target, precision=each)) for each in FLOATS]
    assert [kernel.name for report in reports for kernel in report.kernels if kernel.spills] == []
