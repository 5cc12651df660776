"""The pass that finds the int8 products of a quantised graph, and keeps the tensors between them as bytes."""

from __future__ import annotations

import collections
import logging
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

from ..workloads import BYTES, GlobalPool, Pool2d
from . import quantized_rules as rules
from .canonical import canonical
from .fold_constants import fold_constants
from .fold_rewriter import Rewriter, op_name, static_shape
from .half_range import SUMS
from .operators import dtype_of, workload_of
from .quantized_products import Declined, integer_product, is_quantized
from .simplify import Simplify

logger = logging.getLogger("topi_intel")

_INTEGERS = (*BYTES, "int16", "uint16")


class _Spreader(Rewriter):
    """Gives each reader a `dequantize` of its own, which can then go into the reader's kernel."""

    def substitute(self, value: relax.Expr) -> relax.Expr:
        value = super().substitute(value)
        source = self.producer(value)
        return self.emit(source) if op_name(source) == "dequantize" else value


def _holds_integers(module: tvm.IRModule) -> bool:
    functions = (func for func in module.functions.values() if isinstance(func, relax.Function))
    calls = (binding.value for func in functions for block in func.body.blocks for binding in block.bindings)
    return any(
        op_name(call) == "dequantize"
        or any(str(getattr(each.ty, "dtype", "")) in _INTEGERS for each in (call, *call.args))
        for call in calls
        if op_name(call)
    )


def _rewrite(builder: relax.BlockBuilder, rewriter: Callable[[], Rewriter]) -> None:
    for symbol, func in builder.get().functions_items():
        if isinstance(func, relax.Function):
            blocks = [rewriter().run(b) if isinstance(b, relax.DataflowBlock) else b for b in func.body.blocks]
            body = builder.normalize(relax.SeqExpr(blocks, func.body.body))
            rebuilt = relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)
            builder.update_func(symbol, relax.analysis.remove_all_unused(rebuilt))


def Quantized() -> tvm.transform.Pass:
    """Replace quantised products by integer ones, and report those that no template takes. Follows `Simplify`."""

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        if not _holds_integers(module):
            return module
        builder = relax.BlockBuilder(module)
        declined: collections.Counter[str] = collections.Counter()

        def product(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
            name = op_name(call)
            if name not in SUMS or not any(is_quantized(rewriter, arg) for arg in call.args):
                return None
            kind, reason = dtype_of(call), "there is no int8 template for it"
            if name in ("nn.conv2d", "matmul"):
                try:
                    return integer_product(rewriter, builder, call)
                except Declined as error:
                    reason = str(error)
            elif "float" not in kind or isinstance(workload_of(call), Pool2d | GlobalPool):
                return None
            declined[f"{name.removeprefix('nn.')} giving {static_shape(call)}, in {kind}: {reason}"] += 1
            return None

        moves = rules.move_integers, rules.fold_quantize, rules.quantize_early, rules.pool_bytes
        _rewrite(builder, lambda: Rewriter(module, (fold_constants, canonical, *moves, product)))
        _rewrite(builder, lambda: _Spreader(module, (fold_constants, rules.fold_dequantize)))
        if declined:
            lines = "".join(f"\n  {what}" + f" ({count} times)" * (count > 1) for what, count in declined.items())
            logger.warning("These quantised operators do not run in int8:%s", lines)
        return Simplify()(builder.get())

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.Quantized")
