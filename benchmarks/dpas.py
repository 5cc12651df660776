"""How well networks use the matrix engines, by Intel's GPU compiler. It needs no GPU, and gives counts, never times."""

from __future__ import annotations

import argparse
import logging
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import topi_intel
from topi_intel.analysis import gpu_compiler
from topi_intel.frontend import networks
from topi_intel.support.text import table

TARGETS = {"bmg": "intel/xe2", "lnl": "intel/xe2", "ptl": "intel/xe3", "dg2": "intel/xe-hpg", "arl-h": "intel/xe-hpg"}
INT8 = "-int8"


def quantized(name: str, folder: Path) -> Path:
    """A built-in network as ONNX Runtime's quantiser writes it. Counts do not depend on what it is calibrated on."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        rest = iter([{"input": np.random.default_rng(0).standard_normal(networks.DEFAULT_SHAPE, np.float32)}])

        def get_next(self) -> Any:
            return next(self.rest, None)

    logging.disable(logging.WARNING)
    quantization.quant_pre_process(networks.build(name), folder / "float.onnx", skip_symbolic_shape=True)
    quantization.quantize_static(folder / "float.onnx", folder / "int8.onnx", Reader(), per_channel=True)
    return folder / "int8.onnx"


def shapes_of(path: str | Path, length: int | None) -> dict[str, list[int | None]]:
    """An open batch is 1, and any other open dimension `length`. With None, that stays open."""
    graph = onnx.load(path, load_external_data=False).graph
    inputs = (value for value in graph.input if value.name not in {tensor.name for tensor in graph.initializer})
    return {
        value.name: [
            dim.dim_value or (length if axis else 1) for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        ]
        for value in inputs
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sources = f"ONNX files, or built-in networks, perhaps with {INT8} after the name"
    parser.add_argument("networks", nargs="*", default=["resnet50", "resnet18" + INT8], help=sources)
    parser.add_argument("--gpus", nargs="+", default=list(TARGETS), choices=TARGETS)
    parser.add_argument("--precision", default="float16", choices=["float16", "float32"])
    parser.add_argument("--length", type=int, default=128, help="of an open dimension that is not the batch")
    parser.add_argument("--open", dest="length", action="store_const", const=None, help="leave such dimensions open")
    parser.add_argument("--kernels", action="store_true", help="print each kernel's counts too")
    args = parser.parse_args()

    rows = []
    for name in args.networks:
        with tempfile.TemporaryDirectory() as folder:
            source = quantized(name.removesuffix(INT8), Path(folder)) if name.endswith(INT8) else name
            built_in = name.removesuffix(INT8) in networks.NAMES
            shapes = {"input": networks.DEFAULT_SHAPE} if built_in else shapes_of(source, args.length)
            models = {
                target: topi_intel.compile(source, target=target, precision=args.precision, input_shapes=shapes)
                for target in dict.fromkeys(TARGETS[gpu] for gpu in args.gpus)
            }
        for gpu in args.gpus:
            report = gpu_compiler.report(models[TARGETS[gpu]], gpu=gpu)
            if args.kernels:
                print(report, end="\n\n", flush=True)
            spills = f"{sum(kernel.spills for kernel in report.kernels)} of {len(report.kernels)}"
            counts = f"{report.dpas_share:.1%}", f"{report.others_per_dpas:.2f}", spills
            rows.append([Path(name).stem, gpu, *counts, report.compiler])
    header = ["network", "GPU", "operations in dpas kernels", "others for each dpas", "kernels that spill", "compiler"]
    print(table(header, rows, "<<>>><"))
    print("These are counts of instructions. Nothing was run on a GPU.")


if __name__ == "__main__":
    main()
