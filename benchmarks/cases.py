"""A benchmark's cases: ONNX files with values for their inputs."""

from __future__ import annotations

import argparse
import itertools
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from harness import Arrays

NETWORKS = ("resnet18", "resnet50", "mobilenet_v2")
T = TypeVar("T")
Spec = tuple[Any, ...]
"""A source, and perhaps a batch and a size, as `make_case` takes them."""
Shapes = Mapping[str, tuple[int | None, ...]]


@dataclass(frozen=True)
class Case:
    """An ONNX file whose input shapes are fixed, as suits every engine best, and values for them."""

    name: str
    path: str
    inputs: Arrays
    original: str
    """The file or built-in network that it was made from."""
    declared: Shapes
    """The original's shapes, with None for an open size."""

    @property
    def title(self) -> str:
        shapes = dict.fromkeys("x".join(map(str, array.shape)) for array in self.inputs.values())
        return " ".join([self.name, *shapes])


def add_case_options(parser: argparse.ArgumentParser, networks: tuple[str, ...] = NETWORKS) -> None:
    parser.add_argument(
        "networks", nargs="*", default=networks, help="built-in names or ONNX files; NAME.npz holds NAME.onnx's inputs"
    )
    parser.add_argument("--size", type=int, nargs="+", default=[224], help="other open sizes (default: 224)")
    parser.add_argument("--batch", type=int, default=1, help="an open first size (default: 1)")


def _read_inputs(path: Path, declared: Shapes, dtypes: Mapping[str, np.dtype]) -> Arrays:
    from topi_intel.support.text import declared_text, fits

    try:
        with np.lib.npyio.NpzFile(path) as file:
            arrays = dict(file)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        sys.exit(f"cannot read the inputs in {path} ({error}); write them with numpy.savez")
    if arrays.keys() != declared.keys():
        sys.exit(f"{path} holds {list(arrays)}, but the model takes {list(declared)}")
    for name, array in arrays.items():
        if not (fits(array.shape, declared[name]) and np.can_cast(array.dtype, dtypes[name], "same_kind")):
            wanted = f"{dtypes[name]} {declared_text(declared[name])}"
            sys.exit(f"{name!r} in {path} is {array.dtype} {array.shape}, but the model takes {wanted}")
    return {name: arrays[name].astype(dtypes[name], order="C") for name in declared}


def _made_up_inputs(declared: Shapes, dtypes: Mapping[str, np.dtype], batch: int, size: int) -> Arrays:
    """Normal values for floats. Ones suit indices and masks alike."""
    rng, inputs = np.random.default_rng(0), {}
    for name, sizes in declared.items():
        shape = [own or (size if axis else batch) for axis, own in enumerate(sizes)]
        inputs[name] = (rng.standard_normal if dtypes[name].kind == "f" else np.ones)(shape).astype(dtypes[name])
    return inputs


def make_case(source: Any, folder: str, batch: int = 1, size: int = 224) -> Case:
    """`source` is a built-in name, a path or a ModelProto.

    Open dimensions take the sizes of the arrays in a .npz file beside it; with none, `batch` if first, else `size`.
    """
    import onnx

    from topi_intel.frontend import networks

    arrays, external = None, False
    if isinstance(source, onnx.ModelProto):
        name, model = source.graph.name, source
    elif source in networks.NAMES:
        name, model = source, networks.build(source)
    elif Path(source).is_file():
        name, model = Path(source).stem, onnx.load(source, load_external_data=False)
        arrays = Path(source).with_suffix(".npz")
        external = any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer))
        onnx.load_external_data_for_model(model, str(Path(source).parent))
    else:
        sys.exit(f"{source!r} is neither a file nor one of {', '.join(networks.NAMES)}")
    weights = {tensor.name for tensor in model.graph.initializer}
    types = {value.name: value.type.tensor_type for value in model.graph.input if value.name not in weights}
    declared = {key: tuple(max(dim.dim_value, 0) or None for dim in own.shape.dim) for key, own in types.items()}
    dtypes = {key: onnx.helper.tensor_dtype_to_np_dtype(own.elem_type) for key, own in types.items()}
    if arrays and arrays.exists():
        inputs = _read_inputs(arrays, declared, dtypes)
    else:
        inputs = _made_up_inputs(declared, dtypes, batch, size)
    for key, own in types.items():
        for dim, extent in zip(own.shape.dim, inputs[key].shape, strict=True):
            dim.dim_value = extent
    path = Path(folder, f"{name}-{batch}-{size}.onnx")
    onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data")
    return Case(name, str(path), inputs, str(path if source is model else source), declared)


def of(args: argparse.Namespace) -> list[Spec]:
    """The cases that the options of `add_case_options` name."""
    return [(network, args.batch, size) for network, size in itertools.product(args.networks, args.size)]


def each(specs: Iterable[Spec], measure: Callable[[Case, argparse.Namespace], T], args: argparse.Namespace) -> list[T]:
    """Measure the cases one after another. A case's file lasts only as long as its measurement."""
    results = []
    for source, *sizes in specs:
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(make_case(source, folder, *sizes), args))
    return results
