"""Capacity reservations, which keep cheap jobs from starving an expensive one.

Without them, a job that costs 8 of a budget of 10 never starts while jobs that cost 1 take each
unit as it is released. So a blocked partition reserves the cost of its next job, and partitions
that are scheduled after it may use only the remainder.

- A limit holds at most one reservation per queue: that of the partition scheduled first.
- Only a limit's first reservation withholds capacity. A reservation is removed when its job
  starts, and a new one is appended, so queues of equal priority alternate.
- A job that waits for a rate has a known start time. Other jobs are *backfilled*: they may use any
  capacity of that rate whose use does not postpone that time.
- A partition reserves in-flight capacity only in the blocking limit and in those that sort before
  it. Limits have one global order, which prevents deadlock as lock ordering does.
"""

from collections.abc import Collection, Mapping, Sequence

from headrace.domain.limit_key import LimitKey
from headrace.policy.admission.wait_lists import Candidate
from headrace.policy.limits.holds import find_unlent
from headrace.policy.limits.state import Block, CapacityReservation, Limit

type ReservationRequest = Mapping[LimitKey, bool]  # `rates_only`, for each limit to reserve.


def get_reserved_keys(candidate: Candidate) -> set[LimitKey]:
    """Return the keys of the limits in which `candidate` has a reservation."""
    return {
        limit.key
        for limit in candidate.limits
        for reservation in limit.record.reservations
        if reservation.partition_id == candidate.id
    }


def build_request(
    candidate: Candidate, limits: Sequence[Limit], block: Block, outranked_ids: Collection[int]
) -> ReservationRequest:
    """Return the reservations that `candidate` needs in `limits` while `block` holds it back.

    `outranked_ids` are the partitions with a reservation that are scheduled after it.
    """
    if block.reason not in ("rate", "full"):
        return {}  # No release of capacity ends the other blocks.
    reserved_keys = get_reserved_keys(candidate)
    earlier_limits = limits[: next(i for i, limit in enumerate(limits) if limit is block.limit)]
    if block.reason == "rate":
        # In-flight capacity would sit idle until the window moves, so only rates stay reserved.
        rates = {
            lim.key: True for lim in earlier_limits if lim.has_rate and lim.key in reserved_keys
        }
        return rates | {block.limit.key: True}
    # Only the partition that is first in the blocking limit adds reservations in earlier limits.
    # Otherwise 1,000 tenants blocked by one shared limit would each store one in their own limit.
    is_first = all(
        reservation.partition_id == candidate.id or reservation.partition_id in outranked_ids
        for reservation in block.limit.record.reservations[:1]
    )
    rates = {limit.key: True for limit in limits if limit.has_rate and limit.key in reserved_keys}
    capacity = {
        limit.key: False
        for limit in earlier_limits
        if limit.caps
        and (is_first or limit.key in reserved_keys)
        and find_unlent(limit, candidate.partition.hold_ids) is None
    }
    return rates | capacity | {block.limit.key: False}


def update_reservations(
    candidate: Candidate,
    request: ReservationRequest,
    outranked_ids: Collection[int],
    start_at: float,
) -> list[LimitKey]:
    """Reserve the limits in `request`, release the others, and return the released keys.

    The reservation of another partition of its queue is replaced only if that partition is in
    `outranked_ids`.
    """
    released_keys, queue = [], candidate.partition.queue
    for limit in candidate.limits:
        current = next((entry for entry in limit.record.reservations if entry.queue == queue), None)
        if limit.key in request:
            if (
                current is None
                or current.partition_id == candidate.id
                or current.partition_id in outranked_ids
            ):
                _reserve_capacity(limit, candidate, request[limit.key], start_at, current)
        elif current and current.partition_id == candidate.id:
            limit.record.reservations.remove(current)
            released_keys.append(limit.key)
    return released_keys


def _reserve_capacity(
    limit: Limit,
    candidate: Candidate,
    rates_only: bool,
    start_at: float,
    replaced: CapacityReservation | None,
) -> None:
    partition, reservations = candidate.partition, limit.record.reservations
    cost = candidate.head_jobs[0].cost
    reservation = CapacityReservation(
        candidate.id, partition.queue, partition.priority, cost, rates_only, start_at
    )
    if replaced:
        reservations[reservations.index(replaced)] = reservation
    else:
        reservations.append(reservation)
    reservations.sort(key=lambda entry: -entry.priority)  # Stable, so equals keep their order.
