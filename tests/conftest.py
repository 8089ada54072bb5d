"""The fixtures that every test shares: a database of each kind, and projects with real workers."""

import os
import signal
from contextlib import ExitStack, closing

import pytest
from hypothesis import HealthCheck, settings

from headrace import App
from headrace.testing import sandbox
from support.commands import Commands
from support.pgbouncer import pgbouncer
from support.postgres import SERVER_VARIABLE, Postgres, create_scratch_database
from support.programs import MissingProgram
from support.project import Projects
from support.proxy import Proxy
from support.web_server import serve_site

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def pytest_configure(config):
    # A developer's own settings must not reach the tests, least of all their database.
    for name in list(os.environ):
        if name.startswith("HEADRACE_") and name != SERVER_VARIABLE:
            del os.environ[name]

    # A shell's background job ignores Ctrl-C, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    # The xdist workers inherit the variable, and so share one server.
    if config.getoption("numprocesses", None) and SERVER_VARIABLE not in os.environ:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        try:
            os.environ[SERVER_VARIABLE] = stack.enter_context(Postgres()).url
        except MissingProgram:
            return  # Each test that needs it says so as it skips.


def _fail_if_skipped(config, report):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome = "failed"
        report.longrepr = f"Skipped, which --no-skips forbids: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped(collector.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.excinfo and call.excinfo.errisinstance(MissingProgram):
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1], str(call.excinfo.value))
    if report.failed and (projects := getattr(item, "funcargs", {}).get("project")):
        for supervisor in projects.supervisors:
            report.sections.append((f"supervisor {supervisor.pid}", supervisor.output[-8000:]))
    return _fail_if_skipped(item.config, report)


@pytest.fixture(scope="session")
def postgres_server():
    """The URL of a server on which the tests may create databases."""
    if url := os.environ.get(SERVER_VARIABLE):
        yield url
    else:
        with Postgres() as server:
            yield server.url


@pytest.fixture
def postgres_url(postgres_server):
    with create_scratch_database(postgres_server) as url:
        yield url


@pytest.fixture
def pgbouncer_url(postgres_url):
    with pgbouncer(postgres_url) as url:
        yield url


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path / 'headrace.db'}"


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    """An empty database. The test runs once for each kind."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def app(url):
    """An app with nothing declared, for tests that work in their own process."""
    with closing(App(url)) as app:
        yield app


@pytest.fixture
def box(app):
    with sandbox(app) as box:
        yield box


@pytest.fixture
def cli(url):
    return Commands(url)


@pytest.fixture
def site(app):
    with serve_site(app) as site:
        yield site


@pytest.fixture
def proxy(postgres_url):
    with Proxy(postgres_url) as proxy:
        yield proxy


@pytest.fixture
def project(url, tmp_path):
    """`project(source)` writes and imports a tasks module, for real supervisors to run."""
    with Projects(tmp_path, url) as projects:
        yield projects


@pytest.fixture
def provider():
    from headrace.llm.fake_provider import FakeProvider  # Slow to import, and few tests need it.

    with FakeProvider() as provider:
        yield provider
