"""Settings at run time."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from einstream import _native

# What `config` has set, as the engine was told.
_changed: dict[str, str | None] = {}


def _text(key: str, value: Any) -> str | None:
    """A value as its flag would have it."""
    if value is None:
        return None
    items = value if isinstance(value, (list, tuple)) else [value]
    if key == "plugins":
        return os.pathsep.join(os.path.abspath(os.path.expanduser(item)) for item in items)
    return ",".join(map(str, items))


def _apply(changes: Mapping[str, str | None]) -> list[dict[str, Any]]:
    settings: list[dict[str, Any]] = json.loads(_native.configure(list(changes.items())))
    _changed.update(changes)
    return settings


class Config(Mapping[str, Any]):
    """Each setting's value. The end of a `with` block takes back the call that made it."""

    sources: dict[str, str]
    """Where each value came from."""

    def __init__(self, changes: Mapping[str, str | None]) -> None:
        self._before = {key: _changed.get(key) for key in changes}
        settings = _apply(changes)
        self._values = {own["key"]: own["value"] for own in settings}
        self.sources = {own["key"]: own["source"] for own in settings}

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __enter__(self) -> Mapping[str, Any]:
        return self

    def __exit__(self, *_: object) -> None:
        _apply(self._before)

    def __repr__(self) -> str:
        return "\n".join(f"{key:10} {self[key]!r:20} {self.sources[key]}" for key in self)


def config(**settings: Any) -> Config:
    """Changes the defaults of every thread's later calls, and returns all the settings.

    The keys are those of `einstream.toml`: `memory`, `threads`, `backend`, `rebalance`, `plugins`,
    `scratch`, `rtol`, `atol` and `precision`. `None` takes a change back. The files and the
    environment are read again.

    >>> with es.config(backend="scalar", memory="1GiB"):
    ...     es.config()["memory"]
    1073741824
    """
    return Config({key: _text(key, value) for key, value in settings.items()})
