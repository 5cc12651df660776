"""The inputs that a model's file declares, read before it is compiled."""

from __future__ import annotations

import json
import os

from ..support.cache import MODELS, key_of
from ..support.versions import compiler_version, file_digest

Declared = dict[str, list[int | None] | None]
"""Each input's shape, in order. None is an open dimension, or a shape that is not declared."""


def declared_inputs(source: str) -> Declared | None:
    """None for a file that cannot be read. The compiler reads it next, and says what is wrong with it."""
    version, digest = compiler_version(), file_digest(source)
    if version is None:
        return _read(source)
    # Reading takes ONNX and TVM, which a model from the cache does without.
    key = key_of("declared inputs", version, source, digest or "")
    if (stored := MODELS.read(key)) is not None:
        return json.loads(stored)
    if (declared := _read(source)) is not None and digest == file_digest(source):
        MODELS.write(key, json.dumps(declared).encode())
    return declared


def _read(source: str) -> Declared | None:
    import onnx

    from ..frontend import networks
    from ..frontend.onnx.importer import declared_shape, graph_inputs

    if source in networks.NAMES:
        return {"input": [None, 3, None, None]}
    if not os.path.isfile(source):
        return None
    try:
        model = onnx.load(source, format="protobuf", load_external_data=False)
    except Exception:  # Protocol Buffers' errors share no base class with the file's.
        return None
    shapes = {value.name: declared_shape(value) for value in graph_inputs(model.graph)}
    opened = {name: shape and [n if isinstance(n, int) else None for n in shape] for name, shape in shapes.items()}
    return opened if model.graph.output else None  # type: ignore[return-value]
