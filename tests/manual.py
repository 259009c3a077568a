"""The manual's pages and snippets."""

import re

import pytest

from references import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(language):
    found = []
    for page in PAGES:
        blocks = re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        found += [pytest.param(text, id=f"{page.stem}-{n}") for n, text in enumerate(blocks)]
    return found
