"""A user's Relax module, brought into the form that an imported ONNX model has."""

from collections.abc import Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from ..errors import Error
from ..ir import Shape, bindings_of, check_size, dtype_of, leaf_types, op_name, shape_of
from ..shapes.sizes import is_open
from ..shapes.symbolic import in_relax
from .input_shapes import Declared, Dimensions, InputShapes, resolve_shapes
from .network import Network, Signature, device_constant, device_dtype


def adopt_module(
    module: tvm.IRModule, input_shapes: InputShapes | None, dimensions: Dimensions | None = None
) -> Network:
    function = entry_function(module)
    weights = list((function.attrs or {}).get("params", ()))  # Where TVM's frontends leave detachable weights.
    if weights:
        named = zip(function.params[len(function.params) - len(weights) :], weights, strict=True)
        function = function.without_attr("params").bind_params({var: device_constant(x.numpy()) for var, x in named})
    for parameter in function.params:
        if not isinstance(parameter.ty, relax.TensorType) or parameter.ty.dtype is None:
            raise Error(f"the parameter {parameter.name!r} is not a tensor of a known type; pass tensors only")
    inputs = tuple(Signature(parameter.name, str(parameter.ty.dtype)) for parameter in function.params)
    if len({each.name for each in inputs}) < len(inputs):
        raise Error("two parameters of the module's entry have the same name; rename one")
    shapes = resolve_shapes(
        {parameter.name: _declared(parameter.ty) for parameter in function.params}, input_shapes, dimensions
    )
    dtypes = [str(kind.dtype) for kind in _leaves(function.body.ty)]

    try:
        module = _alone(module, _bind_sizes(function, shapes))
        module = _restate(module, list(shapes.values()))
        module = relax.transform.DeadCodeElimination()(relax.transform.CanonicalizeBindings()(module))
    except (RuntimeError, ValueError, TypeError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise Error(f"the module does not fit the input shapes {shapes}: {cause}") from error
    for binding in bindings_of(module["main"]):
        _check(binding)
    kinds = _leaves(module["main"].body.ty)
    if not kinds or any(shape_of(kind) is None for kind in kinds):
        raise Error("the module's entry must return tensors whose shapes follow from those of its inputs")
    names = ["output"] if len(kinds) == 1 else [f"output{index}" for index in range(len(kinds))]
    dtypes = [dtype if dtype == "float64" else str(kind.dtype) for dtype, kind in zip(dtypes, kinds, strict=True)]
    return Network(module, inputs, tuple(map(Signature, names, dtypes)), in_bfloat16=_in_bfloat16(module["main"]))


def _in_bfloat16(function: relax.Function) -> bool:
    calls = (binding.value for binding in bindings_of(function))
    products = (call for call in calls if op_name(call).startswith(("matmul", "nn.conv")))
    return {dtype_of(call.args[0]) for call in products} == {"bfloat16"}


def entry_function(module: tvm.IRModule) -> relax.Function:
    functions = {name.name_hint: each for name, each in module.functions_items() if isinstance(each, relax.Function)}
    public = [name for name, each in functions.items() if "global_symbol" in (each.attrs or {})] or list(functions)
    for name in ("main", "forward", *(public if len(public) == 1 else ())):
        if name in functions:
            return functions[name]
    found = ", ".join(map(repr, functions)) or "none"
    raise Error(f"cannot tell which Relax function to compile (the module has {found}); name it 'main'")


def _declared(kind: relax.TensorType) -> Declared:
    if not isinstance(kind.shape, relax.ShapeExpr):
        return None if kind.ndim < 0 else [None] * kind.ndim
    return [
        size.value if isinstance(size, tirx.IntImm) and size.value >= 0 else getattr(size, "name", None) or None
        for size in kind.shape.values
    ]


def _leaves(kind: ir.Type) -> list[relax.TensorType]:
    leaves = leaf_types(kind)
    if not all(isinstance(leaf, relax.TensorType) for leaf in leaves):
        raise Error("the module's entry must return a tensor, or a tuple of tensors")
    return leaves


def _bind_sizes(function: relax.Function, shapes: dict[str, Shape]) -> relax.Function:
    sizes: dict[ir.Var, int] = {}
    for parameter in function.params:
        declared = parameter.ty.shape.values if isinstance(parameter.ty.shape, relax.ShapeExpr) else ()
        for own, size in zip(declared, shapes[parameter.name], strict=False):
            if isinstance(own, ir.Var) and sizes.setdefault(own, size) != size:
                raise Error(f"the dimension {own.name!r} is given as both {sizes[own]} and {size}; make them agree")
    return function.bind_symbolic_vars({var: in_relax(size) for var, size in sizes.items()}) if sizes else function


def _alone(module: tvm.IRModule, entry: relax.Function) -> tvm.IRModule:
    """A module whose one Relax function is `entry`, as `main`."""
    functions = {
        name: function.without_attr("global_symbol")
        for name, function in module.functions_items()
        if name.name_hint != "main"
    }
    result = tvm.IRModule(functions, attrs=module.attrs, global_infos=module.global_infos)
    result["main"] = entry.without_attr("num_input").with_attr("global_symbol", "main")
    result = relax.transform.InlinePrivateFunctions()(relax.transform.DeadCodeElimination()(result))
    return relax.transform.DeadCodeElimination()(result)


def _restate(module: tvm.IRModule, shapes: list[Shape]) -> tvm.IRModule:
    """`main` as one dataflow block on float32 parameters, with every type inferred anew and a flat result."""
    function, builder = module["main"], relax.BlockBuilder(module)
    parameters = [
        relax.Var(f"input{index}", relax.TensorType(shape, device_dtype(old.ty.dtype, f"the input {old.name!r}")))
        for index, (old, shape) in enumerate(zip(function.params, shapes, strict=True))
    ]
    values: dict[ir.Var, relax.Expr] = dict(zip(function.params, parameters, strict=True))
    sizes: dict[ir.Var, relax.Expr] = {}

    def sized(item: ir.Node) -> ir.Node:
        return tvm_ffi.structural_map(item, (ir.Var, lambda var: sizes.get(var, var))) if sizes else item

    def restate(value: relax.Expr) -> relax.Expr:
        if isinstance(value, relax.If):
            raise Error("the module has a branch, and a compiled model is a fixed list of kernels; use relax.op.where")
        if isinstance(value, ir.Var) and value in values:
            return values[value]
        if isinstance(value, relax.ShapeExpr) or ir.is_prim_expr(value):
            return sized(value)
        if isinstance(value, ir.GenericConst) and str(getattr(value.ty, "dtype", "")) == "float64":
            return device_constant(value.value.numpy())
        if isinstance(value, relax.Tuple):
            return relax.Tuple([restate(field) for field in value.fields])
        if isinstance(value, relax.TupleGetItem):
            return relax.TupleGetItem(restate(value.tuple_value), value.index)
        if not isinstance(value, relax.Call):
            return value
        arguments = [restate(argument) for argument in value.args]
        if value.op == ir.Op.get("relax.astype") and str(value.attrs.dtype) == "float64":
            return relax.op.astype(arguments[0], "float32")
        kinds = [sized(kind) for kind in value.ty_args]
        if value.op == ir.Op.get("relax.call_tir"):
            return _call_specialised(builder, module, arguments, kinds[0])
        return relax.Call(value.op, arguments, attrs=value.attrs, ty_args=kinds)

    def flatten(value: relax.Expr) -> Iterator[relax.Expr]:
        if not isinstance(value.ty, relax.TupleType):
            yield value
            return
        for index in range(len(value.ty.fields)):
            field = value.fields[index] if isinstance(value, relax.Tuple) else relax.TupleGetItem(value, index)
            yield from flatten(builder.emit(field))

    if not function.is_pure:
        raise Error("the module's entry has side effects, which kernels cannot have; export it without them")
    builder._begin_dataflow_block()
    try:
        for binding in bindings_of(function):
            value = builder.normalize(restate(binding.value))
            if isinstance(binding, relax.MatchCast):
                pairs = zip(_sizes(binding.ty), _sizes(value.ty), strict=False)
                sizes.update({own: size for own, size in pairs if isinstance(own, ir.Var)})
            values[binding.var] = builder.emit(value)
        results = list(flatten(builder.normalize(restate(function.body.body))))
        returned = builder.emit_output(results[0] if len(results) == 1 else relax.Tuple(results))
    finally:
        block = builder._end_block()
    main = relax.Function(parameters, builder.normalize(relax.SeqExpr([block], returned)), attrs=function.attrs)
    builder.update_func(module.get_global_var("main"), main)
    return builder.get()


def _call_specialised(
    builder: relax.BlockBuilder, module: tvm.IRModule, arguments: list[relax.Expr], result: ir.Type
) -> relax.Expr:
    """A `call_tir` of a copy of its function that has the call's fixed sizes built in."""
    name, operands = arguments[0], [builder.normalize(operand) for operand in arguments[1].fields]
    function, outputs = module[name], _leaves(result)
    fixed: dict[ir.Var, Any] = {}
    for parameter, actual in zip(function.params, [*operands, *outputs], strict=True):
        if isinstance(actual, tirx.IntImm):
            fixed[parameter] = actual
            continue
        shape = shape_of(actual) or ()
        for own, size in zip(getattr(parameter.ty, "shape", ()), shape, strict=False):
            if isinstance(own, ir.Var) and not is_open(size):
                fixed[own] = tirx.const(size, str(own.ty.dtype))
    if fixed:
        scalars = {each: fixed.pop(each) for each in function.params if each in fixed}
        function = function.specialize(scalars) if scalars else function
        function = tvm_ffi.structural_map(function, (ir.Var, lambda var: fixed.get(var, var)))
        name = builder.add_func(function, name.name_hint)
    tensors = [operand for operand in operands if not isinstance(operand, tirx.IntImm)]
    return relax.call_tir(name, tensors, outputs if isinstance(result, relax.TupleType) else result)


def _sizes(kind: ir.Type) -> list[tirx.Expr]:
    return list(getattr(getattr(kind, "shape", kind), "values", None) or ())


def _check(binding: relax.Binding) -> None:
    kind = binding.var.ty
    what = f"the result of {getattr(getattr(binding.value, 'op', None), 'name', binding.var.name)}"
    for field in kind.fields if isinstance(kind, relax.TupleType) else [kind]:
        if isinstance(field, relax.TensorType):
            shape = shape_of(field)
            if shape is None:
                raise Error(f"the shape of {what} is not known at compile time; give its sizes in input_shapes")
            check_size(shape, what)
            if device_dtype(field.dtype, what) != str(field.dtype):
                raise Error(f"{what} is float64, which most Intel GPUs lack; make it float32")
