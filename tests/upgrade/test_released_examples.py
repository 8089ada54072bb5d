"""The examples in the docs of each release still run. Their copies here are never edited."""

from pathlib import Path

import pytest

from support.examples import collect_scripts, run_script
from support.marks import on_sqlite

PAGES = sorted(Path(__file__).parent.glob("examples_*/*.md"))


@on_sqlite
@pytest.mark.parametrize("script", list(collect_scripts(PAGES)))
def test_released_example_runs(script, project):
    run_script(script, project)
