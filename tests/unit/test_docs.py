"""The docs that are made from the code are current, and the links between pages lead somewhere."""

import re
from pathlib import Path

import pytest

from docs.generate import generated_files

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def test_the_generated_files_are_current():
    files = generated_files()
    stale = [path.name for path, text in files.items() if path.read_text() != text]
    assert not stale, "run: python docs/generate.py"
    assert "| `keep_runs` | How many runs" in files[ROOT / "docs/hosts.md"]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]
