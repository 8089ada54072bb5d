"""Gives waiting permits to a cycle's planner, and stores its decisions.

A permit needs no worker, so any cycle may grant any supervisor's. A cycle plans those of its own
supervisor, and the others' that are blocked on a limit that it has released or is planning.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Final, NamedTuple

from msgspec.structs import replace

from headrace.domain.errors import InvalidValue
from headrace.domain.failure import Failure
from headrace.domain.limit_key import format_limit_key, make_group_key
from headrace.domain.permits import CostCeiling, PermitDecision
from headrace.domain.records import JOBS, Partition
from headrace.engine.permit_funds import PermitFunds
from headrace.engine.permit_reports import update_prepayment
from headrace.engine.repositories.supervisors import SupervisorRecord, load_holders
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.admission.alternatives import Selection
from headrace.policy.admission.permits import (
    build_partition,
    check_permit,
    is_inherited,
    list_limit_keys,
    reserve_capacity,
)
from headrace.policy.admission.planner import Planner, RequestResult
from headrace.policy.admission.tenants import resolve_tenant
from headrace.policy.admission.wait_lists import INITIAL_OFFSET, Candidate, HeadJob, WaitListKey
from headrace.policy.limits.adaptive import AdaptiveCap
from headrace.policy.limits.cap import Cap
from headrace.policy.limits.feedback import record_demand
from headrace.policy.limits.holds import lend_capacity
from headrace.policy.limits.permits import BUDGETS_KEY, Permit, PermitAccount
from headrace.policy.limits.quota import QuotaCap
from headrace.policy.limits.state import Block

NO_WAIT_LIST: Final = WaitListKey("", "", "", "")
# Subtracted from a request's time in microseconds, which then sorts before every job id. So a
# tenant's running jobs are served before it starts more.
POSITION_OFFSET: Final = 1 << 62


class Waiter(NamedTuple):
    owner: SupervisorRecord
    account: PermitAccount
    permit: Permit


class PermitAdmission:
    def __init__(self, transaction: AdmissionTransaction, planner: Planner) -> None:
        self._transaction, self._planner, self._now = transaction, planner, transaction.now
        supervisors = transaction.supervisors
        self._own = supervisors.records[transaction.supervisor_id]
        self._recheck_times = supervisors.global_state.permit_recheck_times
        self._peers = [
            peer
            for peer in supervisors.records.values()
            if peer is not self._own and peer.blocked_permit_keys and not peer.is_dead
        ]
        self._loaded_keys: set[str] = set()  # Every permit that is blocked on one is in the plan.
        self._blocked_keys: set[str] = set()
        self._shared_blocks: dict[tuple[str, ...], Block] = {}  # By `Permit.blocked_keys`.
        self._planned_job_ids: set[int] = set()
        self._candidates: list[Candidate] = []
        self._owners: dict[str, SupervisorRecord] = {}  # Of the planned permits, by id.

    @property
    def has_candidates(self) -> bool:
        return bool(self._candidates)

    def add_due_permits(self, released_keys: Iterable[str]) -> None:
        """Plan this supervisor's waiting permits, and the others' that may fit now."""
        accounts = [a for a in self._own.permit_accounts.values() if a.waiting]
        if not (accounts or self._peers or self._recheck_times):
            return
        keys = {
            *released_keys,
            *[key for key, at in self._recheck_times.items() if at <= self._now],
        }
        if keys:
            keys.add(BUDGETS_KEY)
        requests = {
            (account.partition, permit.request.groups): (account, permit.request)
            for account in accounts
            for permit in account.waiting
        }
        for account, request in requests.values():
            keys.update(list_limit_keys(account, request))
        self._add_accounts([(self._own, account) for account in accounts], keys)

    def add_competing_permits(self, limit_keys: Iterable[str]) -> None:
        """Plan the permits that are blocked on `limit_keys`, so that jobs take turns with them."""
        if self._peers:
            self._add_accounts([], set(limit_keys))

    def _add_accounts(
        self, accounts: list[tuple[SupervisorRecord, PermitAccount]], keys: set[str]
    ) -> None:
        keys -= self._loaded_keys
        self._loaded_keys |= keys
        for key in keys & self._recheck_times.keys():
            del self._recheck_times[key]
        peers = [peer for peer in self._peers if not keys.isdisjoint(peer.blocked_permit_keys)]
        load_holders(self._transaction.tx, peers)
        accounts += [
            (peer, account)
            for peer in peers
            for account in peer.permit_accounts.values()
            if any(not keys.isdisjoint(permit.blocked_keys) for permit in account.waiting)
        ]
        queues: dict[object, list[Waiter]] = {}
        for owner, account in accounts:
            if account.job_id not in self._planned_job_ids:
                self._planned_job_ids.add(account.job_id)
                self._owners[owner.id] = owner
                for permit in account.waiting:
                    queue_key = _get_queue_key(account, permit)
                    queues.setdefault(queue_key, []).append(Waiter(owner, account, permit))
        self._transaction.limits.load_records(
            key
            for (_, account, permit), *_ in queues.values()
            for key in list_limit_keys(account, permit.request)
        )
        for waiters in queues.values():
            queue = deque(sorted(waiters, key=attrgetter("permit.requested_at")))
            self._candidates.append(candidate := self._create_candidate(queue))
            self._planner.add_workerless(candidate, partial(self._admit_next, queue))

    def _create_candidate(self, queue: deque[Waiter]) -> Candidate:
        account, request, limits = (
            queue[0].account,
            queue[0].permit.request,
            self._transaction.limits,
        )
        named = build_partition(account, request)
        # Jobs with no tenant take turns by their set of groups. The empty name gives their permits
        # a separate turn, so that neither starves the other.
        groups = tuple(dict.fromkeys([*account.partition.groups, *named.groups, ""]))
        partition = replace(named, groups=groups)
        candidate = Candidate(0, partition, 0, 0, INITIAL_OFFSET, NO_WAIT_LIST, NO_WAIT_LIST)
        named_keys = [*map(make_group_key, named.groups)]
        candidate.limits = [
            limit
            if (limit := limits[key]).key in named_keys or not limit.caps
            else replace(limit, caps=tuple(filter(is_inherited, limit.caps)))
            for key in list_limit_keys(account, request)
        ]
        tenant_name = resolve_tenant(partition, candidate.limits)[0]
        offsets = [limit.record.permit_offsets.get(tenant_name) for limit in candidate.limits]
        candidate.offset = max([o for o in offsets if o is not None], default=INITIAL_OFFSET)
        candidate.has_more = False
        candidate.head_jobs.extend(
            HeadJob(int(permit.requested_at * 1e6) - POSITION_OFFSET, 0, permit.request.group_cost)
            for _, _, permit in queue
        )
        return candidate

    def _admit_next(self, queue: deque[Waiter]) -> RequestResult:
        """Grant or refuse the first permit of `queue`, or else return what blocks it."""
        transaction, (owner, account, permit) = self._transaction, queue[0]
        if block := self._find_known_block(account, permit):
            return [block]
        for entry in permit.request.groups:
            for limit in [transaction.limits[make_group_key(group)] for group in entry]:
                if limit.attributes.adaptive:
                    record_demand(limit, self._now)
        funds = PermitFunds(transaction, account, permit.request)
        refusal, awaits_budget = None, False
        for budget in funds.list_budgets():
            if failure := budget.check_meters(account.partition.task, permit.request.cost):
                refusal = PermitDecision(permit.id, refusal=failure)
                break
            if (required := permit.request.cost.get(budget.meter, 0)) > funds.get_available(budget):
                awaits_budget = True
                if required > (ceiling := funds.compute_budget_ceiling(budget)):
                    refusal = PermitDecision(
                        permit.id, refusal=budget.build_refusal(required, ceiling)
                    )
                    break
        selection = check_permit(account, permit.request, transaction.limits.__getitem__, self._now)
        blocks: Sequence[Block] = ()
        if isinstance(selection.allowed, Block):
            blocks = selection.member_blocks or [selection.allowed]
            refusal = refusal or self._find_refusal(account, permit, funds, blocks)
        if not refusal and (blocks or awaits_budget):
            return self._block_queue(queue, selection, () if awaits_budget else blocks)
        account.waiting.remove(queue.popleft().permit)
        if owner is not self._own:
            transaction.wakeups.recipient_ids.add(owner.id)
        if refusal:
            account.refused.append(refusal)
            return "skipped"
        self._grant_permit(account, permit, selection)
        return "admitted"

    def _find_known_block(self, account: PermitAccount, permit: Permit) -> Block | None:
        """Return this plan's block of an earlier permit, if it still blocks `permit` too."""
        block = self._shared_blocks.get(permit.blocked_keys)
        if block is None or _is_specific(account, permit.blocked_keys):
            return None
        is_cheaper = (
            block.cap and block.cap.get_required(permit.request.group_cost) < block.required
        )
        return None if is_cheaper else block

    def _find_refusal(
        self, account: PermitAccount, permit: Permit, funds: PermitFunds, blocks: Sequence[Block]
    ) -> PermitDecision | None:
        """Return a refusal unless a wait could end one of `blocks`, which are alternatives."""
        refusals = []
        for block in blocks:
            cap, limit, retry_after = block.cap, block.limit, None
            if isinstance(cap, QuotaCap):
                if block.reason == "full" and block.required <= funds.compute_quota_ceiling(
                    limit.key, cap
                ):
                    return None
                failure = funds.build_quota_refusal(limit.key, cap, block.required)
                if limit.attributes.on_quota_exceeded == "wait" and block.reason != "too big":
                    account.awaited_quota = (limit.key, cap.meter, block.required)
                    retry_after = cap.get_spend(limit, self._now).ends_at - self._now
            elif cap and block.reason == "too big":
                failure = _build_size_refusal(limit.key, cap, block.required)
            else:
                return None
            refusals.append(PermitDecision(permit.id, refusal=failure, retry_after=retry_after))
        return min(refusals, key=lambda refusal: refusal.retry_after or float("inf"))

    def _block_queue(
        self, queue: deque[Waiter], selection: Selection, blocks: Sequence[Block]
    ) -> RequestResult:
        """Record that `blocks`, or else a budget, hold back the first permit of `queue`."""
        _, account, permit = queue[0]
        keys = permit.blocked_keys = tuple([block.limit.key for block in blocks]) or (BUDGETS_KEY,)
        self._blocked_keys.update(keys)
        for block in blocks:
            key, until = block.limit.key, block.until
            if isinstance(selection.allowed, Block) and key == selection.allowed.limit.key:
                cost, limit = permit.request.group_cost, self._transaction.limits[key]
                reserve_capacity(limit, selection.partition, cost, block)
            if isinstance(block.cap, AdaptiveCap) and (controller := block.limit.record.controller):
                until = controller.get_ramp_time(self._now)
            if until and block.reason != "quota":
                self._recheck_times[key] = min(self._recheck_times.get(key, until), until)
        if _is_specific(account, keys) and any(waiter.account is not account for waiter in queue):
            queue.popleft()
            return "skipped"
        if len(blocks) == 1 and not (
            _is_specific(account, keys) or isinstance(blocks[0].cap, QuotaCap)
        ):
            self._shared_blocks[keys] = blocks[0]
        for waiter in queue:
            waiter.permit.blocked_keys = keys
        return blocks

    def _grant_permit(self, account: PermitAccount, permit: Permit, selection: Selection) -> None:
        limits, before = self._transaction.limits, account.compute_usage(account.granted)
        permit.groups, permit.granted_at = selection.partition.groups, self._now
        permit.blocked_keys = ()
        permit.has_rate = any(limits[make_group_key(group)].has_rate for group in permit.groups)
        account.granted.append(permit)
        for key, usage in account.compute_usage(account.granted).items():
            if key in before:
                usage.add_usage(before[key], -1)
            limits[key].add_permit_usage(usage)
            lend_capacity(limits[key], account.partition.hold_ids, usage.running)
        update_prepayment(self._transaction, account)

    def save_changes(self) -> None:
        """Store the plan's decisions, except in this supervisor's row, which the cycle stores."""
        if self._recheck_times:
            self._transaction.wakeups.schedule_wakeup(min(self._recheck_times.values()))
        if not self._loaded_keys:
            return
        offsets: dict[str, dict[str, int]] = {}  # By limit key and tenant.
        for candidate in self._candidates:
            offset = self._planner.scheduler.get_next_offset(candidate.tenant)
            for limit in candidate.limits:
                if limit.key in self._blocked_keys:
                    offsets.setdefault(limit.key, {})[candidate.tenant.name] = offset
        records = self._transaction.limits.records
        for key in (self._loaded_keys | offsets.keys()) & records.keys():
            retained = {} if key in self._loaded_keys else records[key].permit_offsets
            records[key].permit_offsets = retained | offsets.get(key, {})
        for owner in self._owners.values():
            owner.update_permit_totals()
            if owner is not self._own:
                owner.save_changes(owner.serial)


def _get_queue_key(account: PermitAccount, permit: Permit) -> object:
    """Permits with equal keys are first in, first out, so a plan checks only the first."""
    if permit.blocked_keys and not _is_specific(account, permit.blocked_keys):
        return account.partition, permit.request.groups, permit.blocked_keys
    return account.job_id, permit.request.groups, permit.request.enclosing_ids


def _is_specific(account: PermitAccount, blocked_keys: tuple[str, ...]) -> bool:
    """Whether what blocks a permit of `account` may spare another job's, or the reverse."""
    return bool(account.granted) or _includes_own_key(account.partition, blocked_keys)


@lru_cache(maxsize=1024)  # Each cycle asks this for every waiting permit.
def _includes_own_key(partition: Partition, keys: tuple[str, ...]) -> bool:
    return not {BUDGETS_KEY, *partition.limit_keys}.isdisjoint(keys)


def _build_size_refusal(key: str, cap: Cap, required: int) -> Failure:
    return Failure.from_exception(
        InvalidValue(
            f"A permit needs {required} {cap.meter}, but the {format_limit_key(key)} has a "
            f"{cap.setting} of {cap}, so it could never be granted."
        )
    )


def list_decisions(supervisor: SupervisorRecord) -> list[PermitDecision]:
    """Return every unreleased decision, since any cycle may have made it, and mark it as sent."""
    decisions = []
    for account in supervisor.permit_accounts.values():
        decisions += account.refused
        for permit in account.granted:
            permit.is_sent = True
            decisions.append(PermitDecision(permit.id, permit.groups, permit.has_rate))
    return decisions


def answer_query(
    transaction: AdmissionTransaction, account: PermitAccount, query: Permit
) -> PermitDecision:
    """Return the lowest ceiling of each meter that a budget or one of the limits caps."""
    funds, ceilings = (
        PermitFunds(transaction, account, query.request),
        list[tuple[str, CostCeiling]](),
    )
    for budget in funds.list_budgets():
        amount = max(funds.compute_budget_ceiling(budget), 0)
        ceilings.append(
            (budget.meter, CostCeiling(amount, budget.build_refusal(amount + 1, amount)))
        )
    keys = list_limit_keys(account, query.request)
    named_keys = [make_group_key(group) for entry in query.request.groups for group in entry]
    transaction.limits.load_records(keys)
    for key in keys:
        for cap in transaction.limits[key].caps:
            if isinstance(cap, QuotaCap):
                amount = max(funds.compute_quota_ceiling(key, cap), 0)
                refusal = funds.build_quota_refusal(key, cap, amount + 1)
            elif cap.meter != JOBS and (key in named_keys or is_inherited(cap)):
                amount, refusal = cap.capacity, _build_size_refusal(key, cap, cap.capacity + 1)
            else:
                continue
            is_awaited = (
                isinstance(cap, QuotaCap)
                and transaction.limits[key].attributes.on_quota_exceeded == "wait"
            )
            ceilings.append((cap.meter, CostCeiling(amount, refusal, is_awaited)))
    ceilings.sort(key=lambda entry: -entry[1].amount)
    return PermitDecision(query.id, ceilings=dict(ceilings))
