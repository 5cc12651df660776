"""The emulation of the builtins, against their specifications; and checked mode, on calls that break their rules."""

import numpy as np
import pytest
from tvm import tirx

import topi_intel
from tests.support.tir import build, executor, run, seq, store, when
from topi_intel.lowering.dpas import Dpas
from topi_intel.lowering.intrinsics import Block2dRead
from topi_intel.runtime import Executor, Kernel, Plan
from topi_intel.runtime.plan import Port, View


def run_source(source, lanes, data, results, device):
    """`source` on one sub-group. `data` and the result are int32."""
    views = View(0, 0, data.nbytes), View(1, 0, 4 * results)
    head = f"#pragma OPENCL EXTENSION cl_khr_fp16 : enable\n{source[0]}\n"
    head += f"__attribute__((intel_reqd_sub_group_size({lanes}))) kernel void trial(global int* in, global int* out)"
    text = f"{head} {{ int lane = get_sub_group_local_id(); {source[1]} }}"
    ports = [(Port("", (view.size // 4,), "int32", "int32", view),) for view in views]
    kernel = Kernel("trial", text, 0, "hand-written", views, (lanes,), (lanes,))
    plan = Plan("probe", (), tuple(view.size for view in views), {}, *ports, (kernel,))
    return Executor(plan, device, poison=True, guard=True, cache=False).run([data.ravel().view("int32")])[0]


def read_rectangle(access, x, y, device, width=32, height=10, pitch=40):
    """For each lane, the (row, column) of its values, or None for a zero."""
    rows, columns = np.indices((height + 2, pitch))
    surface = (0x8000 | rows << 8 | columns).astype(f"uint{8 * access.size}")
    name = {2: "ushort", 4: "uint"}[access.size]
    body = f"""{name} to[{access.count}];
      {access.name}((global {name}*)in, 0, {width * access.size}, {height}, {pitch * access.size}, {x}, {y}, to);
      for (int n = 0; n < {access.count}; n++) out[lane * {access.count} + n] = to[n];"""
    values = run_source((access.wrapper(), body), 16, surface, 16 * access.count, device).reshape(16, -1)
    return [[(value >> 8 & 0x7F, value & 0xFF) if value else None for value in lane] for lane in values.tolist()]


@pytest.mark.parametrize("size", [2, 4])
def test_the_first_example_of_spv_intel_2d_block_io(size, intel_device):
    """Two rows, as wide as the sub-group. The example has 4 lanes, and these are the first of the builtins' 16."""
    assert read_rectangle(Block2dRead(size, 2), 0, 0, intel_device)[:4] == [
        [(0, 0), (1, 0)],
        [(0, 1), (1, 1)],
        [(0, 2), (1, 2)],
        [(0, 3), (1, 3)],
    ]


def test_a_second_block_follows_the_first_and_the_outside_is_zero(intel_device):
    access = Block2dRead(2, 2, blocks=2)
    assert read_rectangle(access, 4, 3, intel_device)[1] == [(3, 5), (4, 5), (3, 21), (4, 21)]
    assert read_rectangle(access, -16, -1, intel_device)[1] == [None, None, None, (0, 1)]
    assert read_rectangle(access, 4, 9, intel_device)[12] == [(9, 16), None, None, None]


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("dtype", ["float16", "int8", "uint8"])
def test_dpas_is_the_product_of_its_specification(dtype, lanes, intel_device):
    """A row of A is cut in order among the lanes. Lane n has column n of B, the lowest k in the lowest bits."""
    engine, rng = Dpas(dtype, lanes), np.random.default_rng(0)
    a = rng.integers(-128, 128, (8, engine.depth)).astype(dtype)
    b = rng.integers(-128, 128, (engine.depth, lanes)).astype("float16" if dtype == "float16" else "int8")
    item = "int" if lanes == 8 else "half" if dtype == "float16" else "short"
    scalar = "float" if dtype == "float16" else "int"
    operands = [f"((global {item}*)in)[{m * lanes} + lane]" for m in range(8)]
    operands += [f"in[64 + lane * 8 + {word}]" for word in range(8)] + [f"c[{m}]" for m in range(8)]
    body = f"""{scalar} c[8] = {{0, 1, 2, 3, 4, 5, 6, 7}};
      {engine.name}({", ".join(operands)});
      for (int m = 0; m < 8; m++) out[m * {lanes} + lane] = c[m];"""
    data = np.frombuffer(a.tobytes() + b.T.tobytes(), "int32")
    result = run_source((engine.wrapper(), body), lanes, data, 8 * lanes, intel_device).reshape(8, lanes)
    np.testing.assert_array_equal(result, a.astype(int) @ b.astype(int) + np.arange(8)[:, None])


def rectangle(base=0, width=64, height=8, pitch=64, x=0, y=0, lanes=16):
    def body(source, result, lane):
        values = tirx.decl_buffer((8,), "uint32", "values", scope="local")
        where = [value(lane) if callable(value) else value for value in (base, width, height, pitch, x, y)]
        call = Block2dRead(4, 8).call(source.data, *(tirx.const(0, "int32") + at for at in where), values.data)
        copy = store(result, lane, tirx.call_pure_extern("float32", "as_float", values[7]))
        return seq(tirx.AllocBuffer(values), when(lane < lanes, seq(tirx.Evaluate(call), copy)))

    return body


def dpas(size=16, lanes=16):
    def body(_source, result, lane):
        sums = tirx.decl_buffer((8,), "int32", "sums", scope="local")
        call = tirx.call_extern("void", Dpas("int8", size).name, *[sums[m] for m in range(8)] * 3)
        cleared = (store(sums, m, tirx.const(0, "int32")) for m in range(8))
        used = store(result, lane, sums[0].astype("float32"))
        return seq(tirx.AllocBuffer(sums), *cleared, when(lane < lanes, tirx.Evaluate(call)), used)

    return body


FAULTS = [
    ("read of source is not reached by the full", rectangle(lanes=15)),
    ("has arguments that differ", rectangle(y=lambda lane: lane // 15)),
    ("is misaligned", rectangle(base=8)),
    ("is misaligned", rectangle(pitch=72)),
    ("unlawful size", rectangle(width=32)),
    ("unlawful size", rectangle(width=128)),
    ("is out of bounds", rectangle(height=17, y=9)),
    ("dpas is not reached by the full", dpas(lanes=15)),
    ("dpas is not reached by the full sub-group of its size", dpas(size=8)),
]


@pytest.mark.parametrize(("fault", "body"), FAULTS)
def test_checked_mode_names_the_fault(fault, body, intel_device):
    runner = executor(build(body, target="intel/xe2", check=True), intel_device)
    with pytest.raises(topi_intel.Error, match=fault):
        runner.run([np.zeros(256, np.float32)])


def test_checked_mode_lets_a_rectangle_overhang_its_surface(intel_device):
    result = run(build(rectangle(height=16, y=-3), target="intel/xe2", check=True), intel_device)
    np.testing.assert_array_equal(result[:16], np.arange(16) + 4 * 16)
