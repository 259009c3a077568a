"""A line of results, and how it prints."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

Unit = Literal["seconds", "bytes", "flops", "error"]

_COLUMNS = "{:<44} {:>11} {:>11} {:>7} {:<13} {:<8} {:<6}  {}"


@dataclass(frozen=True)
class Row:
    """Our figure beside a peer's, or beside a bound."""

    name: str
    against: str
    ours: float | None = None
    peer: float | None = None
    unit: Unit = "seconds"
    ratio: float | None = None
    spread: tuple[float, float] | None = None
    target: float | None = None
    # A speed is peer/ours and must reach its target; a cost is ours/peer and must not pass it.
    is_cost: bool = False
    note: str = ""
    # The measured relative errors of both results, where the sides trade accuracy for speed.
    error: float | None = None
    peer_error: float | None = None

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        if self.ratio is None:  # A cost whose bound is zero.
            return self.ours == 0
        return self.ratio <= self.target if self.is_cost else self.ratio >= self.target

    def __str__(self) -> str:
        return _COLUMNS.format(
            self.name,
            quantity(self.ours, self.unit),
            quantity(self.peer, self.unit),
            "" if self.ratio is None else f"{self.ratio:.3f}",
            "" if self.spread is None else "({:.2f}-{:.2f})".format(*self.spread),
            "" if self.target is None else f"{'<=' if self.is_cost else '>='} {self.target:g}",
            {None: "", True: "met", False: "MISSED"}[self.met],
            f"{self.against}; {self.note}" if self.note else self.against,
        )


def heading(case: str) -> str:
    return _COLUMNS.format(f"== {case}", "ours", "peer", "ratio", "", "target", "", "against")


def quantity(value: float | None, unit: Unit) -> str:
    if value is None:
        return ""
    if unit == "bytes":
        return f"{value / 2**20:.1f} MiB"
    if unit == "flops":
        return f"10^{math.log10(value):.2f}"
    if unit == "error":
        return f"{value:.3%}"
    if value < 1e-3:
        return f"{value * 1e6:.1f} us"
    return f"{value * 1e3:.1f} ms" if value < 1 else f"{value:.2f} s"


def cost(
    name: str, against: str, ours: float, bound: float, unit: Unit, target: float | None
) -> Row:
    """A row for something that we should need little of."""
    ratio = ours / bound if bound else None
    return Row(name, against, ours, bound, unit, ratio, target=target, is_cost=True)


def summary(rows: Sequence[Row], against: str, mean_target: float) -> Iterator[Row]:
    """The geometric mean of `rows`, and the worst of them."""
    ratios = {row.ratio: row for row in rows if row.ratio is not None}
    if not ratios:
        return
    mean = statistics.geometric_mean(row.ratio for row in rows if row.ratio is not None)
    yield Row(f"geometric mean of {len(rows)}", against, ratio=mean, target=mean_target)
    worst = ratios[min(ratios)]
    yield Row(
        f"worst of {len(rows)}",
        against,
        ratio=worst.ratio,
        # Where targets differ, the worst row may meet its own while a better one misses.
        target=worst.target if len({row.target for row in rows}) == 1 else None,
        note=worst.name,
    )
