"""From a module whose `main` is a flat list of calls to the plan that the runtime executes."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, s_tir, tirx

from ..errors import Error
from ..lowering.launches import Launch, Program, lower
from ..runtime.plan import Check, Kernel, Plan, Port
from ..target import Family
from ..templates import template_of
from ..templates.function import Choice
from ..workloads import Ragged
from .emitter import array_of, check_size, static_shape
from .legalize import JOINS_CHANNELS
from .memory import Placement, Value, join_in_place
from .operators import dtype_of, is_reshape, operator_of, shape_of
from .ragged import index_error, index_test
from .scheduling import scheduled

logger = logging.getLogger("topi_intel")


@dataclass(frozen=True)
class Lowered:
    """A function as launches, with what the plan reports of each."""

    program: Program
    choice: Choice | None
    flops: tuple[int, ...]


def lower_function(
    name: str, func: tirx.PrimFunc, family: Family, block_io: bool = True, check: bool = False
) -> Lowered:
    """Schedule and lower one function of a module."""
    choice = Choice.of(func)
    name = re.sub(r"[^A-Za-z0-9]+", "_", name)
    if choice is None:
        program = lower(scheduled(func, family), f"generic_{name}", family, block_io=block_io, check=check)
        flops, main = int(s_tir.analysis.estimate_tir_flops(func.body)), 0
    else:
        stages = template_of(choice.config).stages(choice.config)
        name = f"k_{name}" if name.isalpha() else name
        program = lower(scheduled(func, family), name, family, stages=stages, block_io=block_io, check=check)
        flops, main = (
            0 if choice.copies else choice.workload.flops,
            stages.index("product") if "product" in stages else 0,
        )
    return Lowered(program, choice, tuple(flops * (index == main) for index in range(len(program.launches))))


def _leaves(value: Any) -> list[Any]:
    return [leaf for part in value for leaf in _leaves(part)] if isinstance(value, list) else [value]


def _tensor_types(ty: Any) -> list[Any]:
    return [leaf for part in ty.fields for leaf in _tensor_types(part)] if hasattr(ty, "fields") else [ty]


def _new_value(ty: Any, pinned: bool = False) -> Value:
    shape = shape_of(relax.Var("tensor", ty))
    if shape is None:
        raise Error(
            f"a value of type {ty} has a size that is known only at run time; give input_shapes, or use tvm.compile"
        )
    check_size(shape, "a tensor")
    return Value(math.prod(shape) * np.dtype(str(ty.dtype)).itemsize, pinned=pinned)


def _within(indices: Value, move: Ragged) -> bool:
    """Whether indices are known to be in range, so that no kernel need test them."""
    return indices.content is not None and bool(np.all((indices.content >= 0) & (indices.content < move.rows)))


class _Trace:
    """Follows `main`'s bindings to the bytes that each call reads and writes."""

    def __init__(self, main: relax.Function) -> None:
        self.values: dict[relax.Expr, Any] = {param: _new_value(param.ty, pinned=True) for param in main.params}
        self.calls: list[tuple[ir.GlobalVar, list[Value]]] = []
        for block in main.body.blocks:
            for binding in block.bindings:
                self.values[binding.var] = self.evaluate(binding.value)
        self.outputs: list[Value] = _leaves(self.evaluate(main.body.body))
        for output in self.outputs:
            output.pinned = True

    def evaluate(self, expr: relax.Expr) -> Any:
        if expr in self.values:
            return self.values[expr]
        if isinstance(expr, ir.Constant):
            array = array_of(expr)
            return self.values.setdefault(expr, Value(array.nbytes, array, pinned=True))
        if isinstance(expr, relax.Tuple):
            return [self.evaluate(part) for part in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return self.evaluate(expr.tuple_value)[expr.index]
        if is_reshape(expr):
            return self.evaluate(expr.args[0])
        if operator_of(expr) == "relax.call_tir" and len(expr.args) == 2:
            results = [_new_value(ty) for ty in _tensor_types(expr.ty)]
            self.calls.append((expr.args[0], [*_leaves(self.evaluate(expr.args[1])), *results]))
            return results if hasattr(expr.ty, "fields") else results[0]
        what = operator_of(expr) or type(expr).__name__
        raise Error(f"the model holds {what}, which needs TVM's virtual machine; only tvm.compile supports it")


def make_plan(
    module: tvm.IRModule,
    family: Family,
    inputs: Sequence[tuple[str, str]],
    outputs: Sequence[tuple[str, str]],
    block_io: bool = True,
    check: bool = False,
) -> Plan:
    """Lower each function that `main` calls, and place its values. Inputs and outputs are (name, caller's type)."""
    main = module["main"]
    trace = _Trace(main)
    # Only Intel's devices are known to accept a sub-buffer at every multiple of VIEW_ALIGNMENT.
    calls = [
        (symbol, values)
        for symbol, values in trace.calls
        if not (family.sub_groups and JOINS_CHANNELS in module[symbol].attrs and join_in_place(values[:-1], values[-1]))
    ]

    lowered: dict[ir.GlobalVar, Lowered] = dict.fromkeys(symbol for symbol, _ in calls)  # type: ignore[assignment]
    for done, symbol in enumerate(lowered):
        logger.info("Compiling %s", symbol.name_hint, extra={"progress": (done + 1, len(lowered))})
        lowered[symbol] = lower_function(symbol.name_hint, module[symbol], family, block_io, check)

    steps: list[tuple[Launch, int, Choice | None, list[Value]]] = []
    tested: dict[tuple[Value, int], tuple[Value, str]] = {}
    for symbol, values in calls:
        function = lowered[symbol]
        if function.choice is not None and isinstance(move := function.choice.workload, Ragged):
            # Indices that are also the data are passed once.
            indices = values[[param.name for param in module[symbol].params[:2]].count("indices")]
            if (indices, move.rows) not in tested and not _within(indices, move):
                failed = Value(np.dtype(np.int32).itemsize, pinned=True)
                tested[indices, move.rows] = failed, index_error(move)
                (test,) = lower(
                    index_test(move), f"test_{move.index_dtype}x{move.count}_below_{move.rows}", family
                ).launches
                steps.append((test, 0, function.choice, [(indices, failed)[slot] for slot in test.args]))
        values = [*values, *map(Value, function.program.workspaces)]
        for launch, flops in zip(function.program.launches, function.flops, strict=True):
            flag = [] if launch.faults is None else [Value(np.dtype(np.int32).itemsize, pinned=True)]
            steps.append((launch, flops, function.choice, [values[slot] for slot in launch.args] + flag))
    placement = Placement([values for *_, values in steps])

    def kernel(launch: Launch, flops: int, choice: Choice | None, values: Sequence[Value]) -> Kernel:
        args, sizes = tuple(map(placement.view, values)), (launch.global_size, launch.local_size)
        if choice is None:
            return Kernel(launch.name, launch.source, flops, "generic", args, *sizes)
        described = choice.workload.to_json(), choice.config.to_json()
        return Kernel(launch.name, launch.source, flops, choice.origin, args, *sizes, *described)

    def ports(named: Sequence[tuple[str, str]], types: Sequence[Any], values: Sequence[Value]) -> tuple[Port, ...]:
        tensors = [relax.Var("port", ty) for ty in types]
        return tuple(
            Port(name, static_shape(tensor), dtype, dtype_of(tensor), placement.view(value))
            for (name, dtype), tensor, value in zip(named, tensors, values, strict=True)
        )

    kernels = tuple(kernel(*step) for step in steps)
    given = ports(inputs, [param.ty for param in main.params], [trace.values[param] for param in main.params])
    results = ports(outputs, _tensor_types(main.body.body.ty), trace.outputs)
    extensions = tuple(sorted({name for launch, *_ in steps for name in launch.extensions}))
    checks = tuple(
        Check(placement.view(values[-1]), f"the check of kernel {launch.name} failed", launch.faults)
        for launch, *_, values in steps
        if launch.faults is not None
    )
    checks += tuple(Check(placement.view(failed), message) for failed, message in tested.values())
    return Plan(family.name, extensions, tuple(placement.sizes), placement.constants, given, results, kernels, checks)
