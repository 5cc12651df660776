"""The `topi-intel` command.

Each command is a module here, named in `COMMANDS`, with `add_arguments(parser)` and `execute(args)`; its docstring
is its help. All are imported at the start, so they import TVM and ONNX only inside `execute`.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import Error
from ..support.text import printable
from .interrupts import plain_interrupts

__all__ = ["main"]

COMMANDS = (
    "devices",
    "run",
    "generate",
    "compile",
    "bench",
    "tune",
    "log",
    "serve",
    "inspect",
    "selftest",
    "cache",
)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="topi-intel", description="Compile and run networks on Intel Graphics.")
    parser.add_argument("--version", action="version", version=f"topi-intel {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f".{name}", __name__)
        summary = (module.__doc__ or "").partition("\n")[0]
        # An abbreviation that works today would break when an option is added.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0, or 1 for a user's mistake; wrong usage exits with 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may be in a script that the terminal lacks.
    try:
        with plain_interrupts():
            return _execute(sys.argv[1:] if argv is None else argv)
    except Error as error:
        message = "\n".join(map(printable, str(error).split("\n")))
    except MemoryError:
        message = "out of memory; use a smaller batch or image"
    except KeyboardInterrupt:
        print("topi-intel: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    print(f"topi-intel: error: {message}", file=sys.stderr)
    return 1


def _execute(words: Sequence[str]) -> int:
    # These take a moment to load, and Ctrl-C must be handled by then.
    from .options import join_shapes
    from .progress import reporting

    args = build_parser().parse_args(join_shapes(words))
    with reporting():
        status = args.execute(args) or 0
    sys.stdout.flush()
    return status
