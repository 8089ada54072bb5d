"""The SQL for runs' records and journals, and a per-transaction identity map over them."""

from collections.abc import Iterable, Sequence
from typing import Final

import msgspec
from msgspec import Raw

from headrace.database.transaction import Transaction
from headrace.domain.records import NewJob, State
from headrace.engine.cache.row_cache import RowCache
from headrace.engine.cache.transaction import get_cache
from headrace.engine.repositories import timers
from headrace.engine.repositories.jobs import build_not_found_error
from headrace.serialization import decode_json
from headrace.serialization.rows import STORED_STATES, to_json
from headrace.workflows.policy.budget import Budgets, Spending
from headrace.workflows.policy.journal import (
    START,
    CallKind,
    JournalEntry,
    MachineState,
    RunRecord,
    compute_content_key,
    count_bytes,
    decode_entry,
    decode_record,
)

INSERT_RUNS: Final = """
INSERT INTO headrace_runs (id, parent, workflow, body)
SELECT id, parent, workflow, body FROM bulk(:r, id int, parent int, workflow text, body text)
"""
INSERT_TAGS: Final = """
INSERT INTO headrace_tags (run_id, name, content)
SELECT id, name, content FROM bulk(:r, id int, name text, content text)
"""
SELECT_RECORDS: Final = (
    "SELECT n.id, n.body FROM bulk(:r, id int) CROSS JOIN headrace_runs n WHERE n.id = r.id"
)
SELECT_LINEAGES: Final = """
WITH RECURSIVE above (id) AS (
    SELECT id FROM bulk(:r, id int)
    UNION
    SELECT n.parent FROM above CROSS JOIN headrace_runs n WHERE n.id = above.id AND n.parent > 0
)
SELECT n.id, n.body FROM above CROSS JOIN headrace_runs n WHERE n.id = above.id
"""
UPDATE_RECORDS: Final = """
UPDATE headrace_runs SET body = r.body FROM bulk(:r, id int, body text)
WHERE headrace_runs.id = r.id
"""
SELECT_ENTRIES: Final = """
SELECT e.run_id, e.body FROM bulk(:r, id int, number int) CROSS JOIN headrace_journal e
WHERE e.run_id = r.id AND e.number = r.number
"""
SELECT_ENTRY_ROWS: Final = SELECT_ENTRIES.replace("e.body", "e.number, e.result_position, e.body")
SELECT_LATER_ENTRIES: Final = """
SELECT e.run_id, e.body FROM bulk(:r, id int, number int) CROSS JOIN headrace_journal e
WHERE e.run_id = r.id AND e.number > r.number
"""
SELECT_OPEN_ENTRIES: Final = (
    "SELECT run_id, body FROM headrace_journal WHERE run_id = :id AND result_position = -1"
)
SELECT_LATER_RESULTS: Final = """
SELECT run_id, body FROM headrace_journal WHERE run_id = :id AND result_position > :position
"""
UPSERT_ENTRIES: Final = """
INSERT INTO headrace_journal (run_id, number, result_position, body)
SELECT id, number, result_position, body
FROM bulk(:r, id int, number int, result_position int, body text) WHERE true
ON CONFLICT (run_id, number) DO UPDATE
SET result_position = excluded.result_position, body = excluded.body
"""
# `first_call_number` is that of the latest generation that has used the value.
# `NOT EXISTS` skips the current ones, because PostgreSQL locks every conflicting row.
INSERT_SHARED_VALUES: Final = """
INSERT INTO headrace_shared_values (run_id, content_key, body, first_call_number)
SELECT id, content_key, body, number
FROM bulk(:r, id int, content_key text, body text, number int) WHERE NOT EXISTS (
    SELECT 1 FROM headrace_shared_values v
    WHERE v.run_id = r.id AND v.content_key = r.content_key AND v.first_call_number = r.number
)
ON CONFLICT (run_id, content_key) DO UPDATE SET first_call_number = excluded.first_call_number
"""
SELECT_SHARED_VALUES: Final = """
SELECT v.content_key, v.body
FROM bulk(:r, id int, content_key text) CROSS JOIN headrace_shared_values v
WHERE v.run_id = r.id AND v.content_key = r.content_key
"""
SELECT_DESCENDANTS: Final = """
WITH RECURSIVE tree (id, kind, step, state, finished_at, root) AS (
    SELECT j.id, j.kind, j.step, j.state, j.finished_at, r.id
    FROM bulk(:r, id int) CROSS JOIN headrace_jobs j WHERE j.run_id = r.id
    UNION ALL
    SELECT j.id, j.kind, j.step, j.state, j.finished_at, tree.root
    FROM tree CROSS JOIN headrace_jobs j WHERE tree.kind = 'run' AND j.run_id = tree.id
)
SELECT * FROM tree
"""

type EntryKey = tuple[int, int]  # A run's id and a call's number.
# A run's id, its body's last call number, and the earlier calls that the body still awaits.
type CatchUpRequest = tuple[int, int, Sequence[int]]

_decode_budgets: Final = msgspec.json.Decoder(Budgets).decode


class Descendant(msgspec.Struct, gc=False):
    """A job or a run at any depth below the run `root`."""

    id: int
    kind: str
    step: int | None  # The number of the call that awaits it, or `None` if it is detached.
    state: int  # An index into `STORED_STATES`.
    finished_at: float | None
    root: int


def load_descendants(tx: Transaction, ids: Iterable[int]) -> list[Descendant]:
    """Return every job and run below the runs `ids`, at any depth."""
    return [Descendant(*row) for row in tx.fetch_rows(SELECT_DESCENDANTS, r=[(id,) for id in ids])]


def load_state(tx: Transaction, id: int) -> State:
    return STORED_STATES[
        int(tx.fetch_rows("SELECT state FROM headrace_jobs WHERE id = :id", id=id)[0][0])
    ]


def load_missed_entries(
    tx: Transaction, requests: Sequence[CatchUpRequest]
) -> list[list[JournalEntry]]:
    """For each request, load the entries that a cached body lacks."""
    later_rows = tx.submit_query(SELECT_LATER_ENTRIES, r=[(id, after) for id, after, _ in requests])
    awaited_rows = tx.fetch_rows(
        SELECT_ENTRIES, r=[(id, number) for id, _, numbers in requests for number in numbers]
    )
    entries_by_run: dict[int, dict[int, JournalEntry]] = {id: {} for id, _, _ in requests}
    for id, body in awaited_rows + later_rows():
        entry = decode_entry(body)
        entries_by_run[id][entry.number] = entry
    fan_outs = [
        (id, entry.digests.items_key, entry)
        for id, entries in entries_by_run.items()
        for entry in entries.values()
        if entry.digests and entry.digests.items_key
    ]
    if fan_outs:
        rows = tx.fetch_rows(SELECT_SHARED_VALUES, r=[(id, key) for id, key, _ in fan_outs])
        item_digests: dict[str, str] = dict(rows)
        for _, key, entry in fan_outs:
            entry.item_digests = item_digests.get(key, "")  # The run may have been deleted.
    return [list(entries_by_run[id].values()) for id, _, _ in requests]


def insert_runs(tx: Transaction, runs: Sequence[tuple[int, NewJob, float]]) -> None:
    """Insert a record and an input entry for each (id, job, due time). Needs no admission lock."""
    records, entries, tags, deadlines = [], [], [], []
    for id, job, due_at in runs:
        assert job.new_run is not None
        record, entry = build_run(id, job, due_at)
        if record.timeout_at is not None and due_at > tx.now:
            deadlines.append((id, record.timeout_at))
        records.append((id, job.run_id, record.workflow, to_json(record)))
        entries.append(_encode_entry_row(id, entry))
        tags += [(id, *tag) for tag in job.new_run.tags.items()]
    tx.execute(INSERT_RUNS, r=records)
    tx.execute(UPSERT_ENTRIES, r=entries)
    if tags:
        tx.execute(INSERT_TAGS, r=tags)
    if deadlines:
        timers.set_deadlines(tx, deadlines)


def build_run(id: int, job: NewJob, due_at: float) -> tuple[RunRecord, JournalEntry]:
    """Return the record and the input entry of a new run."""
    assert job.new_run is not None
    new_run, name = job.new_run, job.spec.partition.task
    spent = Spending(state_bytes=count_bytes(job.args))
    record = RunRecord(id, name, _decode_budgets(new_run.budgets), spent, due_at, job.run_id)
    if new_run.initial_state is not None:
        record.machine_state = MachineState(new_run.initial_state, decode_json(job.args))
    if job.deadline is not None:  # A run's timeout starts when the run is due.
        record.timeout, record.timeout_at = job.deadline, due_at + job.deadline
    record.step_groups, record.inherited_hold_ids = new_run.step_groups, new_run.hold_ids
    record.is_called = job.step is not None
    record.unseen_results[START] = START
    entry = JournalEntry(START, CallKind.INPUT, "", due_at, ended_at=due_at, position=START)
    entry.value = Raw(job.args)
    return record, entry


def _encode_entry_row(run_id: int, entry: JournalEntry) -> tuple[int, int, int | None, str]:
    """Build a journal row. Its position column is -1 while `entry` is open, and NULL if void."""
    return run_id, entry.number, -1 if entry.is_open else entry.position, to_json(entry)


class RecordCache(RowCache):
    tables, caches_absence = frozenset({"headrace_runs"}), False
    select_sql, write_sql = SELECT_RECORDS, UPDATE_RECORDS


class EntryCache(RowCache):
    tables, caches_absence, key_length = frozenset({"headrace_journal"}), False, 2
    select_sql, write_sql = SELECT_ENTRY_ROWS, UPSERT_ENTRIES


class RunRepository:
    """An identity map and unit of work: it reads each row once, and writes changes in bulk."""

    def __init__(self, tx: Transaction) -> None:
        self.tx = tx
        self._record_cache = get_cache(tx, RecordCache)
        self._entry_cache = get_cache(tx, EntryCache)
        self.records: dict[int, RunRecord] = {}
        self.entries: dict[EntryKey, JournalEntry] = {}
        self._dirty_records: dict[int, RunRecord] = {}
        self._dirty_entries: dict[EntryKey, JournalEntry] = {}
        self._new_shared_values: dict[tuple[int, str], tuple[int, str, str, int]] = {}

    def load_rows(self, ids: Iterable[int], keys: Iterable[EntryKey] = ()) -> None:
        """Load the records `ids` and the entries `keys` that are not loaded. Skip deleted ones."""
        missing_keys = set(keys).difference(self.entries)
        if missing_ids := set(ids).difference(self.records):
            self._entry_cache.prefetch_rows(missing_keys)  # To share the round trip.
            self._add_records(self._record_cache.load_rows(missing_ids))
        if missing_keys:
            self._entry_cache.receive_rows()
            rows = self._entry_cache.load_rows(missing_keys)
            self._cache_entries([(row[0], row[3]) for row in rows])

    def load_ancestors(self, records: Iterable[RunRecord]) -> None:
        """Load the ancestors of all `records` in one query, so that `get_lineage` needs none."""
        parent_ids = {
            self._get_loaded_lineage(record)[-1].parent for record in records if record.parent
        }
        while ids := [id for id in parent_ids if id and id not in self.records]:
            if not all(id in self._record_cache.rows for id in ids):
                self._add_records(self.tx.fetch_rows(SELECT_LINEAGES, r=[(id,) for id in ids]))
                return
            self.load_rows(ids)
            parent_ids = {self._get_loaded_lineage(self.records[id])[-1].parent for id in ids}

    def _add_records(self, rows: Iterable[tuple[int, str]]) -> None:
        for id, body in rows:
            self.records.setdefault(id, decode_record(body))

    def get_record(self, id: int) -> RunRecord:
        """Return the record of the run `id`, or raise `NotFound`."""
        if (record := self.find_record(id)) is None:
            raise build_not_found_error(id)
        return record

    def find_record(self, id: int) -> RunRecord | None:
        self.load_rows([id])
        return self.records.get(id)

    def get_entry(self, record: RunRecord, number: int) -> JournalEntry:
        self.load_rows((), [(record.id, number)])
        return self.entries[record.id, number]

    def get_lineage(self, record: RunRecord) -> list[RunRecord]:
        """Return `record` and then its ancestors, up to the root."""
        if record.parent is None:
            return [record]
        lineage = self._get_loaded_lineage(record)
        if lineage[-1].parent:
            self.load_ancestors(lineage[-1:])
            lineage += self._get_loaded_lineage(lineage.pop())
        return lineage

    def _get_loaded_lineage(self, record: RunRecord) -> list[RunRecord]:
        """Return `record` and then its ancestors, up to the first one that is not loaded."""
        lineage = [record]
        while parent := self.records.get(lineage[-1].parent or 0):
            lineage.append(parent)
        return lineage

    def load_unseen_results(self, record: RunRecord) -> list[JournalEntry]:
        """Return the results that the body has not seen, in position order."""
        self.load_rows((), [(record.id, number) for number in record.unseen_results])
        return [self.entries[record.id, number] for number in record.unseen_results]

    def load_open_entries(self, record: RunRecord) -> list[JournalEntry]:
        self.save_changes()
        rows = (
            self.tx.fetch_rows(SELECT_OPEN_ENTRIES, id=record.id) if record.open_call_count else []
        )
        return self._cache_entries(rows)

    def load_calls(self, record: RunRecord) -> list[JournalEntry]:
        """Return every entry but the input, in the order of their numbers."""
        self.save_changes()
        rows = self.tx.fetch_rows(SELECT_LATER_ENTRIES, r=[(record.id, START)])
        return sorted(self._cache_entries(rows), key=lambda entry: entry.number)

    def load_results_after(self, record: RunRecord, position: int) -> list[JournalEntry]:
        """Return the results after `position`, in position order."""
        self.save_changes()
        entries = self._cache_entries(
            self.tx.fetch_rows(SELECT_LATER_RESULTS, id=record.id, position=position)
        )
        return sorted(entries, key=lambda entry: entry.position or 0)

    def _cache_entries(self, rows: Iterable[tuple[int, str]]) -> list[JournalEntry]:
        """Decode and cache `rows`. An entry that is already cached wins, as it may have changes."""
        decoded = [(id, decode_entry(body)) for id, body in rows]
        return [self.entries.setdefault((id, entry.number), entry) for id, entry in decoded]

    def mark_dirty(self, record: RunRecord, entry: JournalEntry | None = None) -> None:
        """Mark `record`, and `entry` if given, to be written by `save_changes`."""
        self._dirty_records[record.id] = record
        if entry is not None:
            key = record.id, entry.number
            self.entries[key] = self._dirty_entries[key] = entry

    def add_shared_value(self, record: RunRecord, text: str) -> str:
        """Store `text` once for all the run's jobs, and return its content key."""
        key = compute_content_key(text)
        self._new_shared_values[record.id, key] = (record.id, key, text, record.first_call_number)
        return key

    def save_changes(self) -> None:
        if self._new_shared_values:
            self.tx.execute(INSERT_SHARED_VALUES, r=list(self._new_shared_values.values()))
            self._new_shared_values = {}
        for id, record in self._dirty_records.items():
            self._record_cache.put_row((id, to_json(record)))
        for (id, _), entry in self._dirty_entries.items():
            self._entry_cache.put_row(_encode_entry_row(id, entry))
        self._dirty_records, self._dirty_entries = {}, {}

    def send_changes(self) -> None:
        """Submit the saved changes, so that PostgreSQL stores them while the cycle plans."""
        self._record_cache.flush_writes()
        self._entry_cache.flush_writes()

    def delete_journal(self, record: RunRecord) -> None:
        self.save_changes()
        self.tx.execute("DELETE FROM headrace_journal WHERE run_id = :id", id=record.id)
        for key in [key for key in self.entries if key[0] == record.id]:
            del self.entries[key]

    def evict_records(self, ids: Iterable[int]) -> None:
        for id in ids:
            self.records.pop(id, None)
