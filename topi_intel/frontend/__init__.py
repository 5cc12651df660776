"""Models in, Relax out: ONNX files and messages, PyTorch programs, Relax modules, and the built-in networks."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import tvm
from onnx import ModelProto

from ..errors import Error
from ..support.model_folders import DecoderPorts
from ..support.tensors import is_program
from . import networks
from .input_shapes import Dimensions, InputShapes
from .network import Network, Signature
from .onnx.decoders import cache_names, keep_last_position, one_sequence
from .onnx.importer import import_model
from .onnx.reading import read_model
from .prim_func import adopt_function
from .relax import adopt_module

__all__ = ["InputShapes", "Network", "Signature", "Source", "load"]

Source: TypeAlias = str | os.PathLike[str] | ModelProto | tvm.IRModule | tvm.tirx.PrimFunc


def load(
    source: Source,
    input_shapes: InputShapes | None = None,
    dimensions: Dimensions | None = None,
    params: Any = None,
    state: Any = None,
) -> Network:
    """A model as a Relax module with known shapes. The source is left as it is. `params` and `state` are for ONNX."""
    if state is not None and isinstance(source, tvm.IRModule | tvm.tirx.PrimFunc):
        raise Error("state names a model's inputs and outputs, so it needs an ONNX model")
    if isinstance(source, tvm.IRModule):
        return adopt_module(source, input_shapes, dimensions)
    if isinstance(source, tvm.tirx.PrimFunc):
        return adopt_function(source, input_shapes, dimensions)
    origin = None
    if is_program(source):
        from ..pytorch.program import Program

        program = Program.of(source)
        fixed = params if isinstance(params, Mapping) else ()
        input_shapes = input_shapes or {name: own for name, own in program.open_shapes().items() if name not in fixed}
        source = program.onnx
    if isinstance(source, str) and source in networks.NAMES:
        source = networks.build(source)
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        if not os.path.exists(path):
            raise Error(
                f"there is no file {os.fspath(source)!r}; give the path of an ONNX file, "
                f"or a built-in network: {', '.join(networks.NAMES)}"
            )
        source, origin = read_model(path), path.absolute()
    elif not isinstance(source, ModelProto):
        raise Error(
            f"cannot compile an object of type {type(source).__name__}; give the path of an ONNX file, "
            "an onnx.ModelProto, what torch.export.export returns, "
            "a Relax IRModule, a PrimFunc, a workload, or a built-in network's name"
        )
    if isinstance(state, DecoderPorts):  # A `Decoder` always gives a path, so the model is not the user's own.
        ports, state = state, cache_names(source.graph, state)
        dimensions = one_sequence(source.graph, ports) | dict(dimensions or {})
        if any(value.name == "use_cache_branch" for value in source.graph.input):
            params = {"use_cache_branch": True, **(params or {})}
        keep_last_position(source.graph, ports.logits)
    shapes = input_shapes or (None if dimensions else networks.default_shapes(source))
    return import_model(source, shapes, origin, dimensions, params, state)
