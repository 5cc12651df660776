"""`--input`: arrays from .npy, .npz and .pb files, and the model's inputs that they are for."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error
from ..runtime import Model
from ..support import hub
from ..support.text import axes_advice, declared_text, fits
from .declared import declared_inputs
from .options import Shapes, is_saved


@dataclass(frozen=True)
class _Given:
    array: np.ndarray
    path: str
    name: str | None = None
    """The input that it is for."""
    hint: str | None = None
    """What its file calls it, which need not be an input's name."""


def add_input(parser: Any) -> None:
    """To a parser, or to one of its groups."""
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="a .npy, .npz or .pb file; repeat for each input (default: seeded values)",
    )


def _split(text: str) -> tuple[str | None, str]:
    """Both a name and a path may hold "=", so the file that exists decides."""
    ways = [
        (None, text),
        *((text[: at.start()], os.path.expanduser(text[at.end() :])) for at in re.finditer("=", text)),
    ]
    return next((way for way in ways if os.path.exists(way[1])), ways[-1])


def _load(file: Any, path: str) -> np.ndarray | tuple[np.ndarray, str] | dict[str, np.ndarray]:
    if path.lower().endswith(".pb"):
        onnx = hub.require("onnx", "onnx", "reading a .pb file")
        tensor = onnx.TensorProto.FromString(file.read())
        if tensor.external_data:
            raise ValueError("its data is in another file")
        return onnx.numpy_helper.to_array(tensor), tensor.name
    content = np.load(file, allow_pickle=False)
    return content if isinstance(content, np.ndarray) else {name: np.asarray(content[name]) for name in content.files}


def _read(text: str) -> Iterator[_Given]:
    name, path = _split(text)
    try:
        with open(path, "rb") as file:
            content = _load(file, path)
    except Error:
        raise
    except OSError as error:
        raise Error(f"cannot read {path!r}: {error.strerror or error}; check the path") from error
    except Exception as error:  # numpy and onnx pass on whatever their parsers and zipfile raise.
        raise Error(f"{path!r} is not a whole .npy, .npz or .pb file of numbers; write it with numpy.save") from error
    if not isinstance(content, dict):
        array, own = content if isinstance(content, tuple) else (content, "")
        yield _Given(array, path, name, own or Path(path).stem)
    elif name is None:
        # numpy.savez calls the arrays that it is given without names arr_0, arr_1 and so on.
        for key, array in content.items():
            yield _Given(array, path, None if re.fullmatch(r"arr_\d+", key) else key, key)
    elif name in content or len(content) == 1:
        yield _Given(content[name] if name in content else content.popitem()[1], path, name)
    else:
        raise Error(f"{path!r} holds {len(content)} arrays, none called {name!r}; give a .npy file for that input")


class InputFiles:
    """The arrays of a command's `--input` options."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._source = args.source
        self._given = [given for text in args.input for given in _read(text)]
        self.paths = [_split(text)[1] for text in args.input]

    def open_shapes(self) -> Shapes:
        """The arrays' shapes, for the inputs of the source that have open dimensions."""
        declared = declared_inputs(self._source) if self.paths and not is_saved(self._source) else None
        if declared is None:
            return {}
        shapes = {}
        for name, given in self._by_name(list(declared)).items():
            shape, own = given.array.shape, declared[name]
            if own is not None and not fits(shape, own):
                advice = axes_advice(shape, own) or "give an array of that shape"
                raise Error(
                    f"{given.path!r} has the shape {shape}, but the input {name!r} takes {declared_text(own)}; {advice}"
                )
            if own is None or None in own:
                shapes[name] = shape
        return shapes

    def arrays(self, model: Model) -> dict[str, np.ndarray] | None:
        """The model's inputs by name, or None if no file was given."""
        names = [port.name for port in model.inputs]
        return {name: given.array for name, given in self._by_name(names).items()} if self.paths else None

    def _by_name(self, names: Sequence[str]) -> dict[str, _Given]:
        """Arrays without a name fill the other inputs in order."""
        takes = f"the model takes {', '.join(map(repr, names)) or 'no input'}"
        found: dict[str, _Given] = {}
        for given in self._given:
            if given.name is None:
                continue
            if given.name not in names:
                raise Error(f"unknown input {given.name!r}, for {given.path!r}; {takes}")
            if given.name in found:
                raise Error(
                    f"both {found[given.name].path!r} and {given.path!r} give the input {given.name!r}; drop one"
                )
            found[given.name] = given
        left, unnamed = [name for name in names if name not in found], [g for g in self._given if g.name is None]
        if len(unnamed) != len(left):
            fault = f"got {len(self._given)} array{'s' * (len(self._given) != 1)}"
            fault = fault if unnamed else f"missing input {', '.join(map(repr, left))}"
            raise Error(f"{fault}, and {takes}; give each input once, as --input NAME=FILE")
        hinted = {given.hint: given for given in unnamed}
        if set(hinted) == set(left):
            return found | {name: hinted[name] for name in left}
        for name, given in zip(left, unnamed, strict=True):
            if given.hint in names and given.hint != name:
                raise Error(
                    f"{given.path!r} is named for the input {given.hint!r}, but stands in the place of {name!r}; "
                    "say which it is with --input NAME=FILE"
                )
        return found | dict(zip(left, unnamed, strict=True))
