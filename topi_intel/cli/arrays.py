"""A model's outputs as .npy and .npz files."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence

import numpy as np

from ..errors import Error
from ..runtime.plan import Port
from ..support.files import atomic_open


def check_output_name(path: str, outputs: int = 1) -> None:
    if not path.lower().endswith((".npy", ".npz")):
        raise Error(f"cannot tell the format of {path!r}; end its name in .npy (one output) or .npz (outputs by name)")
    if path.lower().endswith(".npy") and outputs != 1:
        raise Error(f"the model has {outputs} outputs, and a .npy file holds one; end the name in .npz")


def write_arrays(path: str, ports: Sequence[Port], arrays: Sequence[np.ndarray]) -> None:
    # The format has no name for bfloat16 or float8, all of whose values float32 holds.
    arrays = [array if array.dtype.isbuiltin == 1 else array.astype(np.float32) for array in arrays]
    with atomic_open(path) as file:
        if path.lower().endswith(".npy"):
            np.save(file, arrays[0])
            return
        # numpy.savez takes names as keyword arguments, and so fails on an output called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in {port.name: array for port, array in zip(ports, arrays, strict=True)}.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
