"""Operations that the CLI and the web server need and that are not part of `App`'s public API."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.app import App
from headrace.app.operator_text import Verb
from headrace.database import migrations
from headrace.database.client import Client
from headrace.database.url import open_database
from headrace.domain.errors import NotFound
from headrace.engine import job_operations
from headrace.engine.lock import run_locked
from headrace.engine.repositories import jobs
from headrace.serialization.rows import parse_id
from headrace.tasks.app_core import AppCore
from headrace.tasks.job import Job

if TYPE_CHECKING:
    from headrace.app.deploy_files import DeployResult
    from headrace.workflows.run import Run


def get_database_name(app: App) -> str:
    """Return the database URL without its password."""
    return app.client.database.name


def set_database_url(app: AppCore, url: str) -> None:
    app.client = Client(open_database(url, app.schema), app.client.auto_migrate)


def import_app(target: str, url: str | None) -> App:
    """Import the app `module:attribute`. A `url` replaces its database."""
    from headrace.worker.app_loader import load_app

    app = load_app(target)
    assert isinstance(app, App)
    if url is not None:
        set_database_url(app, url)
    return app


def check_database_exists(app: App) -> None:
    """Raise `NotFound` for a missing SQLite file, which connecting would create."""
    path = getattr(app.client.database, "path", None)
    if path and not os.path.exists(path):
        raise NotFound(
            f"There is no database at {path}. Name one with --url or $HEADRACE_URL, "
            "or create this one with `headrace migrate`."
        )


def ping_database(app: App) -> None:
    """Raise `DatabaseError` unless Headrace's tables can be read."""
    app.client.run_read(lambda tx: tx.fetch_rows("SELECT version FROM headrace_schema"))


def migrate_database(app: App) -> tuple[int, int]:
    """Return the schema version before (0 for an empty database) and after migrating."""
    return app.client.migrate(), migrations.VERSION


def get_job_or_run(app: App, id: str) -> Job[Any] | Run[Any]:
    kind, _ = app.client.run_read(jobs.get_kind_and_task, parse_id(id, "job or run"))
    return app.run(id) if kind == "run" else app.job(id)


def find_skip_reasons(app: App, verb: Verb, ids: Sequence[str]) -> dict[str, str]:
    """Return, by id, why the bulk operation `verb` on the jobs or runs `ids` would skip some."""
    reasons = run_locked(app.client, job_operations.find_skip_reasons, verb, list(map(int, ids)))
    return {str(id): reason for id, reason in sorted(reasons.items())}


def has_refused_descendants(app: App, run_id: str) -> bool:
    """Return whether a retry of the run with higher budgets would resume work that it started."""
    from headrace.workflows.persistence.retrying import find_refused_detached_jobs

    return bool(app.client.run_read(find_refused_detached_jobs, int(run_id)))


def deploy_file(app: App, path: Path | None, env: str | None, dry_run: bool) -> DeployResult:
    """Apply the overrides in `path`, which defaults to the current directory's deploy file."""
    from headrace.app import deploy_files, deploy_parser

    deployment = deploy_parser.read_deployment(path or deploy_parser.find_deploy_file(), env)
    return run_locked(
        app.client, deploy_files.apply_deployment, deployment.source, deployment.overrides, dry_run
    )
