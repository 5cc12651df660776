"""The GPU families, without a GPU: Intel's compiler builds their kernels, and the CPU runtime runs them, checked."""

import dataclasses
import tomllib

import pytest

import topi_intel
from tests.support.compiled import layers
from tests.support.models import assert_matches, normal
from tests.support.samples import SAMPLES, assert_right, inputs_of
from tests.support.tools import GPUS, needs_tools
from topi_intel.analysis import gpu_compiler
from topi_intel.choices.tables import hand_written
from topi_intel.kernels import lookup
from topi_intel.runtime.executor import Executor
from topi_intel.support.paths import data_folder
from topi_intel.target import FAMILIES, KEY
from topi_intel.workloads import Conv2d, Conv2dTranspose, Dense, GlobalPool, Matmul, Pool2d, Softmax

TARGETS = [name for name, family in FAMILIES.items() if family.gpu]


def conv(inputs, size, outputs, kernel, **options):
    return Conv2d((1, inputs, size, size), (outputs, inputs, kernel, kernel), padding=kernel // 2, **options)


def table_of(target):
    return tomllib.loads((data_folder("schedules") / f"{FAMILIES[target].table}.toml").read_text())


@pytest.mark.parametrize("target", TARGETS)
def test_every_entry_has_a_reason(target):
    for rows in (rows for name, rows in table_of(target).items() if name != "base"):
        assert all(row["reason"] and 0 < row["rate"] < 1 for row in rows)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_awkward_workloads_have_a_choice(target, dtype):
    awkward = [
        Conv2d((1, 1, 1, 4000), (8, 1, 1, 1500)),
        Conv2d((1, 3, 64, 900), (64, 3, 3, 3), stride=40, dilation=(1, 300)),
        Conv2d((1, 32, 9, 400), (32, 32, 3, 101), padding=50),
        Conv2d((1, 16, 9, 400), (16, 1, 3, 101), groups=16),
        Conv2dTranspose((1, 16, 3, 3), (16, 16, 64, 64), stride=32),
        Dense((1, 1), (1, 1)),
        Matmul((3, 1, 7), (3, 7, 1)),
        Pool2d((1, 1, 300, 300), 200, "avg", 50),
        GlobalPool((1, 1, 1, 1)),
        Softmax((1, 1)),
    ]
    for workload in (dataclasses.replace(workload, dtype=dtype) for workload in awkward):
        assert lookup.declines_config(workload, hand_written(workload, FAMILIES[target]), FAMILIES[target]) is None


@pytest.mark.parametrize("target", GPUS)
def test_only_small_layers_split_their_sums(target):
    family = FAMILIES[target]
    for small in conv(512, 7, 512, 3), conv(1024, 7, 256, 1), Dense((1, 2048), (1000, 2048)):
        config = hand_written(small, family)
        assert config.split > 1
        template = lookup.template_of(config)
        assert template.effort(small, config).threads * template.occupies(config, family) > family.threads / 2
    assert hand_written(conv(256, 112, 256, 1), family).split == 1


def test_a_cpu_unrolls_whole_blocks_only_for_many_inputs():
    many, few = (hand_written(conv(inputs, 7, 384, 1), FAMILIES["intel/cpu"]) for inputs in (1280, 192))
    assert (many.unroll, few.unroll) == (16, 4)


def test_intel_graphics_gets_the_kernels_of_xe_lp():
    """So the test for spills need not compile each network for both."""
    assert dataclasses.replace(FAMILIES["intel/xe-lp"], name=KEY, table="generic") == FAMILIES[KEY]
    assert table_of("intel/xe-lp") == {"base": "generic"}


@needs_tools
@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "target"),
    [("resnet50", target) for target in GPUS] + [("resnet18", "intel/xe2"), ("mobilenet_v2", "intel/gen9")],
)
def test_networks_compile_without_a_spill_and_keep_the_loops_busy(network, target):
    model = topi_intel.compile(network, target=target)
    for gpu in GPUS[:3] if target == "intel/xe-lp" else [target]:
        report = gpu_compiler.report(model, gpu=gpu)
        print(report)
        assert [kernel.name for kernel in report.kernels if kernel.spills or kernel.simd != 16] == []
        if network == "resnet50":
            assert report.multiply_add_share >= (0.8 if target in ("intel/xe-lp", "intel/xe-lpg") else 0.85)


@needs_tools
@pytest.mark.parametrize(
    "workload", [Dense((112, 64), (512, 64)), conv(64, 28, 128, 1, dtype="float16")], ids=["dense", "float16"]
)
def test_sums_stay_in_registers_and_are_multiply_adds(workload):
    config = {"template": "dense" if isinstance(workload, Dense) else "conv2d_pixels", "blocks": 2, "pixels": 8}
    report = gpu_compiler.report(workload, target="intel/gen9", config=config)
    assert not any(kernel.spills for kernel in report.kernels)
    assert report.multiply_add_share >= 0.7


@pytest.mark.slow
@pytest.mark.parametrize("target", GPUS)
def test_family_is_right_in_checked_mode(target, intel_device):
    assert_matches(layers(), {"x": normal(1, 3, 112, 112)}, target=target, device=intel_device, check=True)


@pytest.mark.slow
@pytest.mark.parametrize(("index", "name"), list(enumerate(SAMPLES)))
def test_template_is_right_in_checked_mode(index, name, intel_device):
    workload, config = SAMPLES[name]
    model = topi_intel.compile(workload, target=GPUS[index % len(GPUS)], config=config, check=True)
    runner, inputs = Executor(model.plan, intel_device, poison=True, guard=True), inputs_of(workload)
    assert_right(workload, inputs, runner.run(inputs)[0])
    assert runner.damaged_buffers() == []
