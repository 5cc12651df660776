"""Show the caches of models, kernels and binaries, or clear them."""

from __future__ import annotations

import argparse

from ..support import cache
from ..support.text import printable, table
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show", help="(default: show)")
    options.add_json(parser)


def execute(args: argparse.Namespace) -> None:
    limit = cache.limit()
    if args.action == "clear":
        for store in cache.CACHES:
            store.clear()
    sizes = {store.name: [entry.size for entry in store.entries()] for store in cache.CACHES}
    if args.json:
        caches = {name: {"entries": len(each), "bytes": sum(each)} for name, each in sizes.items()}
        options.print_json({"folder": str(cache.folder()), "limit_bytes": limit, "caches": caches})
        return
    rows = [[name, len(each), f"{sum(each) / 1e6:.1f}"] for name, each in sizes.items()]
    print(printable(f"{cache.folder()}, at most {limit / 1e6:g} MB"))
    print(table(["cache", "entries", "MB"], rows, "<>>"))
