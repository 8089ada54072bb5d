"""Records what jobs report about their permits, and closes the permits of attempts that ended."""

from collections.abc import Mapping, Sequence
from typing import Final

from headrace.domain.limit_key import make_group_key
from headrace.domain.permits import PermitReport
from headrace.domain.records import (
    ExitReason,
    Meters,
    Outcome,
    StoredJob,
    add_meters,
    compute_excess,
    compute_max_meters,
)
from headrace.engine.hooks import BudgetHook, PermitHook, PermitSpend
from headrace.engine.outcomes import EndedAttempt
from headrace.engine.repositories.supervisors import SupervisorRecord
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits import feedback
from headrace.policy.limits.permits import Permit, PermitAccount, get_start_usage
from headrace.policy.limits.quota import record_spend, select_quotas

RESERVED_QUOTA_DELAY: Final = 5.0  # Seconds.


class PermitRecorder:
    """Call `update_limits` last: a `Limit` caches the usage that it sums from the accounts."""

    def __init__(self, transaction: AdmissionTransaction) -> None:
        self.queries: list[tuple[PermitAccount, Permit]] = []
        self._transaction, self._now = transaction, transaction.now
        self._accounts: dict[int, PermitAccount] = {}  # Those that have changed, by job id.
        self._usage: list[tuple[str, Meters]] = []  # To record in each group's rates.
        self._released: list[tuple[PermitAccount, Permit, bool]] = []  # With `has_succeeded`.
        self._retained: dict[int, Meters] = {}  # By permit id. See `PermitReport`.
        self._throttles: list[tuple[str, float]] = []
        self._quota_waits: list[tuple[PermitAccount, StoredJob, Outcome]] = []
        self._recheck_keys: set[str] = set()

    def record_reports(
        self,
        supervisor: SupervisorRecord,
        reports: Sequence[PermitReport],
        charges: Mapping[int, Meters],
        attempts: Sequence[EndedAttempt],
    ) -> Mapping[int, Meters]:
        """Return `charges` with those in `reports`. Call it before `attempts` lose their claims."""
        if not reports and not supervisor.has_permits:
            return charges
        accounts, charges = supervisor.permit_accounts, dict(charges)
        ended_ids = {job.id for job, _ in attempts}
        claims = {id: claim for claim in supervisor.claims for id in claim.ids} if reports else {}
        for report in reports:
            if not (claim := claims.get(report.job_id)):
                continue
            account = self._accounts[report.job_id] = accounts.setdefault(
                report.job_id,
                PermitAccount(report.job_id, report.run_id, claim.partition, claim.cost),
            )
            if report.job_charged != account.charged:
                account.charged = compute_max_meters(account.charged, report.job_charged)
                if report.job_id not in ended_ids:
                    known = charges.get(report.job_id, {})
                    charges[report.job_id] = compute_max_meters(known, account.charged)
            if report.request is None:
                self._update_permit(account, report)
            elif report.is_query:
                self.queries.append((account, Permit(report.permit_id, report.request, self._now)))
            else:
                account.waiting.append(Permit(report.permit_id, report.request, self._now))
        for job_id, charged in charges.items():
            if charged_account := accounts.get(job_id):
                charged_account.charged = compute_max_meters(charged_account.charged, charged)
                self._accounts[job_id] = charged_account
        self.close_accounts(supervisor, attempts)
        return charges

    def _update_permit(self, account: PermitAccount, report: PermitReport) -> None:
        permit = next((p for p in account.granted if p.id == report.permit_id), None)
        if permit is None:  # The job has stopped waiting, or was refused.
            for waiting in [p for p in account.waiting if p.id == report.permit_id]:
                account.waiting.remove(waiting)
                self._recheck_keys.update(waiting.blocked_keys)
            account.refused = [d for d in account.refused if d.permit_id != report.permit_id]
            return
        if report.charged is not None:
            self._record_charge(account, permit, report.charged)
        if report.throttle:
            permit.throttle = report.throttle
            self._throttles.append(report.throttle)
        if report.is_released:
            account.granted.remove(permit)
            self._released.append((account, permit, report.has_succeeded))
            self._retained[permit.id] = report.retained

    def _record_charge(self, account: PermitAccount, permit: Permit, charged: Meters) -> None:
        """Count the start of `permit`, if that is new, and what it has `charged` above its cost."""
        counted = compute_max_meters(permit.request.group_cost, permit.charged)
        for group in permit.groups:
            is_own_limit = group in account.partition.groups
            if permit.recorded_at is None:
                self._usage.append((group, get_start_usage(permit, is_own_limit)))
            if not is_own_limit and (excess := compute_excess(charged, counted)):
                self._usage.append((group, excess))
        permit.recorded_at, permit.charged = permit.recorded_at or self._now, charged

    def close_accounts(
        self, supervisor: SupervisorRecord, attempts: Sequence[EndedAttempt]
    ) -> None:
        """Delete the accounts of `attempts`, and those that are unused.

        A permit that its worker never released may have paid for a call, so it costs at least its
        reservation, and so does the outcome.
        """
        accounts = supervisor.permit_accounts
        for job, outcome in attempts:
            if not (account := accounts.pop(outcome.id, None)):
                continue
            self._accounts[outcome.id] = account
            if account.awaited_quota and outcome.exit_reason is ExitReason.THROTTLED:
                self._quota_waits.append((account, job, outcome))
            if account.granted:
                cost = account.declared | (outcome.charged or {})
                exposure = account.compute_lost_cost()
                if higher := {m: total for m, total in exposure.items() if total > cost.get(m, 0)}:
                    outcome.charged = (outcome.charged or {}) | higher
            for permit in account.granted:
                if permit.is_sent:
                    cost = compute_max_meters(permit.request.group_cost, permit.charged)
                    self._record_charge(account, permit, cost)
                self._released.append((account, permit, False))
            self._recheck_keys.update(key for p in account.waiting for key in p.blocked_keys)
            account.granted, account.waiting = [], []
        for job_id, account in self._accounts.items():
            if not (account.granted or account.waiting or account.refused or account.awaited_quota):
                accounts.pop(job_id, None)
        supervisor.update_permit_totals()

    def update_limits(self) -> None:
        """Apply the reports to limits and budgets. Call it before the jobs' charges are."""
        if not self._accounts:
            return
        transaction, limits, now = self._transaction, self._transaction.limits, self._now
        groups = [group for group, _ in (*self._usage, *self._throttles)]
        groups += [group for _, permit, _ in self._released for group in permit.groups]
        limits.load_records(map(make_group_key, groups))
        for group, usage in self._usage:
            limits[make_group_key(group)].record_usage(usage, now)
        for group, seconds in self._throttles:
            record = limits.get_record(make_group_key(group))
            record.throttled_until = max(record.throttled_until, now + seconds)
        spends = [
            spend for a, permit, _ in self._released if (spend := self._correct_cost(a, permit))
        ]
        for hook in transaction.hooks.select_hooks(PermitHook) if spends else ():
            hook.on_permits_released(spends)
        if self._released:
            self._record_feedback()
        for account in self._accounts.values():
            update_prepayment(transaction, account)
        for account, job, outcome in self._quota_waits:
            self._await_quota(account, job, outcome)
        if self._recheck_keys:
            transaction.wakeups.request_recheck(self._recheck_keys)

    def _await_quota(self, account: PermitAccount, job: StoredJob, outcome: Outcome) -> None:
        """Make admission hold `job` until its permit can be paid, so that credit restarts it too.

        Admission does not check the quota of a group that only the permit names. A job that waits
        for one of those is delayed until the period ends.
        """
        partition = job.spec.partition
        assert account.awaited_quota is not None
        key, meter, amount = account.awaited_quota
        required_keys = partition.resolve_alternatives(()).limit_keys
        if outcome.group or key not in required_keys or not partition.is_refusable:
            return
        job.spec = job.spec.replace_partition(awaited_quota=(key, meter, amount))
        # The limit does not count this attempt's charges yet. If it could pay the permit even with
        # them, other jobs' reservations refused it, and a start at once would be refused again.
        limit, charged = self._transaction.limits[key], account.charged.get(meter, 0)
        is_spent = any(
            amount + charged > cap.get_unspent(limit, self._now)
            for cap in select_quotas(limit.caps)
            if cap.meter == meter
        )
        outcome.retry_after = 0 if is_spent else RESERVED_QUOTA_DELAY

    def _correct_cost(self, account: PermitAccount, permit: Permit) -> PermitSpend | None:
        """Correct a released permit's cost in the groups that do not count its job's."""
        self._recheck_keys.update(map(make_group_key, permit.groups))
        if permit.request.cost:
            self._recheck_keys.update(account.partition.limit_keys)
        groups = tuple([g for g in permit.groups if g not in account.partition.groups])
        if permit.recorded_at is None or not groups:
            return None
        reserved = permit.request.group_cost
        cost = reserved | permit.charged
        unused = compute_excess(
            reserved, compute_max_meters(cost, self._retained.get(permit.id, {}))
        )
        for group in groups:
            limit = self._transaction.limits[make_group_key(group)]
            limit.refund_usage(unused, permit.recorded_at, self._now)
            record_spend(limit.caps, limit, cost, self._now)
        return PermitSpend(account.partition, groups, cost, self._now - permit.granted_at)

    def _record_feedback(self) -> None:
        """Tell adaptive groups how the released permits ended, as if they were attempts."""
        ended: dict[str, list[tuple[float, Outcome]]] = {}
        for account, permit, has_succeeded in self._released:
            is_success = has_succeeded and not permit.throttle
            outcome = Outcome(
                account.job_id, ExitReason.RETURNED if is_success else ExitReason.RAISED
            )
            outcome.group, outcome.retry_after = permit.throttle or (None, None)
            for key in map(make_group_key, permit.groups):
                if self._transaction.limits[key].attributes.adaptive:
                    ended.setdefault(key, []).append((permit.granted_at, outcome))
        for limit_key, attempts in ended.items():
            feedback.record_outcomes(self._transaction.limits[limit_key], attempts, self._now)


def update_prepayment(transaction: AdmissionTransaction, account: PermitAccount) -> None:
    """Make the budgets of the job's run count the reservation of its granted permits."""
    if account.run_id is None or not account.partition.budgeted:
        return
    reservation = account.compute_reservation(account.granted)
    if reservation != account.prepaid:
        difference = dict(reservation)
        add_meters(difference, account.prepaid, -1)
        account.prepaid = reservation
        for hook in transaction.hooks.select_hooks(BudgetHook):
            hook.add_prepayment(account.run_id, difference)
