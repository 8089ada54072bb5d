"""The SQL for schedules. Each schedule has one row, which holds its next firing time."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from headrace.database.transaction import Transaction
from headrace.domain.units import to_datetime
from headrace.schedules.records import ScheduleStatus

SELECT_SCHEDULES: Final = """
SELECT name, runnable, timetable, next_at, last_id FROM headrace_schedules
ORDER BY next_at, runnable, timetable
"""
WATCH_NEXT_FIRING: Final = "SELECT min(next_at) FROM headrace_schedules"
UPSERT_SCHEDULES: Final = """
INSERT INTO headrace_schedules (name, runnable, timetable, next_at, last_id)
SELECT * FROM bulk(:r, name text, runnable text, timetable text, next_at float, last_id int)
WHERE true ON CONFLICT (name) DO UPDATE SET next_at = excluded.next_at, last_id = excluded.last_id
"""
DELETE_SCHEDULES: Final = """
DELETE FROM headrace_schedules WHERE name IN (SELECT name FROM bulk(:r, name text))
"""


class ScheduleRow(NamedTuple):
    id: str
    runnable_key: str
    trigger_text: str
    next_at: float
    last_job_id: int | None


def load_schedules(tx: Transaction) -> list[ScheduleRow]:
    """Return every stored schedule, ordered by `next_at`."""
    return [ScheduleRow(*row) for row in tx.fetch_rows(SELECT_SCHEDULES)]


def save_schedules(tx: Transaction, rows: Sequence[ScheduleRow]) -> None:
    if rows:
        tx.execute(UPSERT_SCHEDULES, r=[tuple(row) for row in rows])


def delete_schedules(tx: Transaction, schedule_ids: Sequence[str]) -> None:
    if schedule_ids:
        tx.execute(DELETE_SCHEDULES, r=[(schedule_id,) for schedule_id in schedule_ids])


def list_statuses(tx: Transaction) -> list[ScheduleStatus]:
    return [
        ScheduleStatus(
            task=row.runnable_key.partition(":")[2],
            when=row.trigger_text,
            next_at=to_datetime(row.next_at),
            last_id=None if row.last_job_id is None else str(row.last_job_id),
        )
        for row in load_schedules(tx)
    ]
