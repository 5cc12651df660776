"""A model's outputs against TVM's plain LLVM build of it."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from .. import frontend
from ..compute.routines import in_sequence
from ..errors import Error
from ..graph.legalize.scalar_rules import RULES
from ..runtime.plan import Port
from ..runtime.ports import filled
from ..workloads import Workload

TOLERANCES = {"float32": 1e-4, "float16": 2e-2}
"""How far an output may be from the reference, as a share of the reference's largest magnitude."""


def reference(
    source: Any, inputs: Sequence[np.ndarray], input_shapes: Mapping[str, Sequence[int | None]] | None = None
) -> list[np.ndarray]:
    """The outputs from unscheduled loops on the host, operator by operator.

    Kernels share only the importer and the activations' formulas with this: no folding, layout, fusion or template.
    """
    logging.getLogger("topi_intel").info("computing the reference")
    if isinstance(source, Workload):
        return source.expected(dict(zip(source.inputs, inputs, strict=True)))
    network = frontend.load(source, input_shapes)
    module = network.module
    types = [str(param.ty.dtype) for param in module["main"].params]
    target, passes = tvm.target.Target("llvm"), relax.transform
    with target:
        steps = [passes.DecomposeOpsForInference(), relax.backend.DispatchSortScan(), passes.LegalizeOps(RULES)]
        module = tvm.transform.Sequential(steps)(module)
    module = tvm.tirx.transform.Apply(in_sequence)(module)
    machine = relax.VirtualMachine(tvm.compile(module, target, relax_pipeline="default_build"), tvm.cpu())
    arrays = (np.asarray(array, dtype, "C") for array, dtype in zip(inputs, types, strict=True))
    results = machine["main"](*map(tvm.runtime.tensor, arrays))
    outputs = [result.numpy() for result in ([results] if isinstance(results, tvm.runtime.Tensor) else results)]
    for index, axis in reversed(network.counted):
        outputs[index] = filled(outputs[index], axis, outputs.pop().item())
    return outputs


def _error(output: np.ndarray, expected: np.ndarray) -> float:
    """The greatest difference over the greatest magnitude. NaN, infinities and integers must match exactly."""
    if output.shape != expected.shape:
        return np.inf
    near = np.isfinite(expected) & np.isfinite(output) & (output.dtype.kind == "f")
    if not np.array_equal(output[~near], expected[~near], equal_nan=True):
        return np.inf
    got, wanted = output[near].astype(np.float64), expected[near].astype(np.float64)
    return float(np.abs(got - wanted).max(initial=0) / (np.abs(wanted).max(initial=0) or 1))


def compare(
    ports: Sequence[Port], outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray], precision: str = "float32"
) -> list[float]:
    """Each output's error. Raises for one that is past the tolerance."""
    errors = []
    for port, output, wanted in zip(ports, outputs, expected, strict=True):
        tolerance = TOLERANCES["float16" if port.stored == "float16" else precision]
        errors.append(_error(output, wanted))
        if errors[-1] > tolerance:
            how = "in its size, an integer, a NaN or an infinity"
            if np.isfinite(errors[-1]):
                how = f"by {errors[-1]:.1e} of its largest value, where {tolerance:.0e} is allowed"
            raise Error(
                f"the check failed: output {port.name!r} differs from the CPU reference {how}; "
                "unless the model magnifies rounding, please report this with the output of `topi-intel devices`"
            )
    return errors
