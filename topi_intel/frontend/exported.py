"""What `relax.frontend.nn`'s `export_tvm` gives: several functions, whose weights are parameters and come apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax, tirx
from tvm.relax.frontend import nn

from ..dtypes import FLOATS, kind_of
from ..errors import Error
from ..ir import bindings_of
from ..support.tensors import is_tensor, to_array
from .network import device_constant
from .relax import entry_function


def with_weights(source: Any, params: Any = None, function: str | None = None) -> Any:
    """A Relax module whose `main` is `function`, with `params` as constants. Any other source is left as it is."""
    names = None
    if isinstance(source, tuple) and len(source) in (2, 3) and isinstance(source[0], tvm.IRModule):
        names = [name for name, _ in source[1]] if _are_pairs(source[1]) else None
        source, params = source[0], source[1] if params is None else params
    if not isinstance(source, tvm.IRModule):
        if params is not None or function is not None:
            raise Error("function applies to a Relax module, and params to that or to ONNX; leave them out here")
        return source
    own = entry_function(source) if function is None else _named(source, function)
    inputs = int((own.attrs or {}).get("num_input", len(own.params)))
    if _are_pairs(params):
        params = dict(params)
    if names is None and isinstance(params, Mapping) and any(map(_is_packed, own.params[inputs:])):
        names = _packed_names(source, params)
    entry = _unpacked(own, inputs, names)
    if params is not None:
        weights = list(entry.params[inputs:])
        if "num_input" not in (own.attrs or {}) and isinstance(params, Mapping):
            weights = [var for var in entry.params if var.name in params]
        values = _in_order(weights, params)
        bound = {var: _constant(var, value) for var, value in zip(weights, values, strict=True)}
        try:
            entry = entry.without_attr("params").without_attr("num_input").bind_params(bound)
        except (RuntimeError, ValueError, TypeError) as error:
            raise Error(f"the weights do not fit each other: {str(error).strip().splitlines()[0]}") from error
    if entry.same_as(own) and function is None:
        return source
    module = source.clone()
    module["main"] = entry.with_attr("global_symbol", "main")
    return module


def _named(module: tvm.IRModule, name: str) -> relax.Function:
    functions = {
        symbol.name_hint: each for symbol, each in module.functions_items() if isinstance(each, relax.Function)
    }
    if not isinstance(name, str) or name not in functions:
        raise Error(f"the module has no Relax function {name!r}; it has {', '.join(map(repr, functions)) or 'none'}")
    return functions[name]


def _are_pairs(params: Any) -> bool:
    """Whether this is a list of names with their weights."""
    if not isinstance(params, list | tuple) or not params:
        return False
    return all(isinstance(each, tuple) and len(each) == 2 and isinstance(each[0], str) for each in params)


def _is_packed(param: ir.Var) -> bool:
    return isinstance(param.ty, relax.TupleType)


def _packed_names(module: tvm.IRModule, params: Mapping[Any, Any]) -> list[str]:
    """The order of the weights in a tuple, from the variables that take them out.

    TVM adds digits to a name that is taken, so only a function in which all names are intact can tell.
    """
    for function in (each for each in module.functions.values() if isinstance(each, relax.Function)):
        items = [each for each in bindings_of(function) if isinstance(each.value, relax.TupleGetItem)]
        for param in filter(_is_packed, function.params):
            names = {each.value.index: each.var.name for each in items if each.value.tuple_value.same_as(param)}
            if len(names) == len(param.ty.fields) and sorted(names.values()) == sorted(map(_spelled, params)):
                return [names[index] for index in range(len(names))]
    raise Error(
        "the names in params are not those of the module's packed weights; "
        "give them as a list, or give both results of export_tvm as the source"
    )


def _unpacked(function: relax.Function, inputs: int, names: Sequence[str] | None) -> relax.Function:
    """With a parameter for each weight in a tuple."""
    params, packing = list(function.params[:inputs]), []
    for param in function.params[inputs:]:
        if not _is_packed(param):
            params.append(param)
            continue
        types = list(param.ty.fields)
        own = names if names and len(names) == len(types) else [f"{param.name}_{n}" for n in range(len(types))]
        fields = [relax.Var(name, ty) for name, ty in zip(own, types, strict=True)]
        params += fields
        packing.append(relax.VarBinding(param, relax.Tuple(fields)))
    if not packing:
        return function
    body = relax.SeqExpr([relax.BindingBlock(packing), *function.body.blocks], function.body.body)
    unpacked = relax.Function(params, body, function.ret_ty, function.is_pure, function.attrs)
    return relax.BlockBuilder().normalize(unpacked)


def _spelled(name: Any) -> str:
    """TVM turns the dots of some variables' names into underscores."""
    return str(name).replace(".", "_")


def _in_order(weights: Sequence[ir.Var], params: Any) -> list[Any]:
    names = ", ".join(repr(var.name) for var in weights) or "none, as its `num_input` attribute has it"
    if isinstance(params, Mapping):
        return [_by_name(var.name, params) for var in weights]
    if not isinstance(params, Sequence) or isinstance(params, str | bytes):
        raise Error(f"params must be a list or a dict of arrays, not {type(params).__name__}")
    if len(params) != len(weights):
        raise Error(f"params holds {len(params)} weights, and the function's are {names}")
    return list(params)


def _by_name(name: str, params: Mapping[Any, Any]) -> Any:
    keys = [name] if name in params else [key for key in params if _spelled(key) == _spelled(name)]
    if len(keys) != 1:
        fault = f"has both {keys[0]!r} and {keys[1]!r} for" if keys else "lacks"
        raise Error(f"params {fault} the weight {name!r}; give each weight once, or all as a list")
    return params[keys[0]]


def _constant(var: ir.Var, value: Any) -> relax.Expr:
    if not isinstance(var.ty, relax.TensorType):
        raise Error(f"the parameter {var.name!r} is not a tensor, so it cannot be a weight")
    if isinstance(value, nn.Parameter) and (value := value.data) is None:
        raise Error(f"the weight {var.name!r} has no data; call the module's load_state_dict, or give params")
    try:
        value = to_array(value.cpu()) if is_tensor(value) else value
        array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"the weight {var.name!r} is not an array that numpy can hold ({error})") from error
    dtype = str(var.ty.dtype)
    sizes = list(var.ty.shape.values) if isinstance(var.ty.shape, relax.ShapeExpr) else list(array.shape)
    pairs = zip(sizes, array.shape, strict=False)
    if len(sizes) != array.ndim or any(isinstance(size, tirx.IntImm) and size.value != given for size, given in pairs):
        raise Error(f"the weight {var.name!r} has shape {array.shape}, and the function takes {var.ty}")
    floats = kind_of(array.dtype) in "fiu" and dtype in FLOATS
    if not floats and array.dtype.name != dtype:
        raise Error(f"the weight {var.name!r} is {array.dtype}, and the function takes {dtype}; convert it")
    return device_constant(array.astype(dtype, copy=False))
