"""Time a dense layer beside CLBlast on the same OpenCL device: weights on the device, host array to host array."""

from __future__ import annotations

import argparse
import ctypes
import ctypes.util
import itertools
import sys
from functools import partial
from typing import Any

import cases
import engines
import harness
import numpy as np

from topi_intel.cli.options import positive
from topi_intel.support.text import table

LAYERS = ((512, 1000), (2048, 1000), (1024, 1024), (4096, 4096))
_ROW_MAJOR, _AS_IS, _TRANSPOSED = 101, 111, 112


def make_weights(inputs: int, outputs: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((outputs, inputs), np.float32) / np.float32(inputs**0.5)


def make_model(rows: int, inputs: int, outputs: int) -> Any:
    """One layer, named for its number of outputs."""
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node("Gemm", ["x", "w"], ["y"], transB=1)],
        str(outputs),
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [rows, inputs])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [rows, outputs])],
        [numpy_helper.from_array(make_weights(inputs, outputs), "w")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def clblast(x: np.ndarray, outputs: int, by_output: bool, device_name: str | None) -> harness.Engine:
    """GEMV for one row, else GEMM. `by_output` stores the weights as (outputs, inputs), else transposed."""
    import pyopencl as cl

    from topi_intel.runtime import find_device
    from topi_intel.runtime.opencl import context_of

    device, (rows, inputs) = find_device(device_name), x.shape
    library = ctypes.CDLL(ctypes.util.find_library("clblast"))
    context = context_of(device.handle)
    queue = cl.CommandQueue(context)
    w = make_weights(inputs, outputs)
    w = w if by_output else np.ascontiguousarray(w.T)
    arrays = {"x": x, "w": w, "y": np.zeros((rows, outputs), np.float32)}
    buffers = {name: cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array) for name, array in arrays.items()}
    size, one, zero = ctypes.c_size_t, ctypes.c_float(1), ctypes.c_float(0)

    def operand(name: str, vector: bool = False) -> tuple[Any, ...]:
        return ctypes.c_void_p(buffers[name].int_ptr), size(0), size(1 if vector else arrays[name].shape[1])

    if rows == 1:
        name, head = "CLBlastSgemv", (_AS_IS if by_output else _TRANSPOSED, *map(size, w.shape))
        operands = (*operand("w"), *operand("x", True), zero, *operand("y", True))
    else:
        name, head = "CLBlastSgemm", (_AS_IS, _TRANSPOSED if by_output else _AS_IS, *map(size, (rows, outputs, inputs)))
        operands = (*operand("x"), *operand("w"), zero, *operand("y"))
    call = partial(library[name], _ROW_MAJOR, *head, one, *operands, ctypes.byref(ctypes.c_void_p(queue.int_ptr)), None)

    def run() -> list[np.ndarray]:
        written = cl.enqueue_copy(queue, buffers["x"], x, is_blocking=False)
        if status := call():
            raise RuntimeError(f"{name} returned {status}")
        y = np.empty_like(arrays["y"])
        cl.enqueue_copy(queue, y, buffers["y"], wait_for=[written])
        return [y]

    return harness.Engine(run, f"{name} with its shipped parameters, on {device.label}")


def measure(case: cases.Case, args: argparse.Namespace) -> dict[str, Any]:
    (rows, inputs), outputs = case.inputs["x"].shape, int(case.name)
    makers = {
        "topi-intel": partial(engines.topi_intel, case, device=args.device, untuned=True),
        "clblast": partial(clblast, case.inputs["x"], outputs, True, args.device),
        "clblast, transposed": partial(clblast, case.inputs["x"], outputs, False, args.device),
    }
    results = harness.race(makers, args)
    ours = results.pop("topi-intel")
    theirs = min(results.values(), key=lambda result: result.seconds)
    return {
        "shape": [rows, inputs, outputs],
        "topi-intel": ours.report(),
        "clblast": theirs.report(),
        "gflops": 2 * rows * inputs * outputs / ours.seconds / 1e9,
        "ratio": ours.seconds / theirs.seconds,
        "error": max(map(ours.error, results.values())),
    }


def main() -> None:
    from topi_intel.runtime import find_device

    parser = harness.make_parser(__doc__)
    parser.add_argument("--rows", type=positive, nargs="+", default=[1, 128], help="default: 1 128")
    parser.add_argument("--layer", type=positive, nargs=2, action="append", metavar=("INPUTS", "OUTPUTS"))
    args = parser.parse_args()
    if not ctypes.util.find_library("clblast"):
        sys.exit("CLBlast is not installed; on Debian and Ubuntu: apt install libclblast-dev")
    shapes = itertools.product(args.rows, args.layer or LAYERS)
    reports = cases.each(((make_model(rows, *layer),) for rows, layer in shapes), measure, args)
    header = ["rows", "inputs", "outputs", "ms", "GFLOP/s", "CLBlast ms", "ratio", "error"]
    rows = [
        [*case["shape"], f"{case['topi-intel']['median_ms']:.3f}", f"{case['gflops']:.1f}"]
        + [f"{case['clblast']['median_ms']:.3f}", f"{case['ratio']:.2f}", f"{case['error']:.0e}"]
        for case in reports
    ]
    note = f"Neither is tuned; CLBlast has the better of two weight layouts.\ndevice: {find_device(args.device).label}"
    harness.finish(args, reports, f"{table(header, rows, '>' * len(header))}\n\n{note}")


if __name__ == "__main__":
    main()
