"""Estimates of a GPU's time, from the compiler's assembly alone. Nothing is run.

`instructions` parses the assembly, `registers` follows one lane's values through it, `thread` counts one hardware
thread's clocks and messages, and `bounds` scales those to a launch.
"""

from .bounds import Estimate, LaunchEstimate, estimate, estimate_on, why_no_estimate

__all__ = ["Estimate", "LaunchEstimate", "estimate", "estimate_on", "why_no_estimate"]
