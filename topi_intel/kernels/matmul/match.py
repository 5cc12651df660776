"""Finds dense layers and batched matrix products."""

from __future__ import annotations

import math
from typing import Any

from tvm import relax

from ...ir import MOVES, RESHAPES, array_of, op_name
from ...workloads import Dense, Matmul, Workload
from ..matching import Graph, described, matcher
from ..operand import Shape


@matcher("matmul", last=True)
def _matmul(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """One matrix of weights is packed if it is a constant, or has to be moved anyway."""
    packs = array_of(call.args[1]) is not None or op_name(graph.producer(call.args[1])) in MOVES - RESHAPES - {"concat"}

    def describe(_attrs: Any, dtype: str, data: Shape, weight: Shape) -> Workload:
        data, weight = data if len(data) > 1 else (1, *data), weight if len(weight) > 1 else (*weight, 1)
        if packs and len(weight) == 2:
            return Dense((math.prod(data[:-1]), data[-1]), weight[::-1], dtype)
        return Matmul(data, weight, dtype)

    return described(graph, call, describe, swapped=["weight"] * (packs and call.args[1].ty.ndim <= 2))
