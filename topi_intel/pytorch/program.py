"""A PyTorch program as a source: a digest for the cache, and ONNX from `torch.onnx` only when that misses."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import importlib.util
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..errors import Error
from ..support.cache import key_of
from .weights import digests

_LIBRARIES = ("torch", "operator", "_operator", "math", "builtins", "topi_intel")
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_STANDARD_OPERATORS = ("aten", "prims", "higher_order")


class Program:
    """`digest` is None where the graph's text does not tell what it computes. `draws` allows random operators."""

    def __init__(
        self, digest: str | None, export: Callable[[], torch.export.ExportedProgram], draws: bool = True
    ) -> None:
        if importlib.util.find_spec("onnxscript") is None:
            raise Error("PyTorch's ONNX exporter needs onnxscript; run `pip install onnxscript`")
        self.digest = digest and key_of(digest, torch.__version__, importlib.metadata.version("onnxscript"))
        self._export, self._draws = export, draws

    @staticmethod
    def of(source: Program | torch.export.ExportedProgram) -> Program:
        if isinstance(source, Program):
            return source
        weights = {**source.state_dict, **source.constants}
        if not all(map(is_plain, weights.values())):
            raise Error("the program's weights must be dense tensors on the CPU; move the module there, and export it")
        ports = [describe(node.meta.get("val")) for node in source.graph.find_nodes(op="placeholder")]
        facts = source.graph_signature, ports, _dimension_names(source), [*map(describe, weights.values())]
        text = graph_text(source.graph_module)
        return Program(text and key_of(text, repr((facts, [*weights], digests([*weights.values()])))), lambda: source)

    @functools.cached_property
    def onnx(self) -> Any:
        """The `onnx.ModelProto`."""
        try:
            with _quiet():
                exported = self._export()
                converted = torch.onnx.export(exported, verbose=False)
                model = converted.model_proto
        except Error:
            raise
        except Exception as error:  # The exporter raises whatever the model's code does.
            raise Error(f"PyTorch cannot export the graph to ONNX: {_cause(error)}") from error
        if changed := converted.exported_program.graph_signature.buffers_to_mutate:
            raise Error(f"the graph changes its buffers {', '.join(changed.values())}; call the module's eval() first")
        if not self._draws and any(node.op_type.startswith(_RANDOM) for node in converted.model.graph.all_nodes()):
            raise Error("it draws random numbers, which must come from PyTorch's generator")
        names = _dimension_names(exported)
        for size in (size for port in model.graph.input for size in port.type.tensor_type.shape.dim):
            if size.dim_param in names:
                size.dim_param = names[size.dim_param]
        return model

    def open_shapes(self) -> dict[str, list[int | None]]:
        """The inputs' shapes, with None for each dynamic dimension. A file's batch alone would be fixed at 1."""
        shapes = {port.name: port.type.tensor_type.shape.dim for port in self.onnx.graph.input}
        return {name: [x.dim_value if x.HasField("dim_value") else None for x in own] for name, own in shapes.items()}


def is_plain(value: Any) -> bool:
    """Whether a value is a dense tensor in the host's memory."""
    own = type(value) in (torch.Tensor, torch.nn.Parameter)
    return own and value.device.type == "cpu" and value.layout == torch.strided and not value.is_quantized


def describe(value: Any) -> str:
    """A value as far as a trace depends on it."""
    return str((value.dtype, value.shape, value.stride()) if isinstance(value, torch.Tensor) else value)


def graph_text(module: torch.fx.GraphModule) -> str | None:
    """None if the graph calls code outside PyTorch, which may change while its name stays."""
    parts = [module.code, str(torch.get_default_dtype())]
    for node in module.graph.nodes:
        if node.op == "call_function":
            library = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
            if library not in _LIBRARIES or getattr(node.target, "namespace", "aten") not in _STANDARD_OPERATORS:
                return None
        elif node.op in ("get_attr", "call_module"):
            held = functools.reduce(getattr, node.target.split("."), module)
            if is_plain(held):
                parts.append(f"{describe(held)} {digests([held])}")
            elif isinstance(held, torch.fx.GraphModule) and (inner := graph_text(held)):
                parts.append(inner)
            else:
                return None
    return "\n".join(parts)


def _dimension_names(program: torch.export.ExportedProgram) -> dict[str, str]:
    """The name that the user gave each symbol's `Dim`. A program that was loaded from a file has lost them."""
    values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    sizes = [size.node for value in values for size in getattr(value, "shape", ()) if isinstance(size, torch.SymInt)]
    given = getattr(sizes[0].shape_env, "source_name_to_debug_name", {}) if sizes else {}
    sources = {size.expr: size.shape_env.var_to_sources.get(size.expr, ()) for size in sizes}
    return {str(symbol): given[each.name] for symbol, own in sources.items() for each in own if each.name in given}


def _cause(error: BaseException) -> str:
    """The exporter wraps the first error in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    return re.sub(r"\x1b\[\d+m", "", str(error)).strip().partition("\n")[0][:400] or type(error).__name__


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own internals, which a user of this package never asked for."""
    loggers = {each: each.level for each in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
