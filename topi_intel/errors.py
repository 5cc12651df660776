"""The errors and warnings that a user can cause."""

import contextlib
import os
import traceback
from collections.abc import Iterator


class Error(Exception):
    """Base of every error that a user can cause. The message names the cause and the way out."""

    def __str__(self) -> str:
        """Names from a user's model may hold control codes, which must not reach a terminal."""
        from .support.text import printable  # This module loads inside `import tvm`, and brings no other with it.

        return "\n".join(map(printable, super().__str__().split("\n")))


class TuningLogWarning(UserWarning):
    """A tuning log holds something that cannot be used."""


@contextlib.contextmanager
def reporting_failure_in(stage: str) -> Iterator[None]:
    """Turns an unforeseen exception into a short `Error`. Its traceback, through TVM, can be thousands of lines."""
    try:
        yield
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if os.path.isfile(each.filename)]
        where = f"{os.path.basename(frames[-1].filename)}, line {frames[-1].lineno}" if frames else "TVM"
        cause = " ".join(str(error).split())[:300]
        raise Error(
            f"the compiler failed in {stage}, with {type(error).__name__} at {where}: {cause}\n"
            "Unless that is in code of your own, it is a fault of topi-intel: please report it, with the model"
        ) from None
