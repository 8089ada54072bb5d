"""Which supervisor can run a partition's next job: this one, or another."""

import random
from collections import Counter
from collections.abc import Callable, Collection
from typing import Final, Protocol

from headrace.domain.records import CodeRequirements, Partition
from headrace.engine.repositories.supervisors import SupervisorRecord, SupervisorRegistry
from headrace.policy.limits.claims import Claim

# Seconds. A full supervisor that claimed a job this recently is expected to have capacity soon.
TURNOVER: Final = 5.0
# Each recruit that leaves jobs unclaimed recruits this many more, so their number doubles.
RECRUIT_COUNT: Final = 2


class SlotAllocator(Protocol):
    """The free capacity of one supervisor's workers, for the duration of one cycle."""

    refusal_reasons: dict[str, str]  # Why a partition got no slot, by `Partition.placement_key`.

    def allocate_slots(self, partition: Partition, count: int, limited: bool, /) -> int: ...

    def has_capacity(self) -> bool: ...

    def is_freeing_capacity(self, partition: Partition, /) -> bool:
        """Return whether `partition`, just rejected, gets a slot once running jobs have ended."""

    def accepts_successors(self, partition: Partition, /) -> bool:
        """Return whether jobs of `partition` may be claimed to replace its running jobs."""

    def deduct_peer_memory(self, get_reserved_bytes: Callable[[str], int], /) -> None:
        """Leave unused the bytes that other supervisors have reserved in each memory scope."""

    def get_reserved_bytes(self) -> dict[str, int]:
        """Return what this supervisor's jobs have reserved, by scope, including this cycle's."""


class Placement:
    """Implements the planner's `WorkerCapacity` for `supervisor`, whose workers are `allocator`."""

    def __init__(
        self, registry: SupervisorRegistry, supervisor: SupervisorRecord, allocator: SlotAllocator
    ) -> None:
        self.has_capacity: Callable[[], bool] = allocator.has_capacity
        self.awaiting_capacity: set[str] = set()  # For `SupervisorMetadata.awaiting_capacity`.
        self._others = [
            s for s in registry.records.values() if s is not supervisor and not s.is_dead
        ]
        allocator.deduct_peer_memory(
            lambda scope: sum([other.get_reserved_bytes(scope) for other in self._others])
        )
        self._manifest, self._allocator, self._now = supervisor.manifest, allocator, registry.tx.now
        self._supervisor = supervisor
        self._claimed_priority: int | None = None  # Of this cycle's last claim, so the lowest.
        self.router = registry.build_router()
        self._routes: dict[tuple[str, str, CodeRequirements], bool] = {}

    def allocate_slots(self, partition: Partition, count: int, limited: bool) -> int:
        if allocated := self._allocator.allocate_slots(partition, count, limited):
            self._claimed_priority = partition.priority
        return allocated

    def list_handover_claims(self, partition: Partition) -> list[Claim] | None:
        if not (self.can_run(partition) and self._allocator.accepts_successors(partition)):
            return None
        return [claim for claim in self._supervisor.claims if claim.partition == partition]

    def can_run(self, partition: Partition) -> bool:
        return self.can_claim(partition.queue, partition.runnable_key, partition.code)

    def can_claim(self, queue: str, runnable_key: str, code: CodeRequirements) -> bool:
        """Return whether this supervisor may run such jobs now."""
        route = (queue, runnable_key, code)
        if (is_allowed := self._routes.get(route)) is None:
            is_allowed = self._routes[route] = self.router.can_run(self._manifest, *route)
        return is_allowed

    def _can_other_run(self, other: SupervisorRecord, partition: Partition) -> bool:
        return not other.metadata.draining and self.router.can_run(
            other.manifest, partition.queue, partition.runnable_key, partition.code
        )

    def is_served(self, partition: Partition) -> bool:
        return self.can_run(partition) or any(
            self._can_other_run(other, partition) for other in self._others
        )

    def select_recruits(
        self, work: Collection[Partition], pending_ids: Collection[str]
    ) -> set[str]:
        """Return the ids of a few supervisors that may have capacity for the unclaimed `work`.

        Each partition gets `RECRUIT_COUNT` with each manifest. The choice is random, which spreads
        the load, but prefers those that are not in `pending_ids`.
        """
        if not work:
            return set()
        others = sorted(self._others, key=lambda other: (other.id in pending_ids, random.random()))
        recruit_ids = set()
        for partition in work:
            runnable_key, placement_key = partition.runnable_key, partition.placement_key
            counts = Counter[str]()  # By manifest digest.
            for other in others:
                if (
                    counts[other.manifest_digest] < RECRUIT_COUNT
                    and other.can_run(partition.queue, runnable_key)
                    and placement_key not in other.metadata.refusal_reasons
                ):
                    counts[other.manifest_digest] += 1
                    recruit_ids.add(other.id)
        return recruit_ids

    def expects_capacity(self, partition: Partition) -> bool:
        if self.can_run(partition) and self._expects_local_capacity(partition):
            return True
        return any(self._expects_remote_capacity(other, partition) for other in self._others)

    def _expects_local_capacity(self, partition: Partition) -> bool:
        if self.has_capacity() and not self._allocator.is_freeing_capacity(partition):
            return False
        self.awaiting_capacity.add(partition.placement_key)
        # A supervisor that runs other work could use the capacity, so apply the test that it does.
        return (
            all(self._can_other_run(other, partition) for other in self._others)
            or (self._claimed_priority is not None and self._claimed_priority <= partition.priority)
            or self._has_turnover(self._supervisor, partition)
        )

    def _expects_remote_capacity(self, other: SupervisorRecord, partition: Partition) -> bool:
        if not self._can_other_run(other, partition):
            return False
        if partition.placement_key not in other.metadata.refusal_reasons:
            return True
        is_awaited = partition.placement_key in other.metadata.awaiting_capacity
        return is_awaited and self._has_turnover(other, partition)

    def _has_turnover(self, supervisor: SupervisorRecord, partition: Partition) -> bool:
        """Return whether the full `supervisor` is expected to give `partition` a slot soon.

        Unless limit capacity is held for it, its workers and the limit would rarely be free
        together. But capacity must not sit idle behind its long jobs, or jobs of higher priority.
        """
        return any(
            claim.claimed_at > self._now - TURNOVER
            and claim.partition.priority <= partition.priority
            for claim in supervisor.claims
        )
