"""The first pass: an inference graph made as small and as plain as it can be, in time linear in its size."""

from collections.abc import Callable

from tvm import ir, relax

from .canonical import canonical
from .canonical_layout import elementwise_before_view, window_as_nchw
from .fold_constants import fold_constants
from .fold_rewriter import Rewriter
from .fold_scales import ScaleFolder
from .half_range import widen_sums

__all__ = ["Simplify"]

_RULES = (fold_constants, canonical, window_as_nchw, elementwise_before_view, widen_sums)


def Simplify() -> ir.transform.Pass:
    """Fold constants, BatchNorm and per-channel scales, drop dead code, and write windows as 2-D NCHW operators."""

    def simplify(module: ir.IRModule, context: ir.transform.PassContext) -> ir.IRModule:
        module = relax.transform.ConvertToDataflow(min_size=1)(module)
        module = _rewrite(module, lambda: Rewriter(module, _RULES))
        # Scales fold only along values with one reader, so dead readers must be gone first.
        module = _rewrite(module, lambda: ScaleFolder(module))
        return relax.transform.DeadCodeElimination()(module)

    return ir.transform.module_pass(simplify, opt_level=0, name="topi_intel.Simplify")


def _rewrite(module: ir.IRModule, rewriter: Callable[[], Rewriter]) -> ir.IRModule:
    result = module.clone()
    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            blocks = [
                rewriter().run(block) if isinstance(block, relax.DataflowBlock) else block
                for block in function.body.blocks
            ]
            body = relax.BlockBuilder(module).normalize(relax.SeqExpr(blocks, function.body.body))
            rebuilt = relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
            result[name] = relax.analysis.remove_all_unused(rebuilt)
    return result
