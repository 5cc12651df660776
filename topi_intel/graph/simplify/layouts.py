"""1-D and channels-last convolutions and pools, rewritten as the 2-D NCHW ones that have templates.

The step back to the user's layout moves down past elementwise operators, so that these still fuse, and it cancels
against the next layer's step in. A model's own step to channels last, as ConvNeXt takes, moves down likewise.
"""

from tvm import relax

from ...ir import array_of, dtype_of, op_name, shape_of, variables
from ...kernels.anchor import anchored
from ...workloads.base import FLOATS
from ..elementwise import is_elementwise, tensors_of, with_tensors
from ..rewriter import Rewriter
from .reductions import along_axes

# For each axis of a 4-D tensor, the axis of the user's tensor that it is; None for an added one of size 1.
Axes = tuple[int | None, ...]

_WINDOWS = {
    f"nn.{name.format(rank)}": getattr(relax.op.nn, name.format(2))
    for name in ("conv{}d", "conv{}d_transpose", "max_pool{}d", "avg_pool{}d", "adaptive_avg_pool{}d")
    for rank in (1, 2)
}
_UNCHANGED: Axes = (0, 1, 2, 3)
_CHANNELS_LAST: Axes = (0, 3, 1, 2)
_FARTHEST = 32
"""Operators that a search for a window goes back through."""


def _axes(layout: str, wanted: str) -> Axes | None:
    """None for a layout with blocked axes."""
    if not set(layout) <= set(wanted):
        return None
    return tuple(layout.index(letter) if letter in layout else None for letter in wanted)


def _to_4d(rewriter: Rewriter, value: relax.Expr, axes: Axes) -> relax.Expr:
    if isinstance(value, relax.Var) and value in rewriter.views and rewriter.views[value][1] == axes:
        return rewriter.views[value][0]
    order = [axis for axis in axes if axis is not None]
    shape = shape_of(value)
    assert shape is not None
    shape = (1,) * (len(order) - len(shape)) + shape
    value = rewriter.emit(relax.op.permute_dims(rewriter.emit(relax.op.reshape(value, shape)), order))
    return rewriter.emit(relax.op.reshape(value, [1 if axis is None else shape[axis] for axis in axes]))


def _from_4d(rewriter: Rewriter, value: relax.Expr, axes: Axes) -> relax.Expr:
    order = [axis for axis in axes if axis is not None]
    shape = [size for size, axis in zip(value.ty.shape.values, axes, strict=True) if axis is not None]
    result = rewriter.emit(relax.op.reshape(value, shape))
    result = rewriter.emit(relax.op.permute_dims(result, [order.index(axis) for axis in range(len(order))]))
    if axes != _UNCHANGED and isinstance(result, relax.Var):
        rewriter.views[result] = (value, axes)
    return result


def window_as_nchw(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    name, attrs = op_name(call), call.attrs
    if name not in _WINDOWS or any(shape_of(value) is None for value in (call, *call.args)):
        return None
    if "conv" in name:
        layouts = [(attrs.data_layout, "NCHW"), (attrs.kernel_layout, "IOHW" if "transpose" in name else "OIHW")]
    else:
        layouts = [(attrs.layout, "NCHW")]
    found = [_axes(*pair) for pair in (*layouts, (attrs.out_layout, "NCHW"))]
    axes = [each for each in found if each is not None]
    if len(axes) < len(found) or all(each == _UNCHANGED for each in axes):
        return None

    options = {key: getattr(attrs, key) for key in ("groups", "ceil_mode", "count_include_pad") if hasattr(attrs, key)}
    if "conv" in name:
        options["out_dtype"] = str(call.ty.dtype)
    flat = call.ty.ndim == 3
    for key, neutral in (("pool_size", 1), ("output_size", 1), ("strides", 1), ("dilation", 1), ("output_padding", 0)):
        if getattr(attrs, key, None) is not None:
            options[key] = [neutral] * flat + [int(size) for size in getattr(attrs, key)]
    if hasattr(attrs, "padding"):
        padding = [int(size) for size in attrs.padding]
        options["padding"] = [0, padding[0], 0, padding[1]] if flat else padding
    operands = [_to_4d(rewriter, value, each) for value, each in zip(call.args, axes[:-1], strict=True)]
    return _from_4d(rewriter, rewriter.emit(_WINDOWS[name](*operands, **options)), axes[-1])


def elementwise_before_view(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    views = [value for value in variables(call) if value in rewriter.views and shape_of(value) == shape_of(call)]
    if not views or not is_elementwise(rewriter, call):
        return None
    axes = rewriter.views[views[0]][1]
    tensors = [_to_4d(rewriter, value, axes) if value.ty.ndim else value for value in tensors_of(call)]
    return _from_4d(rewriter, with_tensors(rewriter, call, tensors), axes)


def channels_last_as_view(rewriter: Rewriter, call: relax.Call) -> relax.Expr | None:
    """Note a convolution's result that is turned to channels last; and keep its reductions and dense layers in NCHW."""
    name, along = op_name(call), along_axes(call) if rewriter.views else None
    source = along.data if along else call.args[0] if call.args else None
    if name == "permute_dims" and list(call.attrs.axes or ()) == [0, 2, 3, 1] and _is_image(rewriter, source):
        result = rewriter.bind(call)
        rewriter.views[result] = source, _CHANNELS_LAST
        return result
    if not isinstance(source, relax.Var) or source not in rewriter.views:
        return None
    image, view = rewriter.views[source]
    if along and (view == _CHANNELS_LAST or anchored(call)):
        return _from_4d(rewriter, rewriter.emit(along.on(image, sorted(map(view.index, along.axes)))), view)
    if view != _CHANNELS_LAST:
        return None
    weight = array_of(call.args[1]) if name == "matmul" else None
    if weight is None or weight.ndim != 2 or not dtype_of(call) == dtype_of(image) == str(weight.dtype) in FLOATS:
        return None
    kernel = rewriter.emit(
        relax.op.reshape(rewriter.emit(relax.op.permute_dims(call.args[1])), (*weight.T.shape, 1, 1))
    )
    return _from_4d(rewriter, rewriter.emit(relax.op.nn.conv2d(image, kernel)), _CHANNELS_LAST)


def _is_image(rewriter: Rewriter, value: relax.Expr) -> bool:
    """Whether a value comes from a window by elementwise operators, and so will lie in blocks of channels."""
    waiting = [value]
    for _ in range(_FARTHEST):
        call = rewriter.producer(waiting.pop(0)) if waiting else None
        if op_name(call) in _WINDOWS:
            return bool(shape_of(value))
        if call is not None and is_elementwise(rewriter, call):
            waiting += [arg for arg in variables(call) if shape_of(arg) == shape_of(value)]
    return False
