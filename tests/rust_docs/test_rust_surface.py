"""The crate's items are those on record. Reads what `cargo doc --no-deps -p einstream` wrote."""

import html
import re

from references import ROOT
from snapshot import check_surface

DOCS = ROOT / "target/doc/einstream"


def plain(markup):
    text = " ".join(html.unescape(re.sub("<[^>]*>", "", markup)).replace("ⓘ", "").split())
    return text.replace("( ", "(").replace(", )", ")")


def test_items():
    entries, closed = [], []
    for page in re.findall(
        r'<li><a href="(\w+\.\w+)\.html"', (DOCS / "all.html").read_text("utf-8")
    ):
        kind, name = page.split(".")
        entries += [f"{kind} {name}"] * (kind != "fn")
        if name in ("f16", "bf16", "Complex32", "Complex64", "Result"):
            continue
        text = (DOCS / f"{page}.html").read_text("utf-8")
        traits = re.search('id="trait-implementations"(.*?)id="synthetic-impl', text, re.DOTALL)
        for header in re.findall(
            r'class="code-header">(impl.*?)</h3>', traits[1] if traits else "", re.DOTALL
        ):
            entries += [plain(header)] * ("StructuralPartialEq" not in header)
        text = re.split(
            'id="(?:trait-implementations|synthetic-impl|foreign-impls|implementors)', text
        )[0]
        declaration = plain(
            re.search('<pre class="rust item-decl">(.*?)</pre>', text, re.DOTALL)[1]
        )
        if kind == "fn":
            entries.append(declaration)
        elif kind != "trait" and not re.search("non_exhaustive|private fields", declaration):
            closed.append(name)
        for pattern in [
            r'id="(?:method|variant|associatedconstant)\..*?class="code-header">(.*?)</h[34]>',
            r'id="structfield\..*?<code>(.*?)</code>',
        ]:
            entries += [f"{name}: {plain(own)}" for own in re.findall(pattern, text, re.DOTALL)]
    check_surface("rust", entries)
    assert not closed, "structs and enums must be free to grow"
