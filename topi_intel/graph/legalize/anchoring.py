"""Offers each call to the registered matchers, which leave anchors in the place of what they take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import relax

from ... import registry
from ...errors import Error
from ...ir import dtype_of, op_name, shape_of
from ..precision.fragile import Widener
from ..precision.sums import widen_sums
from ..rewriter import Rewriter, Rule, rewrite
from ..simplify.canonical import canonical
from ..simplify.constants import fold_constants
from .epilogues import before_reshape, drop_neutral


def _rule(matchers: Sequence[registry.Matcher]) -> Rule:
    def match(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
        name = op_name(call)
        for matcher in matchers:
            if name in matcher.operators and (found := matcher.rule(rewriter, call)) is not None:
                return _checked(matcher, call, rewriter.emit(found))
        return None

    return match


def _checked(matcher: registry.Matcher, call: relax.Call, found: relax.Expr) -> relax.Expr:
    same = shape_of(call) is not None and shape_of(found) == shape_of(call) and dtype_of(found) == dtype_of(call)
    if not same and not tvm_ffi.structural_equal(found.ty, call.ty):
        raise Error(f"the matcher {matcher.rule.__name__} put {found.ty} in the place of {call.ty}")
    return found


def Match() -> tvm.transform.Pass:
    """Patterns first, then single operators. What they leave of float16's sums and fragile values is widened."""

    def transform(module: tvm.IRModule, _context: Any) -> tvm.IRModule:
        first, last = ([each for each in registry.matchers() if each.last == last] for last in (False, True))
        moves = drop_neutral, before_reshape
        module = relax.transform.ConvertToDataflow(min_size=1)(module)
        module = rewrite(module, lambda: Rewriter(module, (fold_constants, canonical, _rule(first))))
        module = rewrite(module, lambda: Widener(module))
        return rewrite(module, lambda: Rewriter(module, (fold_constants, canonical, *moves, _rule(last), widen_sums)))

    return tvm.transform.module_pass(transform, opt_level=0, name="topi_intel.Match")
