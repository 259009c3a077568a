"""The suite's own guard against passing by skipping."""

import os
import subprocess
import sys

import pytest

from references import ROOT

LISTED = "def test_it(): pytest.skip('this processor has no neon')"
UNLISTED = "def test_it(): pytest.importorskip('no_such_package')"
WHOLE_FILE = "pytest.importorskip('no_such_package')"


@pytest.mark.parametrize(
    ("source", "allowed", "passes"),
    [
        (LISTED, "listed", True),
        (LISTED, "none", False),
        (UNLISTED, "listed", False),
        (UNLISTED, "any", True),
        (WHOLE_FILE, "listed", False),
    ],
)
def test_a_skip_fails_unless_it_is_allowed(folder, source, allowed, passes):
    (folder / "test_one.py").write_text(f"import pytest\n{source}\n")
    variables = {"ALLOW_SKIPS": allowed, "PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "skips", "test_one.py"],
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode == 0) == passes, done.stdout
    assert ("tests/skips.py does not allow" in done.stdout) != passes
