"""The decorators that register a template or a matcher, and what matchers have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from tvm import ir, relax, tirx

from .. import registry
from ..errors import Error
from ..ir import dtype_of, shape_of
from ..templates.base import Config, Template
from ..workloads import Workload
from .anchors import anchor


class Graph(Protocol):
    """What a matcher can ask and do."""

    def producer(self, value: relax.Expr) -> relax.Expr | None:
        """The call that gave a variable its value."""

    def function(self, call: relax.Call) -> tirx.PrimFunc | None:
        """The function that a `call_tir` calls."""

    def emit(self, value: relax.Expr) -> relax.Expr:
        """Add a call to the graph. Returns what stands for its result."""


Rule = Callable[[Graph, relax.Call], relax.Expr | None]
T = TypeVar("T", bound=type[Template[Any, Any]])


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
