"""The one registry of workloads, templates and matchers. Importing this loads no TVM.

The built-in operators enter it as a user's do: by being imported. That happens at the first look-up, for
`topi_intel.operators` and for each entry point in the group of that name.
"""

from __future__ import annotations

import importlib
import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from . import notices
from .errors import Error

if TYPE_CHECKING:
    from .kernels.base import Template
    from .workloads import Workload

ENTRY_POINTS = "topi_intel.operators"


@dataclass(frozen=True)
class Matcher:
    """A rule that turns calls of some Relax operators into anchors."""

    operators: tuple[str, ...]
    rule: Callable[..., Any]
    last: bool
    """Whether it waits until all other matchers have seen the whole graph."""


_workloads: dict[str, type[Workload]] = {}
_templates: dict[str, Template[Any, Any]] = {}
_matchers: dict[tuple[str, str, tuple[str, ...]], Matcher] = {}
_converter_modules: set[str] = set()
_loaded = False
_revision = 0


def _built_in(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] == __package__


def _enter(table: dict[Any, Any], name: Any, entry: Any) -> None:
    """A user's entry replaces an earlier one of its name, as when a notebook's cell runs again."""
    global _revision
    if name in table and _built_in(table[name]) and not _built_in(entry) and not isinstance(entry, Matcher):
        raise Error(f"{name!r} is the name of a built-in operator or template, which logs rely on; choose another")
    table[name] = entry
    _revision += 1


def add_workload(kind: type[Workload]) -> None:
    """Make a class known by its `operator`."""
    _enter(_workloads, kind.operator, kind)


def add_template(template: Template[Any, Any]) -> None:
    """Make a template known by its name."""
    _enter(_templates, template.name, template)


def add_matcher(matcher: Matcher) -> None:
    """Offer calls to a matcher, ahead of those that were added before it."""
    _enter(_matchers, (matcher.rule.__module__, matcher.rule.__qualname__, matcher.operators), matcher)


def note_converter(*modules: str) -> None:
    """Record the modules that define and register an ONNX converter. The importer keeps the converters themselves."""
    _converter_modules.update(modules)


def _load() -> None:
    global _loaded
    if _loaded:
        return
    importlib.import_module(ENTRY_POINTS)
    _loaded = True
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:
            notices.warn(f"the operators of {entry.value!r} are left out, as loading raised {error!r}", stacklevel=2)


def workload(operator: str) -> type[Workload] | None:
    """The class of an operator's workloads. A built-in one is found without loading TVM."""
    if operator not in _workloads:
        _load()
    return _workloads.get(operator)


def operator_names() -> list[str]:
    """Those that `workload` knows."""
    _load()
    return sorted(_workloads)


def templates() -> Mapping[str, Template[Any, Any]]:
    """Every template by name, in the order in which they were added."""
    _load()
    return _templates


def matchers() -> list[Matcher]:
    """Every matcher, the newest first."""
    _load()
    return list(reversed(_matchers.values()))


def revision() -> int:
    """A number that changes with each entry, for caches of what was looked up."""
    return _revision


def additions() -> list[Any]:
    """The workload classes, templates and matchers from outside this package, as far as they are imported."""
    entries: list[Any] = [entry for entry in (*_workloads.values(), *_templates.values()) if not _built_in(entry)]
    return entries + [matcher for matcher in _matchers.values() if not _built_in(matcher.rule)]


def contributors() -> set[str]:
    """The top-level packages and scripts, other than this one, that have registered anything so far."""
    modules = _converter_modules | {getattr(entry, "rule", entry).__module__ for entry in additions()}
    return {str(module).partition(".")[0] for module in modules} - {__package__}


def adopt(entries: Sequence[Any]) -> None:
    """Enter another process's `additions`. Those from its script cannot be imported, so they come as copies."""
    for entry in entries:
        if isinstance(entry, type):
            add_workload(entry)
        elif isinstance(entry, Matcher):
            add_matcher(entry)
        else:
            add_template(entry)
