"""Grants and releases a run's holds, and refuses a call that could only deadlock."""

from msgspec import Raw
from msgspec.structs import replace

from headrace.domain.errors import InvalidState
from headrace.domain.limit_key import format_limit_key, make_group_key
from headrace.domain.records import JOBS, JobTransition, NewJob, State, StoredJob
from headrace.engine.repositories.job_state import load_jobs
from headrace.policy.limits.state import HeldCapacity
from headrace.serialization import decode_json
from headrace.serialization.rows import to_json
from headrace.workflows.persistence.calls import Calls
from headrace.workflows.persistence.hold_graph import HoldGraph
from headrace.workflows.policy.journal import NULL, JournalEntry, Problem, RunRecord
from headrace.workflows.policy.scopes import Hold


class Holds:
    def __init__(self, calls: Calls) -> None:
        self._transaction, self._repository = calls.transaction, calls.repository
        self._calls, self._journal = calls, calls.journal

    def check_request(self, record: RunRecord, entry: JournalEntry) -> None:
        """Fail the new hold or step `entry` if what blocks it is held until it is admitted."""
        if key := HoldGraph(self._calls).find_deadlock(entry):
            error = InvalidState(
                f"The {entry} could only deadlock: the {format_limit_key(key)} is used up by holds "
                "that cannot end before this call does. Name all the groups in one "
                "wf.hold_limits, or acquire them in the same order in every workflow."
            )
            self._journal.fail_entry(record, entry, Problem.from_exception(error))

    def request_again(self, record: RunRecord, hold: Hold) -> None:
        """Queue a job that acquires the groups that `hold` had before the run was retried."""
        tx = self._transaction.tx
        [first_job] = load_jobs(tx, [hold.id], State.SUCCEEDED, State.SUCCEEDED)
        groups = decode_json(bytes(self._repository.get_entry(record, hold.number).value))
        partition = replace(first_job.spec.partition, turn_keys=()).resolve_alternatives(groups)
        [hold.job_id] = tx.allocate_ids(1)
        spec = replace(first_job.spec, partition=partition)
        self._calls.new_jobs[hold.job_id] = NewJob(spec, "{}", run_id=record.id)

    def record_acquisition(self, record: RunRecord, transition: JobTransition) -> None:
        """Turn the claim of a finished acquisition job into a hold, if the run still awaits it."""
        job, has_succeeded = transition.job, transition.state is State.SUCCEEDED
        problem = Problem.from_final_state(transition.state, transition.failure, job.id)
        if job.step is None:
            scopes = record.get_scopes()
            for hold in [hold for hold in scopes.holds if hold.job_id == job.id]:
                hold.job_id = 0
                if has_succeeded:
                    self._grant_hold(record, hold, job)
                else:
                    scopes.restore_failure = problem.failure
            return
        entry = self._repository.entries[record.id, job.step]
        if not entry.is_open or entry.job_ids != [job.id]:
            return
        entry.pending = 0
        if has_succeeded:
            record.get_scopes().holds.append(hold := Hold(entry.number, job.id, entry.scope))
            self._grant_hold(record, hold, job)
            self._journal.resolve_entry(record, entry, Raw(to_json(hold.groups)))
        else:
            self._journal.fail_entry(record, entry, problem)

    def _grant_hold(self, record: RunRecord, hold: Hold, job: StoredJob) -> None:
        partition = job.spec.partition
        hold.groups = tuple([group for group in job.groups if group in partition.acquired_groups])
        held = HeldCapacity(record.id, job.spec.cost | {JOBS: 1}, partition.hold_ids)
        for group in hold.groups:
            self._transaction.limits.set_hold(make_group_key(group), hold.id, held)

    def release_hold(self, record: RunRecord, hold: Hold) -> None:
        record.get_scopes().holds.remove(hold)
        keys = [*map(make_group_key, hold.groups)]
        for key in keys:
            self._transaction.limits.set_hold(key, hold.id, None)
        self._transaction.wakeups.request_recheck(keys)
        self._journal.job_ids_to_cancel += [hold.job_id] if hold.job_id else []
        if hold.release_number:
            entry = self._repository.get_entry(record, hold.release_number)
            if entry.is_open:
                self._journal.resolve_entry(record, entry, NULL)
