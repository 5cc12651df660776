"""Turns each operator into an anchor if a template takes it, and into TIR if none does."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import ir, relax

from ...ir import JOINS_CHANNELS, RESHAPES, is_reshape, shape_of
from ...operators.anchors import NAME
from ..precision.quantized import Quantized
from ..precision.quantized_rules import LEGALIZERS
from .anchoring import Match
from .library import DispatchLibrary
from .scalar_rules import RULES


def _default(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr:
    return RULES.get(call.op.name, call.op.get_attr("FLegalize"))(builder, call)


def _unless_static(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr:
    return call if is_reshape(call) else _default(builder, call)


def Legalize() -> tvm.transform.Pass:
    """Integer products, anchors, TVM's library under the current target, then `LegalizeOps` with NaN-safe activations.

    Reshapes stay as they are.
    """

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        module, joins = DispatchLibrary()(Match()(Quantized()(module))), []

        def concat(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr:
            legal = _default(builder, call)
            if len(shape_of(call) or ()) == 4 and call.attrs.axis in (1, -3):
                joins.append(legal.args[0].name_hint)
            return legal

        rules = {
            **RULES,
            **LEGALIZERS,
            **dict.fromkeys((f"relax.{name}" for name in RESHAPES), _unless_static),
            "relax.concat": concat,
        }
        module = relax.transform.LegalizeOps({**rules, NAME: lambda _, call: call})(module)
        for name in joins:
            module[name] = module[name].with_attr(JOINS_CHANNELS, True)
        return module

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.Legalize")
