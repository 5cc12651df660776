"""The decorators that register a template or a matcher, and what matchers have in common."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from tvm import ir, relax, tirx

from .. import notices, registry
from ..errors import Error
from ..ir import array_of, dtype_of, op_name, shape_of
from ..workloads import Workload
from ..workloads.base import FLOATS
from .anchor import anchor
from .base import Config, Template


class Graph(Protocol):
    """What a matcher can ask and do."""

    def producer(self, value: relax.Expr) -> relax.Expr | None:
        """The call that gave a variable its value."""

    def function(self, call: relax.Call) -> tirx.PrimFunc | None:
        """The function that a `call_tir` calls."""

    def emit(self, value: relax.Expr) -> relax.Expr:
        """Add a call to the graph. Returns what stands for its result."""

    def shared(self, call: relax.Call) -> relax.Expr:
        """As `emit`, but equal calls give one value."""


class Building:
    """The `Graph` of a function that an importer is still building. Equal calls are merged by a later pass."""

    def __init__(self, builder: relax.BlockBuilder) -> None:
        self._builder = builder

    def producer(self, value: relax.Expr) -> relax.Expr | None:
        bound = self._builder.lookup_binding(value) if isinstance(value, relax.Var) else None
        return self.producer(bound) if isinstance(bound, relax.Var) else bound

    def function(self, call: relax.Call) -> tirx.PrimFunc | None:
        return None

    def emit(self, value: relax.Expr) -> relax.Expr:
        return self._builder.emit(value)

    def shared(self, call: relax.Call) -> relax.Expr:
        return self.emit(call)


Rule = Callable[[Graph, relax.Call], relax.Expr | None]
T = TypeVar("T", bound=type[Template[Any, Any]])


_WINDOWS = "nn.conv{}d nn.conv{}d_transpose nn.max_pool{}d nn.avg_pool{}d".split()
_REWRITTEN = {name.format(1): name.format(2) for name in (*_WINDOWS, "nn.adaptive_avg_pool{}d")}
_REWRITTEN |= {"split": "strided_slice", "nn.dropout": "its input"}
"""What `Simplify` has made of these operators before any matcher runs."""
_MOSTLY_REWRITTEN = {name.format(3): name.format(2) for name in _WINDOWS} | {"nn.batch_norm": "multiply"}
"""Likewise, but for rare calls, such as those on integers or for training."""


def template(kind: T) -> T:
    """Register a `Template` class, under the name that its config has."""
    config = getattr(kind, "config", None)
    if not (isinstance(config, type) and issubclass(config, Config) and hasattr(config, "template")):
        raise Error(f"{kind.__name__} needs `config`: a Config class whose `template` is the template's name")
    if not getattr(kind, "operators", None):
        raise Error(f"{kind.__name__} needs `operators`: a tuple of the workload classes that it takes")
    registry.add_template(kind())
    return kind


def matcher(*operators: str, last: bool = False) -> Callable[[Rule], Rule]:
    """Register `rule(graph, call)` for Relax operators such as `nn.relu`. It returns what it emitted, or None.

    A rule that is `last` runs when the others have been through the graph, so that it breaks up no pattern of theirs.
    """
    names = tuple(name.removeprefix("relax.") for name in operators)
    if unknown := set(names) - {str(name).removeprefix("relax.") for name in ir.Op.list_op_names()}:
        raise Error(f"Relax has no operator {', '.join(map(repr, sorted(unknown)))}")

    if names and set(names) <= _REWRITTEN.keys():
        becomes = ", ".join(f"{name} as {_REWRITTEN[name]}" for name in names)
        raise Error(
            f"this matcher would never be called: matchers see {becomes}. docs/adding-an-operator.md has the forms"
        )
    if rare := [name for name in names if name in _MOSTLY_REWRITTEN and _MOSTLY_REWRITTEN[name] not in names]:
        notices.warn(
            f"matchers see {rare[0]} of floats as {_MOSTLY_REWRITTEN[rare[0]]}, so this one will miss it", stacklevel=2
        )

    def register(rule: Rule) -> Rule:
        registry.add_matcher(registry.Matcher(names, rule, last))
        return rule

    return register


def described(
    graph: Graph, call: relax.Call, describe: Callable[..., Workload | None], swapped: Sequence[str] = ()
) -> relax.Expr | None:
    """The anchor in the place of one call, if `describe(attrs, dtype, *shapes)` gives a workload that fits it."""
    shapes, output = [shape_of(arg) for arg in call.args], shape_of(call)
    if output is None or None in shapes:
        return None
    try:
        workload = describe(call.attrs, dtype_of(call.args[0]), *shapes)
        if workload is None or workload.output_dtype != dtype_of(call):
            return None
        return graph.emit(anchor(workload, *call.args, shape=output, swapped=swapped))
    except Error:
        return None  # Another type, or an empty tensor: TVM's own definition takes those.


def window_of(attrs: Any) -> dict[str, Any]:
    """A window's attributes, by the names of a workload's fields."""
    given = dict(stride=attrs.strides, padding=attrs.padding, dilation=attrs.dilation)
    return {name: tuple(map(int, sizes)) for name, sizes in given.items()}


def axes_of(reduction: relax.Call) -> tuple[int, ...]:
    """The axes that a call reduces, in order and counted from the front."""
    rank, axes = reduction.args[0].ty.ndim, reduction.attrs.axis
    axes = range(rank) if axes is None else axes if isinstance(axes, Iterable) else [axes]
    return tuple(sorted({int(axis) % rank for axis in axes}))


def number_of(value: relax.Expr) -> float | None:
    """The value of a constant that is one number."""
    array = array_of(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def made_by(graph: Graph, value: relax.Expr, *names: str) -> relax.Call | None:
    """The call that gave a value, if it is of one of these operators."""
    call = graph.producer(value)
    return call if op_name(call) in names else None


def with_number(graph: Graph, value: relax.Expr, name: str) -> tuple[relax.Expr, float] | None:
    """The tensor and the finite number that a commutative operator made a value of, if the tensor kept its shape."""
    call = made_by(graph, value, name)
    for tensor, other in itertools.permutations(call.args) if call is not None else ():
        if (number := number_of(other)) is not None and math.isfinite(number) and shape_of(tensor) == shape_of(value):
            return tensor, number
    return None


def uncast(graph: Graph, value: relax.Expr) -> relax.Expr:
    """A value before any casts between the two floats, for an operator that computes in float32 anyway."""
    cast = made_by(graph, value, "astype")
    between = cast is not None and {dtype_of(cast), dtype_of(cast.args[0])} <= set(FLOATS)
    return uncast(graph, cast.args[0]) if cast is not None and between else value
