"""Compares a part of the public surface with its record in tests/surface."""

import os

from references import ROOT


def check_surface(name, entries):
    """With UPDATE_SURFACE=1, additions are recorded. A line is only ever removed by hand."""
    path = ROOT / "tests/surface" / f"{name}.txt"
    recorded, found = set(path.read_text("utf-8").splitlines()), set(entries)
    assert not sorted(recorded - found), "gone or changed, which breaks users' programs"
    if os.environ.get("UPDATE_SURFACE"):
        path.write_text("".join(f"{line}\n" for line in sorted(found)), "utf-8")
    else:
        assert not sorted(found - recorded), "new: hide it, or record it with UPDATE_SURFACE=1"
