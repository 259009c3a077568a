"""The exceptions. Each is an `Error`, and also the built-in one that its cause calls for."""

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


class NotLazyError(KindError):
    """The engine has no form of an operation for these arguments, though numpy may have."""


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
    """`rtol` is not known to be met, or quantizing went worse than asked. The result is kept."""


class BackendWarning(UserWarning):
    """A back end or a setting could not be used, and the work went on without it."""


class MemoryWarning(UserWarning):
    """A function of numpy is about to hold a large tensor in memory."""


_BY_KIND: dict[str, type[Error]] = {
    "Request": RequestError,
    "NotFound": NotFoundError,
    "Input": InputError,
    "Exists": ExistsError,
    "Memory": BudgetError,
}


def from_native(kind: str, message: str) -> Error:
    """The exception for an error of the engine."""
    return _BY_KIND.get(kind, StorageError)(message)


def _warn(message: str, category: type[Warning]) -> None:
    """Warns at the line that called into this package."""
    level = 2
    while sys._getframe(level - 1).f_globals.get("__package__") == __package__:
        level += 1
    warnings.warn(message, category, stacklevel=level)


def warn_if_inaccurate(message: str | None) -> None:
    """Gives the engine's warning about accuracy, if there is one."""
    if message is not None:
        _warn(message, AccuracyWarning)


def warn_of_time(message: str) -> None:
    """Gives the engine's warning about a job that would never end."""
    _warn(message, RuntimeWarning)


def warn_of_memory(message: str) -> None:
    """Says that a large tensor is about to be loaded."""
    _warn(message, MemoryWarning)


def warn_of_detour(message: str) -> None:
    """Says that something is done in a slower way than it could be."""
    _warn(message, BackendWarning)


def warn_deprecated(old: str, since: str, new: str) -> None:
    """Says that `old`, which goes on working, has had a successor since the release `since`."""
    _warn(f"{old} is deprecated since einstream {since}; use {new}", DeprecationWarning)


def relay(messages: list[tuple[bool, str]]) -> None:
    """Passes on what the engine said: warnings as such, and the rest to the logger."""
    import logging

    for is_warning, message in messages:
        if is_warning:
            _warn(message, BackendWarning)
        else:
            logging.getLogger("einstream").info("%s", message)
