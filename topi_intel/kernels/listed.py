"""The entries of the tables in schedules/, as plain values. They are the untuned choices, and join each space."""

from __future__ import annotations

import functools
import itertools
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from ..support.paths import data_folder
from ..workloads import BYTES

Row = tuple[dict[str, Any], float]
"""A config's knobs, and its rate."""
_OF_BYTES = "-int8"
"""After a template's name: the entries that take the place of its others for int8 and uint8."""
_MORE = "-more"
"""After a template's name: entries that follow those of the base table, rather than take their place."""


def combinations(knobs: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each way to give every knob one of its values."""
    return (dict(zip(knobs, values, strict=True)) for values in itertools.product(*knobs.values()))


@functools.cache
def _rows(table: str) -> dict[str, list[Row]]:
    """By template. For a template that it leaves out, those of the table that it names as `base`."""
    content = tomllib.loads((data_folder("schedules") / f"{table}.toml").read_text(encoding="utf-8"))
    rows = dict(_rows(content.pop("base"))) if "base" in content else {}
    for name, entries in content.items():
        key = name.removesuffix(_MORE)
        rows[key] = list(rows[key]) if key != name else []
        for entry in entries:
            knobs = {knob: value if isinstance(value, list) else [value] for knob, value in entry["config"].items()}
            rows[key] += [(each, entry["rate"]) for each in combinations(knobs)]
    return rows


def listed(table: str, template: str, dtype: str) -> list[Row]:
    """What a table lists for a template, on data of a type."""
    rows = _rows(table)
    return rows.get(template + _OF_BYTES * (dtype in BYTES)) or rows.get(template, [])
