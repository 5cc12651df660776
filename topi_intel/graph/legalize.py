"""Turns into TIR every operator that no template takes."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import ir, relax

from .operators import RESHAPES, WORKLOADS, is_reshape, shape_of, workload_of
from .quantized import Quantized
from .quantized_rules import LEGALIZERS
from .scalar_rules import RULES

JOINS_CHANNELS = "topi_intel.joins_channels"
"""Function attribute: the result is its inputs one after another along the channels."""


def _default(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr:
    return RULES.get(call.op.name, call.op.get_attr("FLegalize"))(builder, call)


def _unless_taken(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr:
    return call if is_reshape(call) or workload_of(call) is not None else _default(builder, call)


def Legalize() -> tvm.transform.Pass:
    """`LegalizeOps`, except for reshapes and the operators that have a template, and with NaN-safe activations.

    Quantised products become integer ones first.
    """

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        module, joins = Quantized()(module), []

        def concat(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr:
            legal = _default(builder, call)
            if len(shape_of(call) or ()) == 4 and call.attrs.axis in (1, -3):
                joins.append(legal.args[0].name_hint)
            return legal

        rules = {**RULES, **LEGALIZERS, **dict.fromkeys([*WORKLOADS, *RESHAPES], _unless_taken), "relax.concat": concat}
        module = relax.transform.LegalizeOps(rules)(module)
        for name in joins:
            module[name] = module[name].with_attr(JOINS_CHANNELS, True)
        return module

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.Legalize")
