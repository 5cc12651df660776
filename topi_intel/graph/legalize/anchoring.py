"""Offers each call to the registered matchers, which leave anchors in the place of what they take."""

from __future__ import annotations

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from ... import registry
from ...errors import Error
from ...ir import Shape, dtype_of, op_name, shape_of
from ...kernels.anchor import anchor, anchored
from ...kernels.lookup import candidates
from ...shapes.symbolic import relax_shape
from ..precision.fragile import Widener
from ..precision.sums import widen_sums
from ..rewriter import Rewriter, Rule, rewrite
from ..simplify.canonical import canonical
from ..simplify.constants import fold_constants
from .epilogues import before_reshape, drop_neutral


def matching(last: bool) -> Rule:
    """A rule that offers a call to the matchers of patterns, or to those that are `last`."""
    matchers = [each for each in registry.matchers() if each.last == last]

    def match(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
        name = op_name(call)
        for matcher in matchers:
            if name in matcher.operators and (found := matcher.rule(rewriter, call)) is not None:
                return _checked(matcher, call, _reshaped(rewriter, found, shape_of(call)))
        return None

    return match


def _reshaped(rewriter: Rewriter, found: relax.Expr, shape: Shape | None) -> relax.Expr:
    """An anchor's result takes the shape of the call that it replaces, if it has as many elements."""
    found = rewriter.emit(found)
    own, given = anchored(rewriter.producer(found)), shape_of(found)
    if own is None or shape is None or given is None or math.prod(given) != math.prod(shape):
        return found
    packs = any(template.packed for template in candidates(own.workload))  # NCHW16c has the workload's own shape.
    if given == shape and (given == own.workload.output or not packs):
        return found
    result = rewriter.emit(anchor(own.workload, *own.args, shape=None if packs else shape, swapped=own.swapped))
    return result if shape_of(result) == shape else rewriter.emit(relax.op.reshape(result, relax_shape(shape)))


def _checked(matcher: registry.Matcher, call: relax.Call, found: relax.Expr) -> relax.Expr:
    same = shape_of(call) is not None and shape_of(found) == shape_of(call) and dtype_of(found) == dtype_of(call)
    if not same and not tvm_ffi.structural_equal(found.ty, call.ty):
        raise Error(f"the matcher {matcher.rule.__name__} put {found.ty} in the place of {call.ty}")
    return found


def Match() -> tvm.transform.Pass:
    """Patterns first, then single operators. What they leave of float16's sums and fragile values is widened."""

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        first, last = matching(last=False), matching(last=True)
        moves = drop_neutral, before_reshape
        module = relax.transform.ConvertToDataflow(min_size=1)(module)
        module = rewrite(module, lambda: Rewriter(module, (fold_constants, canonical, first)))
        module = rewrite(module, lambda: Widener(module))
        return rewrite(module, lambda: Rewriter(module, (fold_constants, canonical, *moves, last, widen_sums)))

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.Match")
