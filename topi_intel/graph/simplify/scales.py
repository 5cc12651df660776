"""Per-channel arithmetic after a convolution or a matrix product, folded into its weights and one bias."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from tvm import ir, relax, tirx

from ...dtypes import is_from_bfloat16
from ...ir import MOVES, array_of, constant, op_name, variables
from ..elementwise import is_elementwise
from ..rewriter import Rewriter

_ROUNDINGS = frozenset({"ceil", "floor", "round", "trunc"})


@dataclass(frozen=True)
class _Folded:
    """What replaces the last link of a chain: `layer` on new weights, plus `bias`."""

    layer: relax.Call
    weight: relax.Expr
    bias: np.ndarray | None


class ScaleFolder(Rewriter):
    """Rebuilds a block with each chain folded. The chain's old links are left behind as dead code."""

    def __init__(self, module: ir.IRModule) -> None:
        super().__init__(module)
        self._folded: dict[relax.Var, _Folded] = {}

    def run(self, block: relax.DataflowBlock) -> relax.DataflowBlock:
        readers: dict[relax.Var, list[relax.Binding]] = defaultdict(list)
        for binding in block.bindings:
            for variable in variables(binding.value):
                readers[variable].append(binding)
        layers = [(each, axis) for each in block.bindings if (axis := _channel_axis(each.value)) is not None]
        uses = Counter(binding.value.args[1] for binding, _ in layers)
        for binding, axis in layers:
            # A scaled copy of shared weights would have to be stored too.
            if uses[binding.value.args[1]] == 1:
                self._follow(binding, axis, readers)
        return super().run(block) if self._folded else block

    def rebuild(self, binding: relax.VarBinding) -> relax.Expr:
        folded = self._folded.get(binding.var)
        if folded is None:
            return super().rebuild(binding)
        result = self.emit(self.with_arguments(folded.layer, [self.substitute(folded.layer.args[0]), folded.weight]))
        return result if folded.bias is None else self.emit(relax.op.add(result, constant(folded.bias)))

    def _follow(self, start: relax.Binding, axis: int, readers: dict[relax.Var, list[relax.Binding]]) -> None:
        layer, end = start.value, start.var
        weight, shape, dtype = array_of(layer.args[1]), _known_sizes(layer), str(layer.ty.dtype)
        if weight is None or not shape or weight.dtype.kind != "f" or not weight.size:
            return
        scale, shift, links = np.ones(shape[axis]), np.zeros(shape[axis]), 0
        with np.errstate(all="ignore"):
            while isinstance(end, relax.DataflowVar) and len(readers[end]) == 1:
                step = _step(readers[end][0].value, end, shape, axis)
                if step is None or _is_rounded_quotient(self, readers[end][0], readers):
                    break
                next_scale, next_shift = scale * step[0], shift * step[0] + step[1]
                if not (np.isfinite(next_scale).all() and np.isfinite(next_shift.astype(dtype)).all()):
                    break
                scale, shift, end, links = next_scale, next_shift, readers[end][0].var, links + 1
            scaled = not (scale == 1).all()
            if not scaled and links < 2:
                return
            if scaled:
                narrow, weight = is_from_bfloat16(weight), _scale_weight(layer, weight, scale)
                # Scaled, weights from bfloat16 would need all 32 bits.
                if not _representable(weight, scale) or (narrow and not is_from_bfloat16(weight)):
                    return
        bias = shift.astype(dtype).reshape((-1,) if op_name(layer) == "matmul" else (1, -1, 1, 1))
        self._folded[end] = _Folded(layer, constant(weight) if scaled else layer.args[1], bias if bias.any() else None)


def _is_rounded_quotient(
    rewriter: Rewriter, binding: relax.Binding, readers: dict[relax.Var, list[relax.Binding]]
) -> bool:
    """Such a quotient must be exact, which a reciprocal in the weights is not."""
    pending, seen = [binding.var] if op_name(binding.value) == "divide" else [], set()
    while pending:
        for reader in readers[pending.pop()]:
            name = op_name(reader.value)
            if name in _ROUNDINGS or (name == "astype" and "float" not in str(reader.var.ty.dtype)):
                return True
            if reader.var not in seen and (name in MOVES or is_elementwise(rewriter, reader.value)):
                seen.add(reader.var)
                pending.append(reader.var)
    return False


def _known_sizes(value: relax.Expr) -> tuple[int, ...]:
    """The shape, with -1 for a symbolic size such as an open batch."""
    sizes = value.ty.shape.values if isinstance(getattr(value.ty, "shape", None), relax.ShapeExpr) else ()
    return tuple(size.value if isinstance(size, tirx.IntImm) else -1 for size in sizes)


def _channel_axis(value: relax.Expr) -> int | None:
    """The output axis along which a layer's weights can be scaled."""
    name = op_name(value)
    if name == "matmul":
        return value.ty.ndim - 1 if value.args[1].ty.ndim >= 2 else None
    kernel_layout = {"nn.conv2d": "OIHW", "nn.conv2d_transpose": "IOHW"}.get(name)
    return (
        1 if kernel_layout and (value.attrs.out_layout, value.attrs.kernel_layout) == ("NCHW", kernel_layout) else None
    )


def _step(
    call: relax.Expr, source: relax.Var, shape: tuple[int, ...], axis: int
) -> tuple[np.ndarray | float, np.ndarray | float] | None:
    """`call` as `source * a + b`, with one `a` and one `b` a channel."""
    name = op_name(call)
    if name not in ("add", "subtract", "multiply", "divide") or _known_sizes(call) != shape:
        return None
    leads = call.args[0].same_as(source)
    operand = array_of(call.args[1 if leads else 0])
    if operand is None:
        return None
    sizes = (1,) * (len(shape) - operand.ndim) + operand.shape
    if sizes[axis] != operand.size or not np.isfinite(operand).all():
        return None
    values = operand.reshape(-1).astype(np.float64)
    if name == "add":
        return 1.0, values
    if name == "subtract":
        return (1.0, -values) if leads else (-1.0, values)
    if name == "multiply":
        return values, 0.0
    return (1 / values, 0.0) if leads else None


def _scale_weight(layer: relax.Call, weight: np.ndarray, scale: np.ndarray) -> np.ndarray:
    scale = scale.astype(np.promote_types(weight.dtype, np.float32))
    if op_name(layer) == "nn.conv2d":
        scale = scale.reshape(-1, 1, 1, 1)
    elif op_name(layer) == "nn.conv2d_transpose":
        groups = int(layer.attrs.groups)
        scale = np.repeat(scale.reshape(groups, -1), weight.shape[0] // groups, axis=0)[:, :, None, None]
    return (weight * scale).astype(weight.dtype, copy=False)


def _representable(weight: np.ndarray, scale: np.ndarray) -> bool:
    """Whether scaling kept the weights finite and, in float16, clear of the subnormals, which have fewer digits."""
    largest = max(weight.max(), -weight.min())
    underflows = weight.dtype == np.float16 and largest < 1e-3 and np.abs(scale).max() < 1
    return bool(np.isfinite(largest)) and not underflows
