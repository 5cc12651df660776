"""A user's TIR function, scheduled or not, as a network of one call."""

import tvm_ffi
from tvm import ir, relax, s_tir, tirx

from ..errors import Error
from .input_shapes import Dimensions, InputShapes
from .network import Network
from .relax import adopt_module


def adopt_function(
    func: tirx.PrimFunc, input_shapes: InputShapes | None, dimensions: Dimensions | None = None
) -> Network:
    """The buffers that the function writes are the outputs, and the others the inputs, under their own names."""
    shapes = [getattr(param.ty, "shape", None) for param in func.params]
    if any(shape is None or not all(isinstance(size, tirx.IntImm) for size in shape) for shape in shapes):
        raise Error("every parameter of the function must be a buffer of static shape; fix the rest with specialize")
    written: set[ir.Var] = set()
    stores = tirx.BufferStore, lambda store: written.add(store.buffer)
    blocks = s_tir.SBlock, lambda block: written.update(region.source for region in block.writes)
    tvm_ffi.structural_walk(func.body, [stores, blocks])
    count = sum(param not in written for param in func.params)
    if count == len(func.params) or any(param in written for param in func.params[:count]):
        raise Error("the function must take the buffers that it only reads, followed by at least one that it writes")

    types = [relax.TensorType(list(map(int, param.shape)), str(param.dtype)) for param in func.params]
    names = [param.name for param in func.params[:count]]
    names = names if len(set(names)) == count else [f"input{index}" for index in range(count)]
    inputs = list(map(relax.Var, names, types))
    builder = relax.BlockBuilder()
    symbol = builder.add_func(func.without_attr("global_symbol"), "function")
    with builder.function("main", inputs):
        results = types[count] if len(types) == count + 1 else types[count:]
        builder.emit_func_output(builder.emit(relax.call_tir(symbol, inputs, results)))
    return adopt_module(builder.get(), input_shapes, dimensions)
