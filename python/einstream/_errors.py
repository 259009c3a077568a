"""The exceptions. Each is an `Error`, and also the built-in one that its cause calls for."""

import re
import sys
import warnings


class Error(Exception):
    """The base of einstream's exceptions.

    Each is also a `ValueError`, `TypeError`, `IndexError`, `OSError` or `MemoryError`.
    """


class RequestError(Error, ValueError):
    """The expression, an option or the combination of operands is wrong."""


class KindError(Error, TypeError):
    """An argument has the wrong type, or a cast is not allowed."""


class RangeError(Error, IndexError, ValueError):
    """An index or an axis is out of range."""


class NotFoundError(Error, FileNotFoundError):
    """A file or an array does not exist."""


class InputError(Error, OSError, ValueError):
    """An input is damaged or not supported."""


class ExistsError(Error, FileExistsError):
    """The output exists."""


class BudgetError(Error, MemoryError):
    """The memory budget is too small."""


class StorageError(Error, OSError):
    """Reading or writing failed."""


class AccuracyWarning(UserWarning):
    """`rtol` is not known to be met. The result is kept, and is the best that could be had."""


class BackendWarning(UserWarning):
    """A back end or a setting could not be used, and the work went on without it."""


_BY_KIND: dict[str, type[Error]] = {
    "Request": RequestError,
    "NotFound": NotFoundError,
    "Input": InputError,
    "Exists": ExistsError,
    "Memory": BudgetError,
}


def _with_keywords(message: str) -> str:
    """A message of the engine, with keywords in place of the command's flags."""
    message = re.sub(r" \((-o|--memory)\)", "", message)
    message = re.sub(r"--memory (\d+[KM]iB)", r'memory="\1"', message)
    message = re.sub(r"(?<!\S)--(overwrite|resume|asymmetric)\b", r"\1=True", message)
    message = re.sub(
        r"(?<!\S)--(memory|threads|scratch|chunks|dtype|format|bits|per|precision|[ar]tol)\b",
        r"\1=",
        message,
    )
    return message


def from_native(kind: str, message: str) -> Error:
    """The exception for an error of the engine."""
    return _BY_KIND.get(kind, StorageError)(_with_keywords(message))


def _warn(message: str, category: type[Warning]) -> None:
    """Warns at the line that called into this package."""
    level = 2
    while sys._getframe(level - 1).f_globals.get("__package__") == __package__:
        level += 1
    warnings.warn(message, category, stacklevel=level)


def warn_if_inaccurate(message: str | None) -> None:
    """Gives the engine's warning about a tolerance, if there is one."""
    if message is not None:
        _warn(_with_keywords(message), AccuracyWarning)


def warn_of_time(message: str) -> None:
    """Gives the engine's warning about a job that would never end."""
    _warn(_with_keywords(message), RuntimeWarning)


def warn_deprecated(old: str, since: str, new: str) -> None:
    """Says that `old`, which goes on working, has had a successor since the release `since`."""
    _warn(f"{old} is deprecated since einstream {since}; use {new}", DeprecationWarning)


def relay(messages: list[tuple[bool, str]]) -> None:
    """Passes on what the engine said: warnings as such, and the rest to the logger."""
    import logging

    for is_warning, message in messages:
        if is_warning:
            _warn(_with_keywords(message), BackendWarning)
        else:
            logging.getLogger("einstream").info("%s", message)
