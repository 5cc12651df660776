"""The first pass: an inference graph made as small and as plain as it can be, in time linear in its size."""

from tvm import ir, relax

from ..rewriter import Rewriter, rewrite
from .canonical import canonical
from .constants import fold_constants
from .cuts import parts_of_one, slice_of_parts
from .layouts import channels_last_as_view, elementwise_before_view, window_as_nchw
from .products import KeepsApart, ProductMerger
from .scales import ScaleFolder
from .sharing import Sharer
from .subpixel import phases_as_channels
from .volumes import volumes_as_images

__all__ = ["Simplify"]

_RULES = (fold_constants, canonical, window_as_nchw, channels_last_as_view, elementwise_before_view)


def Simplify(share: bool = True, *, keeps_apart: KeepsApart | None = None) -> ir.transform.Pass:
    """Fold constants, BatchNorm and per-channel scales, drop dead code, and write windows as 2-D NCHW operators.

    With `share`, identical subexpressions are computed once.
    """

    def simplify(module: ir.IRModule, context: ir.transform.PassContext) -> ir.IRModule:
        module = relax.transform.ConvertToDataflow(min_size=1)(module)
        module = rewrite(module, lambda: Rewriter(module, _RULES))
        module = rewrite(module, lambda: Sharer(module)) if share else module
        module = volumes_as_images(module)
        # Scales fold only along values with one reader, so dead readers must be gone first.
        module = rewrite(module, lambda: ScaleFolder(module))
        module = rewrite(module, lambda: ProductMerger(module, keeps_apart))
        module = rewrite(module, lambda: Rewriter(module, [phases_as_channels, slice_of_parts, parts_of_one]))
        return relax.transform.DeadCodeElimination()(module)

    return ir.transform.module_pass(simplify, opt_level=0, name="topi_intel.Simplify")
