"""Reading an ONNX file and its tensors, with a plain message for each way in which that goes wrong."""

import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from ... import notices
from ...errors import Error
from ...ir import check_size
from ...support import mapped

_LFS_POINTER = b"version https://git-lfs"
_LARGEST_MESSAGE = 2**31  # Protocol Buffers' own limit.


def read_model(path: Path) -> onnx.ModelProto:
    """The model alone. External data is read by `read_tensor`, when a tensor is needed."""
    name = repr(str(path))
    try:
        if not path.is_file():
            raise Error(f"{name} is {'a folder' if path.is_dir() else 'not a plain file'}; name the .onnx file itself")
        if path.stat().st_size >= _LARGEST_MESSAGE:
            raise Error(f"{name} is larger than an ONNX file can be; save the model with external data")
        data = path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {name}: {error.strerror}") from error
    if not data:
        raise Error(f"{name} is empty; export or download the model again")
    if data.startswith(_LFS_POINTER):
        raise Error(f"{name} is a Git LFS pointer, not the model; fetch the model with `git lfs pull`")
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        model = onnx.ModelProto()
    # The opsets are stored after the graph, so a file cut between the two still parses.
    if not model.HasField("graph") or (model.ir_version >= 3 and not model.opset_import):
        raise Error(f"{name} is cut off, or is not an ONNX model; export or download it again")
    return model


def read_tensor(tensor: onnx.TensorProto, origin: Path | None) -> np.ndarray:
    """A tensor's elements. `origin` is the model's file, if it came from one. The tensor is left as it is."""
    what = f"the tensor {tensor.name!r}"
    if min(tensor.dims, default=0) < 0:
        raise Error(f"{what} is damaged: its shape is {tuple(tensor.dims)}; export or download the model again")
    check_size(tensor.dims, what)
    try:
        if external_data_helper.uses_external_data(tensor):
            data = _read_external(tensor, origin, what)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            if dtype.isbuiltin == 1 and dtype.kind in "iuf":
                return np.require(data.view(dtype).reshape(tuple(tensor.dims)), requirements="A")
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes())
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise Error(f"{what} is damaged ({error}); export or download the model again") from error


def read_sparse_tensor(tensor: onnx.SparseTensorProto, origin: Path | None) -> np.ndarray:
    values, indices = read_tensor(tensor.values, origin), read_tensor(tensor.indices, origin)
    check_size(tensor.dims, f"the tensor {tensor.values.name!r}")
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    try:
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    except (IndexError, ValueError) as error:
        raise Error(f"the tensor {tensor.values.name!r} is damaged ({error}); export the model again") from error
    return dense


def external_path(origin: Path, location: str) -> Path | None:
    """The file that holds a model's external data, unless it is outside the model's folder.

    A model that is a link has two folders, the link's and the file's. A Hugging Face cache needs both: the names are
    in the first, and lead to the second.
    """
    folders = [Path(os.path.realpath(origin.parent)), Path(os.path.realpath(origin)).parent]
    named = [(folder, Path(os.path.normpath(folder / location))) for folder in folders]
    paths = [Path(os.path.realpath(path)) for folder, path in named if path.is_relative_to(folder)]
    path = next(filter(os.path.exists, paths), paths[0] if paths else None)
    return path if path and any(map(path.is_relative_to, folders)) else None


def _read_external(tensor: onnx.TensorProto, origin: Path | None, what: str) -> np.ndarray:
    info = external_data_helper.ExternalDataInfo(tensor)
    where = f"{what} is stored in the external data file {info.location!r}"
    if origin is None:
        raise Error(f"{where}, which was not loaded with the model; give the model's path instead")
    path = external_path(origin, info.location)
    if path is None:
        raise Error(f"{where}, outside the model's folder; put the data beside the model, under a relative name")
    try:
        if not path.is_file():
            raise Error(f"{where}, which is missing; copy it into the model's folder")
        named = origin.parent / info.location  # A link of this name may come to lead elsewhere.
        for each in (named,) if os.path.exists(named) else (named, path):
            notices.reading(each)
        start, bits = info.offset or 0, 8 * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
        available = path.stat().st_size - start
        length = min(available, int(np.prod(tensor.dims)) * bits // 8) if info.length is None else info.length
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise Error(f"{where}, which is a Git LFS pointer; fetch the data with `git lfs pull`")
            if not 0 <= length <= available:
                raise Error(f"{where}, which is cut off; export or download it again")
            return mapped.read(file, start, length)
    except OSError as error:
        raise Error(f"{where}, which cannot be read: {error.strerror}") from error
