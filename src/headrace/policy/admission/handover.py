"""Which jobs may be claimed as *successors*, each to take the limits of a job that is running.

Otherwise a limit on short jobs is idle for one cycle after each job. A successor uses no
concurrency until it replaces a job of its own partition and cost on its own supervisor, so the
usage of every limit stays the same. It is claimed only if nothing else waits for those limits.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Final

from headrace.policy.admission.wait_lists import Candidate
from headrace.policy.limits.claims import Claim
from headrace.policy.limits.quota import QuotaCap
from headrace.policy.limits.state import Limit

# Seconds for which a successor may wait. A pause or a lowered limit is obeyed at most this late.
SUCCESSOR_TIMEOUT: Final = 0.3
MAX_WAITING_CANDIDATES: Final = 16  # With more, finding one that has no competitor costs too much.


def find_handovers(
    candidates: Collection[Candidate],
    list_claims: Callable[[Candidate], Sequence[Claim]],
    now: float,
) -> Iterator[tuple[Candidate, int]]:
    """Yield each candidate that may have successors, with how many of its jobs lack one."""
    waiting = [candidate for candidate in candidates if not candidate.is_empty]
    for candidate in waiting if len(waiting) <= MAX_WAITING_CANDIDATES else ():
        if (
            candidate.wait_list_key.reason == "full"
            and candidate.head_jobs
            and not candidate.partition.alternatives
            and not candidate.partition.hold_ids
            and not candidate.partition.acquired_groups  # Its limits stay with its run.
            and (count := _count_predecessors(candidate, list_claims(candidate), now)) > 0
            and all(_allows_handover(limit, now) for limit in candidate.limits)
            and not any(_competes(candidate, other) for other in waiting if other is not candidate)
        ):
            yield candidate, count


def _allows_handover(limit: Limit, now: float) -> bool:
    """A limit that was lowered below its usage must get its capacity back."""
    if limit.permit_reservation:
        return False
    return (
        not limit.attributes.adaptive
        and not limit.attributes.ordered
        and not any(
            isinstance(cap, QuotaCap) or cap.get_usage(limit, now) > cap.capacity
            for cap in limit.caps
        )
    )


def _competes(candidate: Candidate, other: Candidate) -> bool:
    keys = other.partition.limit_keys
    return any(limit.caps and limit.key in keys for limit in candidate.limits)


def _count_predecessors(candidate: Candidate, claims: Sequence[Claim], now: float) -> int:
    """A job that was claimed long ago is not short, so its successor would expire."""
    count, cost = 0, candidate.head_jobs[0].cost
    for claim in claims:
        if claim.is_successor:
            count -= len(claim.ids)
        elif claim.cost == cost and claim.claimed_at > now - SUCCESSOR_TIMEOUT:
            count += len(claim.ids)
    return count
