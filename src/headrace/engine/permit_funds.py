"""How much of a budget or quota a permit can obtain by waiting.

It waits for the reservations of granted permits, and of running jobs that are not waiting
themselves. Waiting for any other reservation could deadlock.
"""

from collections.abc import Collection

from headrace.domain.failure import Failure
from headrace.domain.limit_key import make_group_key
from headrace.domain.permits import PermitRequest
from headrace.engine.hooks import Budget, BudgetHook
from headrace.engine.repositories.supervisors import load_holders
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.limits.permits import PermitAccount
from headrace.policy.limits.quota import QuotaCap
from headrace.policy.limits.state import Limit


class PermitFunds:
    """The budgets and quotas as the job of `account` finds them, when it makes `request`."""

    def __init__(
        self, transaction: AdmissionTransaction, account: PermitAccount, request: PermitRequest
    ) -> None:
        self._transaction, self._account, self._request = transaction, account, request

    def list_budgets(self) -> list[Budget]:
        run_id, partition = self._account.run_id, self._account.partition
        if run_id is None or not partition.budgeted or partition.ignores_quotas:
            return []
        hooks = self._transaction.hooks.select_hooks(BudgetHook)
        return [budget for hook in hooks for budget in hook.list_budgets(run_id)]

    def get_available(self, budget: Budget) -> int:
        """Return the highest cost that `budget` can pay now."""
        account, meter = self._account, budget.meter
        exposure = account.compute_exposure(account.granted).get(meter, 0)
        return budget.remaining + max(account.declared.get(meter, 0) - exposure, 0)

    def compute_budget_ceiling(self, budget: Budget) -> int:
        releasable = self._compute_releasable(budget.meter, None)
        return budget.remaining + sum([releasable[id] for id in budget.select_jobs(releasable)])

    def compute_quota_ceiling(self, key: str, cap: QuotaCap) -> int:
        limit = self._transaction.limits[key]
        available = cap.amount - cap.get_usage(limit, self._transaction.now)
        return available + sum(self._compute_releasable(cap.meter, limit).values())

    def build_quota_refusal(self, key: str, cap: QuotaCap, required: int) -> Failure:
        limit, now = self._transaction.limits[key], self._transaction.now
        left = self.compute_quota_ceiling(key, cap)
        return Failure.from_exception(cap.build_error(key, limit, required, now, "a permit", left))

    def _compute_releasable(self, meter: str, limit: Limit | None) -> dict[int, int]:
        """Return, by job id, how much may be refunded to `limit`, or else to a run's budget."""
        supervisors, releasable = self._transaction.supervisors, dict[int, int]()
        load_holders(self._transaction.tx, supervisors.records.values())
        for supervisor in supervisors.records.values():
            accounts = supervisor.permit_accounts
            for claim in supervisor.claims:
                partition = claim.partition
                if not (limit.key in partition.limit_keys if limit else partition.budgeted):
                    continue
                declared = claim.cost.get(meter, 0)
                for job_id in claim.ids:
                    if job_id == self._account.job_id:
                        continue
                    is_waiting = job_id in supervisor.metadata.awaited_ids
                    if account := accounts.get(job_id):
                        is_waiting |= bool(account.waiting)
                        releasable[job_id] = _compute_refund(account, meter, is_waiting, ())
                    elif not is_waiting and meter not in claim.excess_charges.get(job_id, ()):
                        releasable[job_id] = declared
            for account in accounts.values() if limit else ():
                if limit and limit.key not in account.partition.limit_keys:
                    releasable[account.job_id] = self._sum_reservations(account, limit, meter)
        own, enclosing_ids = self._account, self._request.enclosing_ids
        if limit is None or limit.key in own.partition.limit_keys:
            releasable[own.job_id] = _compute_refund(own, meter, False, enclosing_ids)
        return {job_id: amount for job_id, amount in releasable.items() if amount}

    def _sum_reservations(self, account: PermitAccount, limit: Limit, meter: str) -> int:
        """Return the uncharged cost of the permits on `limit` that enclose no waiting one."""
        blocked = account.list_blocked_permits(self._request.enclosing_ids)
        return sum(
            max(permit.request.group_cost.get(meter, 0) - permit.charged.get(meter, 0), 0)
            for permit in account.granted
            if permit not in blocked and limit.key in map(make_group_key, permit.groups)
        )


def _compute_refund(
    account: PermitAccount, meter: str, keeps_declared: bool, enclosing_ids: Collection[int]
) -> int:
    """Return how much less the job counts for, if its permits end with no further charge."""
    declared = account.declared.get(meter, 0)
    counted = max(declared, account.compute_exposure(account.granted).get(meter, 0))
    kept = account.compute_exposure(account.list_blocked_permits(enclosing_ids)).get(meter, 0)
    return counted - max(kept, declared if keeps_declared else 0)
