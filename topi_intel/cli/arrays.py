"""A model's inputs and outputs as .npy and .npz files."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping, Sequence

import numpy as np

from ..errors import Error
from ..files import atomic_open
from ..runtime.plan import Port
from .options import Shapes, is_saved

Arrays = np.ndarray | Mapping[str, np.ndarray]
INPUT_HELP = "a .npy file, or a .npz file of inputs by name (default: seeded values)"


def read_arrays(path: str) -> Arrays:
    try:
        with open(path, "rb") as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return content
            return {name: np.asarray(content[name]) for name in content.files}
    except OSError as error:
        raise Error(f"cannot read {path!r}: {error.strerror or error}; check the path") from error
    except Exception as error:  # numpy passes on whatever its parsers and zipfile raise.
        raise Error(f"{path!r} is not a whole .npy or .npz file of numbers; write it with numpy.save") from error


def open_shapes(source: str, arrays: Arrays | None) -> Shapes:
    """The given arrays' shapes for the inputs of `source` that have open dimensions."""
    if arrays is None or is_saved(source):
        return {}
    import onnx

    from ..frontend import networks

    if source in networks.NAMES:
        is_open = {"input": True}
    elif not os.path.isfile(source):
        return {}
    else:
        try:
            graph = onnx.load(source, format="protobuf", load_external_data=False).graph
        except Exception:  # The compiler reads the file next, and says what is wrong with it.
            return {}
        weights = {tensor.name for tensor in graph.initializer}
        types = {value.name: value.type.tensor_type for value in graph.input if value.name not in weights}
        is_open = {n: not t.HasField("shape") or any(d.dim_value <= 0 for d in t.shape.dim) for n, t in types.items()}
    if isinstance(arrays, np.ndarray):
        arrays = dict.fromkeys(is_open, arrays) if len(is_open) == 1 else {}
    return {name: array.shape for name, array in arrays.items() if is_open.get(name)}


def check_output_name(path: str, outputs: int = 1) -> None:
    if not path.lower().endswith((".npy", ".npz")):
        raise Error(f"cannot tell the format of {path!r}; end its name in .npy (one output) or .npz (outputs by name)")
    if path.lower().endswith(".npy") and outputs != 1:
        raise Error(f"the model has {outputs} outputs, and a .npy file holds one; end the name in .npz")


def write_arrays(path: str, ports: Sequence[Port], arrays: Sequence[np.ndarray]) -> None:
    with atomic_open(path) as file:
        if path.lower().endswith(".npy"):
            np.save(file, arrays[0])
            return
        # numpy.savez takes names as keyword arguments, and so fails on an output called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in {port.name: array for port, array in zip(ports, arrays, strict=True)}.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
