import dataclasses
import json
import os

import pytest

import topi_intel
from tests.support.models import make_model, node, normal
from tests.support.tools import GPUS, needs_tools
from topi_intel.analysis import assembly, gpu_compiler, ocloc
from topi_intel.runtime import Model
from topi_intel.workloads import Dense


def chain(values, simd=16):
    """A loop of as many multiply-adds as it keeps values, and one block read."""
    return f"""
    __attribute__((intel_reqd_sub_group_size({simd}))) __kernel void chain(__global float* p, int n) {{
      float a[{values}];
      _Pragma("unroll") for (int i = 0; i < {values}; ++i) a[i] = p[get_global_id(0) + i * 999];
      _Pragma("unroll 1") for (int k = 0; k < n; ++k) {{
        float b = as_float(intel_sub_group_block_read((__global uint*)p + k * 32));
        _Pragma("unroll") for (int i = 0; i < {values}; ++i) a[i] = a[i] * a[(i + 1) % {values}] + b;
      }}
      _Pragma("unroll") for (int i = 0; i < {values}; ++i) p[get_global_id(0) + i * n] = a[i];
    }}"""


@pytest.fixture(scope="module")
def dense():
    config = {"template": "dense", "blocks": 2, "pixels": 4, "split": 2}
    return topi_intel.compile(Dense(data=(8, 256), weight=(96, 256)), target="intel/gen9", config=config)


def holding(model, source):
    kernel = dataclasses.replace(model.kernels[-1], source=source)
    return Model(dataclasses.replace(model.plan, kernels=(kernel,)))


def test_main_loop_is_the_innermost_with_most_float_multiply_adds():
    counts = assembly.count(
        """L0:
        mad (16|M0)              r4.0<1>:f     r4.0<8;1>:f     r8.0<8;1>:f       r9.0<0>:f
L16:
        send.dc0 (16|M0)   r6     r5      null    0x0     0x02484402  // wr:1h+0, rd:4; oword aligned block read x8
L32:
(W&f0.0.any16h) mad (1|M0)       r3.0<1>:d     r2.0<0;0>:d       r96.3<0;0>:d      12544:w
        mad (16|M0)              acc0.0<1>:f   r116.0<8;1>:f     r8.0<8;1>:f       r111.0<0>:f      {Compacted}
(~f1.1) goto (16|M0)             L96           L96
        mad (16|M0)              r62.0<1>:hf   r118.0<8;1>:hf    r6.0<8;1>:hf      r104.0<0>:hf
L96:
(f0.1)  goto.b (16|M0)           L112          L32
L112:
(W)     send.dc0 (16|M0)   r8     r82     null:0  0x0     0x022C1020  // wr:1h+0, rd:2; hword scratch block read x2
        while (16|M0)            L16
        illegal
"""
    )
    assert counts == assembly.Counts(instructions=9, block_reads=1, loop_instructions=5, loop_multiply_adds=2)


@needs_tools
@pytest.mark.parametrize("gpu", GPUS)
def test_counts_of_a_known_kernel(dense, gpu):
    (kernel,) = gpu_compiler.report(holding(dense, chain(24)), gpu=gpu).kernels
    assert (kernel.simd, kernel.spills, kernel.scratch, kernel.block_reads) == (16, False, 0, 1)
    assert round(kernel.multiply_add_share * kernel.loop_instructions) == 24
    assert kernel.loop_instructions < 60 < kernel.instructions


@needs_tools
def test_spill_depends_on_the_registers_that_there_are(dense):
    (kernel,) = gpu_compiler.report(holding(dense, chain(80))).kernels
    assert kernel.spills
    assert kernel.scratch > 0
    assert gpu_compiler.spills(chain(80), "intel_graphics") is True
    assert gpu_compiler.spills(chain(24), "intel_graphics") is False
    assert gpu_compiler.spills(chain(64), "intel/xe2") is False
    assert gpu_compiler.spills(chain(80), "intel/cpu") is None
    (narrow,) = gpu_compiler.report(holding(dense, chain(80, simd=8))).kernels
    assert (narrow.simd, narrow.spills, narrow.threads) == (8, False, 2 * kernel.threads)


@needs_tools
def test_report_of_a_model(dense):
    report = gpu_compiler.report(dense, gpu="intel/xe2")
    (product,) = (kernel for kernel in report.kernels if kernel.flops)
    assert product.threads == (8 // 4) * (96 // 32) * 2
    assert report.multiply_add_share == pytest.approx(product.multiply_add_share)
    assert "compiled for bmg by ocloc " in str(report)
    assert gpu_compiler.report(dense, gpu="lnl").compiled_for == "lnl-m"


@needs_tools
def test_an_old_compiler_alone_has_a_stand_in_for_xe2(dense, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(ocloc.find("skl").path))
    assert "pvc (a stand-in" in str(gpu_compiler.report(dense, gpu="intel/xe2"))
    with pytest.raises(topi_intel.Error, match="no ocloc on the PATH knows the device ptl"):
        gpu_compiler.report(dense, gpu="intel/xe3")


@needs_tools
@pytest.mark.parametrize("gpu", ["intel/gen9", "intel/xe2"])
def test_a_private_array_in_memory_counts_as_a_spill(gpu):
    source = """kernel void k(global float* p, global int* at, int n) {
      float a[8192];
      for (int i = 0; i < n; i++) a[at[i]] = p[i + get_global_id(0)];
      p[get_global_id(0)] = a[at[get_global_id(0)]];
    }"""
    assert gpu_compiler.spills(source, gpu) is True


def test_dpas_is_counted_without_waits_and_dummies():
    counts = assembly.count(
        """L0:
(W)     send.ugm (1|M0)   r19   r8   null:0  0x0  0x03000403  // wr:1+0, rd:16; load_block2d.ugm.d32.a64
        sync.nop          null
        dpas.8x1 (8|M0)   r9:f   null:f   r9:hf   r9.0:hf
        dpas.8x8 (8|M0)   r62:f  r62:f    r19:hf  r111.0:hf
        dpas.8x8 (8|M0)   r70:f  r70:f    r27:hf  r111.0:hf
(W)     jmpi              L0
        mad (16|M0)       r4.0<1>:f     r4.0<8;1>:f     r8.0<8;1>:f       r9.0<0>:f
"""
    )
    assert (counts.loop_instructions, counts.loop_dpas, counts.loop_others, counts.block_reads) == (6, 2, 2, 1)


@needs_tools
def test_command_prints_and_dumps(command, tmp_path):  # noqa: F811
    model = make_model([node("Conv", ["x", "w"], ["y"])], {"x": (1, 3, 6, 6)}, {"w": normal(16, 3, 3, 3)})
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    status, out, _ = command("inspect", "net.onnx", "--target", "intel/gen9", "--dump", "a/b", "--json")
    report = json.loads(out)
    assert (status, report["compiled_for"]) == (0, "skl")
    name = report["kernels"][0]["name"]
    for suffix, text in {"tir": "T.prim_func", "cl": "__kernel", "asm": " mad "}.items():
        assert text in (tmp_path / "a/b" / f"{name}.{suffix}").read_text()
    assert "cannot make the folder" in command("inspect", "net.onnx", "--dump", "net.onnx")[2]
    assert "not a GPU's target" in command("inspect", "net.onnx", "--target", "intel/cpu")[2]
    assert "unknown GPU family" in command("inspect", "net.onnx", "--gpu", "gen7")[2]


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """A PATH that holds only the scripts that a test puts there."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return install


def test_missing_tools(dense, tools):
    assert gpu_compiler.spills(chain(8), "intel/gen9") is None
    with pytest.raises(topi_intel.Error, match="apt-get install intel-opencl-icd libigc-tools"):
        gpu_compiler.report(dense)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo Build succeeded.", "binary format"),
        ("echo Unknown acronym; exit 223", "knows the device skl"),
        ('[ "$1" = ids ] || { echo Out of luck; exit 1; }', "Out of luck"),
    ],
)
def test_tools_that_fail(dense, tools, script, message):
    tools("ocloc", script)
    tools("iga64", "exit 1")
    with pytest.raises(topi_intel.Error, match=message):
        gpu_compiler.report(dense)
