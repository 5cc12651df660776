"""Runs compiled models through pyopencl. Nothing here imports TVM or ONNX."""

from .devices import Device, find_device, list_devices
from .executor import Executor
from .limits import check_limits
from .model import Model, load
from .plan import Kernel, Plan

__all__ = ["Device", "Executor", "Kernel", "Model", "Plan", "check_limits", "find_device", "list_devices", "load"]
