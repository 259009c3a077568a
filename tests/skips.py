"""Turns a skipped test into a failure, so that no check passes by not running.

The variable ALLOW_SKIPS chooses: `listed` allows the reasons below and no others, and `none` allows
none. Without it any test may skip, as some must on other systems.
"""

import os
import re

import pytest

LISTED = [
    # What no set-up can supply.
    r"this processor has no \w+$",
    r"shared/data/.* is absent$",
    r"is neither cached nor downloadable",
    # These tests run with ALLOW_SKIPS=none in scripts/check-exports and scripts/check-plugins.
    r"^could not import '(torch|jax\.numpy)'",
    r"^scripts/check-plugins builds the real plugins$",
]


def is_allowed(reason):
    allowed = {"any": [""], "listed": LISTED, "none": []}[os.environ.get("ALLOW_SKIPS", "any")]
    return any(re.search(pattern, reason) for pattern in allowed)


def judged(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not is_allowed(reason):
            report.outcome = "failed"
            report.longrepr = f"skipped for a reason that tests/skips.py does not allow: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return judged((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return judged((yield))
