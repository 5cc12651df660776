"""Files from Hugging Face, through its own client and cache."""

import importlib
from pathlib import Path
from types import ModuleType

import numpy as np

from ..errors import Error


def require(module: str, package: str, purpose: str) -> ModuleType:
    """Import a library that only some features need."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(f"{purpose} needs the package {package}: pip install {package}") from error


def download(repository: str, filename: str) -> Path:
    client = require("huggingface_hub", "huggingface_hub", f"downloading {repository}")
    try:
        return Path(client.hf_hub_download(repository, filename))
    except Exception as error:  # The client lets its transport's errors through, and they share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise Error(
            f"cannot download {filename} of {repository} from Hugging Face ({cause}); check the network connection"
        ) from error


def read_weights(repository: str) -> dict[str, np.ndarray]:
    reader = require("safetensors.numpy", "safetensors", "reading trained weights")
    path = download(repository, "model.safetensors")
    try:
        return reader.load_file(path)
    except (OSError, importlib.import_module("safetensors").SafetensorError) as error:
        raise Error(f"the weights in {path} are damaged ({error}); delete the file to download it again") from error
