"""The built-in operators, a file for each family, and what it takes to add another. See docs/adding-an-operator.md."""

from ..compute.layout import OUTPUT, packed_output
from ..compute.operand import Operand
from ..templates import Config, Template
from ..templates.base import Effort
from . import (  # noqa: F401
    attention,
    attention_forms,
    convolution,
    elementwise,
    engine_attention,
    engines,
    folds,
    matrices,
    narrow,
    norm_forms,
    norms,
    ragged,
    reductions,
)
from .anchors import anchor
from .matching import matcher, template

__all__ = ["OUTPUT", "Config", "Effort", "Operand", "Template", "anchor", "matcher", "packed_output", "template"]
