"""A model's outputs against TVM's plain LLVM build of it."""

from __future__ import annotations

import json
import logging
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, te, tirx, topi

from .. import frontend
from ..dtypes import kind_of
from ..errors import Error
from ..frontend.network import without_halves
from ..graph.legalize.scalar_rules import RULES, Rule
from ..ir import leaf_types, static_shape
from ..kernels.anchor import NAME, anchored
from ..kernels.imperative import in_sequence
from ..runtime.plan import Port
from ..shapes.sizes import of_atom
from ..shapes.symbolic import relax_shape
from ..workloads import Workload
from .interpreting import interpret

TOLERANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 5e-2}
"""How far an output may be from the reference, as a share of the reference's largest magnitude."""


def _arg_extreme(beats: Callable[[Any, Any], Any]) -> Rule:
    """As in numpy, the first NaN or else the first extreme. TVM's rule passes over NaN and infinities."""

    def better(old: Any, new: Any) -> tuple[Any, ...]:
        wins = beats(new[1], old[1])
        if "float" in str(new[1].ty.dtype):
            wins = tirx.all(tirx.Not(tirx.isnan(old[1])), tirx.any(wins, tirx.isnan(new[1])))
        return tuple(tirx.Select(tirx.any(old[0] < 0, wins), a, b) for a, b in zip(new, old, strict=True))

    fold = te.comm_reducer(better, lambda index, value: (tirx.const(-1, index), tirx.const(0, value)))

    def define(data: te.Tensor, axis: int | None, shape: Sequence[int]) -> te.Tensor:
        data, axis = (topi.reshape(data, [-1]), 0) if axis is None else (data, axis % len(data.shape))
        k = te.reduce_axis((0, data.shape[axis]))
        found, _ = te.compute(
            [1, *data.shape[:axis], *data.shape[axis + 1 :]],
            lambda *at: fold((k.var.astype("int64"), data(*at[1 : axis + 1], k, *at[axis + 1 :])), k),
        )
        return topi.reshape(found, shape)

    return lambda builder, call: builder.call_te(define, call.args[0], call.attrs.axis, static_shape(call))


def _by_numpy(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    """Legalises an anchor that the importer emitted: its workload's numpy reference computes it."""
    found = anchored(call)
    assert found is not None
    symbols = found.workload.symbols
    values = relax.ShapeExpr(relax_shape([of_atom(each) for each in symbols]))
    names = ir.StringImm(json.dumps([each.name for each in symbols]))
    types = leaf_types(call.ty)
    return relax.call_dps_packed(
        "topi_intel.reference", (call.args[1], names, values, *found.args), types if len(types) > 1 else types[0]
    )


@tvm.register_global_func("topi_intel.reference", override=True)
def _run_reference(text: str, names: str, values: Sequence[int], *tensors: Any) -> None:
    """The tensors are the inputs, and then the results to fill."""
    (record, swapped), sizes = json.loads(text), dict(zip(json.loads(names), map(int, values), strict=True))
    if not any(math.prod(tensor.shape) for tensor in tensors[len(Workload.from_json(record).slots) :]):
        return
    workload = Workload.from_json(record).with_sizes(lambda each: sizes[each.name])
    inputs = {
        slot.name: array.reshape(slot.shape[::-1]).T if slot.name in swapped else array.reshape(slot.shape)
        for slot, array in zip(workload.slots, map(np.from_dlpack, tensors), strict=False)
    }
    for tensor, result in zip(tensors[len(inputs) :], workload.expected(inputs), strict=True):
        tensor.copyfrom(result.astype(str(tensor.dtype)).reshape(tuple(tensor.shape)))


def _built(module: tvm.IRModule) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    types = [str(param.ty.dtype) for param in module["main"].params]
    target, passes = tvm.target.Target("llvm"), relax.transform
    rules = {**RULES, "relax.argmax": _arg_extreme(operator.gt), "relax.argmin": _arg_extreme(operator.lt)}
    rules[NAME] = _by_numpy
    with target:
        steps = [passes.DecomposeOpsForInference(), relax.backend.DispatchSortScan(), passes.LegalizeOps(rules)]
        module = tvm.transform.Sequential(steps)(module)
    module = tirx.transform.Apply(in_sequence)(module)
    machine = relax.VirtualMachine(tvm.compile(module, target, relax_pipeline="default_build"), tvm.cpu())

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        arrays = (np.asarray(array, dtype, "C") for array, dtype in zip(inputs, types, strict=True))
        results = machine["main"](*map(tvm.runtime.tensor, arrays))
        return [result.numpy() for result in ([results] if isinstance(results, tvm.runtime.Tensor) else results)]

    return run


def reference(
    source: Any,
    inputs: Sequence[np.ndarray],
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    dimensions: Mapping[str, int] | None = None,
) -> list[np.ndarray]:
    """The outputs from unscheduled loops on the host, operator by operator.

    Kernels share only the importer and the activations' formulas with this: no folding, layout, fusion or template.
    """
    logging.getLogger("topi_intel").info("computing the reference")
    if isinstance(source, Workload):
        return source.expected(dict(zip(source.inputs, inputs, strict=True)))
    network = frontend.load(source, input_shapes, dimensions)
    halves = [port.dtype == "float16" for port in network.outputs]
    if any(halves) and not isinstance(source, tvm.IRModule | tirx.PrimFunc):
        with without_halves():  # Kernels keep squares and sums in float32, where float16 would overflow.
            network = frontend.load(source, input_shapes, dimensions)
    outputs = interpret(network, inputs, _built)
    return [output.astype("float16") if half else output for output, half in zip(outputs, halves, strict=True)]


def _error(output: np.ndarray, expected: np.ndarray) -> float:
    """The greatest difference over the greatest magnitude. NaN, infinities and integers must match exactly."""
    if output.shape != expected.shape:
        return np.inf
    near = np.isfinite(expected) & np.isfinite(output) & (kind_of(output.dtype) == "f")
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
        tolerance = max(TOLERANCES[precision], TOLERANCES.get(port.stored, 0))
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
