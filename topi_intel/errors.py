"""The errors and warnings that a user can cause."""


class Error(Exception):
    """Base of every error that a user can cause. The message names the cause and the way out."""


class TuningLogWarning(UserWarning):
    """A tuning log holds something that cannot be used."""
