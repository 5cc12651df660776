"""The engines that run an ONNX file, from host arrays to host arrays. Each imports its library in its own process."""

from __future__ import annotations

import sys
from typing import Any

from cases import Case
from harness import Engine


def describe(model: Any) -> str:
    tuned = sum(kernel.origin == "tuned" for kernel in model.kernels)
    return f"{len(model.kernels)} kernels, {tuned} tuned, on {model.device.label}"


def topi_intel(case: Case, **options: Any) -> Engine:
    import topi_intel

    model = topi_intel.compile(case.path, **options)
    return Engine(lambda: model.run(case.inputs), describe(model))


def left_open(case: Case, **options: Any) -> Engine:
    """topi-intel, compiled once for every size that the original file leaves open."""
    import topi_intel

    model = topi_intel.compile(case.original, input_shapes=case.declared, **options)
    return Engine(lambda: model.run(case.inputs), describe(model))


def without(case: Case, device_name: str | None, technique: str) -> Engine:
    """topi-intel, untuned, less one technique: `block_io`, `fusion`, `winograd`, or `templates` and so all of them."""
    import tvm
    from tvm import relax, tirx

    from topi_intel import frontend
    from topi_intel.choices import Chooser
    from topi_intel.choices.tables import hand_written
    from topi_intel.graph.fusion.defining import DefineKernels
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


def _same_gpu(core: Any, name: str, device_id: int | None) -> str:
    """What OpenVINO calls an OpenCL device. It numbers GPUs in an order of its own, and one name can cover several."""
    gpus = {gpu: core.get_property(gpu, "FULL_DEVICE_NAME") for gpu in core.available_devices if gpu.startswith("GPU")}
    for gpu in (gpu for gpu, full_name in gpus.items() if full_name.startswith(name)):
        if device_id is None or int(core.get_property(gpu, "GPU_DEVICE_ID"), 16) == device_id:
            return gpu
    raise RuntimeError(f"OpenVINO's GPU plugin does not list {name}; it has {', '.join(gpus.values()) or 'no GPU'}")


def openvino(case: Case, threads: int, gpu: tuple[str, int | None] | None = None, precision: str = "float32") -> Engine:
    """On the processor in float32, or on the GPU with this name and PCI device id."""
    # Its model converter, which is not needed, would load a telemetry client.
    sys.modules.update(dict.fromkeys(["openvino.tools", "openvino.tools.ovc"]))
    import openvino

    # Left alone, it computes in float16 on a GPU, and in bfloat16 on processors that have it.
    core, hint = openvino.Core(), "f16" if gpu and precision == "float16" else "f32"
    config: dict[str, Any] = {"INFERENCE_PRECISION_HINT": hint, "PERFORMANCE_HINT": "LATENCY"}
    if gpu:
        device = _same_gpu(core, *gpu)
        where = f"GPU plugin, {hint}, on {gpu[0]}"
    else:
        device, where = "CPU", f"CPU, {hint}, {threads} threads"
        config["INFERENCE_NUM_THREADS"] = threads
    request = core.compile_model(case.path, device, config).create_infer_request()
    description = f"{openvino.__version__.partition('-')[0]}, {where}"
    return Engine(lambda: request.infer(case.inputs, share_inputs=True).to_tuple(), description)
