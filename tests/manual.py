"""The manual's pages and snippets."""

import re

import pytest

from references import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(language, has_urls=False):
    """Those with URLs are apart, since they must run only where a server is set up for them."""
    found = []
    for page in PAGES:
        blocks = re.findall(f"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
        found += [pytest.param(text, id=f"{page.stem}-{n}") for n, text in enumerate(blocks)]
    return [snippet for snippet in found if ("s3://" in snippet.values[0]) == has_urls]
