"""Detects running jobs that await results or permits which only their own end would allow.

This is the reduction of a wait-for graph: every holder that waits is presumed deadlocked, and is
removed if something that it awaits could still start or finish. A holder is a running job, or a
granted permit, whose id is negated.
"""

from typing import Final, NamedTuple

from headrace.database.transaction import Transaction
from headrace.domain.limit_key import format_limit_key
from headrace.domain.records import Meters, Partition, State, StoredJob
from headrace.engine.explain import explain_worker_wait, list_claimed_ids
from headrace.engine.permit_status import iter_accounts, list_granted
from headrace.engine.repositories import job_state
from headrace.engine.repositories.limits import LimitRepository
from headrace.engine.repositories.listing import select_latest_child_ids
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.policy.admission.alternatives import select_limits
from headrace.policy.admission.permits import check_permit
from headrace.policy.limits.cap import ConcurrencyCap
from headrace.policy.limits.permits import BUDGETS_KEY, Permit, PermitAccount
from headrace.policy.limits.quota import QuotaCap
from headrace.policy.limits.state import Block
from headrace.serialization.rows import compute_partition_id

MAX_EXAMINED_CHILDREN: Final = 20


class Deadlock(NamedTuple):
    job_id: int  # The job whose wait is to be aborted.
    message: str
    permit_id: int | None = None  # The permit to refuse, unless the job waits in `result()`.


class Dependency(NamedTuple):
    """What is awaited cannot happen until one of `holder_ids` has ended."""

    holder_ids: frozenset[int]
    description: str
    permit_id: int | None = None  # Set if a permit is what is awaited.


def find_deadlock(tx: Transaction) -> Deadlock | None:
    """Select one job of a deadlock, preferring one that can be retried. Every caller agrees."""
    graph = WaitForGraph(tx)
    blocked, job_ids = graph.list_blocked_holders()
    edges = {
        job_id: frozenset().union(*(d.holder_ids for d in dependencies if d))
        for job_id, dependencies in blocked.items()
        if all(dependencies)
    }
    while unblocked_ids := [j for j, holders in edges.items() if not holders <= edges.keys()]:
        for job_id in unblocked_ids:
            del edges[job_id]
    # Aborting the wait of a job that blocks no other would resolve nothing.
    while len(holder_ids := frozenset().union(*edges.values())) < len(edges):
        edges = {job_id: edges[job_id] for job_id in holder_ids}
    if not edges:
        return None
    holder_id = max(
        edges,
        key=lambda h: (not graph.running[job_ids[h]][1].partition.at_most_once, job_ids[h], h),
    )
    victim_id, (_, description, permit_id) = (
        job_ids[holder_id],
        next(filter(None, blocked[holder_id])),
    )
    if permit_id is not None:
        return Deadlock(
            victim_id,
            f"Deadlock: job {victim_id} waits for a permit, but {description}. Name all the groups "
            "in one acquire_limits(), or have every job take them in the same order.",
            permit_id,
        )
    return Deadlock(
        victim_id,
        f"Deadlock: job {victim_id} waits in result(), but {description}. Make the parent a "
        "workflow, which holds no worker or limit while it waits.",
    )


def find_conflicting_cap(
    tx: Transaction, id: int, partition: Partition, cost: Meters
) -> str | None:
    """Detect a deadlock between a running job and the waiting job `id` whose result it awaits.

    `partition` and `cost` are the running job's. Return the cap that cannot fit both, if any.
    """
    limits = LimitRepository(SupervisorRegistry(tx))
    jobs = job_state.load_jobs(tx, [id], State.WAITING, State.WAITING)
    if not jobs or id in limits.supervisors.get_running_jobs():
        return None
    [job] = jobs
    required_keys = job.spec.partition.resolve_alternatives(()).limit_keys
    for limit in limits.get_partition_limits(partition.resolve_alternatives(())):
        for cap in limit.caps if limit.key in required_keys else ():
            if isinstance(cap, QuotaCap):
                continue  # What it allows depends on credit. The deadlock monitor covers it.
            held, required = cap.get_required(cost), cap.get_required(job.spec.cost)
            if not cap.period and held and required and held + required > cap.amount:
                return f"the {cap.setting} of {cap} of the {format_limit_key(limit.key)}"
    return None


class WaitForGraph:
    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self.supervisors = SupervisorRegistry(tx)
        self.running = self.supervisors.get_running_jobs()
        self._limits = LimitRepository(self.supervisors)
        self._holders: dict[str, list[int]] = {}  # By limit key.

    def list_blocked_holders(self) -> tuple[dict[int, list[Dependency | None]], dict[int, int]]:
        """Return, by the id of each holder that waits, its dependencies and its job's id."""
        blocked: dict[int, list[Dependency | None]] = {
            job_id: [self.find_dependency(awaited_id) for awaited_id in awaited_ids]
            for supervisor in self.supervisors.live
            for job_id, awaited_ids in supervisor.metadata.awaited_ids.items()
            if job_id in self.running
        }
        job_ids = {job_id: job_id for job_id in blocked}
        for account in iter_accounts(self.supervisors):
            if results := blocked.get(account.job_id):  # Any of its permits may enclose that wait.
                blocked |= {-permit.id: list(results) for permit in account.granted}
            holder_ids = {account.job_id, *[-permit.id for permit in account.granted]}
            job_ids |= dict.fromkeys(holder_ids, account.job_id)
            heads = {(p.request.groups, p.request.enclosing_ids): p for p in account.waiting[::-1]}
            for permit in heads.values():
                dependency = self._find_permit_holders(account, permit)
                enclosing_ids = [-id for id in permit.request.enclosing_ids]
                for holder_id in holder_ids.intersection([account.job_id, *enclosing_ids]):
                    blocked.setdefault(holder_id, []).append(dependency)
        return blocked, job_ids

    def _list_holders(self, key: str) -> list[int]:
        if key not in self._holders:
            permit_ids = [-permit.id for _, permit in list_granted(self.supervisors, key)]
            self._holders[key] = list_claimed_ids(self.supervisors, key) + permit_ids
        return self._holders[key]

    def _has_other_holders(self, key: str) -> bool:
        """Return whether a pull consumer or a run, which the graph omits, may release `key`."""
        record = self._limits[key].record
        return bool(record.leases or record.holds)

    def _find_permit_holders(self, account: PermitAccount, permit: Permit) -> Dependency | None:
        """A wait for a rate, a budget or a quota always ends, so it depends on no holder."""
        keys, recheck_times = (
            permit.blocked_keys,
            self.supervisors.global_state.permit_recheck_times,
        )
        if BUDGETS_KEY in keys or any(
            key in recheck_times or self._has_other_holders(key) for key in keys
        ):
            return None
        selection = check_permit(account, permit.request, self._limits.__getitem__, self._tx.now)
        if isinstance(selection.allowed, Block):  # Otherwise an earlier permit has reserved `keys`.
            blocks = selection.member_blocks or [selection.allowed]
            if not all(isinstance(block.cap, ConcurrencyCap) for block in blocks):
                return None
        holder_ids = frozenset(id for key in keys for id in self._list_holders(key))
        names = " and the ".join(map(format_limit_key, keys))
        description = f"every holder of the {names} is waiting too"
        return Dependency(holder_ids, description, permit.id) if holder_ids else None

    def find_dependency(self, job_id: int) -> Dependency | None:
        """Return the running jobs that `job_id` depends on, or None if it depends on none."""
        jobs = job_state.load_jobs(self._tx, [job_id], State.WAITING, State.WAITING)
        return self._find_job_dependency(jobs[0]) if jobs else None

    def _find_job_dependency(self, job: StoredJob) -> Dependency | None:
        if job.id in self.running:
            return Dependency(frozenset([job.id]), f"job {job.id} is itself waiting in result()")
        return (
            self._find_limit_holders(job)
            or self._find_worker_holders(job)
            or self._find_child_dependency(job)
        )

    def _find_limit_holders(self, job: StoredJob) -> Dependency | None:
        partition = job.spec.partition
        limits = self._limits.get_partition_limits(partition)
        partition_id = compute_partition_id(partition)
        selection = select_limits(partition, limits, partition_id, job.spec.cost, 1, self._tx.now)
        if not isinstance(block := selection.allowed, Block) or block.cap is None:
            return None
        blocks = selection.member_blocks or [block]
        if any(entry.cap is None or entry.cap.period for entry in blocks):
            return None
        if any(self._has_other_holders(entry.limit.key) for entry in blocks):
            return None
        holder_ids = frozenset(id for entry in blocks for id in self._list_holders(entry.limit.key))
        description = (
            f"job {job.id} cannot start, because the {block.cap.setting} of {block.cap} of the "
            f"{format_limit_key(block.limit.key)} is held by jobs that are waiting in result()"
        )
        return Dependency(holder_ids, description) if holder_ids else None

    def _find_worker_holders(self, job: StoredJob) -> Dependency | None:
        partition = job.spec.partition
        servers = self.supervisors.list_serving(partition)
        if not servers or not all(
            server.claims and partition.placement_key in server.metadata.refusal_reasons
            for server in servers
        ):
            return None
        return Dependency(
            frozenset(job_id for s in servers for claim in s.claims for job_id in claim.ids),
            f"job {job.id} cannot start, because every worker that could run it is held by jobs "
            f"that are waiting in result() ({explain_worker_wait(self.supervisors, partition)})",
        )

    def _find_child_dependency(self, job: StoredJob) -> Dependency | None:
        """A job that has created others, as a run does, depends on what they all depend on."""
        child_ids = select_latest_child_ids(self._tx, job.id, MAX_EXAMINED_CHILDREN)
        dependencies = []
        for child in job_state.load_jobs(self._tx, child_ids, State.WAITING, State.WAITING):
            if not (dependency := self._find_job_dependency(child)):
                return None
            dependencies.append(dependency)
        if not dependencies:
            return None
        holder_ids = frozenset().union(*(dependency.holder_ids for dependency in dependencies))
        return Dependency(holder_ids, dependencies[0].description)
