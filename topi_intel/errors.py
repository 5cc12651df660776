"""The errors and warnings that a user can cause."""

from .support.text import printable


class Error(Exception):
    """Base of every error that a user can cause. The message names the cause and the way out."""

    def __str__(self) -> str:
        """Names from a user's model may hold control codes, which must not reach a terminal."""
        return "\n".join(map(printable, super().__str__().split("\n")))


class TuningLogWarning(UserWarning):
    """A tuning log holds something that cannot be used."""
