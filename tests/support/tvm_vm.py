"""TVM's own virtual machine, with OpenCL launches made through pyopencl because TVM's wheel has no OpenCL runtime.

The target claims that its tensors live on the host. The host code then looks each kernel up by name among the global
functions, and calls it with pointers, which Intel's CPU runtime can use as they are.
"""

import ctypes
import re
import warnings

import numpy as np
import pyopencl as cl
import tvm
import tvm_ffi
from tvm import relax

from topi_intel.runtime.opencl import context_of

PIPELINES = dict(relax_pipeline="intel_graphics", tir_pipeline="intel_graphics")


def split_kernels(source):
    """Each kernel's source by name, cut as TVM's OpenCL runtime cuts it."""
    _, *parts = re.split(r"// Function: (\S+)\n", source)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _launcher(queue, name, source, func):
    with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):  # The build log is never empty.
        kernel = cl.Kernel(cl.Program(queue.context, source).build(cache_dir=False), name)
    count, tags = len(func.params), list(map(str, func.attrs["tirx.kernel_launch_params"]))

    def launch(*args):
        for index, (param, value) in enumerate(zip(func.params, args[:count], strict=True)):
            if isinstance(value, ctypes.c_void_p):
                kernel.set_arg(index, cl.SVM((ctypes.c_char * 1).from_address(value.value)))
            else:
                kernel.set_arg(index, np.array(value, str(param.ty.dtype)))
        sizes = dict(zip(tags, args[count:], strict=True))
        local = [sizes.get(f"threadIdx.{axis}", 1) for axis in "xyz"]
        total = [sizes.get(f"blockIdx.{axis}", 1) * size for axis, size in zip("xyz", local, strict=True)]
        cl.enqueue_nd_range_kernel(queue, kernel, total, local).wait()

    return launch


class Machine:
    """A module built by `tvm.compile`. `sources` holds its kernels, and `launched` those of the last call."""

    def __init__(self, module, device, target="intel_graphics", **pipelines):
        queue, generate = cl.CommandQueue(context_of(device.handle)), tvm.get_global_func("target.build.opencl")
        self.sources, self._launchers = {}, {}

        def build(kernels, target):
            self.sources.update(split_kernels(generate(kernels, target).inspect_source()))
            for func in kernels.functions.values():
                name = str(func.attrs["global_symbol"])
                self._launchers[name] = _launcher(queue, name, self.sources[name], func)

        on_host = tvm.target.Target({**tvm.target.Target(target).export(), "target_device_type": 1}, host="llvm")
        tvm.register_global_func("target.build.opencl", build, override=True)
        try:
            executable = tvm.compile(module, on_host, **{**PIPELINES, **pipelines})
        finally:
            tvm.register_global_func("target.build.opencl", generate, override=True)
        self._vm = relax.VirtualMachine(executable, tvm.cpu())

    def __call__(self, *arrays, function="main"):
        """The function's results, as a list of arrays. A list among the arguments is a tuple to TVM."""

        def tensors(value):
            return list(map(tensors, value)) if isinstance(value, list) else tvm.runtime.tensor(value)

        def launcher(name):
            return lambda *args: (self.launched.append(name), self._launchers[name](*args))[1]

        self.launched = []
        for name in self._launchers:
            tvm.register_global_func(name, launcher(name), override=True)
        try:
            result = self._vm[function](*map(tensors, arrays))
        finally:
            for name in self._launchers:
                tvm_ffi.remove_global_func(name)
        return [result.numpy()] if hasattr(result, "numpy") else [part.numpy() for part in result]

    def uses(self, template):
        """The sources of the kernels whose names start so."""
        return [source for name, source in self.sources.items() if name.startswith(template)]
