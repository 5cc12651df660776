"""The loop that feeds a language model its own tokens."""

from __future__ import annotations

import inspect
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..compiling import compile
from ..errors import Error
from ..support.files import PathLike
from ..support.model_folders import read_folder
from .sampling import Sampler, is_count

_PIECE = 1024
"""The most tokens in one call. A longer prompt goes in pieces, which bounds its masks and temporaries."""


class Decoder:
    """A decoder-only language model, in a folder as ONNX Runtime GenAI's builder or Optimum writes it.

    `options` are those of `compile`.
    """

    def __init__(self, folder: PathLike, **options: Any) -> None:
        for name in sorted(options.keys() - (inspect.signature(compile).parameters.keys() - {"source", "state"})):
            raise Error(f"a Decoder has no option {name!r}; it takes those of compile, but finds the state itself")
        self._folder = read_folder(folder)
        self.model = compile(self._folder.file, state=self._folder.ports, **options)  # type: ignore[arg-type]
        """Its first output is the last position's logits."""
        known = self._folder.ports[:3]
        for port in (port for port in self.model.inputs if port.name not in known):
            raise Error(f"the model has the input {port.name!r}, which a Decoder cannot make; give its value in params")
        self._lock = threading.Lock()
        self._cached: list[int] | None = None
        """The tokens of the call that has filled the cache."""

    def generate(
        self,
        tokens: Iterable[int],
        max_new_tokens: int | None = None,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Yields the tokens that follow a prompt, until an end token, `max_new_tokens`, or the end of the context."""
        prompt, sample, context = self._checked(tokens), Sampler(temperature, top_k, top_p, seed), self._folder.context
        if max_new_tokens is not None and not is_count(max_new_tokens, 0):
            raise Error(f"max_new_tokens must be a whole number, 0 or more, not {max_new_tokens!r}")
        if context is not None and len(prompt) > context:
            raise Error(f"the prompt has {len(prompt):,} tokens, and the model's context holds {context:,}; shorten it")
        return itertools.islice(self._tokens(prompt, sample), max_new_tokens)

    def _checked(self, tokens: Any) -> list[int]:
        try:
            prompt = list(tokens.tolist() if hasattr(tokens, "tolist") else tokens)
        except TypeError:
            prompt = [tokens, None]
        if isinstance(tokens, str | bytes) or not all(is_count(each, -(2**63)) for each in prompt):
            raise Error("a prompt is one flat list of tokens, which are whole numbers; encode text with a tokenizer")
        if not prompt:
            raise Error("the prompt is empty; give at least one token")
        words = self.model.outputs[0].shape[-1]
        for token in (each for each in prompt if not 0 <= each < words):
            raise Error(f"the token {token} is outside the model's vocabulary of {words:,}; use the model's tokenizer")
        return prompt

    def _tokens(self, tokens: list[int], sample: Sampler) -> Iterator[int]:
        context = self._folder.context
        while context is None or len(tokens) <= context:
            tokens.append(sample(self._logits(tokens)))
            yield tokens[-1]
            if tokens[-1] in self._folder.end_tokens:
                return

    def _logits(self, tokens: list[int]) -> np.ndarray:
        """After these tokens. If another call has used the cache meanwhile, it is filled again."""
        with self._lock:
            first, self._cached = len(tokens) - 1 if self._cached is tokens else 0, None
            if not first:
                self.model.reset()
            for start in range(first, len(tokens), _PIECE):
                stop = min(start + _PIECE, len(tokens))
                rows = np.array(tokens[start:stop]), np.ones(stop, np.int64), np.arange(start, stop)
                made = dict(zip(self._folder.ports, rows, strict=False))
                logits = self.model.run([made[port.name][None] for port in self.model.inputs])[0]
            self._cached = tokens
            return logits.reshape(-1)
