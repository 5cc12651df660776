"""`torch.compile(module, backend="intel_graphics")`, which PyTorch finds through an entry point."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import compiling, notices
from ..dtypes import FLOATS
from ..errors import Error
from ..runtime import Model
from ..runtime.sizing import SizeError
from ..support.tensors import to_tensor
from ..target import family_of
from .graph import Graph
from .weights import digests

_OPTIONS = ("strict", "target", "device", "precision", "tuning_log", "untuned", "check")
_MOST_MODELS = 8
"""Models that are kept for one set of weights, where a graph needs one for each size or float."""


def backend(
    module: torch.fx.GraphModule, _examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    """`options` are those of `topi_intel.compile`, and `strict`. Inductor's `mode` has no meaning here."""
    options = dict(options or {})
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise Error(f"{unknown[0]!r} is no option of the intel_graphics backend; it takes {', '.join(_OPTIONS)}")
    if options.get("precision", "float32") not in FLOATS:
        raise Error(f"precision must be float32, float16 or bfloat16, not {options['precision']!r}")
    if options.get("target") is not None:
        family_of(options["target"])
    return _Compiled(module, bool(options.pop("strict", False)), options).run


class _Known(NamedTuple):
    """The models for one module's weights."""

    digests: Sequence[Any]
    models: dict[Any, Model]
    watchers: Sequence[weakref.ref[Any]]


class _Compiled:
    """One graph. It is compiled at its first call, and again for other weights."""

    def __init__(self, module: torch.fx.GraphModule, strict: bool, options: Mapping[str, Any]) -> None:
        self._module, self._graph, self._strict, self._options = module, Graph(module), strict, options
        self._weights = list(self._graph.weights)
        self._floats = list(self._graph.floats)
        """Python's floats are constants until one of them changes."""
        self._fixed = not self._graph.is_open
        self._refused = self._warned = False
        # Dynamo runs one graph for all modules of a kind, so each module's weights have models of their own.
        self._known: dict[tuple[int, ...], _Known] = {}
        self._latest: Sequence[Any] = ()
        self._changes: collections.Counter[int] = collections.Counter()
        self._lock = threading.Lock()

    @property
    def _constants(self) -> set[int]:
        return {*self._weights, *(self._graph.floats if self._fixed else self._floats)}

    def run(self, *args: Any) -> Any:
        if not self._refused:
            try:
                return self._graph.finish(args, self._outputs(args))
            except Error as error:
                if self._strict:
                    raise
                cause = str(error)
            # A bad input is PyTorch's to report, and no reason to warn.
            results = self._module(*args)
            if not self._warned:
                self._warned = True
                notices.warn(f"topi-intel leaves a graph to PyTorch: {cause}", stacklevel=2)
            return results
        return self._module(*args)

    def _outputs(self, args: Sequence[Any]) -> list[torch.Tensor]:
        if self._graph.changes_shared_memory(args):
            raise Error("it changes an input in place, which shares its memory with another")
        if self._graph.only_makes_views:
            return []
        while True:
            with self._lock:
                model, fixed = self._model(args), self._fixed
                inputs = self._graph.inputs(self._constants, fixed)
            try:
                return list(map(to_tensor, model.run([args[n] for n in inputs])))
            except SizeError:  # The exporter has fixed a size that Dynamo left open.
                if fixed:
                    raise
                self._fixed = True

    def _model(self, args: Sequence[Any]) -> Model:
        models = self._models(args)
        key = self._graph.fixed_values(args, self._constants, self._fixed)
        if models and key not in models and self._floats and not self._fixed:
            self._floats = []
            self._known.clear()
            return self._model(args)
        if key not in models:
            model = self._compile(args)
            models[key := self._graph.fixed_values(args, self._constants, self._fixed)] = model
            if len(models) > _MOST_MODELS:
                del models[next(iter(models))]
        return models[key]

    def _models(self, args: Sequence[Any]) -> dict[Any, Model]:
        """Those for the weights as they are now. They go when the weights change, or their module is dropped."""
        weights = [args[n] for n in self._weights]
        identity, now = tuple(map(id, weights)), digests(weights)
        if (known := self._known.get(identity)) is not None and known.digests == now:
            return known.models
        changed = [n for n, old, new in zip(self._weights, self._latest, now, strict=False) if old != new]
        if not any(isinstance(args[n], torch.nn.Parameter) for n in changed):
            self._changes.update(changed)
        # A buffer that changes again and again on its own is data, and becomes an input.
        if data := [n for n in changed if self._changes[n] > 1]:
            self._weights, self._latest = [n for n in self._weights if n not in data], ()
            self._known.clear()
            return self._models(args)
        forget = functools.partial(self._known.pop, identity)
        known = self._known[identity] = _Known(
            now, {}, [weakref.ref(each.untyped_storage(), forget) for each in weights]
        )
        self._latest = now
        return known.models

    def _compile(self, args: Sequence[Any]) -> Model:
        def compiled() -> Model:
            model = compiling.compile(self._graph.program(args, self._constants, self._fixed), **self._options)
            model.prepare()
            return model

        try:
            self._graph.check(args)
            if not self._fixed:
                with contextlib.suppress(Error):  # It may yet compile for each size.
                    return compiled()
                self._fixed = True
            return compiled()
        except Error:
            self._refused = not self._strict
            raise
