"""What it takes to add an operator or a template. See docs/adding-an-operator.md."""

from ..kernels import builtin  # noqa: F401
from ..kernels.anchor import anchor
from ..kernels.base import Config, Effort, Template
from ..kernels.matching import matcher, template
from ..kernels.operand import Operand
from ..kernels.output import OUTPUT, packed_output

__all__ = ["OUTPUT", "Config", "Effort", "Operand", "Template", "anchor", "matcher", "packed_output", "template"]
