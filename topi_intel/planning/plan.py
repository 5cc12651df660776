"""From a module whose `main` is a flat list of calls to the plan that the runtime executes."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import ir

from ..ir import JOINS_CHANNELS, dtype_of, leaf_types, static_shape
from ..lowering.launches import Launch
from ..runtime.plan import Check, Kernel, Plan, Port
from ..templates.function import Choice
from .index_checks import IndexChecks
from .lowering import Lowered, Lowerer
from .memory import Placement, Value, join_in_place
from .tracing import Trace

logger = logging.getLogger("topi_intel")


def make_plan(
    module: tvm.IRModule,
    lowerer: Lowerer,
    inputs: Sequence[tuple[str, str]],
    outputs: Sequence[tuple[str, str]],
) -> Plan:
    """Lower each function that `main` calls, and place its values. Inputs and outputs are (name, caller's type)."""
    main, family = module["main"], lowerer.family
    trace = Trace(main)
    # Only Intel's devices are known to accept a sub-buffer at every multiple of VIEW_ALIGNMENT.
    calls = [
        (symbol, values)
        for symbol, values in trace.calls
        if not (family.sub_groups and JOINS_CHANNELS in module[symbol].attrs and join_in_place(values[:-1], values[-1]))
    ]

    lowered: dict[ir.GlobalVar, Lowered] = dict.fromkeys(symbol for symbol, _ in calls)  # type: ignore[assignment]
    for done, symbol in enumerate(lowered):
        logger.info("Compiling %s", symbol.name_hint, extra={"progress": (done + 1, len(lowered))})
        lowered[symbol] = lowerer.finish(symbol.name_hint, module[symbol])

    steps: list[tuple[Launch, int, Choice | None, list[Value]]] = []
    index_checks = IndexChecks(family, (trace.values[param] for param in main.params))
    for symbol, values in calls:
        function = lowered[symbol]
        steps += [(test, 0, function.choice, args) for test, args in index_checks.before(module[symbol], values)]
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
        return tuple(
            Port(
                name,
                static_shape(ty),
                dtype,
                dtype_of(ty),
                placement.view(value),
                tuple(index_checks.on_host.get(value, ())),
            )
            for (name, dtype), ty, value in zip(named, types, values, strict=True)
        )

    kernels = tuple(kernel(*step) for step in steps)
    given = ports(inputs, [param.ty for param in main.params], [trace.values[param] for param in main.params])
    results = ports(outputs, leaf_types(main.body.body.ty), trace.outputs)
    extensions = tuple(sorted({name for launch, *_ in steps for name in launch.extensions}))
    checks = tuple(
        Check(placement.view(values[-1]), f"the check of kernel {launch.name} failed", launch.faults)
        for launch, *_, values in steps
        if launch.faults is not None
    )
    checks += tuple(Check(placement.view(failed), message) for failed, message in index_checks.flags)
    return Plan(family.name, extensions, tuple(placement.sizes), placement.constants, given, results, kernels, checks)
