"""The loop over a benchmark's cases."""

from __future__ import annotations

import argparse
import itertools
import tempfile
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from engines import Case, make_case

T = TypeVar("T")
Spec = tuple[Any, ...]
"""A source, and perhaps a batch and a size, as `make_case` takes them."""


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
