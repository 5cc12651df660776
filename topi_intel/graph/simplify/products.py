"""Dense layers of one input whose results are each split into heads, such as Q, K and V, as one layer."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import ir, relax

from ...ir import RESHAPES, array_of, constant, dtype_of, op_name, shape_of, static_shape, variables
from ...kernels.anchor import anchor, anchored
from ...workloads import FLOATS, NarrowDense, Workload
from ..rewriter import Rewriter

KeepsApart = Callable[[Workload, Sequence[Workload]], bool]
"""Given a merged low-bit layer and those that it is made of, whether to leave them as they are."""


@dataclass(frozen=True)
class _Layer:
    end: relax.Var
    low_bit: NarrowDense | None
    """The workload for one output. Only layers that agree in it can be merged."""
    weights: Sequence[np.ndarray]
    """A matrix (inputs, outputs), or the constants of a low-bit layer, which have a row for each output."""
    bias: np.ndarray


def _weights(call: relax.Expr, data: relax.Var) -> tuple[NarrowDense | None, list[np.ndarray]] | None:
    """Those of a dense layer of `data`, if they are constants."""
    if op_name(call) == "matmul" and shape_of(call):
        weight = array_of(call.args[1])
        fits = weight is not None and weight.ndim == 2 and dtype_of(call) == str(weight.dtype) in FLOATS
        return (None, [weight]) if fits and weight is not None else None
    found = anchored(call)
    if found is None or not isinstance(layer := found.workload, NarrowDense) or not found.args[0].same_as(data):
        return None
    arrays = [array for each in found.args[1:] if (array := array_of(each)) is not None]
    if found.swapped or [each.shape for each in arrays] != [slot.shape for slot in layer.slots[1:]]:
        return None
    same_rows = shape_of(call) == (*static_shape(data)[:-1], layer.weight[0])
    return (dataclasses.replace(layer, weight=(1, layer.weight[1])), arrays) if same_rows else None


def _layer(start: relax.Binding, data: relax.Var, readers: dict[relax.Var, list[relax.Binding]]) -> _Layer | None:
    """Only moves may follow, so that no epilogue is lost."""
    if (found := _weights(start.value, data)) is None:
        return None
    end = start.var

    def only_reader(var: relax.Var) -> relax.Binding | None:
        return readers[var][0] if isinstance(var, relax.DataflowVar) and len(readers[var]) == 1 else None

    bias, reader = np.zeros(static_shape(end)[-1], dtype_of(end)), only_reader(end)
    if reader is not None and op_name(reader.value) == "add" and shape_of(reader.var) == shape_of(end):
        given = array_of(next(arg for arg in reader.value.args if not arg.same_as(end)))
        if given is None or given.size != bias.size or given.shape[-1:] != bias.shape:
            return None
        bias, end, reader = given.reshape(-1), reader.var, only_reader(reader.var)
    after = shape_of(reader.var) if reader is not None and op_name(reader.value) in RESHAPES else None
    return _Layer(end, *found, bias) if after and after[-1] < bias.size else None


class _Merged:
    """Layers of one input, side by side."""

    def __init__(self, data: relax.Var, layers: Sequence[_Layer]) -> None:
        self.data, self._low_bit = data, layers[0].low_bit
        parts = zip(*(layer.weights for layer in layers), strict=True)
        self._weights = [constant(np.concatenate(each, 0 if self._low_bit else 1)) for each in parts]
        bias = np.concatenate([layer.bias for layer in layers])
        self._outputs, self.bias = bias.size, constant(bias) if bias.any() else None

    def product(self, data: relax.Expr) -> relax.Expr:
        if self._low_bit is None:
            return relax.op.matmul(data, *self._weights)
        layer = dataclasses.replace(self._low_bit, weight=(self._outputs, self._low_bit.weight[1]))
        return anchor(layer, data, *self._weights, shape=(*static_shape(data)[:-1], self._outputs))


class ProductMerger(Rewriter):
    """Rebuilds a block with slices of one product in the place of several. Follows `ScaleFolder`."""

    def __init__(self, module: ir.IRModule, keeps_apart: KeepsApart | None = None) -> None:
        super().__init__(module)
        self._keeps_apart = keeps_apart
        self._parts: dict[relax.Var, tuple[_Merged, int, int]] = {}
        self._wholes: dict[_Merged, relax.Expr] = {}

    def _stay_apart(self, layers: Sequence[_Layer]) -> bool:
        if (one := layers[0].low_bit) is None or self._keeps_apart is None:
            return False
        counts = [layer.bias.size for layer in layers]
        merged, *own = (dataclasses.replace(one, weight=(count, one.weight[1])) for count in (sum(counts), *counts))
        return self._keeps_apart(merged, own)

    def run(self, block: relax.DataflowBlock) -> relax.DataflowBlock:
        readers: dict[relax.Var, list[relax.Binding]] = collections.defaultdict(list)
        for binding in block.bindings:
            for variable in variables(binding.value):
                readers[variable].append(binding)
        for data, bindings in list(readers.items()):
            kinds: dict[NarrowDense | None, list[_Layer]] = collections.defaultdict(list)
            for layer in filter(None, (_layer(binding, data, readers) for binding in bindings)):
                kinds[layer.low_bit].append(layer)
            for layers in (each for each in kinds.values() if len(each) > 1 and not self._stay_apart(each)):
                merged = _Merged(data, layers)
                edges = itertools.pairwise([0, *itertools.accumulate(layer.bias.size for layer in layers)])
                self._parts |= {layer.end: (merged, *edge) for layer, edge in zip(layers, edges, strict=True)}
        return super().run(block) if self._parts else block

    def rebuild(self, binding: relax.VarBinding) -> relax.Expr:
        if binding.var not in self._parts:
            return super().rebuild(binding)
        merged, start, stop = self._parts[binding.var]
        if merged not in self._wholes:
            product = self.emit(merged.product(self.substitute(merged.data)))
            self._wholes[merged] = product if merged.bias is None else self.emit(relax.op.add(product, merged.bias))
        whole = self._wholes[merged]
        return self.emit(relax.op.strided_slice(whole, [whole.ty.ndim - 1], [start], [stop]))
