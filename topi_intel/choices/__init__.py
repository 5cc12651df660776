"""Which config: the hand-written tables, the tuning logs, and the look-up."""

from .lookup import Chooser

__all__ = ["Chooser"]
