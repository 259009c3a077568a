"""Progress in a terminal or a notebook."""

import sys
import time
from collections.abc import Callable
from typing import Any

# A run that ends sooner than this shows nothing.
_DELAY_SECONDS = 0.5
_REFRESH_SECONDS = 0.2
_WIDTH = 30


def _notebook_display() -> Callable[..., Any] | None:
    """IPython's `display`, if this is a notebook's kernel."""
    ipython = sys.modules.get("IPython")
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        return None
    display: Callable[..., Any] = ipython.display.display
    return display


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class Bar:
    """One run's progress. `option` is the user's `progress=`."""

    def __init__(self, option: bool | Callable[[float], object] | None) -> None:
        self._callback = option if callable(option) else None
        self._display = _notebook_display()
        is_watched = self._display is not None or (sys.stderr is not None and sys.stderr.isatty())
        self._is_shown = is_watched if option is None else option is True
        self._start = time.monotonic()
        self._due = self._start + _DELAY_SECONDS
        self._line = ""
        self._handle: Any = None

    def show(self, share: float) -> None:
        """Hears that `share` of the work is done."""
        now = time.monotonic()
        if self._callback is not None:
            self._callback(share)
        elif self._is_shown and now >= self._due:
            self._due = now + _REFRESH_SECONDS
            gone = now - self._start
            left = _clock(gone * (1 - share) / share) if share > 0 else "?"
            bar = ("#" * int(share * _WIDTH)).ljust(_WIDTH, ".")
            self._write(f"einstream [{bar}] {share:4.0%}  {_clock(gone)} gone, {left} left")

    def close(self) -> None:
        """Clears the bar."""
        if self._line:
            self._write("")

    def _write(self, line: str) -> None:
        if self._display is None:
            print(f"\r{line.ljust(len(self._line))}\r", end="", file=sys.stderr, flush=True)
        elif self._handle is None:
            self._handle = self._display({"text/plain": line}, raw=True, display_id=True)
        else:
            self._handle.update({"text/plain": line}, raw=True)
        self._line = line
