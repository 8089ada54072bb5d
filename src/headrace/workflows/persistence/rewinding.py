"""What a retry undoes besides the failure: the calls that `from_call` forgets, and ended scopes."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from headrace.workflows.persistence.coordinator import RunCoordinator
from headrace.workflows.persistence.repository import load_descendants
from headrace.workflows.policy.journal import (
    CLEANUP_KINDS,
    RELEASE_KINDS,
    CallKind,
    JournalEntry,
    RunRecord,
    select_failed_entries,
)
from headrace.workflows.policy.scopes import RUN_SCOPE, Hold

# Reasons to skip a job or a run in a bulk retry.
CLEANUP_RAN: Final = "a run whose cleanups have run; retry it alone, with from_call"
SCOPES_ENDED: Final = "part of a run whose holds or cleanups have ended; retry that run instead"
RUN_DELETED: Final = "a deleted run, which is waiting for its cleanups"


class Refusal(NamedTuple):
    skip_reason: str
    message: str


class Rewind:
    """The plan for one ended run. Its `from_call` is in `coordinator.from_calls`."""

    def __init__(self, coordinator: RunCoordinator, record: RunRecord) -> None:
        self._coordinator, self._repository = coordinator, coordinator.repository
        self._record = record
        from_call = coordinator.from_calls.get(record.id)
        calls = self._repository.load_calls(record) if record.scopes or from_call else []
        self._failed = select_failed_entries(record, calls)
        self._forgotten: list[JournalEntry] = []
        self._retained: list[JournalEntry] = []
        void_positions = {entry.position for entry in self._failed}
        for entry in calls:
            if entry.cause is None:
                continue
            is_forgotten = (
                (from_call is not None and entry.number >= from_call)
                or (entry.kind is CallKind.ABORT and entry.cause > record.retry_position)
                or (entry.kind is CallKind.RELEASE and entry.cause in void_positions)
            )
            (self._forgotten if is_forgotten else self._retained).append(entry)
            if is_forgotten or entry.cause in void_positions:
                void_positions.add(entry.position)
        self.position = min([record.retry_position, *[(e.cause or 0) - 1 for e in self._forgotten]])
        released = {entry.scope for entry in self._retained if entry.kind in RELEASE_KINDS}
        # The blocks that the body is inside again.
        self.holds = [
            entry
            for entry in self._retained
            if entry.kind is CallKind.HOLD and not entry.problem and entry.number not in released
        ]
        self._open_scopes = {RUN_SCOPE, *[entry.number for entry in self.holds]}

    def find_obstacle(self) -> JournalEntry | None:
        """Return the first retained call whose cleanup has undone work that the body relies on."""
        cleanups = self._record.scopes.cleanups if self._record.scopes else []
        due_numbers = {cleanup.number for cleanup in cleanups if cleanup.is_due}
        for entry in self._retained:
            if entry.kind in CLEANUP_KINDS and entry.scope in self._open_scopes:
                if entry.job_id_ranges or entry.number in due_numbers:
                    return entry
            elif entry.kind is CallKind.CALL and self._is_reissued(entry):
                child = self._repository.get_record(entry.job_ids[0])
                if child.ended and Rewind(self._coordinator, child).find_obstacle():
                    return entry
        return None

    def _is_reissued(self, entry: JournalEntry) -> bool:
        """Return whether the retry resumes the child of `entry`, which the run's end cancelled."""
        return bool(entry.job_id_ranges) and (
            entry in self._failed or entry.number in self._record.interrupted_calls
        )

    def apply_changes(self) -> None:
        record, unwinder = self._record, self._coordinator.reconciler.unwinder
        for entry in self._forgotten:
            entry.cause, entry.is_forgotten = None, True
            self._coordinator.journal.void_entry(record, entry)
        self._drop_detached_jobs([id for entry in self._forgotten for id in entry.job_ids])
        record.interrupted_calls = []
        unwinder.pending_run_ids.add(record.id)
        if (scopes := record.scopes) is None:
            return
        forgotten_numbers = {entry.number for entry in self._forgotten}
        for cleanup in scopes.cleanups:
            cleanup.is_due |= cleanup.number in forgotten_numbers
        for hold in scopes.holds:
            if hold.number in forgotten_numbers:
                unwinder.close_hold(record, hold)
        for entry in self.holds:
            if held := scopes.find_hold(entry.number):
                held.is_closing, held.release_number = False, 0
            else:
                scopes.holds.append(Hold(entry.number, entry.job_ids[0], entry.scope))
        for entry in self._retained:
            is_skipped = entry.kind is CallKind.COMPENSATION and not entry.pending
            if is_skipped and entry.scope in self._open_scopes:
                unwinder.register_cleanup(record, entry)
        scopes.holds.sort(key=lambda hold: hold.number)
        scopes.cleanups.sort(key=lambda cleanup: cleanup.number)
        scopes.is_restoring = True

    def _drop_detached_jobs(self, ids: Sequence[int]) -> None:
        """Leave cancelled what the forgotten jobs `ids` started, since the body starts it again."""
        record = self._record
        if ids and record.cancelled_detached_ids:
            descendants = load_descendants(self._repository.tx, ids)
            dropped = {*ids, *[descendant.id for descendant in descendants]}
            record.cancelled_detached_ids = [
                id for id in record.cancelled_detached_ids if id not in dropped
            ]


def find_retry_refusal(
    coordinator: RunCoordinator, id: int, run_id: int | None, step: int | None
) -> Refusal | None:
    """Return why scopes forbid a retry of the job or run `id`, if they do.

    `run_id` and `step` are its columns. Its record, if it has one, must be loaded.
    """
    repository = coordinator.repository
    if (record := repository.records.get(id)) and record.ended:
        if record.is_deleted:
            return Refusal(RUN_DELETED, f"Run {id} was deleted, and only waits for its cleanups.")
        if record.scopes and (entry := Rewind(coordinator, record).find_obstacle()):
            subject = "a cleanup in the" if entry.kind is CallKind.CALL else "the"
            return Refusal(
                CLEANUP_RAN,
                f"Run {id} cannot continue from where it stopped, because {subject} {entry} "
                f"(call {entry.number}) has undone its work. Retry it with "
                f"from_call={entry.number}, or an earlier call.",
            )
    repository.load_rows([run_id] if run_id and step else [])
    owner = repository.records.get(run_id or 0) if step else None
    for caller in repository.get_lineage(owner) if owner else ():
        if not caller.problem:
            break
        if caller.scopes:
            rewind = Rewind(coordinator, caller)
            if caller.scopes.outcome or rewind.holds or rewind.find_obstacle():
                return Refusal(
                    SCOPES_ENDED,
                    f"{id} is part of {caller}, whose holds or cleanups ended when it failed. "
                    "Retry that run instead.",
                )
        if not caller.is_called:
            break
    return None
