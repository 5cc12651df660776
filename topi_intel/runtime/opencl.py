"""Getting at OpenCL: the `cpu` extra's runtime, and the calls that pyopencl does not wrap."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import os
import sys
import threading
from typing import Any

import platformdirs
import pyopencl as cl

_RUNTIME_FILES = ("libintelocl.so", "intelocl64.dll")
_CONTEXTS: dict[cl.Device, cl.Context] = {}
_CONTEXTS_LOCK = threading.Lock()


def _installed(package: str, *patterns: str) -> str | None:
    """A file that a package has installed."""
    try:
        files = importlib.metadata.files(package) or []
    except importlib.metadata.PackageNotFoundError:
        return None
    paths = (os.path.abspath(file.locate()) for file in files if any(map(file.match, patterns)))
    return next((path for path in paths if os.path.exists(path)), None)


@functools.cache
def cpu_runtime() -> str | None:
    """The library of Intel's CPU runtime, if the `cpu` extra is installed."""
    return _installed("intel-opencl-rt", *_RUNTIME_FILES)


def raw_devices() -> list[cl.Device]:
    """Every available device of every platform."""
    # The wheel's own .icd file holds a wrong path. This variable adds to the system's drivers, where
    # OCL_ICD_VENDORS would hide them. The loader reads it once, at the first call.
    library = cpu_runtime()
    listed = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]
    if library and os.path.realpath(library) not in map(os.path.realpath, listed):
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([*listed, library])
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # The loader reports having no driver as an error.
        return []
    devices: list[cl.Device] = []
    for platform in platforms:
        try:
            devices += [device for device in platform.get_devices() if device.available]
        except cl.Error:  # So does a driver whose hardware is absent.
            continue
    return devices


@functools.cache
def loader() -> ctypes.CDLL:
    """The OpenCL loader that pyopencl uses. Its wheels bring their own, which its module links to."""
    if sys.platform == "win32":
        # Windows does not look for a symbol in a library's dependencies.
        return ctypes.WinDLL(_installed("pyopencl", "[Oo]pen[Cc][Ll]*.dll") or "OpenCL.dll")
    return ctypes.CDLL(cl._cl.__file__)


def query(device: cl.Device, parameter: int, item: Any) -> tuple[int, ...]:
    """A vendor's device query, as integers of the ctypes type `item`; empty if the driver does not answer."""
    try:
        get_info = loader().clGetDeviceInfo
    except (OSError, AttributeError):
        return ()
    question, size = (ctypes.c_void_p(device.int_ptr), ctypes.c_uint(parameter)), ctypes.c_size_t()
    if get_info(*question, ctypes.c_size_t(0), None, ctypes.byref(size)):
        return ()
    values = (item * (size.value // ctypes.sizeof(item)))()
    return () if get_info(*question, ctypes.c_size_t(ctypes.sizeof(values)), values, None) else tuple(values)


def context_of(device: cl.Device) -> cl.Context:
    """The process's one context on a device."""
    with _CONTEXTS_LOCK:
        if device not in _CONTEXTS:
            _survive_without_home()
            _CONTEXTS[device] = cl.Context([device])
        return _CONTEXTS[device]


def _survive_without_home() -> None:
    """pyopencl fails to make a kernel where it cannot write a cache of its own, as in a read-only container."""
    folder = platformdirs.user_cache_dir("pytools")
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    if not os.access(folder, os.W_OK):
        cl._PYOPENCL_NO_CACHE = True
