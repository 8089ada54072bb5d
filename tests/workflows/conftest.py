from contextlib import ExitStack

import pytest

from support.inline_worker import run_inline_worker


@pytest.fixture
def work(app):
    """`work()` serves `app` in this process until the test ends. Declare everything first."""
    with ExitStack() as stack:
        yield lambda **flags: stack.enter_context(run_inline_worker(app, **{"grace": 0} | flags))


@pytest.fixture
def executed():
    return []
