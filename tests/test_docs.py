"""The examples in the README and the docs run as they are written, and their links resolve."""

import re
from pathlib import Path

import pytest

from support.examples import BLOCK, collect_scripts, run_script
from support.marks import on_sqlite

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]


@on_sqlite
@pytest.mark.parametrize("script", list(collect_scripts(PAGES)))
def test_example_runs(script, project):
    run_script(script, project)


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *PAGES[1:]], ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)]*)\)", BLOCK.sub("", page.read_text()))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_index_links_to_every_page():
    index = ROOT / "docs/README.md"
    paths = [page.relative_to(index.parent) for page in PAGES[1:] if page != index]
    assert [path for path in paths if f"({path})" not in index.read_text()] == []


def test_contributing_guide_names_test_paths_that_exist():
    paths = re.findall(r"`(tests/[\w/.]+)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
