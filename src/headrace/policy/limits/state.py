"""The state of a queue's or group's limit, and `check_limits`, which tests a job against it."""

from collections.abc import Collection, Sequence
from typing import Literal

from msgspec import Struct, field

from headrace.domain.limit_key import LimitKey, is_queue_key
from headrace.domain.records import JOBS, Meters, add_meters
from headrace.policy.limits.adaptive import AdaptiveCap, GroupController
from headrace.policy.limits.cap import Cap
from headrace.policy.limits.caps import Caps
from headrace.policy.limits.permits import PermitUsage
from headrace.policy.limits.quota import QuotaCap, select_quotas
from headrace.policy.limits.reported import ReportedCap, ReportedRate
from headrace.policy.limits.settings import LimitAttributes, Settings
from headrace.policy.limits.sliding_window import sum_usage
from headrace.policy.limits.usage import PeriodSpend, TokenDeficit, Window


class CapacityReservation(Struct, frozen=True, array_like=True, gc=False):
    """Capacity withheld for a partition's next job. Stored by position."""

    partition_id: int
    queue: str
    priority: int
    cost: Meters
    rates_only: bool  # Whether in-flight caps are exempt.
    start_at: float = 0.0  # When the rate that blocks the job will admit it, or 0 if none does.


class Contention(Struct, array_like=True, gc=False):
    """Marks a cap that tenants compete for. Stored by position."""

    expires_at: float
    max_cost: int = 1  # The highest cost of a job during the contention.
    max_units: int = 1  # Likewise in `units`, which sets the scale of its strides.


class LeasedCapacity(Struct, array_like=True, gc=False):
    """The capacity of one job, held for work that no supervisor has claimed. Stored by position."""

    cost: Meters
    expires_at: float


class HeldCapacity(Struct, array_like=True, gc=False):
    """A run's hold on one group. See `policy.limits.holds`. Stored by position."""

    run_id: int
    cost: Meters  # With 1 as "jobs".
    lender_ids: tuple[int, ...]  # The holds of its run's callers, from which it may borrow.


class LimitRecord(Struct, omit_defaults=True):
    """The stored state of a queue or group."""

    overrides: Settings = {}
    sources: dict[str, str] = {}  # By setting: the deploy file that set the override, if any.
    paused: bool = False
    throttled_until: float = 0.0
    windows: dict[str, Window] = {}  # By `Cap.key`.
    # Maintained by `policy.admission.reservations`.
    reservations: list[CapacityReservation] = field(default_factory=list, name="keepers")
    deficits: dict[str, TokenDeficit] = {}  # By `Cap.key`.
    contention: dict[str, Contention] = {}  # Maintained by `policy.admission.contention`.
    leases: dict[int, LeasedCapacity] = {}  # By holder id. The holder deletes its entry.
    plan: str = ""
    spend: dict[str, PeriodSpend] = {}  # By `Cap.key`.
    credit: Meters = {}  # The unspent balance.
    controller: GroupController | None = None  # Of an adaptive group.
    reported_rates: list[ReportedRate] = []
    holds: dict[int, HeldCapacity] = {}  # By hold id. The run deletes its entry.
    permit_offsets: dict[str, int] = {}  # By tenant, while permits wait. See `admission.fairness`.

    @property
    def is_configured(self) -> bool:
        """Whether an operator has changed anything that does not expire."""
        return bool(self.overrides or self.paused or self.plan or self.credit)

    @property
    def has_expiring_state(self) -> bool:
        usage = self.windows or self.deficits or self.contention or self.spend
        return bool(self.throttled_until or usage or self.controller or self.reported_rates)

    def list_run_ids(self) -> list[int]:
        """Return the runs that hold the limit."""
        return sorted({hold.run_id for hold in self.holds.values()})

    def prune_expired(self, now: float) -> None:
        """Drop the state that has expired, so that an idle record can be deleted."""
        if self.throttled_until <= now:
            self.throttled_until = 0.0
        self.windows = {
            key: window
            for key, window in self.windows.items()
            if sum_usage(window, float(key.rpartition("/")[2]), now)
        }
        self.deficits = {key: d for key, d in self.deficits.items() if d.full_at > now}
        self.spend = {key: spend for key, spend in self.spend.items() if spend.ends_at > now}
        self.contention = {key: c for key, c in self.contention.items() if c.expires_at > now}
        self.reported_rates = [rate for rate in self.reported_rates if not rate.is_expired(now)]
        if self.controller and self.controller.is_expired(now):
            self.controller = None


class Limit(Struct, gc=False):
    """The effective settings and the usage of one queue or group, during one transaction."""

    key: LimitKey
    caps: Caps
    attributes: LimitAttributes
    record: LimitRecord
    running: Meters  # The total cost of the jobs in flight, with their count as "jobs".
    pending: Meters  # The part of `running` that is not yet recorded in the rates.
    declared: bool = True
    paused: bool = False
    matches_pattern: bool = False
    excess: Meters = {}  # What the jobs in flight have charged beyond `running`.
    quota_offset: Meters = {}  # See `LimitUsage`.
    # That of the first permit that this limit blocks. Every plan that reads the limit renews it.
    permit_reservation: CapacityReservation | None = None
    unlent: dict[int, Meters] = {}  # By hold id: the part of its cost that no borrower is using.

    @property
    def has_rate(self) -> bool:
        return any(cap.period for cap in self.caps)

    @property
    def reserved_start_at(self) -> float:
        return self.record.reservations[0].start_at if self.record.reservations else 0.0

    def update_learned_caps(self) -> None:
        """Make `caps` end with those that `record` has learned from the provider."""
        caps = [cap for cap in self.caps if not isinstance(cap, AdaptiveCap | ReportedCap)]
        caps += [rate.build_cap() for rate in self.record.reported_rates]
        if self.attributes.adaptive:
            caps.append((self.record.controller or GroupController()).build_cap())
        self.caps = tuple(caps)

    def get_sort_key(self) -> tuple[int, int, str]:
        """The global order of reservations: pattern groups, then other groups, then queues."""
        rank = 0 if self.matches_pattern else 2 if is_queue_key(self.key) else 1
        return rank, min([cap.amount for cap in self.caps], default=0), self.key

    def find_preceding_reservation(
        self, partition_id: int, priority: int, outranked_ids: Collection[int]
    ) -> CapacityReservation | None:
        """Return the reservation that withholds capacity from `partition_id`, if any."""
        reservation = self.record.reservations[0]
        if (
            reservation.partition_id == partition_id
            or reservation.partition_id in outranked_ids
            or reservation.priority < priority
        ):
            return None
        return reservation

    def add_running_jobs(self, cost: Meters, count: int, has_rate: bool) -> None:
        """Count `count` admitted jobs. `has_rate` is whether any of their limits has a rate."""
        for total in (self.running, self.pending) if has_rate else (self.running,):
            total[JOBS] = total.get(JOBS, 0) + count
            add_meters(total, cost, count)

    def add_permit_usage(self, usage: PermitUsage) -> None:
        PermitUsage(self.running, self.pending, self.excess, self.quota_offset).add_usage(usage)

    def record_usage(self, usage: Meters, now: float) -> None:
        for cap in self.caps:
            if amount := usage.get(cap.meter):
                cap.record_usage(self, amount, now)

    def refund_usage(self, unused: Meters, recorded_at: float, now: float) -> None:
        for cap in self.caps:
            if amount := unused.get(cap.meter):
                cap.refund_usage(self, amount, recorded_at, now)


type BlockReason = Literal[
    "undeclared", "paused", "throttled", "too big", "quota", "ordered", "rate", "full", "lent"
]


class Block(Struct, frozen=True, gc=False):
    """Why a job cannot start."""

    reason: BlockReason
    limit: Limit
    cap: Cap | None = None
    required: int = 0
    used: int = 0
    reserved: int = 0
    until: float | None = None  # When the block may expire with no release.

    @property
    def is_refusal(self) -> bool:
        """Whether the job fails with `QuotaExceeded`, instead of waiting."""
        return self.reason == "quota" and self.limit.attributes.on_quota_exceeded == "fail"


def check_limits(
    limits: Sequence[Limit],
    partition_id: int,
    priority: int,
    cost: Meters,
    count: int,
    now: float,
    outranked_ids: Collection[int] = (),
    obeys_quotas: bool = True,
) -> int | Block:
    """Return how many of `count` jobs of this `cost` may start, or the `Block` of the first.

    `limits` must be sorted by `Limit.get_sort_key`. The reservations of the partitions in
    `outranked_ids` are ignored. Of several blocks, one that no release can end is returned first,
    then the longest "rate", then the first "full", so that a job reserves no in-flight capacity
    while it waits for something else. But a job whose pattern group is full must not reserve
    another limit's rate, which every tenant would then lack for as long as that group stays full.
    """
    quota_block = rate_block = full_block = None
    for limit in limits:
        if not limit.declared:
            return Block("undeclared", limit)
        if limit.paused:
            return Block("paused", limit)
        if (until := limit.record.throttled_until) > now:
            return Block("throttled", limit, until=until)
        reservation = limit.permit_reservation
        if limit.record.reservations and not reservation:
            reservation = limit.find_preceding_reservation(partition_id, priority, outranked_ids)
        for cap in limit.caps:
            if isinstance(cap, QuotaCap):
                if not obeys_quotas:
                    continue
                if spent := _check_quota(limit, cap, cap.get_required(cost), now):
                    if spent.is_refusal:
                        return spent
                    quota_block = quota_block or spent
                    continue
            # An overdrawn rate blocks even a job that costs 0, which may charge as well.
            if not (required := cap.get_required(cost)) and not cap.period:
                continue
            if required > (capacity := cap.capacity) and not isinstance(cap, QuotaCap):
                return Block("too big", limit, cap, required)
            used = cap.get_usage(limit, now)
            reserved_cost = reserved = 0
            if reservation and required and (cap.period or not reservation.rates_only):
                reserved_cost = cap.get_required(reservation.cost)
                reserved = cap.get_withheld(limit, reserved_cost, reservation.start_at, now)
            if (available := capacity - used - reserved) >= required:
                count = min(count, available // required) if required else count
            elif fit_at := cap.get_fit_time(limit, required + (reserved and reserved_cost), now):
                if rate_block is None or fit_at > (rate_block.until or 0):
                    rate_block = Block("rate", limit, cap, required, used, reserved, fit_at)
            elif full_block is None:
                full_block = Block("full", limit, cap, required, used, reserved)
    if quota_block:
        return quota_block
    if (
        rate_block
        and full_block
        and full_block.limit.matches_pattern
        and full_block.limit is not rate_block.limit
        # If it has the reservation, a later job took its slot. Giving that up could starve it.
        and all(r.partition_id != partition_id for r in rate_block.limit.record.reservations)
    ):
        return full_block
    return rate_block or full_block or count


def check_awaited_quota(
    limits: Sequence[Limit], key: str, meter: str, amount: int, now: float
) -> Block | None:
    """Return a block while a quota of the limit `key` makes work that costs `amount` wait."""
    for limit in limits:
        for cap in select_quotas(limit.caps) if limit.key == key else ():
            block = _check_quota(limit, cap, amount, now) if cap.meter == meter else None
            if block and block.reason == "quota" and not block.is_refusal:
                return block
    return None


def _check_quota(limit: Limit, cap: QuotaCap, required: int, now: float) -> Block | None:
    """Return a block if `required` would not fit even with no job running."""
    if required <= (unspent := cap.get_unspent(limit, now)):
        return None
    waits = limit.attributes.on_quota_exceeded == "wait"
    if waits and required > cap.amount + cap.get_credit(limit):
        return Block("too big", limit, cap, required)
    resets_at = cap.get_spend(limit, now).ends_at
    return Block("quota", limit, cap, required, cap.amount - unspent, until=resets_at)
