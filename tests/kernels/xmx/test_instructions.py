"""What Intel's GPU compiler makes of the engines' kernels. Counts are exact, since a wrong overload compiles too."""

import re

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quant_pre_process

import topi_intel
from tests.support.quantized import quantized_by_onnx_runtime
from tests.support.tools import needs_tools
from topi_intel.analysis import assembly, gpu_compiler, ocloc, roofline
from topi_intel.frontend import networks
from topi_intel.shapes.symbolic import new_dimension
from topi_intel.workloads import Attention, Conv2d, Conv2dTranspose, Dense, Matmul

pytestmark = needs_tools
slow = pytest.mark.slow

TARGETS = {"bmg": "intel/xe2", "lnl": "intel/xe2", "ptl": "intel/xe3", "dg2": "intel/xe-hpg", "arl-h": "intel/xe-hpg"}
# For ResNet-50, whose tiles are chosen by the estimate of the whole launch. Panther Lake has more threads to fill than
# Xe2, and so gets smaller ones.
MOST_OTHERS = {"bmg": 4, "lnl": 4, "ptl": 4.75, "dg2": 5, "arl-h": 5}
SQUARE = dict(data=(1, 128, 16, 16), weight=(64, 128, 3, 3), padding=1)
# Each tile is 32 channels by 16 pixels, so 4 dpas at 16 lanes, for each of the taps or steps in the loop's body.
LAYERS = {
    "pointwise": (Conv2d((1, 256, 14, 14), (64, 256, 1, 1), dtype="float16"), "conv2d_dpas_pointwise", 2),
    "halo": (Conv2d(**SQUARE, dtype="float16"), "conv2d_dpas_halo", 3),
    "columns": (Conv2d(**SQUARE, dtype="float16"), "conv2d_dpas_columns", 3),
    "int8": (Conv2d(**SQUARE, dtype="int8"), "conv2d_dpas_halo", 3),
    "uint8": (Dense((64, 512), (64, 512), "uint8"), "dense_dpas", 2),
    "phases": (Conv2dTranspose((1, 64, 8, 8), (64, 32, 4, 4), 2, 1, dtype="float16"), "conv2d_dpas_phases", 2),
    "dense": (Dense((50, 256), (70, 256), "float16"), "dense_dpas", 2),
    "matmul": (Matmul((2, 50, 256), (2, 256, 70), "float16"), "matmul_dpas", 2),
}
QUICK = {("columns", "bmg"), ("uint8", "bmg"), ("pointwise", "dg2")}
CASES = [
    pytest.param(layer, gpu, marks=[slow] * ((layer, gpu) not in QUICK))
    for layer in LAYERS
    for gpu, target in TARGETS.items()
    if (layer, target) != ("columns", "intel/xe-hpg")
]


def lanes_of(gpu):
    return 8 if TARGETS[gpu] == "intel/xe-hpg" else 16


def scheduled(layer, gpu):
    workload, template, _ = LAYERS[layer]
    config = dict(template=template, lanes=lanes_of(gpu), blocks=2, pixels=16, depth=2)
    if template in ("dense_dpas", "matmul_dpas") and lanes_of(gpu) == 8:
        config["read"] = "copy"
    return topi_intel.schedule(workload, config, target=TARGETS[gpu])


@pytest.mark.parametrize(("layer", "gpu"), CASES)
def test_the_main_loop_has_exactly_its_dpas(layer, gpu):
    *copies, product = gpu_compiler.report(scheduled(layer, gpu), target=TARGETS[gpu], gpu=gpu).kernels
    lanes, types = lanes_of(gpu), {"int8": "d d b b", "uint8": "d d b ub"}.get(layer, "f f hf hf")
    assert (product.simd, product.dpas) == (lanes, 4 * LAYERS[layer][2] * 16 // lanes)
    forms = {
        (int(size), " ".join(re.findall(r":(\w+)", operands)))
        for size, operands in re.findall(r"dpas\.8x8 \((\d+)\|M0\)([^{\n]*)", product.assembly)
    }
    assert forms == {(lanes, types)}
    assert not any(kernel.scratch or kernel.spills for kernel in (*copies, product))


@pytest.mark.parametrize("gpu", [pytest.param(gpu, marks=[slow] * (gpu != "bmg")) for gpu in TARGETS])
def test_both_products_of_attention_are_dpas(gpu):
    """For 16 keys: 2 fragments by 4 steps for the scores, 8 for the values' columns, and 1 for the sum of powers."""
    workload = Attention(*[(1, 6, 200, 64)] * 3, 0.125, bias=(1, 1, 200, 1), dtype="float16")
    copy, product = gpu_compiler.report(workload, target=TARGETS[gpu], gpu=gpu).kernels
    assert (product.simd, product.dpas, product.spills, copy.spills) == (lanes_of(gpu), 17, False, False)


@slow
def test_open_rows_keep_their_2d_block_reads():
    """As many rows as a picture has patches, a formula that TVM proves nothing about."""
    rows = (new_dimension("height") // 14) * (new_dimension("width") // 14) + 1
    model = topi_intel.compile(Dense((rows, 384), (384, 384), "float16"), target="intel/xe2")
    fixed = gpu_compiler.report(
        Dense((485, 384), (384, 384), "float16"), target="intel/xe2", config=model.kernels[-1].config
    )
    _, product = gpu_compiler.report(model).kernels
    assert "load_block2d" in product.assembly and not product.spills
    assert 0 < product.others_per_dpas <= fixed.kernels[-1].others_per_dpas


@slow
def test_an_old_driver_builds_the_float16_builtin():
    (kernel,) = topi_intel.compile(scheduled("pointwise", "dg2"), target="intel/xe-hpg").kernels
    # The old offline compiler does not announce the extension itself.
    source = f"#define cl_intel_subgroup_matrix_multiply_accumulate 1\n{kernel.source}"
    binary = ocloc.binary(source, ocloc.Compiler(ocloc.find("skl").path, (), "dg2-g10"))
    assert assembly.count(binary.assembly).loop_dpas == 16


@slow
@pytest.mark.parametrize("gpu", ["dg2", "bmg"])
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_the_peak_probe_is_all_dpas(dtype, gpu):
    counts = assembly.count(ocloc.binary(roofline.engine_probe(dtype, lanes_of(gpu)), ocloc.find(gpu)).assembly)
    assert counts.loop_dpas == roofline._CHAINS and counts.loop_others <= 5


def assert_busy(report, share, others):
    print(report)
    assert [kernel.name for kernel in report.kernels if kernel.spills or kernel.scratch] == []
    assert report.dpas_share >= share and report.others_per_dpas <= others


@slow
@pytest.mark.parametrize("target", dict.fromkeys(TARGETS.values()))
def test_resnet50_keeps_the_engines_busy(target):
    model = topi_intel.compile("resnet50", target=target, precision="float16")
    for gpu in (gpu for gpu in TARGETS if TARGETS[gpu] == target):
        report = gpu_compiler.report(model, gpu=gpu)
        assert_busy(report, 0.95, MOST_OTHERS[gpu])
    # Of 53 convolutions, the first, the strided shortcuts and at most one more copy their data.
    assert len(model.kernels) <= 61
    # Without a pipeline a thread waits at every read. An A380 has few threads, so each has more turns.
    waits = sum(launch.waits for launch in report.estimate.launches) / len(model.kernels)
    assert waits <= (25 if target == "intel/xe-hpg" else 15)


@slow
def test_int8_resnet18_keeps_the_engines_busy(tmp_path):
    quant_pre_process(networks.build("resnet18"), tmp_path / "folded.onnx", skip_symbolic_shape=True)
    sample = {"input": np.random.default_rng(0).standard_normal(networks.DEFAULT_SHAPE, np.float32)}
    path = quantized_by_onnx_runtime(onnx.load(tmp_path / "folded.onnx"), [sample], tmp_path, per_channel=True)
    assert_busy(gpu_compiler.report(path, target="intel/xe2", input_shapes={"input": networks.DEFAULT_SHAPE}), 0.9, 5)


@pytest.mark.parametrize(
    ("workload", "config"),
    [
        (Dense((24, 96), (48, 96), "float16"), dict(template="dense_dpas", read="copy")),
        (Dense((8, 96), (48, 96), "float16"), dict(template="dense_dpas", read="copy", gang=3)),
        (Dense((8, 48), (16, 48), "float16"), dict(template="dense_dpas", read="copy", split=3)),
        (Attention(*[(1, 1, 40, 16)] * 3, 0.25, dtype="float16", sink=True), dict(template="attention_dpas", split=3)),
    ],
    ids=["one", "gang", "split", "attention"],
)
def test_dg2_gets_an_even_count_of_threads_with_dpas(workload, config, intel_device):
    model = topi_intel.compile(workload, config=config | {"lanes": 8}, target="intel/xe-hpg", device=intel_device)
    assert np.prod(model.kernels[-1].local_size) % 16 == 0
    assert gpu_compiler.report(model, gpu="dg2").kernels[-1].dpas
    inputs = workload.sample_inputs(np.random.default_rng(0))
    np.testing.assert_allclose(model.run(inputs), workload.expected(inputs), atol=1e-2)


@pytest.mark.parametrize("short", [0, 64])
def test_a_pitch_of_2_to_the_24_bytes_takes_no_2d_block_read(short):
    width = 2**23 - short
    config = dict(template="dense_dpas", read="direct")
    model = topi_intel.compile(Dense((8, width), (16, width), "float16"), config=config, target="intel/xe2")
    assert (f", {2 * width}, " in model.kernels[-1].source) == bool(short)
