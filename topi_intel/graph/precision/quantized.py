"""The pass that finds the int8 products of a quantised graph, and keeps the tensors between them as bytes."""

from __future__ import annotations

import collections
import logging
from typing import Any

import tvm
from tvm import relax

from ... import notices
from ...ir import array_of, dtype_of, op_name, shape_of
from ...workloads import BYTES
from ..rewriter import Rewriter, Rule, rewrite
from ..simplify import Simplify
from ..simplify.canonical import canonical
from ..simplify.constants import fold_constants
from . import quantized_rules as rules
from .quantized_products import Declined, integer_product, is_quantized
from .sums import SUMS

_INTEGERS = (*BYTES, "int16", "uint16")
_ON_SCALES = ("astype", "reshape", "strided_slice")
_READ_BYTES = ("nn.avg_pool2d", "mean", "sum")
"""Their templates dequantise as they read, which loses nothing."""


class _Spreader(Rewriter):
    """Gives each reader its own `dequantize`, and its own arithmetic on a run-time scale, to go into its kernel."""

    def substitute(self, value: relax.Expr) -> relax.Expr:
        return self._again(super().substitute(value))

    def _again(self, value: relax.Expr) -> relax.Expr:
        source = self.producer(value)
        if source is not None and op_name(source) in _ON_SCALES and shape_of(value) in ((), (1,)):
            return self.emit(self.with_arguments(source, [self._again(source.args[0]), *source.args[1:]]))
        return self.emit(source) if op_name(source) == "dequantize" else value


def _is_constant(rewriter: Rewriter, value: relax.Expr) -> bool:
    source = rewriter.producer(value)
    return source is not None and all(array_of(arg) is not None for arg in source.args)


def _holds_integers(module: tvm.IRModule) -> bool:
    functions = (func for func in module.functions.values() if isinstance(func, relax.Function))
    calls = (binding.value for func in functions for block in func.body.blocks for binding in block.bindings)
    return any(
        op_name(call) == "dequantize"
        or any(str(getattr(each.ty, "dtype", "")) in _INTEGERS for each in (call, *call.args))
        for call in calls
        if op_name(call)
    )


def Quantized(patterns: Rule) -> tvm.transform.Pass:
    """Replace quantised products by integer ones, and report those that no template takes. Follows `Simplify`."""

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        if not _holds_integers(module):
            return module
        declined: collections.Counter[str] = collections.Counter()

        def product(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
            name = op_name(call)
            if name not in SUMS or not any(is_quantized(rewriter, arg) for arg in call.args):
                return None
            kind, reason = dtype_of(call), "there is no int8 template for it"
            if name in ("nn.conv2d", "matmul"):
                try:
                    # Only the weights are quantised, which a matcher may want to keep so.
                    if not is_quantized(rewriter, call.args[0]) and _is_constant(rewriter, call.args[1]):
                        if (matched := patterns(rewriter, call)) is not None:
                            return matched
                    return integer_product(rewriter, call)
                except Declined as error:
                    reason = str(error)
            elif "float" not in kind or name in _READ_BYTES:
                return None
            declined[f"{name.removeprefix('nn.')} giving {shape_of(call)}, in {kind}: {reason}"] += 1
            return None

        moves = rules.move_integers, rules.fold_quantize, rules.quantize_early, rules.pool_bytes
        module = rewrite(module, lambda: Rewriter(module, (fold_constants, canonical, *moves, product)))
        module = rewrite(module, lambda: _Spreader(module, (fold_constants, rules.fold_dequantize)))
        if declined:
            lines = "".join(f"\n  {what}" + f" ({count} times)" * (count > 1) for what, count in declined.items())
            notices.log(logging.WARNING, "These quantised operators do not run in int8:%s", lines)
        return Simplify(share=False)(module)

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.Quantized")
