"""Times einstream beside its peers. Exits with 1 if a case fails to run or a result is wrong."""

import argparse
import dataclasses
import importlib
import json
import sys
import traceback
from pathlib import Path

from benchmarks import cases, machine, rows
from benchmarks.harness import ROOT, Settings


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases.NAMES))
    parser.add_argument("--pairs", type=int, default=5, metavar="N", help="timed pairs a row (5)")
    parser.add_argument("--only", default="", metavar="SUBSTRING", help="choose rows by name")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    parser.add_argument(
        "--data",
        type=Path,
        default=ROOT / "target" / "bench-data",
        metavar="DIR",
        help="where generated inputs are kept (target/bench-data)",
    )
    parser.add_argument("--small", action="store_true", help="toy sizes, for a smoke test")
    arguments = parser.parse_args()
    for name in arguments.cases:
        if name not in cases.NAMES:
            parser.error(f"no case '{name}': choose from {', '.join(cases.NAMES)}")
    if arguments.pairs < 1:
        parser.error(f"--pairs is {arguments.pairs}, but must be at least 1")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    settings = Settings(arguments.pairs, arguments.only, arguments.data.resolve(), arguments.small)
    settings.data.mkdir(parents=True, exist_ok=True)

    machine.choose_tblis_kernel()
    description = machine.describe()
    for key, value in description.items():
        print(f"{key}: {value}")
    print(f"ratios: median (min-max) of {settings.pairs} alternating pairs")
    print("  under a '>=' target peer/ours, so higher is better; under a '<=' target ours/peer")
    if settings.small:
        print("SMOKE TEST: toy sizes, so these figures mean nothing")

    records: list[dict[str, object]] = []
    results = {
        "schema": 1,
        "machine": description,
        "pairs": settings.pairs,
        "small": settings.small,
        "rows": records,
    }
    failed = []
    for name in arguments.cases or cases.NAMES:
        print(f"\n{rows.heading(name)}", flush=True)
        try:
            for row in importlib.import_module(f"benchmarks.cases.{name}").run(settings):
                print(row, flush=True)
                records.append({"case": name, **dataclasses.asdict(row), "met": row.met})
                # Rewritten after each row, so that an interrupted run keeps what it measured.
                if arguments.json:
                    arguments.json.write_text(json.dumps(results, indent=1) + "\n")
        except Exception:  # noqa: BLE001 - one broken case should not cost the others.
            traceback.print_exc()
            failed.append(name)
    if failed:
        print(f"\nfailed: {', '.join(failed)}", file=sys.stderr)
    elif not records:
        print("\nno row was run", file=sys.stderr)
    return 1 if failed or not records else 0


if __name__ == "__main__":
    sys.exit(main())
