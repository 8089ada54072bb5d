"""Explains why a job waits, using the same limit check as admission."""

from typing import Final

import msgspec

from headrace.database.transaction import Transaction
from headrace.domain.limit_key import format_limit_key
from headrace.domain.records import JOBS, UNITS, Meters, Partition, State, StoredJob
from headrace.domain.units import format_duration, to_datetime
from headrace.engine.explain_routing import explain_routing
from headrace.engine.features import get_explain_hook
from headrace.engine.hooks import Explanation
from headrace.engine.permit_status import list_granted
from headrace.engine.repositories import predecessors
from headrace.engine.repositories.jobs import build_not_found_error, get_kind_and_task
from headrace.engine.repositories.limits import LimitRepository
from headrace.engine.repositories.ordered_jobs import load_first_positions
from headrace.engine.repositories.sql_fragments import JOB_COLUMNS
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.policy.admission.alternatives import Selection, select_limits
from headrace.policy.admission.permits import check_permit
from headrace.policy.limits.adaptive import AdaptiveCap
from headrace.policy.limits.cap import Cap
from headrace.policy.limits.manifest import AppManifest
from headrace.policy.limits.permits import BUDGETS_KEY, PermitAccount
from headrace.policy.limits.quota import QuotaCap
from headrace.policy.limits.state import Block, Limit
from headrace.serialization.rows import STORED_STATES, compute_partition_id, decode_jobs

SELECT_JOB: Final = f"""
SELECT j.id, j.spec, '', {JOB_COLUMNS}, j.state, j.error FROM headrace_jobs j WHERE j.id = :id
"""
SELECT_HEAD_JOB: Final = (
    "SELECT id, cost FROM headrace_ready WHERE partition_id = :id ORDER BY id LIMIT 1"
)
SELECT_WAIT_LIST_HEADS: Final = """
SELECT (SELECT (SELECT min(j.id) FROM headrace_ready j WHERE j.partition_id = n.id
AND j.id >= n.min_job_id)
        FROM headrace_partitions n WHERE n.wait_list = l.list_key
        ORDER BY n.rank, n.virtual_time, n.id LIMIT 1)
FROM headrace_wait_lists l WHERE l.queue IN (SELECT name FROM bulk(:r, name text)) LIMIT 20
"""


def explain_remaining_jobs(tx: Transaction, manifest: AppManifest) -> list[str]:
    """Explain the first job of up to 20 wait lists in the queues of `manifest`."""
    rows = tx.fetch_rows(SELECT_WAIT_LIST_HEADS, r=[(queue,) for queue in manifest.queues])
    lines = []
    for id in sorted(id for (id,) in rows if id is not None):
        _, task = get_kind_and_task(tx, id)
        is_registered = any(key.partition(":")[2] == task for key in manifest.runnable_keys)
        reason = (
            explain_job(tx, id, manifest).text if is_registered else "this app has no such task"
        )
        lines.append(f'job {id} of "{task}", and any like it: {reason}')
    return lines


def explain_job(tx: Transaction, id: int, local_manifest: AppManifest | None = None) -> Explanation:
    """Describe how the job `id` finished, where it runs, or what it waits for."""
    supervisors = SupervisorRegistry(tx)
    job, state, error = _load_job(tx, id)
    if state is not State.WAITING:
        results = {State.FAILED: f"it failed: {error}", State.CANCELLED: "it was cancelled"}
        return Explanation(results.get(state, "it succeeded"))
    if running := supervisors.get_running_jobs().get(id):
        supervisor, claim = running
        process = f"pid {supervisor.metadata.pid} on {supervisor.metadata.host}"
        if supervisor.is_dead:
            return Explanation(f"its supervisor ({process}) was lost; another will recover it")
        if claim.is_successor:
            return Explanation(
                f"it is next to start when a job ends under the supervisor with {process}"
            )
        suffix = ", and was asked to stop" if id in supervisors.global_state.stopping else ""
        if account := supervisor.permit_accounts.get(id):
            suffix += _explain_permits(LimitRepository(supervisors), account)
        return Explanation(f"it is running under the supervisor with {process}{suffix}")
    if job.spec.partition.task in supervisors.global_state.predecessor_counts and (
        earlier_ids := predecessors.list_ids(tx, id)
    ):
        return Explanation(
            f"it starts when job {earlier_ids[-1]}, of an earlier call with its key, has ended, "
            "and any cleanups have run"
        )
    if (hook := get_explain_hook(job.spec.partition.kind)) and (explanation := hook(tx, job.id)):
        return explanation
    if job.due_at is not None and job.due_at > tx.now:
        delay = f"delayed until {_format_time(job.due_at, tx.now)}"
        return Explanation(f"its retry is {delay}, after {error}" if error else delay)
    return _explain_ready_job(LimitRepository(supervisors, local_manifest), job)


def _explain_permits(limits: LimitRepository, account: PermitAccount) -> str:
    """Describe the groups that a running job's permits hold, and why its first one waits."""
    text = ""
    if groups := dict.fromkeys([group for permit in account.granted for group in permit.groups]):
        names = ", ".join(f'"{group}"' for group in groups)
        text = f", and holds a permit of the group{'s' * (len(groups) > 1)} {names}"
    if not account.waiting:
        return text
    permit, now = account.waiting[0], limits.supervisors.tx.now
    selection = check_permit(account, permit.request, limits.__getitem__, now)
    if BUDGETS_KEY in permit.blocked_keys:
        reason = "the rest of its run's max_cost_units is reserved by other permits or running jobs"
    elif isinstance(selection.allowed, Block):
        reason = _describe_blocks(limits, selection, selection.allowed, "the permit")
    else:
        reason = "others are ahead of it"
    return f"{text}, and waits for a permit: {reason}"


def _load_job(tx: Transaction, id: int) -> tuple[StoredJob, State, str | None]:
    """Return the job without its arguments, its stored state, and its last error."""
    for row in tx.fetch_rows(SELECT_JOB, id=id):
        return decode_jobs([row[:-2]])[0], STORED_STATES[row[-2]], row[-1]
    raise build_not_found_error(id)


def _explain_ready_job(limits: LimitRepository, job: StoredJob) -> Explanation:
    partition, supervisors = job.spec.partition, limits.supervisors
    if explanation := explain_routing(supervisors, partition, job.spec.rejection):
        return explanation
    is_unserved = not supervisors.list_serving(partition)
    if reason := explain_block(limits, partition, job.spec.cost):
        if supervisors.live and is_unserved:
            return Explanation(
                f"{explain_worker_wait(supervisors, partition)}; and {reason}", is_unserved
            )
        return Explanation(reason)
    # A partition is FIFO, so a blocked head job also blocks the cheaper jobs behind it.
    for head_id, text in supervisors.tx.fetch_rows(
        SELECT_HEAD_JOB, id=compute_partition_id(partition)
    ):
        cost = msgspec.json.decode(text, type=Meters)
        if head_id < job.id and (
            reason := explain_block(limits, partition, cost, f"job {head_id}")
        ):
            return Explanation(f"it is behind job {head_id}, which waits for {reason}")
    return Explanation(explain_worker_wait(supervisors, partition), is_unserved)


def explain_block(
    limits: LimitRepository, partition: Partition, cost: Meters, subject: str = "this job"
) -> str | None:
    """Describe the limit, if any, that blocks a job of `cost`. The text calls it `subject`."""
    now = limits.supervisors.tx.now
    partition_limits = limits.get_partition_limits(partition)
    selection = select_limits(
        partition, partition_limits, compute_partition_id(partition), cost, 1, now
    )
    if not isinstance(block := selection.allowed, Block):
        return None
    if block.reason in ("undeclared", "ordered") and not limits.supervisors.list_serving(partition):
        return None
    return _describe_blocks(limits, selection, block, subject)


def _describe_blocks(
    limits: LimitRepository, selection: Selection, block: Block, subject: str
) -> str:
    if blocks := selection.member_blocks:
        reasons = [f"({_describe_block(limits, block, subject)})" for block in blocks]
        return f"no group of its AnyOf has capacity: {', '.join(reasons)}"
    return _describe_block(limits, block, subject)


def _describe_block(limits: LimitRepository, block: Block, subject: str) -> str:
    name, now = format_limit_key(block.limit.key), limits.supervisors.tx.now
    if block.reason == "undeclared":
        return f"no supervisor declares the {name}"
    if block.reason == "ordered":
        positions = load_first_positions(limits.supervisors.tx, [block.limit.key])
        first = "".join(f", and job {id} is first in it" for _, id in positions.values())
        if block.limit.record.holds:
            first = f", and is held{_format_holders(limits.supervisors, block.limit)}"
        return f"{name} is ordered{first}"
    if block.reason == "lent":
        return f"{name}: other work inside the same hold is using the run's slot"
    if block.cap is None:
        status = f"throttled until {_format_time(block.until, now)}" if block.until else "paused"
        return f"{name} is {status}"
    cap, unit = block.cap, _format_unit(block.cap)
    if block.reason == "too big":
        return (
            f"{name} has a {cap.setting} of {cap}, but {subject} needs {block.required} {unit}, "
            "so it can never start unless that is raised"
        )
    if isinstance(cap, QuotaCap):
        return f"{name}: {_explain_quota(limits, block, cap, subject)}"
    if block.until:
        text = f"{block.used} of its {cap.setting} of {cap} {unit} used"
    else:
        holders = _format_holders(limits.supervisors, block.limit)
        text = f"{block.used} of {cap.amount} {unit} in use{holders}"
    if isinstance(cap, AdaptiveCap):
        text += " (an adaptive limit, which rises while jobs succeed)"
    if block.reserved:
        text += f", and {block.reserved} reserved for a job that is ahead of it"
    suffix = (
        f", and capacity is available in {format_duration(block.until - now)}"
        if block.until
        else ""
    )
    return f"{name}: {text}; {subject} needs {block.required}{suffix}"


def _explain_quota(limits: LimitRepository, block: Block, cap: QuotaCap, subject: str) -> str:
    limit, now = block.limit, limits.supervisors.tx.now
    text = f"{max(cap.get_unspent(limit, now), 0)} {_format_unit(cap)} left of its quota of {cap}"
    if block.until:
        reset = f"it resets at {_format_time(block.until, now)}"
        return f"{text}; {subject} needs {max(block.required, 1)}, and {reset}"
    text += f", with {cap.get_reserved(limits[limit.key])} reserved"
    text += _format_holders(limits.supervisors, limit)
    if block.reserved:
        text += f", and {block.reserved} for a job that is ahead of it"
    return f"{text}; {subject} needs {block.required}"


def explain_worker_wait(supervisors: SupervisorRegistry, partition: Partition) -> str:
    """Explain why no worker has started a job of `partition`, assuming that no limit blocks it."""
    queue = partition.queue
    if explanation := explain_routing(supervisors, partition):
        return explanation.text
    if not (servers := supervisors.list_serving(partition)):
        if any(queue in s.manifest.queues for s in supervisors.live):
            return f'no worker that serves the queue "{queue}" knows the task "{partition.task}"'
        return f'no worker serves the queue "{queue}"; start one with `headrace work`'
    key, draining = partition.placement_key, "its supervisor is shutting down"
    reasons = {
        draining if s.metadata.draining else s.metadata.refusal_reasons.get(key) for s in servers
    }
    if None in reasons:
        return "nothing blocks it; it starts after the jobs that are ahead of it"
    return "; ".join(sorted(filter(None, reasons)))


def list_holder_ids(supervisors: SupervisorRegistry, key: str) -> list[int]:
    """Return the sorted ids of the running jobs that hold the limit `key`, or a permit of it."""
    permit_job_ids = {account.job_id for account, _ in list_granted(supervisors, key)}
    return sorted(permit_job_ids.union(list_claimed_ids(supervisors, key)))


def list_claimed_ids(supervisors: SupervisorRegistry, key: str) -> list[int]:
    """Return the ids of the running jobs that count against the limit `key` themselves."""
    return [
        id
        for supervisor in supervisors.records.values()
        if key in supervisor.usage.running
        for claim in supervisor.claims
        if key in claim.partition.limit_keys and not claim.is_successor
        for id in claim.ids
    ]


def _format_unit(cap: Cap) -> str:
    job_unit = "starts" if cap.period else "slots"
    return {JOBS: job_unit, UNITS: "cost units"}.get(cap.meter, cap.meter)


def _format_holders(supervisors: SupervisorRegistry, limit: Limit) -> str:
    parts = []
    job_ids, run_ids = list_holder_ids(supervisors, limit.key), limit.record.list_run_ids()
    for noun, ids in [("run", run_ids), ("job", job_ids)]:
        rest = f" and {len(ids) - 8} more" if len(ids) > 8 else ""
        if ids:
            parts.append(f" by {noun}{'s' * (len(ids) > 1)} {', '.join(map(str, ids[:8]))}{rest}")
    return " and".join(parts)


def _format_time(at: float, now: float) -> str:
    return f"{to_datetime(at):%Y-%m-%d %H:%M:%S} UTC (in {format_duration(at - now)})"
