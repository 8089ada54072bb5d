"""Detects a request for a hold or a step that could only deadlock."""

from collections.abc import Iterator
from typing import Final

from headrace.domain.limit_key import LimitKey, make_group_key
from headrace.domain.records import JobSpec
from headrace.policy.limits.cap import ConcurrencyCap
from headrace.policy.limits.holds import SINGLE_SLOT
from headrace.workflows.persistence.calls import Calls
from headrace.workflows.policy.journal import CallKind, JournalEntry, RunRecord

MAX_EXAMINED_ITEMS: Final = 20  # Of one fan-out. The last ones are the most likely to be waiting.
REQUEST_KINDS: Final = frozenset({CallKind.HOLD, CallKind.STEP, CallKind.FOR_EACH})


class HoldGraph:
    """A wait-for graph. A hold is *blocked* if a deadlocked request is inside it.

    A request, which is the waiting job of a hold or a step, is deadlocked if blocked holds leave
    it no capacity. Each hold is assumed to be blocked until that is disproved, so that cycles are
    found.
    """

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._transaction, self._repository = calls.transaction, calls.repository
        self._requests: dict[int, list[JobSpec]] = {}  # By the id of the hold that they are inside.
        self._unblocked_ids: set[int] = set()
        self._visited_ids: set[int] = set()

    def find_deadlock(self, entry: JournalEntry) -> LimitKey | None:
        """Return a limit that could not admit a job of `entry` even if all that can finish did."""
        requests = self._list_requests(entry)
        while True:
            self._visited_ids, unblocked_count = set(), len(self._unblocked_ids)
            key = next(filter(None, map(self._find_exhausted_limit, requests)), None)
            if key is None or len(self._unblocked_ids) == unblocked_count:
                return key

    def _find_exhausted_limit(self, request: JobSpec) -> LimitKey | None:
        for members in request.partition.list_group_entries():
            keys = [*map(make_group_key, members)]
            if all(self._is_exhausted(key, request) for key in keys):
                return keys[0]
        return None

    def _is_exhausted(self, key: LimitKey, request: JobSpec) -> bool:
        holds = self._transaction.limits.get_record(key).holds
        if not holds or not holds.keys().isdisjoint(request.partition.hold_ids):
            return False  # No hold is in its way, or it borrows a slot.
        limit = self._transaction.limits[key]
        caps = [cap for cap in limit.caps if type(cap) is ConcurrencyCap]
        caps += [SINGLE_SLOT] if limit.attributes.ordered else []
        holds = {id: hold for id, hold in holds.items() if holds.keys().isdisjoint(hold.lender_ids)}
        for cap in caps:
            allowed = cap.capacity - cap.get_required(request.cost)
            amounts = {id: cap.get_required(hold.cost) for id, hold in holds.items()}
            # The first test saves reading the holders' runs unless the cap is full of holds.
            if 0 <= allowed < sum(amounts.values()) and allowed < sum(
                amounts[id] for id, hold in holds.items() if self._is_blocked(id, hold.run_id)
            ):
                return True
        return False

    def _is_blocked(self, hold_id: int, run_id: int) -> bool:
        if hold_id not in self._visited_ids and hold_id not in self._unblocked_ids:
            self._visited_ids.add(hold_id)
            if hold_id not in self._requests:
                record = self._repository.get_record(run_id)
                self._requests[hold_id] = [*self._iter_requests(record, hold_id)]
            if not any(map(self._find_exhausted_limit, self._requests[hold_id])):
                self._unblocked_ids.add(hold_id)
        return hold_id not in self._unblocked_ids

    def _iter_requests(self, record: RunRecord, hold_id: int) -> Iterator[JobSpec]:
        """Yield the waiting requests inside `hold_id`, of the run and of its called children."""
        for entry in self._repository.load_open_entries(record):
            enclosing = record.scopes.list_enclosing_holds(entry.scope) if record.scopes else []
            if hold_id not in (*record.inherited_hold_ids, *[hold.id for hold in enclosing]):
                continue
            if entry.kind is CallKind.CALL:
                self._repository.load_rows(entry.job_ids)
                if child := self._repository.records.get(entry.job_ids[0]):
                    yield from self._iter_requests(child, hold_id)
            else:
                yield from self._list_requests(entry)

    def _list_requests(self, entry: JournalEntry) -> list[JobSpec]:
        if entry.kind not in REQUEST_KINDS or not entry.job_id_ranges:
            return []
        ids, new_jobs = entry.job_ids[-MAX_EXAMINED_ITEMS:], self._calls.new_jobs
        if ids[0] in new_jobs:
            return [new_jobs[id].spec for id in ids]
        running = self._transaction.supervisors.get_running_jobs()
        jobs = self._transaction.jobs.load_unfinished(id for id in ids if id not in running)
        return [job.spec for job in jobs]
