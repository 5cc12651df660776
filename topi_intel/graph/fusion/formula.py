"""The scalar formula of an operator whose elements are independent.

It is read out of the operator's own TIR, so the fuser needs no list of operators: any activation, broadcast, pad,
slice or resize that TVM can legalise fuses.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, sym, tirx

from ...dtypes import FLOATS
from ...ir import DEQUANTIZES, binds_threads, bounds_of, collect
from ...kernels.operand import Expr, Operand, let
from ...lowering.lanes import is_call
from ...shapes.sizes import is_open
from ...shapes.symbolic import expression, extents_of, is_buffer, size_of, size_variables


def _substitute(axes: Sequence[tirx.Var], body: Expr, index: Sequence[Expr], load: Callable[[Any], Expr]) -> Expr:
    values = {var: tirx.const(0, var.ty.dtype) + _cast(at, var.ty.dtype) for var, at in zip(axes, index, strict=True)}
    # Each copy of a body binds variables of its own.
    values |= {node.var: tirx.Var(node.var.name, node.var.ty) for node in collect(body, tirx.Let)}
    return tvm_ffi.structural_map(body, [(ir.TensorLoad, load), (tirx.Var, lambda var: values.get(var, var))])


def _cast(index: Expr, dtype: Any) -> Expr:
    return tirx.const(index, dtype) if isinstance(index, int) else index.astype(str(dtype))


def _narrow(index: Expr) -> Expr:
    widened = isinstance(index, tirx.Cast) and (str(index.value.ty.dtype), str(index.ty.dtype)) == ("int32", "int64")
    return index.value if widened else index.astype("int32")


def _moves(value: Expr) -> bool:
    if isinstance(value, tirx.Cast) and {str(value.ty.dtype), str(value.value.ty.dtype)} <= set(FLOATS):
        return _moves(value.value)
    if is_call(value, "if_then_else"):
        return all(map(_moves, value.args[1:]))
    if isinstance(value, tirx.Select):
        return not collect(value.condition, ir.TensorLoad) and _moves(value.true_value) and _moves(value.false_value)
    return isinstance(value, ir.TensorLoad | tirx.IntImm | tirx.FloatImm)


def _loads_first(body: Expr) -> Expr:
    """Each load once and ahead of all branches, where lanes could part ways. Being clamped, it is safe there."""
    loads: list[tuple[ir.TensorLoad, tirx.Var]] = []
    bound = {node.var for node in collect(body, tirx.Let)}

    def name(load: ir.TensorLoad, _mutator: Any) -> Expr:
        if not bound.isdisjoint(collect(load, tirx.Var)):
            return load
        known = next((var for other, var in loads if tvm_ffi.structural_equal(other, load)), None)
        if known is None:
            loads.append((load, known := tirx.Var("loaded", load.ty)))
        return known

    body = tvm_ffi.structural_mutate(body, [(ir.TensorLoad, name)])
    for load, var in reversed(loads):
        body = tirx.Let(var, load, body)
    return body


@dataclass(frozen=True)
class Formula:
    """`output[axes] = body`, where the body reads `params`."""

    params: tuple[tirx.Var, ...]
    axes: tuple[tirx.Var, ...]
    body: Expr
    pointwise: tuple[bool, ...]
    """For each input: it has the output's shape, and is read at the output's own coordinates only."""
    keeps_channels: tuple[bool, ...]
    """For each input: both are 4-D, and the channel read follows from the output's channel alone."""
    same_channels: tuple[bool, ...]
    """For each input: the channel read is the output's channel."""
    moves: bool
    """Whether it only copies elements and constants."""
    gathers: bool = False
    """Whether an input goes into an index."""
    sizes: Mapping[tirx.Var, int] = field(default_factory=dict)
    """What the body's other variables stand for."""
    inside: Mapping[tirx.Var, Collection[int]] = field(default_factory=dict)
    """For an input, the open axes that it shares with the output. TVM could not take a clamp off those."""

    def __call__(self, operands: Sequence[Operand], index: Sequence[Expr]) -> Expr:
        """One element. Reads are clamped, since lanes past the channel count evaluate it too."""
        by_param = dict(zip(self.params, operands, strict=True))

        def load(node: ir.TensorLoad) -> Expr:
            return by_param[node.source].clamped(*map(_narrow, node.indices), inside=self.inside.get(node.source, ()))

        return _substitute((*self.axes, *self.sizes), self.body, (*index, *map(expression, self.sizes.values())), load)


def applying(function: Callable[[Expr], Expr], shape: Sequence[int], dtype: str) -> Formula:
    """The formula that maps each element of its one input."""
    source, axes = tirx.decl_buffer([1] * len(shape), dtype), tuple(tirx.Var("axis", "int32") for _ in shape)
    body = let(tirx.BufferLoad(source, axes), function)
    return Formula((source,), axes, body, (True,), (False,), (False,), moves=False)


def _stage(realize: s_tir.SBlockRealize) -> tuple[tirx.Var, tuple[tirx.Var, ...], Expr] | None:
    """A block's buffer, axes and value, if it writes each element of the buffer once."""
    block, store = realize.block, realize.block.body
    whole = isinstance(realize.predicate, tirx.IntImm) and block.init is None and not block.match_buffers
    if not whole or not isinstance(store, tirx.BufferStore):
        return None
    extents = {axis.var: axis.dom.extent for axis in block.iter_vars if axis.iter_type == tirx.IterVar.DataPar}
    axes = []
    for index, extent in zip(store.indices, store.buffer.shape, strict=True):
        if isinstance(index, tirx.IntImm) and size_of(extent) == 1:
            axes.append(tirx.Var("unit", index.ty))
        elif index in extents and size_of(extents.pop(index)) == size_of(extent):
            axes.append(index)
        else:
            return None
    covered = len(extents) + sum(not isinstance(index, tirx.IntImm) for index in store.indices) == len(block.iter_vars)
    if not covered or any(size_of(extent) != 1 for extent in extents.values()):
        return None
    spare = list(extents)
    return store.buffer, tuple(axes), _substitute(spare, store.value, [0] * len(spare), lambda load: load)


def _inlined(func: tirx.PrimFunc) -> tuple[tuple[tirx.Var, ...], Expr] | None:
    realizes = [r for r in collect(func.body, s_tir.SBlockRealize) if r.block.name_hint != "root" or r.block.writes]
    if len(realizes) != len(collect(func.body, tirx.BufferStore)) or collect(func.body, (tirx.IfThenElse, tirx.Bind)):
        return None
    stages: dict[tirx.Var, tuple[tuple[tirx.Var, ...], Expr]] = {}

    def inline(node: ir.TensorLoad) -> Expr:
        stage = stages.get(node.source)
        return node if stage is None else _substitute(*stage, list(node.indices), lambda load: load)

    for realize in realizes:
        stage = _stage(realize)
        if stage is None or stage[0] in stages:
            return None
        stages[stage[0]] = stage[1], tvm_ffi.structural_map(stage[2], [(ir.TensorLoad, inline)])
    return None if any(param in stages for param in func.params[:-1]) else stages.get(func.params[-1])


def formula_of(func: tirx.PrimFunc, given: Sequence[int] = ()) -> Formula | None:
    """The formula of an unscheduled function with its one output last; None if it has none.

    `given` are the values of its `size_variables`.
    """
    buffers = [*func.params, *(b for block in collect(func.body, s_tir.SBlock) for b in block.alloc_buffers)]
    buffers = [*filter(is_buffer, buffers)]
    if func.attrs.get("tirx.is_scheduled") or binds_threads(func):
        return None
    if not any(str(buffer.dtype).endswith("int64") for buffer in buffers):
        func = tirx.transform.ForceNarrowIndexToInt32()(tvm.IRModule({"main": func}))["main"]
    inlined = _inlined(func)
    if inlined is None:
        return None
    axes, body = inlined
    *params, output = filter(is_buffer, func.params)
    meanings = dict(zip(size_variables(func), given, strict=True))
    shapes = {param: extents_of(param, meanings) for param in (*params, output)}
    loads = collect(body, ir.TensorLoad)
    if any(load.source not in set(params) for load in loads) or any(
        is_call(call, name) for call in collect(body, ir.Call) for name in ("address_of", "tvm_access_ptr")
    ):
        return None

    shape, analyzer = shapes[output], sym.Analyzer()
    for axis, extent in zip(axes, output.shape, strict=True):
        analyzer.bind(axis, ir.Range.from_min_extent(tirx.const(0, axis.ty.dtype), extent.astype(str(axis.ty.dtype))))

    def own(param: tirx.Var, load: ir.TensorLoad, axis: int) -> bool:
        same = shapes[param][axis] == shape[axis]
        return same and (shape[axis] == 1 or analyzer.can_prove_equal(load.indices[axis], axes[axis]))

    def by_channel(load: ir.TensorLoad) -> bool:
        used = [set(collect(index, tirx.Var)) for index in load.indices]
        return used[1] <= {axes[1]} and not any(axes[1] in others for others in (used[0], *used[2:]))

    # A block's read regions cannot name a bound value, so what goes into an index is never fused in.
    indexing = {inner.source for load in loads for inner in collect(list(load.indices), ir.TensorLoad)}
    indexing |= {params[bounds.position] for bounds in bounds_of(func)}  # These are tested in memory.
    pointwise, keeps, same = [], [], []
    for param in params:
        reads = [load for load in loads if load.source.same_as(param)]
        rank = len(param.shape) if len(param.shape) == len(shape) else -1
        in_place = all(own(param, load, axis) for load in reads for axis in range(rank))
        pointwise.append(rank >= 0 and in_place and bool(reads) and param not in indexing)
        keeps.append(rank == 4 and all(map(by_channel, reads)))
        same.append(keeps[-1] and all(own(param, load, 1) for load in reads))
    ranges = dict(zip(axes, shape, strict=True))

    def inside(param: tirx.Var, axis: int) -> bool:
        along = (load.indices[axis] for load in loads if load.source.same_as(param))
        return is_open(shapes[param][axis]) and all(ranges.get(index) == shapes[param][axis] for index in along)

    shared = {param: {axis for axis in range(len(param.shape)) if inside(param, axis)} for param in params}
    moves = _moves(body)
    # A reduction may repeat what it reads through a view, and a variable can be bound only once.
    body = body if moves or DEQUANTIZES in func.attrs else _loads_first(body)
    kinds = tuple(pointwise), tuple(keeps), tuple(same)
    return Formula(tuple(params), axes, body, *kinds, moves, bool(indexing), meanings, shared)
