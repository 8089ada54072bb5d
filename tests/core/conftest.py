import pytest

from support.joblog import JobLog
from support.manual_clock import use_manual_clock


@pytest.fixture
def log(tmp_path):
    return JobLog(tmp_path)


@pytest.fixture
def latch(project):
    return project.latch


@pytest.fixture
def clock(app):
    with use_manual_clock(app) as clock:
        yield clock
