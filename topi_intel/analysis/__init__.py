"""Where a model's time goes, and how near that is to what the device can do."""

from .profile import KernelTime, Profile, plot_roofline, profile_model
from .roofline import Roofline, measure_roofline

__all__ = ["KernelTime", "Profile", "Roofline", "measure_roofline", "plot_roofline", "profile_model"]
