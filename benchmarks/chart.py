"""Draws the whole jobs of a run as a bar chart."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_FASTER, _SLOWER = "#2a7ab0", "#d1702b"

# By a case and the name of one of its rows: what the chart calls that.
JOBS = {
    ("disk", "8192² f64 in 192 MiB, cold cache"): "8192² product from disk, vs h5py + numpy",
    ("benzene", "benzene transform in 128 MiB"): "Four-index transform, vs h5py + opt_einsum",
    ("chemistry", "(ia|jb), 8-fold, 128 MiB"): "The same from packed integrals, vs PySCF",
    ("chemistry", "J and K, 8-fold, 128 MiB"): "J and K, vs PySCF",
    ("chemistry", "DF-MP2, 128 MiB"): "DF-MP2, vs PySCF",
    ("chemistry", "(T), 64 MiB"): "(T), vs PySCF",
    ("climate", "time mean, Zarr 3"): "Mean over time, vs xarray + Dask",
    ("climate", "anomalies to Zarr, Zarr 3"): "Anomalies, vs xarray + Dask",
    ("climate", "five EOFs, Zarr 3"): "Five EOFs, vs Dask",
    ("search", "top 10 of 256 queries"): "Top 10 among a million vectors, vs numpy",
    ("einsum_benchmark", "geometric mean"): "Nine tensor networks, vs numpy or PyTorch",
    ("inner_loops", "DMRG2 in quimb, bond 96"): "DMRG in quimb, vs numpy",
    ("torch_model", "generating 48 tokens, bits=8"): "A language model in int8, vs PyTorch in f32",
}


def draw(results: dict[str, Any], rows: list[dict[str, Any]]) -> Figure:
    ratios = [row["ratio"] for row in rows]
    figure = Figure(figsize=(8.5, 1.0 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = [_FASTER if ratio >= 1 else _SLOWER for ratio in ratios]
    bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios], padding=3)
    labels = [JOBS[row["case"], row["name"]] for row in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=0.8)

    low, high = math.log2(min(*ratios, 1)), math.log2(max(*ratios, 2))
    margin = 0.22 * (high - low)  # Room for the bars' labels.
    axes.set_xscale("log")
    ticks = [2.0**power for power in range(math.floor(low), math.ceil(high) + 1)]
    axes.set_xticks(ticks, [f"{tick:.2g}×" for tick in ticks])
    axes.set_xlim(2 ** (low - margin), 2 ** (high + margin))
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel("einstream's speed over the peer's")

    figure.suptitle(title(results))
    return figure


def title(results: dict[str, Any]) -> str:
    machine = "{cpu}, {threads} threads".format(**results["machine"])
    return f"{machine} (smoke test, toy sizes)" if results["small"] else machine


def use_style() -> None:
    # With a fixed salt and no date, the same results give the same file.
    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "0"})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="written by benchmarks/run --json")
    parser.add_argument("output", type=Path, help="an .svg file")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    by_name = {(row["case"], row["name"]): row for row in results["rows"]}
    rows = [by_name[name] for name in JOBS if name in by_name]
    if not rows:
        parser.error(f"{arguments.results} holds no headline row")
    use_style()
    draw(results, rows).savefig(arguments.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
