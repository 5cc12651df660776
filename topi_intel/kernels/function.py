"""From a workload and a config to a PrimFunc, and from there to its schedule."""

from __future__ import annotations

import functools
import inspect
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, te, tirx

from ..lowering.epilogues import FROM_TE
from ..shapes.symbolic import expression, extents_of, with_size_params
from ..target import Family
from ..workloads import Workload
from .base import Config
from .bounded_loops import with_bounded_loops
from .lookup import config_from_json, template_of
from .operand import Shape, packed_shape, reshaped, unravel
from .output import OUTPUT

ANNOTATION = "topi_intel.choice"

# TVM wraps each primitive in a Python check of its arguments' types, which takes longer than most primitives do.
# The C++ side refuses a wrong type too.
_PRIMITIVES = {
    name: method.__wrapped__
    for name, method in vars(s_tir.Schedule).items()
    if inspect.isfunction(method) and hasattr(method, "__wrapped__")
}
_Schedule = type("Schedule", (s_tir.Schedule,), _PRIMITIVES)


@dataclass(frozen=True)
class Choice:
    """The config that a workload runs with, and where it came from."""

    workload: Workload
    config: Config
    origin: str = "hand-written"
    copies: bool = False
    """Whether the kernel only moves data."""

    @property
    def output_shape(self) -> Shape:
        """The result's shape in memory."""
        shape = self.workload.output
        return packed_shape(shape) if template_of(self.config).writes_packed(self.workload) else shape

    def dumps(self) -> str:
        return json.dumps([self.workload.to_json(), self.config.to_json(), self.origin, self.copies])

    @staticmethod
    def of(func: tirx.PrimFunc) -> Choice | None:
        """The choice that a function was defined with. It is in a block's annotations, which `FuseTIR` keeps."""
        found: list[str] = []

        def note(block: s_tir.SBlock) -> None:
            if ANNOTATION in block.annotations:
                found.append(str(block.annotations[ANNOTATION]))

        skip = tirx.BufferStore, lambda _: tvm_ffi.WalkResult.SKIP
        tvm_ffi.structural_walk(func.body, [(s_tir.SBlock, note), skip], order="pre")
        if not found:
            return None
        workload, config, *rest = json.loads(found[0])
        return Choice(Workload.from_json(workload), config_from_json(config), *rest)


def _split_axes(index: Sequence[Any], merged: Shape, shape: Shape) -> list[Any]:
    """Coordinates in `shape`, where each axis of `merged` covers a run of its axes."""
    coordinates, rest = [], list(shape)
    for number, (at, extent) in enumerate(zip(index, merged, strict=True)):
        count = next(n for n in range(len(rest) + 1) if math.prod(rest[:n]) == extent)
        count = len(rest) if number == len(merged) - 1 else count
        coordinates += unravel(at, rest[:count])
        del rest[:count]
    return coordinates


def _with_result(
    func: tirx.PrimFunc, old: tirx.Var, new: tirx.Var, store: Callable[..., tirx.Stmt], coordinates: Callable[..., Any]
) -> tirx.PrimFunc:
    """The function with another buffer in the place of a result."""

    def region(node: ir.TensorRegion) -> ir.TensorRegion:
        if not node.source.same_as(old):
            return node
        return tirx.BufferRegion(
            new, [ir.Range.from_min_extent(at, 1) for at in coordinates([r.min for r in node.region])]
        )

    body = tvm_ffi.structural_map(func.body, [(tirx.BufferStore, store), (ir.TensorRegion, region)])
    return tirx.PrimFunc(
        [new if param.same_as(old) else param for param in func.params], body, func.ret_type, func.attrs
    )


def _drops(at: Any, extent: int) -> bool:
    """Whether a coordinate is `Select(condition, coordinate, extent)`, by which a template drops an element."""
    past = at.false_value if isinstance(at, tirx.Select) else None
    return past is not None and bool(tvm_ffi.structural_equal(past, tirx.convert(expression(extent))))


def _kept(at: Any, extent: int) -> Any:
    return at.true_value if _drops(at, extent) else at


def _inside(at: Any, extent: int) -> list[Any]:
    return [*([at.condition] if _drops(at, extent) else []), _kept(at, extent) < expression(extent)]


def _stored_as(func: tirx.PrimFunc, choice: Choice, position: int, shape: Shape) -> tirx.PrimFunc:
    """The function with its result in the true shape, while its loops keep the shape that suits their tiles.

    TVM infers wrong or wide regions through `//` and `%`, so a definition iterates as it will be tiled, and only its
    store is translated.
    """
    old, template = func.params[position], template_of(choice.config)
    loops = extents_of(old)
    own = functools.partial(template.stored_at, choice.workload, choice.config)
    if loops == shape and own([tirx.const(0, "int32")] * len(loops)) is None:
        return func
    new = tirx.decl_buffer([*map(expression, shape)], old.dtype, old.name)
    extents = template.stored_shape(choice.workload, choice.config) or choice.output_shape

    def coordinates(index: Sequence[Any]) -> Sequence[Any]:
        return (
            _split_axes(index, loops, shape)
            if (at := own(index)) is None
            else reshaped([*map(_kept, at, extents)], extents, shape)
        )

    def store(node: tirx.BufferStore) -> tirx.Stmt:
        if not node.buffer.same_as(old):
            return node
        stored = tirx.BufferStore(new, node.value, coordinates(list(node.indices)))
        if math.prod(loops) == math.prod(shape):
            return stored
        index = own(list(node.indices))
        pairs = zip(stored.indices, shape, strict=True) if index is None else zip(index, extents, strict=True)
        tests = [test for at, extent in pairs for test in _inside(at, extent)]
        return tirx.IfThenElse(tirx.all(*tests), stored, None)

    return _with_result(func, old, new, store, coordinates)


def relaid(func: tirx.PrimFunc, position: int, shape: Shape, index: Callable[..., Sequence[Any]]) -> tirx.PrimFunc:
    """The function with a result of another shape, in which `index` says where each element goes."""
    old = func.params[position]
    new = tirx.decl_buffer(shape, old.dtype, old.name)

    def store(node: tirx.BufferStore) -> tirx.Stmt:
        return tirx.BufferStore(new, node.value, index(*node.indices)) if node.buffer.same_as(old) else node

    return _with_result(func, old, new, store, lambda at: index(*at))


def make_function(
    choice: Choice, inputs: Sequence[te.Tensor], results: Sequence[te.Tensor], shape: Shape
) -> tirx.PrimFunc:
    """The unscheduled function of a template's definition. It carries its choice. Its first result has `shape`."""
    func = _stored_as(te.create_prim_func([*inputs, *results]), choice, len(inputs), shape)
    sch = _Schedule(with_size_params(func, len(inputs)), enable_check=False)
    sch.annotate(sch.get_sblock(OUTPUT), ANNOTATION, choice.dumps())
    return sch.mod["main"].without_attr("global_symbol")


def apply_schedule(func: tirx.PrimFunc, choice: Choice, family: Family) -> tirx.PrimFunc:
    """The function as its choice schedules it."""
    sch = _Schedule(func)
    template_of(choice.config).schedule(sch, choice.workload, choice.config, family)
    scheduled = with_bounded_loops(sch.mod["main"]).with_attr(
        {"tirx.is_scheduled": True, "op_pattern": 8, FROM_TE: True}
    )
    return scheduled if "global_symbol" in func.attrs else scheduled.without_attr("global_symbol")
