"""Which config: the hand-written tables, the tuning logs, and the look-up."""

from .lookup import Chooser
from .tuned import Tuned, use_log

__all__ = ["Chooser", "Tuned", "use_log"]
