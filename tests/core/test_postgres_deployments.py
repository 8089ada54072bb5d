"""PostgreSQL in production: schemas, roles, poolers, replication and providers' URLs."""

import re
import secrets
from contextlib import closing, nullcontext
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest

from headrace import App, DatabaseError, InvalidValue
from headrace.database.postgres.vacuum import HOT_TABLES
from support import wait_until
from support.pgbouncer import pgbouncer
from support.postgres import Postgres, execute

DIRECT_AND_POOLED = pytest.mark.parametrize("proxy_factory", [nullcontext, pgbouncer])


@pytest.fixture
def url(postgres_url):
    return postgres_url


@pytest.fixture
def role(url):
    name = f"role_{secrets.token_hex(4)}"
    execute(url, f"CREATE ROLE {name} LOGIN PASSWORD 'secret'")
    yield name
    execute(url, f"DROP OWNED BY {name} CASCADE; DROP ROLE {name}")


def add_query(url, query):
    return f"{url}{'&' if '?' in url else '?'}{query}"


def declare_echo(app):
    return app.task(lambda n: n, name="echo")


def assert_job_runs(app):
    job = declare_echo(app).enqueue(7)
    app.work(once=True)
    assert job.result(0) == 7


def list_installations(url):
    sql = "SELECT schemaname FROM pg_tables WHERE tablename = 'headrace_jobs' ORDER BY 1"
    return [schema for (schema,) in execute(url, sql)]


def count_vacuumed_tables(url):
    return execute(url, "SELECT count(*) FROM pg_stat_user_tables WHERE vacuum_count > 0")[0][0]


def test_every_table_has_a_primary_key_and_jobs_run_under_a_publication(app, url):
    execute(url, "CREATE PUBLICATION everything FOR ALL TABLES")
    assert_job_runs(app)
    sql = """
        SELECT relname FROM pg_stat_user_tables
        WHERE relid NOT IN (SELECT indrelid FROM pg_index WHERE indisprimary)
    """
    assert execute(url, sql) == []


def test_existing_tables_are_used_after_the_role_gets_its_own_schema(app, url):
    job = declare_echo(app).enqueue(1)
    execute(url, "CREATE SCHEMA AUTHORIZATION CURRENT_USER")
    with closing(App(url)) as restarted:
        assert_job_runs(restarted)
    assert (job.result(0), list_installations(url)) == (1, ["public"])


@DIRECT_AND_POOLED
@pytest.mark.parametrize(
    ("query", "schema"),
    [("", "Billing"), ("schema=Billing", None), ("options=-csearch_path%3D%22Billing%22", None)],
)
def test_schema_is_a_separate_installation(app, url, proxy_factory, query, schema):
    app.counts()
    if "options" in query:
        execute(url, 'CREATE SCHEMA "Billing"')
    with proxy_factory(url) as address:
        with closing(App(add_query(address, query), schema=schema)) as billing:
            assert_job_runs(billing)
            billing.client.vacuum_tables()
        assert {execute(address, "SELECT current_schema()")[0] for _ in range(4)} == {("public",)}
    assert (list_installations(url), app.jobs()) == (["Billing", "public"], [])
    wait_until(lambda: count_vacuumed_tables(url) == len(HOT_TABLES))


@pytest.mark.parametrize("autocommit", [False, True])
def test_external_transaction_writes_to_the_apps_schema_and_keeps_its_path(app, url, autocommit):
    app.counts()
    with closing(App(url, schema="billing")) as billing:
        with psycopg.connect(url, autocommit=autocommit) as db:
            declare_echo(billing).using(connection=db, unique_key="k").enqueue(1)
            assert db.execute("SHOW search_path").fetchall() == [('"$user", public',)]
        assert (len(billing.jobs()), app.jobs()) == (1, [])


def test_workers_keep_the_apps_schema_when_the_command_line_names_the_url(project, url):
    tasks = project("""
        app = App(schema="billing")

        @app.task
        def parent():
            return child.enqueue().id

        @app.task
        def child():
            return "done"
    """)
    tasks.start_supervisor("--workers=1", f"--url={url}?application_name=other")
    with closing(App(f"{url}?schema=billing")) as billing:
        child_id = billing.task(lambda: None, name="parent").enqueue().result(timeout=40)
        assert billing.job(child_id).result(timeout=40) == "done"
    assert list_installations(url) == ["billing"]


@DIRECT_AND_POOLED
def test_assumed_role_owns_the_tables(url, role, proxy_factory):
    execute(url, f"GRANT CREATE ON SCHEMA public TO {role}")
    with proxy_factory(url) as address:
        with closing(App(add_query(address, f"options=-c%20role%3D{role}"))) as app:
            assert_job_runs(app)
        assert {execute(address, "SHOW role")[0] for _ in range(4)} == {("none",)}
    sql = "SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = 'public'"
    assert execute(url, sql) == [(role,)]


def test_documented_grants_let_another_role_run_jobs_and_vacuum(url, role, caplog):
    manual = (Path(__file__).parents[2] / "docs/how-to/running-across-machines.md").read_text()
    blocks = re.findall(r"```sql\n(.*?)```", manual.replace("app_role", role), re.DOTALL)
    grants, maintain, ownership = blocks
    with closing(App(url, schema="jobs")) as owner:
        owner.counts()
    execute(url, grants)
    parts = urlsplit(url)
    role_url = parts._replace(netloc=f"{role}:secret@{parts.hostname}:{parts.port}").geturl()
    with closing(App(role_url, schema="jobs", migrate=False)) as app:
        assert_job_runs(app)
        app.client.vacuum_tables()
        app.client.vacuum_tables()
        assert caplog.text.count("may not vacuum") == 1
        [(version,)] = execute(url, "SHOW server_version_num")
        execute(url, maintain if int(version) >= 170000 else ownership)
        app.client.vacuum_tables()
    wait_until(lambda: count_vacuumed_tables(url) == len(HOT_TABLES))


def test_notifications_are_used_in_session_pooling_only(url):
    with pgbouncer(url, "session") as address, closing(App(address, schema="billing")) as app:
        app.counts()
        with closing(app.client.database.open_listener("me")) as listener:
            assert not listener.consume_notifications()
            declare_echo(app).enqueue(1)
            wait_until(listener.consume_notifications)
    with pgbouncer(url) as address, closing(App(address, schema="billing")) as app:
        assert app.client.database.open_listener("me") is None


@pytest.mark.parametrize("query", ["pgbouncer=true&schema=public", "ssl=false", "ssl=prefer"])
def test_url_parameters_of_other_clients_are_accepted(url, query):
    with closing(App(add_query(url, query))) as app:
        assert declare_echo(app).enqueue(1).status().args == {"n": 1}


def test_ssl_parameter_requires_encryption(url):
    with pgbouncer(url) as address, pytest.raises(DatabaseError, match="SSL was required"):
        App(address.replace("sslmode=disable", "ssl=true")).counts()


@pytest.mark.parametrize(
    ("query", "schema", "message"),
    [
        ("connection_limit=1", None, "unknown parameter 'connection_limit'"),
        ("pgbouncer=perhaps", None, '"pgbouncer" must be'),
        ("schema=a", "b", 'schema="b", but the URL has schema=a'),
        ("schema=", None, "schema must be"),
        ("", "a" * 64, "schema must be"),
        ("", 'a"b', "schema must be"),
    ],
)
def test_invalid_url_parameter_or_schema_is_named(query, schema, message):
    with pytest.raises(InvalidValue, match=message):
        App(f"postgresql://127.0.0.1/jobs?{query}", schema=schema)


def test_job_commits_with_a_two_phase_transaction():
    with Postgres(max_prepared_transactions=1) as server, closing(App(server.url)) as app:
        with closing(psycopg.connect(server.url)) as db:
            db.tpc_begin("order-1")
            job = declare_echo(app).using(connection=db).enqueue(1)
            db.tpc_prepare()
            assert app.jobs() == []
            db.tpc_commit()
        app.work(once=True)
        assert job.result(0) == 1
