"""What each operator does to the size of its numbers. A legalised function has its role in an attribute."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import tvm
from tvm import relax

from ...ir import array_of, dtype_of, op_name
from ...kernels.anchor import anchored
from ...workloads import BYTES, FLOATS, Workload
from .sums import PRODUCTS

ROLE = "topi_intel.role"
"""Function attribute: the value of a `Role`."""


class Role(enum.Enum):
    KEEPS = "keeps"
    """Its result is about as large as its inputs."""
    SQUARE = "square"
    SUM = "sum"
    MEAN = "mean"
    """Also a product with a number, which is how a division by one may be written."""
    MULTIPLY = "multiply"
    LAYER = "layer"
    ROOT = "root"
    DIVIDE = "divide"
    WAVE = "wave"
    COUNT = "count"
    """From integers or booleans to floats."""
    MASK = "mask"
    """It has a constant at the end of float16's range, or past it."""
    SOFTMAX = "softmax"
    """Of one input; or attention, whose inputs after the third are masks."""
    BOUNDED = "bounded"


_NAMED = {
    name: role
    for role, names in {
        Role.SQUARE: "exp square",
        Role.SUM: "prod sum",
        Role.MEAN: "mean nn.avg_pool1d nn.avg_pool2d nn.avg_pool3d",
        Role.LAYER: " ".join(PRODUCTS),
        Role.ROOT: "log rsqrt sqrt",
        Role.DIVIDE: "divide",
        Role.WAVE: "cos sin tan",
        Role.SOFTMAX: "nn.attention nn.attention_bias nn.softmax",
        Role.BOUNDED: "erf sigmoid tanh",
    }.items()
    for name in names.split()
}
_MASKING = frozenset({"add", "concat", "multiply", "subtract", "where"})
TAGGED = frozenset({*_NAMED, *_MASKING, "astype", "power"})
"""The operators whose role may be another than `KEEPS`."""

_HUGE = 6e4


def peak_of(array: np.ndarray) -> float:
    """The largest finite magnitude."""
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


def operands_of(call: relax.Expr) -> list[relax.Expr]:
    """The tensors that a call reads."""
    fields = (field for arg in getattr(call, "args", ()) for field in getattr(arg, "fields", [arg]))
    return [field for field in fields if isinstance(field.ty, relax.TensorType)]


def _of_workload(workload: Workload) -> Role:
    kind = getattr(workload, "kind", None)
    if workload.applies_softmax:
        return Role.SOFTMAX
    if any(slot.narrows for slot in workload.slots):
        return Role.LAYER
    reductions = dict(sum=Role.SUM, prod=Role.SUM, avg=Role.MEAN, mean=Role.MEAN, max=Role.KEEPS, min=Role.KEEPS)
    return reductions.get(str(kind), Role.BOUNDED)


def role_of(call: relax.Expr) -> Role:
    """The role of an operator's call, or of an anchor."""
    name, operands = op_name(call), operands_of(call)
    if found := anchored(call):
        return _of_workload(found.workload)
    if name in _NAMED:
        return _NAMED[name]
    known = [array for array in map(array_of, operands) if array is not None and array.dtype.kind == "f"]
    if name in (*_MASKING, "call_tir") and any(peak_of(array) >= _HUGE for array in known):
        return Role.MASK
    if name == "power" and len(operands) == 2:
        exponent = array_of(operands[1])
        return Role.SQUARE if exponent is not None and (exponent > 1).all() else Role.ROOT
    if name == "multiply" and known:
        return Role.MEAN if known[0].size == 1 else Role.KEEPS
    if name == "multiply" and len(operands) == 2:
        return Role.SQUARE if operands[0].same_as(operands[1]) else Role.MULTIPLY
    counts = name == "astype" and dtype_of(call) in FLOATS and dtype_of(operands[0]) not in (*FLOATS, *BYTES)
    return Role.COUNT if counts else Role.KEEPS


@dataclass(frozen=True)
class Step:
    """One binding of a float."""

    var: relax.Var
    role: Role
    inputs: list[relax.Expr]


def read_steps(module: tvm.IRModule, bindings: Iterable[relax.Binding]) -> list[Step]:
    """The bindings that give floats, before or after they are legalised."""
    steps = []
    for binding in bindings:
        value, var = binding.value, binding.var
        if not isinstance(var.ty, relax.TensorType) or dtype_of(var) not in FLOATS:
            continue
        attrs = module[value.args[0]].attrs if op_name(value) == "call_tir" else {}
        role = Role(str(attrs[ROLE])) if ROLE in attrs else role_of(value)
        inputs = [value] if isinstance(value, relax.Var) else operands_of(value)
        steps.append(Step(var, role, inputs))
    return steps
