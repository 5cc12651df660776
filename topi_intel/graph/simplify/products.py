"""Dense layers of one input whose results are each split into heads, such as Q, K and V, as one layer."""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass

import numpy as np
from tvm import ir, relax

from ...ir import RESHAPES, array_of, constant, dtype_of, op_name, shape_of, variables
from ...workloads import FLOATS
from ..rewriter import Rewriter


@dataclass(frozen=True)
class _Layer:
    end: relax.Var
    weight: np.ndarray
    bias: np.ndarray


def _layer(start: relax.Binding, readers: dict[relax.Var, list[relax.Binding]]) -> _Layer | None:
    """Only moves may follow, so that no epilogue is lost."""
    call, end = start.value, start.var
    weight = array_of(call.args[1]) if op_name(call) == "matmul" and shape_of(call) else None
    if weight is None or weight.ndim != 2 or not dtype_of(call) == str(weight.dtype) in FLOATS:
        return None

    def only_reader(var: relax.Var) -> relax.Binding | None:
        return readers[var][0] if isinstance(var, relax.DataflowVar) and len(readers[var]) == 1 else None

    bias, reader = np.zeros(weight.shape[1], weight.dtype), only_reader(end)
    if reader is not None and op_name(reader.value) == "add" and shape_of(reader.var) == shape_of(end):
        given = array_of(next(arg for arg in reader.value.args if not arg.same_as(end)))
        if given is None or given.size != bias.size or given.shape[-1:] != bias.shape:
            return None
        bias, end, reader = given.reshape(-1), reader.var, only_reader(reader.var)
    after = shape_of(reader.var) if reader is not None and op_name(reader.value) in RESHAPES else None
    return _Layer(end, weight, bias) if after and after[-1] < bias.size else None


class ProductMerger(Rewriter):
    """Rebuilds a block with slices of one product in the place of several. Follows `ScaleFolder`."""

    def __init__(self, module: ir.IRModule) -> None:
        super().__init__(module)
        self._parts: dict[relax.Var, tuple[relax.Expr, list[relax.Expr], int, int]] = {}

    def run(self, block: relax.DataflowBlock) -> relax.DataflowBlock:
        readers: dict[relax.Var, list[relax.Binding]] = collections.defaultdict(list)
        for binding in block.bindings:
            for variable in variables(binding.value):
                readers[variable].append(binding)
        for data, bindings in list(readers.items()):
            layers = [layer for binding in bindings if (layer := _layer(binding, readers))]
            if len(layers) < 2:
                continue
            weight, bias = (
                np.concatenate(each, -1) for each in zip(*((x.weight, x.bias) for x in layers), strict=True)
            )
            constants = [constant(weight), *[constant(bias)] * bool(bias.any())]
            edges = itertools.pairwise([0, *itertools.accumulate(layer.bias.size for layer in layers)])
            self._parts |= {layer.end: (data, constants, *edge) for layer, edge in zip(layers, edges, strict=True)}
        return super().run(block) if self._parts else block

    def rebuild(self, binding: relax.VarBinding) -> relax.Expr:
        if binding.var not in self._parts:
            return super().rebuild(binding)
        data, constants, start, stop = self._parts[binding.var]
        whole = self.substitute(data)
        for operator, operand in zip((relax.op.matmul, relax.op.add), constants, strict=False):
            whole = self.shared(operator(whole, operand))
        return self.emit(relax.op.strided_slice(whole, [whole.ty.ndim - 1], [start], [stop]))
