"""The Django example as a real project: `manage.py`, real workers, and the Django test runner."""

import json
import re
import subprocess
import sys
from pathlib import Path
from shutil import copytree

import pytest
from psycopg.conninfo import conninfo_to_dict

from headrace import App
from support.marks import on_postgres, on_sqlite
from support.pgbouncer import pgbouncer
from support.postgres import execute
from support.waiting import WAIT_TIMEOUT

TEST_DIRECTORY = Path(__file__).parent


def build_database_settings(url):
    if url.startswith("sqlite"):
        return {"NAME": url.removeprefix("sqlite:///")}
    parameters = conninfo_to_dict(url)
    names = {
        "NAME": "dbname",
        "USER": "user",
        "PASSWORD": "password",
        "HOST": "host",
        "PORT": "port",
    }
    settings = {name: parameters.get(key, "") for name, key in names.items()}
    return settings | {"ENGINE": "django.db.backends.postgresql", "OPTIONS": {}}


@pytest.fixture
def run_manage(url, project):
    tasks = project()
    for source in (
        TEST_DIRECTORY.parents[1] / "examples" / "django_shop",
        TEST_DIRECTORY / "django_site",
    ):
        copytree(source, tasks.directory, dirs_exist_ok=True)
    with (tasks.directory / "shop" / "settings.py").open("a") as settings:
        settings.write(
            f"DATABASES['default'].update({build_database_settings(url)!r})\n"
            "TASKS['default']['OPTIONS']['imports'] = ['extra_tasks']\n"
        )
    with (tasks.directory / "shop" / "urls.py").open("a") as urls:
        urls.write("from django.tasks import task\n@task\ndef task_in_urls(): return 'found'\n")
    environment = tasks.build_environment()
    del environment["HEADRACE_URL"]

    def run_manage(*args):
        process = subprocess.run(
            [sys.executable, "manage.py", *args],
            cwd=tasks.directory,
            env=environment,
            capture_output=True,
            text=True,
            timeout=2 * WAIT_TIMEOUT,
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout + process.stderr

    run_manage("migrate")
    return run_manage


def test_tasks_run_on_real_workers(run_manage):
    assert "14 scenarios passed" in run_manage("shell", "-c", "import scenario; scenario.main()")
    [schedule] = json.loads(run_manage("headrace", "status", "--json"))["sections"]["schedules"]
    assert schedule["task"] == "extra_tasks.tick"


@on_sqlite
def test_check_command_finds_the_projects_app(run_manage):
    run_manage("shell", "-c", "from extra_tasks import echo; echo.enqueue(1)")
    assert "This code can run every waiting job" in run_manage("headrace", "check")


def test_plans_quotas_and_debounce_apply_to_django_tasks(run_manage, tmp_path):
    with (tmp_path / "shop" / "settings.py").open("a") as file:
        file.write("TASKS['default']['OPTIONS']['plans'] = {'free': {'quota': '0/month'}}\n")
    script = """
import pytest
from django.db import transaction
from extra_tasks import count_orders, echo
from headrace import InvalidValue, QuotaExceeded
from headrace.django import get_app

get_app().set_plan("group:customer:ada", "free")
with transaction.atomic(), pytest.raises(QuotaExceeded):
    count_orders.enqueue("ada")

debounced = echo.using(unique_key="k", debounce="1h")
first, second = debounced.enqueue(1), debounced.enqueue(2)
with transaction.atomic(), pytest.raises(InvalidValue, match="on_commit"):
    debounced.enqueue(3)
assert (second.id, echo.get_result(first.id).args) == (first.id, [2])
assert len(get_app().jobs()) == 1
"""
    run_manage("shell", "-c", script)


@on_sqlite
def test_documented_snippets_make_a_working_project(run_manage, tmp_path):
    page = (TEST_DIRECTORY.parents[1] / "docs/how-to/django.md").read_text()
    settings, tasks, enqueue, schedule, test = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    shop = tmp_path / "shop"
    with (shop / "settings.py").open("a") as file:
        file.write(f"INSTALLED_APPS = ['shop']\n{settings}")
    (shop / "tasks.py").write_text(tasks + schedule)
    (shop / "urls.py").write_text("urlpatterns = []")
    (shop / "tests.py").write_text(test)
    run_manage("shell", "-c", enqueue)
    assert "send_receipt state=SUCCESSFUL" in run_manage(
        "headrace", "work", "--once", "--workers=1"
    )
    assert "clear_sessions" in run_manage("headrace", "status")
    assert "Ran 1 test" in run_manage("test")


@on_sqlite
def test_sandbox_runs_no_job_of_a_rolled_back_atomic_block(run_manage, tmp_path):
    (tmp_path / "shop" / "test_rollback.py").write_text(
        "from django.db import transaction\n"
        "from django.test import TestCase, TransactionTestCase\n"
        "from extra_tasks import echo\n"
        "from headrace.django import get_app\n"
        "from headrace.testing import sandbox\n"
        "class Scenario:\n"
        "    def test_rollback(self):\n"
        "        with sandbox(get_app()):\n"
        "            for rollback in (False, True):\n"
        "                with transaction.atomic():\n"
        "                    echo.enqueue(rollback)\n"
        "                    transaction.set_rollback(rollback)\n"
        "            self.assertEqual([job.id for job in get_app().jobs()], ['1'])\n"
        "    def test_debounce(self):\n"
        "        with sandbox(get_app()):\n"
        "            task = echo.using(unique_key='k', debounce='1s')\n"
        "            self.assertEqual(task.enqueue(1).id, task.enqueue(2).id)\n"
        "class SavepointTest(Scenario, TestCase): ...\n"
        "class CommitTest(Scenario, TransactionTestCase): ...\n"
    )
    assert "Ran 4 tests" in run_manage("test", "shop.test_rollback")


@on_postgres
def test_schema_and_assumed_role_apply_behind_a_pooler(url, run_manage, tmp_path):
    role = "pg_database_owner"  # Predefined, so the test creates no role in the cluster.
    execute(url, f"CREATE SCHEMA jobs AUTHORIZATION {role}")
    with pgbouncer(url) as pooled:
        settings = build_database_settings(pooled) | {"OPTIONS": {"assume_role": role}}
        with (tmp_path / "shop" / "settings.py").open("a") as file:
            file.write(
                f"DATABASES['default'].update({settings!r})\n"
                "TASKS['default']['OPTIONS']['schema'] = 'jobs'\n"
            )
        run_manage("shell", "-c", "from extra_tasks import echo; echo.enqueue(1)")
        assert "echo state=SUCCESSFUL" in run_manage("headrace", "work", "--once", "--workers=1")
    sql = "SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = 'jobs'"
    assert execute(url, sql) == [(role,)]
    assert execute(url, "SELECT count(*) FROM public.headrace_jobs") == [(0,)]


def test_djangos_tests_use_the_test_database(url, run_manage, tmp_path):
    # Headrace's connection must use the test database too, and close before it is dropped.
    (tmp_path / "shop" / "test_own_connection.py").write_text(
        "from django.db import connection\n"
        "from django.test import TestCase\n"
        "from headrace.django import get_app\n"
        "class ConnectionTest(TestCase):\n"
        "    def test_database(self):\n"
        "        if connection.vendor == 'sqlite':\n"
        "            self.assertRaisesRegex(Exception, 'in memory', get_app().counts)\n"
        "        else:\n"
        "            get_app().task(lambda: 1).enqueue()\n"
        "            self.assertEqual(get_app().counts()['waiting'], 1)\n"
    )
    assert "Ran 3 tests" in run_manage("test", "--noinput")
    production_app = App(url, migrate=False)
    assert production_app.jobs() == []
    production_app.close()
