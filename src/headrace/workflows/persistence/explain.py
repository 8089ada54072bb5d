"""Explanations of what a run waits for, recursively through its jobs and children."""

from collections.abc import Sequence
from typing import Final

from headrace.database.transaction import Transaction
from headrace.domain.units import to_datetime
from headrace.engine.explain import explain_job
from headrace.engine.hooks import Explanation
from headrace.policy.limits.manifest import AppManifest
from headrace.workflows.persistence.repository import RunRepository
from headrace.workflows.policy.job_kind import is_run
from headrace.workflows.policy.journal import (
    RELEASE_KINDS,
    CallKind,
    JournalEntry,
    RunRecord,
    decode_entry,
)

MAX_DEPTH: Final = 8
MAX_METADATA_LENGTH: Final = 120  # Characters that an explanation quotes.

SELECT_OPEN_CALLS: Final = """
SELECT body FROM headrace_journal WHERE run_id = :id AND result_position = -1
ORDER BY number DESC LIMIT :count
"""
SELECT_UNFINISHED_JOB: Final = """
SELECT j.id, j.kind FROM bulk(:r, id int) CROSS JOIN headrace_jobs j
WHERE j.id = r.id AND j.state = 0 LIMIT 1
"""


def summarize_wait(record: RunRecord, calls: Sequence[JournalEntry]) -> str | None:
    """Return the short `RunStatus.waiting_for`. `calls` are the latest open calls."""
    if record.ended or record.is_restoring or record.next_input:
        return _describe_unwinding(record)[0] or None
    return _join_reasons(
        record, [_describe_call(record, entry) for entry in reversed(calls)], " and "
    )


def explain_run(
    tx: Transaction, id: int, local_manifest: AppManifest | None = None, depth: int = 0
) -> Explanation:
    return explain_suspended_run(tx, id, local_manifest, depth) or explain_job(
        tx, id, local_manifest
    )


def explain_suspended_run(
    tx: Transaction, id: int, local_manifest: AppManifest | None = None, depth: int = 0
) -> Explanation | None:
    """Explain a suspended run. Return `None` if its job is ready, running or finished."""
    record = RunRepository(tx).get_record(id)
    if record.ended or record.is_restoring or record.next_input:
        return _explain_unwinding(tx, record, local_manifest)
    if not record.suspended_partition or (record.wake_at or 1e18) <= tx.now:
        return None
    count = min(record.open_call_count, 1 if depth else 3)
    parts, is_unserved = [], False
    for (body,) in reversed(tx.fetch_rows(SELECT_OPEN_CALLS, id=id, count=count)):
        entry = decode_entry(body)
        parts.append(_describe_call(record, entry))
        job_ids = entry.job_ids
        if entry.kind in RELEASE_KINDS:
            reason, job_ids = _describe_unwinding(record)
            parts[-1] += f", after {reason or 'the calls inside it'}"
        for job_id, kind in tx.fetch_rows(SELECT_UNFINISHED_JOB, r=[(id,) for id in job_ids]):
            if not is_run(kind):
                noun, cause = "job", explain_job(tx, job_id, local_manifest)
            elif depth < MAX_DEPTH:
                noun, cause = "run", explain_run(tx, job_id, local_manifest, depth + 1)
            else:
                continue
            parts[-1] += f" ({noun} {job_id}: {cause.text})"
            is_unserved |= cause.is_unserved
    text = f"it waits for {_join_reasons(record, parts, '; and for ')}"
    if not depth and (scopes := _describe_scopes(record)):
        text += f"; it has {scopes}"
    if not depth and record.buffered_signal_count:
        text += f"; its unread signal count is {record.buffered_signal_count:,}"
    if not depth and record.generation:
        text += f"; it is in generation {record.generation:,}"
    if not depth and record.timeout_at is not None:
        text += f"; it times out{_format_deadline(record.timeout_at, 'at')}"
    if not depth and record.metadata is not None:
        ellipsis = "…" if len(record.metadata) > MAX_METADATA_LENGTH else ""
        text += f"; its metadata is {record.metadata[:MAX_METADATA_LENGTH]}{ellipsis}"
    return Explanation(text, is_unserved)


def _explain_unwinding(
    tx: Transaction, record: RunRecord, local_manifest: AppManifest | None
) -> Explanation | None:
    """Explain the scopes of a run whose body has ended, or may not continue yet."""
    if record.get_scopes().is_empty and not record.next_input:
        return None
    reason, job_ids = _describe_unwinding(record)
    if not reason:
        failure = record.problem and record.problem.failure
        return Explanation(
            f"it keeps {_describe_scopes(record)} until it is retried, cancelled or deleted. "
            f"It failed: {failure}"
        )
    text = f"{'its body has ended, and it' if record.ended else 'it'} waits for {reason}"
    text += ", and then continues as new" if record.next_input else ""
    for job_id, kind in tx.fetch_rows(SELECT_UNFINISHED_JOB, r=[(id,) for id in job_ids]):
        if not is_run(kind):
            cause = explain_job(tx, job_id, local_manifest)
            return Explanation(f"{text} (job {job_id}: {cause.text})", cause.is_unserved)
    return Explanation(text)


def _describe_unwinding(record: RunRecord) -> tuple[str, list[int]]:
    """Return what the run's ended or restored scopes wait for, if anything, and its job ids."""
    scopes = record.get_scopes()
    if not (scopes.is_unwinding or scopes.is_restoring or record.next_input):
        return "", []
    for cleanup in scopes.cleanups:
        if cleanup.job_id:
            noun = "compensation" if cleanup.is_compensation else "cleanup"
            return f"the {noun} of call {cleanup.number}", [cleanup.job_id]
    for hold in scopes.holds:
        if hold.job_id:
            return f"the hold of call {hold.number}, which its retry needs again", [hold.job_id]
    if ids := record.stopping_job_ids:
        return f"job {ids[0]} to stop", ids[:1]
    return "".join([f"the cleanups of run {id}" for id in record.unwinding_children][:1]), []


def _describe_scopes(record: RunRecord) -> str:
    scopes = record.get_scopes()
    parts = [f'a hold on "{group}"' for hold in scopes.holds for group in hold.groups]
    if count := len(scopes.cleanups):
        parts.append(f"{count:,} pending cleanup{'s' * (count > 1)}")
    return " and ".join(parts)


def _join_reasons(record: RunRecord, parts: list[str], separator: str) -> str | None:
    """Join `parts`, adding the count of omitted calls and what a machine waits for."""
    if record.open_call_count > len(parts):
        parts.append(f"{record.open_call_count - len(parts):,} more")
    if machine := record.machine_state:
        if record.stopping_job_ids and machine.action_due:
            parts.append(f"its last action, job {record.stopping_job_ids[0]}, to stop")
        if machine.entered and not parts:
            events = ", ".join(f'"{name}"' for name in machine.accepted_events) or "none"
            until = _format_deadline(machine.deadline)
            parts.append(f'an event in the state "{machine.current}"{until}, which takes {events}')
    return separator.join(parts) or None


def _describe_call(record: RunRecord, entry: JournalEntry) -> str:
    until = _format_deadline(record.timers.get(entry.number))
    if entry.kind is CallKind.WAIT_FOR:
        return f'the signal "{entry.name}"{until}'
    if entry.kind in (CallKind.SLEEP, CallKind.TIMEOUT):
        return f"a {entry.kind}{until}"
    text = f"the {entry}, with {entry.pending:,} left" if entry.size else f"the {entry}"
    if thresholds := entry.thresholds:
        text += f", {entry.failure_count:,} of {thresholds.max_failures:,} allowed failures"
        if thresholds.min_successes is not None:
            text += f", {entry.success_count:,} of {thresholds.min_successes:,} required successes"
    return text


def _format_deadline(timestamp: float | None, preposition: str = "until") -> str:
    if timestamp is None:
        return ""
    return f" {preposition} {to_datetime(timestamp):%Y-%m-%d %H:%M:%S} UTC"
