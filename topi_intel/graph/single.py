"""One workload as a Relax module, on plain tensors, by the same steps as a network's kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tvm
from tvm import ir, relax, tirx

from ..choices import Chooser
from ..compute.operand import Expr, Operand, let
from ..errors import Error
from ..templates import template_of
from ..workloads import Workload
from .emitter import Arguments, Emitter, constant_of
from .kernels import kernel_name

Epilogue = Callable[[Expr], Expr]


def _applied(epilogue: Epilogue, value: Expr) -> Expr:
    try:
        result = epilogue(value)
    except Exception as error:
        raise Error(f"the epilogue must map one scalar TVM expression to another, but it raised: {error}") from error
    if isinstance(result, int | float):
        return tirx.const(result, value.ty.dtype)
    if not isinstance(result, ir.Expr) or not isinstance(result.ty, ir.PrimType):
        raise Error(f"the epilogue must return a scalar TVM expression, not {type(result).__name__}")
    return result


def single_module(
    workload: Workload, chooser: Chooser, epilogue: Epilogue | None = None, weight: np.ndarray | None = None
) -> tvm.IRModule:
    """`main` takes the workload's inputs. Given `weight`, weights that get packed are a constant instead."""
    choice = chooser.choose(workload)
    template = template_of(choice.config)
    builder, arguments = relax.BlockBuilder(), Arguments()
    emitter = Emitter(builder, chooser)
    params = {
        name: relax.Var(name, relax.TensorType(shape, workload.input_dtype(name)))
        for name, shape in workload.inputs.items()
    }

    data = emitter.packed(params["data"]) if template.reads_packed(workload) else params["data"]
    inputs = [arguments.operand(data, workload.data, "data")]
    if template.packs_weights(workload):
        given = params["weight"] if weight is None else params.pop("weight")
        packed = emitter.weights(choice, (lambda own: own.operand(given, name="weight")) if weight is None else weight)
        inputs.append(arguments.operand(packed, name="weight"))
    inputs += [arguments.operand(params[name], name=name) for name in list(workload.inputs)[len(inputs) :]]

    def finish(value: Expr, _index: Sequence[Expr] = ()) -> Expr:
        return value if epilogue is None else let(value, lambda known: _applied(epilogue, known))

    dtype = str(finish(tirx.Var("value", workload.output_dtype)).ty.dtype)
    result = relax.Var("output", relax.TensorType(workload.output, dtype))
    if 0 in workload.output:
        emitter.bind(constant_of(np.zeros(workload.output, dtype)), result)
    elif 0 in workload.data:  # Only padding is left.
        zeros = Operand(workload.output, dtype, lambda *_: finish(tirx.const(0, workload.dtype)), workload.output)
        emitter.copy("padding", Arguments(), zeros, packed=False, var=result)
    else:
        emitter.result(result, kernel_name(choice), choice, arguments, inputs, finish)
    emitter.plain(result)
    body = relax.SeqExpr([relax.BindingBlock(emitter.bindings)], result)
    main = relax.Function(list(params.values()), body, result.ty).with_attr("global_symbol", "main")
    builder.add_func(builder.normalize(main), "main")
    return builder.get()
