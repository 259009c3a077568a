"""The manual's pages and snippets."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from references import ROOT

GUIDES = ROOT / "docs" / "guides"
# A reader pastes all their snippets in order, and has nothing else.
LESSONS = [ROOT / "README.md", ROOT / "docs" / "tutorial.md", *sorted(GUIDES.glob("*.md"))]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def snippets(language, has_urls=False):
    """Those of the reference pages. Any with URLs must run only where a server is set up for them."""
    found = []
    for page in (page for page in PAGES if page not in LESSONS):
        blocks = re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        found += [pytest.param(text, id=f"{page.stem}-{n}") for n, text in enumerate(blocks)]
    return [snippet for snippet in found if ("s3://" in snippet.values[0]) == has_urls]


def follow(page):
    """Runs a lesson's Python and its `einstream` commands in order, in a process of their own."""
    program = []
    for language, text in re.findall(
        "```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL
    ):
        if language == "python":
            program.append(text)
            continue
        for words in map(shlex.split, text.replace("\\\n", "").splitlines()):
            if words[0] == "einstream":
                line = [sys.executable, "-m", *words]
                program.append(f"__import__('subprocess').run({line!r}, check=True)")
    assert program
    Path("lesson.py").write_text("\n".join(program), "utf-8")
    warnings = ["-W", "error::UserWarning:__main__", "-W", "error::RuntimeWarning:__main__"]
    subprocess.run([sys.executable, *warnings, "lesson.py"], check=True)
