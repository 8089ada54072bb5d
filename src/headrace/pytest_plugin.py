"""The pytest plugin, registered as an entry point."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from headrace.testing import Sandbox


@pytest.fixture
def headrace_sandbox() -> Iterator[Callable[..., Sandbox]]:
    """`headrace_sandbox(app)` opens a sandbox that lasts as long as the test."""
    from headrace.testing import sandbox

    with ExitStack() as stack:
        yield lambda app, **options: stack.enter_context(sandbox(app, **options))
