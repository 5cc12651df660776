"""One view of the operators that work along some axes and keep the rank, for the rules that change a layout."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import relax

from ...ir import op_name, static_shape
from ...kernels.anchor import anchor, anchored
from ...kernels.matching import axes_of


class AlongAxes(NamedTuple):
    data: relax.Expr
    axes: tuple[int, ...]
    on: Callable[[relax.Expr, Sequence[int]], relax.Call]
    """The same operator on other data, along other axes."""


def along_axes(call: relax.Call) -> AlongAxes | None:
    """For a reduction that keeps its axes, or an anchor such as a norm whose workload can take other axes."""
    if (name := op_name(call)) in ("mean", "sum", "max", "min"):
        if not call.attrs.keepdims or call.attrs.axis is None or call.ty.ndim < 1:
            return None
        return AlongAxes(call.args[0], axes_of(call), lambda data, axes: getattr(relax.op, name)(data, axes, True))
    found = anchored(call)
    if found is None or not (axes := getattr(found.workload, "movable_axes", ())):
        return None
    if (static_shape(found.args[0]), static_shape(call)) != (found.workload.slots[0].shape, found.workload.output):
        return None

    def on(data: relax.Expr, axes: Sequence[int]) -> relax.Call:
        return anchor(dataclasses.replace(found.workload, data=static_shape(data), axes=axes), data)  # type: ignore[call-arg]

    return AlongAxes(found.args[0], axes, on)
