"""Draws speed against measured error, beside numpy, from the rows of the `accuracy` case."""

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from benchmarks.chart import title, use_style

_OURS, _NUMPY = "#2a7ab0", "#d1702b"


class Point(NamedTuple):
    error: float
    speed: float
    label: str


def draw(results: dict[str, Any], rows: list[dict[str, Any]]) -> Figure:
    points = sorted(Point(row["error"], row["ratio"], row["name"].split(", ")[1]) for row in rows)
    ours = [point for point in points if not point.label.startswith("numpy")]
    numpy = [Point(rows[0]["peer_error"], 1, rows[0]["against"])]
    numpy += [point for point in points if point not in ours]

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    # Our labels go above their points and numpy's below, since the two may all but coincide.
    for name, series, colour, style, side in (
        ("einstream, check included", ours, _OURS, "o-", 1),
        ("numpy", numpy, _NUMPY, "s", -1),
    ):
        errors, speeds = [point.error for point in series], [point.speed for point in series]
        axes.plot(errors, speeds, style, color=colour, label=name, linewidth=1)
        for error, speed, label in series:
            axes.annotate(
                f"{label}\n{speed:.2f}×",
                (error, speed),
                (0, 18 * side),
                textcoords="offset points",
                ha="center",
                va="center",
                color=colour,
            )
    axes.set_xscale("log")
    axes.margins(x=0.08)
    axes.set_ylim(0, 1.22 * max(point.speed for point in [*ours, *numpy]))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("measured relative error")
    axes.set_ylabel("speed over numpy's in f64")
    axes.legend(loc="upper left", frameon=False)
    size = rows[0]["name"].split("³")[0]
    figure.suptitle(f"A {size}³ Gaussian product; {title(results)}")
    return figure


def main() -> None:
    program = "python -m benchmarks.accuracy_chart"
    parser = argparse.ArgumentParser(prog=program, description=__doc__)
    parser.add_argument("results", type=Path, help="written by benchmarks/run accuracy --json")
    parser.add_argument("output", type=Path, help="an .svg file")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    rows = [row for row in results["rows"] if row["case"] == "accuracy" and row["peer_error"]]
    if not rows:
        parser.error(f"{arguments.results} holds no in-memory row of the accuracy case")
    use_style()
    draw(results, rows).savefig(arguments.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
