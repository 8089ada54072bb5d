"""A supervisor's claims on jobs. Limit usage is derived from them, so no counter can drift."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from headrace.domain.limit_key import LimitKey
from headrace.domain.records import JOBS, ExitReason, Meters, Outcome, Partition, add_meters
from headrace.policy.limits.permits import PermitTotals
from headrace.policy.limits.usage import Borrower


class Claim(Struct, array_like=True, omit_defaults=True, gc=False):
    """Jobs of one partition and cost that were admitted together. Stored by position."""

    partition: Partition
    cost: Meters
    ids: list[int]
    claimed_at: float
    # A rate-limited job is pending, and counts in every window, until its worker confirms the
    # start. Recording its cost at claim time would let a delayed start exceed the rate.
    pending: bool = False
    recorded_at: float | None = None  # When the cost was recorded in the rate windows.
    # By job id: charges above `cost` that are recorded already.
    excess_charges: dict[int, Meters] = {}
    adaptive_keys: tuple[LimitKey, ...] = ()  # The limits that learn from how its jobs end.
    # A successor uses no concurrency until the outcome of the job that it replaced is recorded.
    is_successor: bool = False
    charges: dict[int, Meters] = {}  # By job id: the totals that were last reported.


class ClaimTotals(Struct, array_like=True):
    """The summed cost of a supervisor's claims, by limit key. Stored by position."""

    running: dict[str, Meters] = {}
    pending: dict[str, Meters] = {}
    excess: dict[str, Meters] = {}  # Their `Claim.excess_charges`.
    borrowers: dict[str, list[Borrower]] = {}
    permits: PermitTotals | None = None  # Must stay last: see `has_permits`.

    def add_claims(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            count = len(claim.ids)
            all_totals = [] if claim.is_successor else [self.running]
            for totals in [*all_totals, self.pending] if claim.pending else all_totals:
                for limit_key in claim.partition.limit_keys:
                    total = totals.setdefault(limit_key, {})
                    total[JOBS] = total.get(JOBS, 0) + count
                    add_meters(total, claim.cost, count)
            if hold_ids := claim.partition.hold_ids:
                for limit_key in claim.partition.limit_keys:
                    borrowers = self.borrowers.setdefault(limit_key, [])
                    borrowers += [(hold_ids, claim.cost | {JOBS: 1})] * count
            for charges in claim.excess_charges.values():
                for limit_key in claim.partition.limit_keys:
                    add_meters(self.excess.setdefault(limit_key, {}), charges)


class ClaimUpdate(Struct):
    """The claims that remain after `update_claims`, and the changes to apply to their limits."""

    claims: list[Claim] = []
    released_limits: set[LimitKey] = set()
    rate_usage: list[tuple[Partition, Meters]] = []  # To record in the rate windows now.
    refunds: list[tuple[Partition, Meters, float]] = []  # Unused cost, and when it was recorded.
    # By adaptive limit: when each ended attempt was claimed, and its outcome.
    feedback: dict[LimitKey, list[tuple[float, Outcome]]] = {}


def update_claims(
    claims: Iterable[Claim],
    outcomes: Mapping[int, Outcome],
    started_ids: Collection[int],
    charges: Mapping[int, Meters],
    now: float,
) -> ClaimUpdate:
    """Apply the workers' reports, each by job id, to `claims`.

    `charges` are the cumulative totals of running attempts, so applying them is idempotent.
    """
    update = ClaimUpdate()
    charged_ids = {*charges, *[job_id for job_id, outcome in outcomes.items() if outcome.charged]}
    for claim in _promote_successors(claims, outcomes):
        remaining_ids = [job_id for job_id in claim.ids if job_id not in outcomes]
        if len(remaining_ids) < len(claim.ids):
            update.released_limits.update(claim.partition.limit_keys)
            for key in claim.adaptive_keys:
                ended = [(claim.claimed_at, outcomes[id]) for id in claim.ids if id in outcomes]
                update.feedback.setdefault(key, []).extend(ended)
        # Charges are tracked with no rate too, since one may be added while the job runs.
        has_charges = bool(charged_ids) and not charged_ids.isdisjoint(claim.ids)
        if claim.pending or claim.recorded_at is not None or has_charges:
            _update_metered_claim(claim, outcomes, started_ids, charges, now, update)
        elif remaining_ids:
            update.claims.append(replace(claim, ids=remaining_ids))
    return update


def _promote_successors(
    claims: Iterable[Claim], outcomes: Mapping[int, Outcome]
) -> Iterator[Claim]:
    """Yield `claims`, with the successors that have started as ordinary claims."""
    started_ids = None
    for claim in claims:
        if not claim.is_successor:
            yield claim
            continue
        started_ids = started_ids or {outcome.successor_id for outcome in outcomes.values()}
        yield replace(claim, ids=[id for id in claim.ids if id in started_ids], is_successor=False)
        yield replace(claim, ids=[id for id in claim.ids if id not in started_ids])


def _update_metered_claim(
    claim: Claim,
    outcomes: Mapping[int, Outcome],
    started_ids: Collection[int],
    charges: Mapping[int, Meters],
    now: float,
    update: ClaimUpdate,
) -> None:
    """Split `claim` into started and pending jobs, and account for their cost."""
    recorded_at = now if claim.pending else claim.recorded_at or claim.claimed_at
    recorded = replace(
        claim, ids=[], pending=False, recorded_at=recorded_at, excess_charges={}, charges={}
    )
    pending = replace(claim, ids=[])
    usage: Meters = {}
    for job_id in claim.ids:
        outcome = outcomes.get(job_id)
        if outcome and outcome.exit_reason is ExitReason.UNSTARTED:
            continue
        if claim.pending:
            if not outcome and job_id not in started_ids and job_id not in charges:
                pending.ids.append(job_id)
                continue
            add_meters(usage, claim.cost | {JOBS: 1})
        excess = dict(claim.excess_charges.get(job_id, {}))
        for meter, total in ((outcome.charged if outcome else charges.get(job_id)) or {}).items():
            difference = total - claim.cost.get(meter, 0)
            if difference > excess.get(meter, 0):
                add_meters(usage, {meter: difference - excess.get(meter, 0)})
                excess[meter] = difference
            elif difference < 0 and outcome:
                update.refunds.append((claim.partition, {meter: -difference}, recorded_at))
        if not outcome:
            recorded.ids.append(job_id)
            if charged := charges.get(job_id) or claim.charges.get(job_id):
                recorded.charges[job_id] = charged
            if excess:
                recorded.excess_charges[job_id] = excess
    if usage:
        update.rate_usage.append((claim.partition, usage))
    update.claims += [part for part in (recorded, pending) if part.ids]
