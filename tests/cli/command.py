"""Runs the `einstream` command as a user would."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from references import ROOT, folder_contents, least_budget

# Only there to end a run that hangs.
TIMEOUT_SECONDS = 300

# A child's peak resident size starts at its parent's, so the parent has to be small.
LAUNCHER = """
import os, sys
child = os.fork()
if child == 0:
    os.dup2(2, 1)
    os.execv(sys.argv[1], sys.argv[1:])
_, status, usage = os.wait4(child, 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def heed_interrupts():
    """A child's `preexec_fn`, since a shell's background job starts with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Command:
    def __init__(self):
        self.path = ROOT / os.environ.get("EINSTREAM", "target/release/einstream")
        if not self.path.is_file():
            pytest.fail(f"{self.path} is missing; run `cargo build --release` or set EINSTREAM")

    def line(self, *args):
        return [str(self.path), *map(str, args)]

    def attempt(self, *args, launcher=(), **options):
        """The finished process. It may have failed, but has not panicked."""
        done = subprocess.run(
            [*launcher, *self.line(*args)],
            capture_output=True,
            encoding="utf-8",
            timeout=TIMEOUT_SECONDS,
            check=False,
            **options,
        )
        assert "panicked" not in done.stderr, done.stderr
        return done

    def run(self, *args, **options):
        """The standard output of a run that succeeds."""
        done = self.attempt(*args, **options)
        assert done.returncode == 0, f"{self.line(*args)}: {done.stderr}"
        return done.stdout

    def einsum(self, *args, least=False):
        """With `least`, runs in the least memory that the command accepts."""
        budget = ["--memory", self.least_budget(*args)] if least else []
        return self.run("einsum", *args, *budget)

    def printed(self, *args, least=False):
        return json.loads(self.einsum(*args, least=least))

    def report(self, *args, least=False):
        self.einsum(*args, "--report", "report.json", least=least)
        return json.loads(Path("report.json").read_text())

    def plan(self, *args):
        return json.loads(self.run("plan", *args, "--json"))

    def arrays(self, location):
        return json.loads(self.run("info", location, "--json"))["arrays"]

    def least_budget(self, *args):
        done = self.attempt("einsum", *args, "--memory", 1)
        assert done.returncode == 2, done.stderr
        return least_budget(done.stderr)

    def refusal(self, *args, **options):
        """The message of a run that is refused, and leaves every file as it was."""
        before = folder_contents(".")
        done = self.attempt(*args, **options)
        assert done.returncode == 2, f"status {done.returncode}: {done.stderr}"
        assert done.stdout == ""
        assert done.stderr.strip()
        assert folder_contents(".") == before
        return done.stderr

    def peak_resident_bytes(self, *args):
        if not hasattr(os, "wait4"):
            pytest.skip("this system does not report a child's peak resident size")
        return int(self.run(*args, launcher=[sys.executable, "-I", "-S", "-c", LAUNCHER]))
