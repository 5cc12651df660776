"""TIR passes from a scheduled function to OpenCL with sub-group intrinsics. Nothing here knows an operator."""

import tvm_ffi

from ..errors import Error

# An exception that leaves a pass goes through TVM's C++, and comes out as a RuntimeError unless its class is known.
tvm_ffi.register_error("topi_intel.Error", Error)
