"""The manual's examples run. A page's blocks share their names, as a reader would take them."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples(page):
    names = {}
    for block in EXAMPLES[page]:
        exec(compile(block, page, "exec"), names)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(((?:docs/)?[a-z_]+\.(?:md|svg|png))[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
