"""Unique keys.

A key's row names the last job that acquired it. Whether it is still held is read from that job, so
finishing a job writes no key, and a supervisor never waits for a transaction that has locked one.
"""

from collections.abc import Sequence
from typing import Final
from weakref import WeakKeyDictionary

from headrace.database.transaction import Database, Transaction
from headrace.domain.records import JobKind, NewJob

INSERT_KEY: Final = """
INSERT INTO headrace_unique_keys (name, job_id, until) VALUES (:name, :id, :until)
ON CONFLICT (name) DO NOTHING RETURNING job_id
"""
# A separate statement, because one that waited for a concurrent insert cannot see that job.
SELECT_OWNER: Final = """
SELECT k.job_id, (SELECT 1 FROM headrace_jobs j
                  WHERE j.id = k.job_id AND (j.state = 0 OR k.until > :now))
FROM headrace_unique_keys k WHERE k.name = :name
"""
REPLACE_OWNER: Final = """
UPDATE headrace_unique_keys SET job_id = :id, until = :until WHERE name = :name
AND job_id = :owner_id
RETURNING job_id
"""

LOCK_KEY: Final = """
INSERT INTO headrace_unique_keys (name, job_id, until) VALUES (:name, 0, 0)
ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING job_id
"""
TRY_LOCK_KEY: Final = (
    "SELECT job_id FROM headrace_unique_keys WHERE name = :name FOR UPDATE SKIP LOCKED"
)
SET_OWNER: Final = "UPDATE headrace_unique_keys SET job_id = :id, until = 0 WHERE name = :name"

_namespaces: Final = WeakKeyDictionary[Database, dict[str, str]]()  # By registered app name.


def acquire_keys(tx: Transaction, jobs: Sequence[NewJob], ids: list[int]) -> list[int]:
    """Return the id of each job's key owner: its own id if it has no key or has acquired it.

    This can wait for an external transaction that has written the same key.
    """
    owner_ids, owner_id_by_name = ids.copy(), dict[str, int]()
    namespaces: dict[str, str] = {}
    for index, job in enumerate(jobs):
        if job.unique_key is not None:
            partition = job.spec.partition
            if (app_name := partition.code.app) not in namespaces:
                namespaces[app_name] = _get_namespace(tx, app_name)
            name = _build_key_name(
                namespaces[app_name], partition.kind, partition.task, job.unique_key
            )
            if name not in owner_id_by_name:
                owner_id_by_name[name] = _acquire_key(tx, name, ids[index], job.unique_for)
            owner_ids[index] = owner_id_by_name[name]
    return owner_ids


def find_key_owner(
    tx: Transaction, app_name: str, kind: JobKind, task: str, key: str
) -> int | None:
    """Return the id of the last job that acquired `key`, finished or not."""
    name = _build_key_name(_get_namespace(tx, app_name), kind, task, key)
    rows = tx.fetch_rows(SELECT_OWNER, name=name, now=0.0)
    return rows[0][0] if rows else None


def find_key_holder(tx: Transaction, job: NewJob) -> int | None:
    """Return the id of the job that holds the unique key of `job`, if it has one that is held."""
    if job.unique_key is None:
        return None
    rows = tx.fetch_rows(SELECT_OWNER, name=_get_key_name(tx, job), now=tx.now)
    return next((owner_id for owner_id, is_held in rows if is_held), None)


def lock_key(tx: Transaction, job: NewJob) -> tuple[str, int]:
    """Lock the key of `job`. Return its name, and the id of its last owner or 0."""
    name = _get_key_name(tx, job)
    return name, tx.fetch_rows(LOCK_KEY, name=name)[0][0]


def try_lock_key(tx: Transaction, job: NewJob) -> tuple[str, int] | None:
    """Like `lock_key`, but return `None` if another transaction has locked the key's row."""
    name = _get_key_name(tx, job)
    if rows := tx.fetch_rows(TRY_LOCK_KEY, name=name):
        return name, rows[0][0]
    return None if tx.fetch_rows(SELECT_OWNER, name=name, now=0.0) else lock_key(tx, job)


def set_owner(tx: Transaction, name: str, job_id: int) -> None:
    tx.execute(SET_OWNER, name=name, id=job_id)


def get_task_name(key_name: str) -> str:
    return key_name.split("\t")[-2]


def _get_key_name(tx: Transaction, job: NewJob) -> str:
    assert job.unique_key is not None
    partition = job.spec.partition
    namespace = _get_namespace(tx, partition.code.app)
    return _build_key_name(namespace, partition.kind, partition.task, job.unique_key)


def _get_namespace(tx: Transaction, app_name: str) -> str:
    """Return the prefix that separates the keys of `app_name` from those of other apps.

    The first app to be registered has none. So it shares its keys with format 1, and with the
    producers whose names no supervisor has registered.
    """
    namespaces = _namespaces.setdefault(tx.database, {})
    if app_name not in namespaces:
        from headrace.engine.repositories.global_state import load_app_names

        for index, name in enumerate(load_app_names(tx)):
            namespaces[name] = f"\t{name}\t" if index else ""
    return namespaces.get(app_name, "")


def _build_key_name(namespace: str, kind: JobKind, task: str, key: str) -> str:
    return f"{namespace}{kind}\t{task}\t{key}"  # A name cannot contain a tab.


def _acquire_key(tx: Transaction, name: str, job_id: int, unique_for: float | None) -> int:
    until = tx.now + unique_for if unique_for else 0.0
    while not tx.fetch_rows(INSERT_KEY, name=name, id=job_id, until=until):
        for owner_id, is_held in tx.fetch_rows(SELECT_OWNER, name=name, now=tx.now):
            if is_held:
                return int(owner_id)
            if tx.fetch_rows(REPLACE_OWNER, name=name, id=job_id, until=until, owner_id=owner_id):
                return job_id
    return job_id
