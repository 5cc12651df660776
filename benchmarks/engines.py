"""The engines that run an ONNX file, from host arrays to host arrays. Each imports its library in its own process."""

from __future__ import annotations

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from harness import Arrays, Engine

NETWORKS = ("resnet18", "resnet50", "mobilenet_v2")


@dataclass(frozen=True)
class Case:
    """An ONNX file whose input shapes are fixed, as suits every engine best, and values for them."""

    name: str
    path: str
    inputs: Arrays

    @property
    def title(self) -> str:
        return f"{self.name} " + " ".join("x".join(map(str, array.shape)) for array in self.inputs.values())


def add_case_options(parser: argparse.ArgumentParser, networks: tuple[str, ...] = NETWORKS) -> None:
    parser.add_argument("networks", nargs="*", default=networks, help="built-in names or ONNX files")
    parser.add_argument("--size", type=int, nargs="+", default=[224], help="open heights and widths (default: 224)")
    parser.add_argument("--batch", type=int, default=1, help="an open batch (default: 1)")


def make_case(source: Any, folder: str, batch: int = 1, size: int = 224) -> Case:
    """`source` is a built-in name, a path or a ModelProto. Open dimensions take `batch` if first, else `size`."""
    import onnx

    from topi_intel.frontend import networks

    if isinstance(source, onnx.ModelProto):
        name, model = source.graph.name, source
    elif source in networks.NAMES:
        name, model = source, networks.build(source)
    elif Path(source).is_file():
        name, model = Path(source).stem, onnx.load(source)
    else:
        sys.exit(f"{source!r} is neither a file nor one of {', '.join(networks.NAMES)}")
    weights, rng, inputs = {tensor.name for tensor in model.graph.initializer}, np.random.default_rng(0), {}
    for value in model.graph.input:
        if value.name not in weights:
            tensor = value.type.tensor_type
            for axis, dim in enumerate(tensor.shape.dim):
                dim.dim_value = dim.dim_value if dim.dim_value > 0 else size if axis else batch
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            inputs[value.name] = rng.standard_normal([dim.dim_value for dim in tensor.shape.dim]).astype(dtype)
    path = str(Path(folder, f"{name}-{batch}-{size}.onnx"))
    onnx.save(model, path)
    return Case(name, path, inputs)


def describe(model: Any) -> str:
    tuned = sum(kernel.origin == "tuned" for kernel in model.kernels)
    return f"{len(model.kernels)} kernels, {tuned} tuned, on {model.device.label}"


def topi_intel(case: Case, **options: Any) -> Engine:
    import topi_intel

    model = topi_intel.compile(case.path, **options)
    return Engine(lambda: model.run(case.inputs), describe(model))


def without(case: Case, device_name: str | None, technique: str) -> Engine:
    """topi-intel, untuned, less one technique: `block_io`, `fusion`, `winograd`, or `templates` and so all of them."""
    import tvm
    from tvm import relax, tirx

    from topi_intel import frontend
    from topi_intel.choices import Chooser
    from topi_intel.choices.tables import hand_written
    from topi_intel.graph.kernels.defining import DefineKernels
    from topi_intel.graph.legalize import Legalize
    from topi_intel.graph.simplify import Simplify
    from topi_intel.lowering.block_io import BLOCK_IO
    from topi_intel.planning.lowering import Lowerer
    from topi_intel.planning.plan import make_plan
    from topi_intel.runtime import Model, find_device
    from topi_intel.target import tvm_config

    device, network = find_device(device_name), frontend.load(case.path)
    family = device.family
    # Winograd needs constant weights, so this is the best of the other templates.
    direct = Chooser(family, lambda workload: [hand_written(workload, family, constant_weights=False)])
    passes = [Legalize(), DefineKernels(direct if technique == "winograd" else Chooser(family), technique != "fusion")]
    if technique == "block_io":
        passes.append(tirx.transform.Apply(lambda func: func.with_attr(BLOCK_IO, False)))
    if technique == "templates":
        names = "LegalizeOps", "AnnotateTIROpPattern", "FuseOps", "FuseTIR", "DeadCodeElimination"
        passes = [getattr(relax.transform, name)() for name in names]
    with tvm.target.Target(tvm_config(family)):
        module = tvm.transform.Sequential([Simplify(), *passes])(network.module)
    inputs, outputs = ([(port.name, port.dtype) for port in ports] for ports in (network.inputs, network.outputs))
    model = Model(make_plan(module, Lowerer(family), inputs, outputs), device)
    return Engine(lambda: model.run(case.inputs), describe(model))


def onnxruntime(case: Case, threads: int) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(case.path, options, providers=["CPUExecutionProvider"])
    return Engine(lambda: session.run(None, case.inputs), f"{onnxruntime.__version__}, CPU, {threads} threads")


def openvino(case: Case, threads: int) -> Engine:
    # Its model converter, which is not needed, would load a telemetry client.
    sys.modules.update(dict.fromkeys(["openvino.tools", "openvino.tools.ovc"]))
    import openvino

    # Left alone, it computes in bfloat16 on processors that have it.
    config = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(case.path, "CPU", config).create_infer_request()
    description = f"{openvino.__version__.partition('-')[0]}, CPU, f32, {threads} threads"
    return Engine(lambda: request.infer(case.inputs, share_inputs=True).to_tuple(), description)
