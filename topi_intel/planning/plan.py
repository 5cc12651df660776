"""From a module whose `main` is a flat list of calls to the plan that the runtime executes."""

from __future__ import annotations

import dataclasses
import json
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import ir

from ..ir import (
    CUTS_CHANNELS,
    GUARD,
    IN_PLACE,
    JOINS_CHANNELS,
    LARGEST_TENSOR,
    OVERWRITES,
    PADS,
    dtype_of,
    leaf_types,
    static_shape,
)
from ..kernels.function import Choice
from ..kernels.operand import BLOCK
from ..lowering.launches import Launch
from ..runtime.plan import Check, Kernel, Plan, Port, State
from ..shapes import sizes
from ..shapes.sizes import Need
from ..shapes.symbolic import sizes_in_call
from .index_checks import IndexChecks
from .lowering import Lowered, Lowerer
from .memory import Placement, Value, cut_in_place, join_in_place, overwrite_in_place
from .tracing import Call, Trace

logger = logging.getLogger("topi_intel")


class _Step(NamedTuple):
    """A launch on its values. `given` are the sizes that its function's open dimensions stand for."""

    launch: Launch
    values: list[Value]
    given: Sequence[int]
    choice: Choice | None
    flops: int = 0
    runs: int = 1
    """0 for the sizes at which it is left out, and else 1."""

    def kernel(self, placement: Placement) -> Kernel:
        launch, choice = self.launch, self.choice
        first, *rest = (_sized(size, self.given) for size in launch.global_size)
        return Kernel(
            launch.name,
            launch.source,
            self.flops,
            "generic" if choice is None else choice.origin,
            tuple(map(placement.view, self.values)),
            (first * self.runs, *rest),
            launch.local_size,
            choice.workload.to_json() if choice else None,
            choice.config.to_json() if choice else None,
            tuple(_sized(size, self.given) for size in launch.sizes),
        )


def _sized(size: Any, given: Sequence[int]) -> int:
    return sizes.rebuilt(sizes.from_json(size), lambda each: given[int(each.name)])


def _steps(function: Lowered, call: Call, given: Sequence[int], guard: int) -> Iterator[_Step]:
    values = [*call.values, *(Value(_sized(size, given) * guard) for size in function.program.workspaces)]
    runs = sizes.smaller(sum(result.size for result in call.results), 1) if given else 1
    runs *= guard
    for launch, flops in zip(function.program.launches, function.flops, strict=True):
        flag = [] if launch.faults is None else [Value(np.dtype(np.int32).itemsize, pinned=True)]
        yield _Step(launch, [values[slot] for slot in launch.args] + flag, given, function.choice, flops * guard, runs)


def _needs(trace: Trace, steps: Sequence[_Step], first: Sequence[Need]) -> tuple[Need, ...]:
    """In the order in which their messages are of most use."""
    workloads = dict.fromkeys(step.choice.workload for step in steps if step.choice and step.given)
    needs = [*first, *(need for workload in workloads for need in workload.needs())]
    extents = dict.fromkeys(size for shape in trace.shapes for size in shape)
    needs += [Need(size, 0, None, "the input is too small for this model") for size in extents]
    large = "a tensor would be past what 32-bit indexing reaches, so use a smaller batch or input"
    needs += [Need(math.prod(shape), None, LARGEST_TENSOR, large) for shape in trace.shapes]
    distinct = {(need.size, need.low, need.high): need for need in reversed(needs) if not need.certain}
    return tuple(reversed(distinct.values()))


def make_plan(
    module: tvm.IRModule,
    lowerer: Lowerer,
    inputs: Sequence[tuple[str, str]],
    outputs: Sequence[tuple[str, str]],
    needs: Sequence[Need] = (),
    on_host: Sequence[int] | None = None,
) -> Plan:
    """Lower each function that `main` calls, and place its values. Inputs and outputs are (name, caller's type).

    `on_host` are the inputs whose indices the host can test; by default, all.
    """
    main, family = module["main"], lowerer.family
    trace = Trace(main)
    for call in trace.calls:
        for result, position in zip(call.results, module[call.symbol].attrs.get(IN_PLACE, ()), strict=False):
            if int(position) >= 0:
                call.values[int(position)].within = (result, 0)

    def joined(call: Call) -> bool:
        # Only Intel's devices are known to accept a sub-buffer at every multiple of VIEW_ALIGNMENT.
        joins = family.sub_groups and JOINS_CHANNELS in module[call.symbol].attrs
        return joins and join_in_place(call.values[:-1], call.values[-1])

    def cut(call: Call) -> bool:
        if not family.sub_groups or CUTS_CHANNELS not in module[call.symbol].attrs:
            return False
        (whole, part), start = call.values, int(module[call.symbol].attrs[CUTS_CHANNELS][0])
        block = math.prod(map(sizes.detached, static_shape(call.expr)[2:])) * np.dtype(dtype_of(call.expr)).itemsize
        return cut_in_place(part, whole, start // BLOCK * block)

    # A slice that is also a part of a concatenation is better copied there, than the whole concatenation.
    calls = [call for call in trace.calls if not joined(call)]
    calls = [call for call in calls if not cut(call)]
    lowered: dict[ir.GlobalVar, Lowered] = dict.fromkeys(call.symbol for call in calls)  # type: ignore[assignment]
    for done, symbol in enumerate(lowered):
        logger.info("Compiling %s", symbol.name_hint, extra={"progress": (done + 1, len(lowered))})
        lowered[symbol] = lowerer.finish(symbol.name_hint, module[symbol])

    steps: list[_Step] = []
    tested = main.params if on_host is None else [main.params[index] for index in on_host]
    index_checks = IndexChecks(family, (trace.values[param] for param in tested))
    for call in calls:
        func, function = module[call.symbol], lowered[call.symbol]
        steps += [_Step(*test, function.choice) for test in index_checks.before(func, call.values)]
        guard = sizes.from_json(json.loads(str(func.attrs.get(GUARD, "1"))))
        steps += _steps(function, call, [*map(sizes.detached, sizes_in_call(func, call.expr).values())], guard)
    padded = [call.results[0] for call in calls if PADS in module[call.symbol].attrs]
    for value in padded:
        value.pinned = True
    offered = ((n, call, module[call.symbol].attrs.get(OVERWRITES, ())) for n, call in enumerate(calls))
    offers = {n: call.values[int(position)] for n, call, positions in offered for position in positions}
    overwrite_in_place([call.values for call in calls], offers)
    placement = Placement([step.values for step in steps])

    def ports(named: Sequence[tuple[str, str]], types: Sequence[Any], values: Sequence[Value]) -> tuple[Port, ...]:
        return tuple(
            Port(
                name,
                tuple(map(sizes.detached, static_shape(ty))),
                dtype,
                dtype_of(ty),
                placement.view(value),
                tuple(index_checks.on_host.get(value, ())),
            )
            for (name, dtype), ty, value in zip(named, types, values, strict=True)
        )

    kernels = tuple(step.kernel(placement) for step in steps)
    given = ports(inputs, [param.ty for param in main.params], [trace.values[param] for param in main.params])
    results = ports(outputs, leaf_types(main.body.body.ty), trace.outputs)
    extensions = tuple(sorted({name for step in steps for name in step.launch.extensions}))
    checks = tuple(
        Check(placement.view(values[-1]), f"the check of kernel {launch.name} failed", launch.faults)
        for launch, values, *_ in steps
        if launch.faults is not None
    )
    checks += tuple(Check(placement.view(failed), message) for failed, message in index_checks.flags)
    buffers, needs = (
        tuple(placement.sizes),
        _needs(trace, steps, [*(need.detached() for need in needs), *index_checks.needs]),
    )
    zeroed = tuple(placement.view(value).buffer for value in padded)
    parts = buffers, placement.constants, given, results, kernels, checks, needs
    return Plan(family.target, extensions, *parts, zeroed=zeroed)


def with_state(plan: Plan, pairs: Sequence[tuple[int, int]]) -> Plan:
    """The plan with these inputs and outputs, given by position, as its state."""
    state = tuple(State(plan.inputs[old], plan.outputs[new]) for old, new in pairs)
    inputs = tuple(port for index, port in enumerate(plan.inputs) if all(index != old for old, _ in pairs))
    outputs = tuple(port for index, port in enumerate(plan.outputs) if all(index != new for _, new in pairs))
    return dataclasses.replace(plan, inputs=inputs, outputs=outputs, state=state)
