"""A language model's folder, as ONNX Runtime GenAI's builder or Optimum writes it."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Error
from .files import PathLike

_FILES = ("model.onnx", "decoder_model_merged.onnx", "onnx/model.onnx", "onnx/decoder_model_merged.onnx")
_CONTEXTS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len")


class DecoderPorts(NamedTuple):
    """What a decoder's inputs and outputs are called. `%d` stands for a layer's number."""

    input_ids: str = "input_ids"
    attention_mask: str = "attention_mask"
    position_ids: str = "position_ids"
    logits: str = "logits"
    past_key_names: str = "past_key_values.%d.key"
    past_value_names: str = "past_key_values.%d.value"
    present_key_names: str = "present.%d.key"
    present_value_names: str = "present.%d.value"


@dataclass(frozen=True)
class ModelFolder:
    file: Path
    ports: DecoderPorts
    context: int | None
    """The most tokens that the model can see, if the folder says."""
    end_tokens: frozenset[int]


def _settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise Error(f"cannot read {str(path)!r} ({error}); export or download the model again") from error
    if not isinstance(settings, dict):
        raise Error(f"{str(path)!r} holds no settings; export or download the model again")
    return settings


def read_folder(folder: PathLike) -> ModelFolder:
    """What the folder's settings say of its model."""
    if not isinstance(folder, str | os.PathLike) or not os.path.isdir(folder):
        shown = os.fspath(folder) if isinstance(folder, os.PathLike) else folder
        raise Error(f"{shown!r} is not a folder; give one that ONNX Runtime GenAI's builder or Optimum has written")
    root = Path(folder)
    genai, config, generation = (_settings(root / f"{name}config.json") for name in ("genai_", "", "generation_"))
    if not (genai or config):
        raise Error(f"{str(root)!r} has neither genai_config.json nor config.json; give the whole exported folder")
    try:
        model = genai.get("model", {})
        if config.get("is_encoder_decoder") or "encoder" in model:
            raise Error(f"{str(root)!r} holds a model with an encoder; compile its parts with topi_intel.compile")
        decoder = model.get("decoder", {})
        names = decoder.get("inputs", {}) | decoder.get("outputs", {})
        ports = DecoderPorts(**{field: str(names[field]) for field in DecoderPorts._fields if field in names})
        files = [root / name for name in ([decoder["filename"]] if "filename" in decoder else _FILES)]
        context = next((int(own[key]) for own in (model, config) for key in _CONTEXTS if own.get(key)), None)
        ends: Any = next(
            (own["eos_token_id"] for own in (model, generation, config) if own.get("eos_token_id") is not None), []
        )
        end_tokens = frozenset(map(int, ends if isinstance(ends, list) else [ends]))
    except (AttributeError, TypeError, ValueError) as error:
        raise Error(f"the settings in {str(root)!r} are not valid ({error}); export the model again") from error
    files += [] if "filename" in decoder or len(others := [*root.glob("*.onnx")]) != 1 else others
    if (file := next((each for each in files if each.exists()), None)) is None:
        raise Error(f"{str(root)!r} has no {files[0].name}; export the model to ONNX, with its cache")
    return ModelFolder(file, ports, context, end_tokens)
