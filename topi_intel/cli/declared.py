"""The inputs that a model's file declares, read before it is compiled."""

from __future__ import annotations

import os

Declared = dict[str, list[int | None] | None]
"""Each input's shape, in order. None is an open dimension, or a shape that is not declared."""


def declared_inputs(source: str) -> Declared | None:
    """None for a file that cannot be read. The compiler reads it next, and says what is wrong with it."""
    import onnx

    from ..frontend import networks
    from ..frontend.importer import declared_shape, graph_inputs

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
