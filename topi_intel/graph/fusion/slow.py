"""Names the operators that open sizes have left to TVM's generic schedules, where that costs real time."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping

import tvm
from tvm import ir, relax, tirx

from ... import notices
from ...ir import collect, op_name
from ...kernels.function import Choice
from ...shapes.sizes import OpenSizeError, is_open, rebuilt
from ...shapes.symbolic import size_of, sizes_in_call
from ...support.text import printable

_SIZE = 64
_MANY_STEPS = 1 << 20
"""From so many turns of a function's loops, with each open dimension at `_SIZE`, it takes a millisecond or more."""


def _steps(statement: tirx.Stmt, meanings: Mapping[tirx.Var, int]) -> int:
    """Turns of the longest nest of loops."""
    nests = ([loop, *collect(loop.body, tirx.For)] for loop in collect(statement, tirx.For))
    chains = ([loop.extent for loop in nest] for nest in nests if len(collect(nest[0], tirx.BufferStore)) <= 2)
    counts = (math.prod(size_of(extent, meanings) for extent in chain) for chain in chains)
    return max((rebuilt(count, lambda _: _SIZE) for count in counts), default=0)


def warn_of_generic(module: tvm.IRModule) -> None:
    """Call it once the kernels are defined."""
    calls = [
        c for func in module.functions.values() if isinstance(func, relax.Function) for c in collect(func, ir.Call)
    ]
    slow = set()
    for call in (call for call in calls if op_name(call) == "call_tir" and hasattr(call.args[1], "fields")):
        func = module[call.args[0]]
        with contextlib.suppress(OpenSizeError):
            meanings = sizes_in_call(func, call)
            if is_open(*meanings.values()) and not func.attrs.get("tirx.is_scheduled") and Choice.of(func) is None:
                if _steps(func.body, meanings) >= _MANY_STEPS:
                    slow.add(call.args[0].name_hint.rstrip("0123456789"))
    if slow:
        notices.warn(
            f"with open dimensions, no template takes {printable(', '.join(sorted(slow)))}. TVM's generic schedules "
            "run them, which can be ten times slower; fix the inputs' sizes if that matters",
            stacklevel=4,
        )
