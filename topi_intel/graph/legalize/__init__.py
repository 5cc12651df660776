"""Turns each operator into an anchor if a template takes it, and into TIR if none does."""

from __future__ import annotations

import collections
from typing import Any

import tvm
from tvm import ir, relax

from ...ir import CUTS_CHANNELS, JOINS_CHANNELS, RESHAPES, cut_of, is_reshape, op_name, shape_of, static_shape
from ...kernels.anchor import NAME
from ...kernels.operand import BLOCK
from ..precision.quantized import Quantized
from ..precision.quantized_rules import LEGALIZERS
from ..precision.roles import ROLE, TAGGED, Role, role_of
from .anchoring import Match, matching
from .library import DispatchLibrary
from .scalar_rules import RULES


def _default(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr:
    return RULES.get(call.op.name, call.op.get_attr("FLegalize"))(builder, call)


def _unless_static(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr:
    return call if is_reshape(call) else _default(builder, call)


def _of_whole_blocks(call: ir.Call) -> dict[str, Any]:
    """Marks for a concatenation or a slice that, on packed data, would only copy blocks of channels."""
    if len(shape_of(call) or ()) != 4:
        return {}
    if op_name(call) == "concat" and call.attrs.axis in (1, -3):
        parts = call.args[0].ty.fields[:-1]
        return {JOINS_CHANNELS: True} if all(static_shape(part)[1] % BLOCK == 0 for part in parts) else {}
    cut = cut_of(call)
    if cut is None or cut.axis != 1 or cut.start % BLOCK:
        return {}
    whole = cut.stop % BLOCK == 0 or cut.stop == static_shape(cut.data)[1]
    return {CUTS_CHANNELS: [cut.start, cut.stop]} if whole else {}


def Legalize() -> tvm.transform.Pass:
    """Integer products, anchors, TVM's library under the current target, then `LegalizeOps` with NaN-safe activations.

    Reshapes stay as they are.
    """

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        module = DispatchLibrary()(Match()(Quantized(matching(last=False))(module)))
        marks: dict[str, dict[str, Any]] = collections.defaultdict(dict)

        def marked(builder: relax.BlockBuilder, call: ir.Call) -> relax.Expr:
            """Notes on the function what later passes must know of its operator."""
            legal = LEGALIZERS.get(call.op.name, _default)(builder, call)
            if op_name(legal) == "call_tir":
                if (role := role_of(call)) is not Role.KEEPS:
                    marks[legal.args[0].name_hint][ROLE] = role.value
                marks[legal.args[0].name_hint] |= _of_whole_blocks(call)
            return legal

        rules = {
            **RULES,
            **LEGALIZERS,
            **dict.fromkeys((f"relax.{name}" for name in RESHAPES), _unless_static),
            **dict.fromkeys((f"relax.{name}" for name in (*TAGGED, "strided_slice")), marked),
        }
        module = relax.transform.LegalizeOps({**rules, NAME: lambda _, call: call})(module)
        for name, attrs in marks.items():
            module[name] = module[name].with_attr(attrs)
        return module

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.Legalize")
