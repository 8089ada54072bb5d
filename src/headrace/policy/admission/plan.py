"""The planner's input and output: a supervisor's workers, and the jobs admitted to them."""

from typing import Protocol

from msgspec import Struct

from headrace.domain.limit_key import LimitKey
from headrace.domain.records import Meters, Partition
from headrace.policy.admission.wait_lists import Candidate
from headrace.policy.limits.claims import Claim


class WorkerCapacity(Protocol):
    """The workers of the supervisor that a plan is made for."""

    def can_run(self, partition: Partition, /) -> bool:
        """Whether this supervisor runs the queue and task of `partition`."""

    def allocate_slots(self, partition: Partition, count: int, limited: bool, /) -> int:
        """Allocate worker slots for up to `count` jobs, and return how many were allocated.

        `limited` is whether the jobs count against any cap.
        """

    def has_capacity(self) -> bool:
        """Whether a job of any task might still get a slot."""

    def is_served(self, partition: Partition, /) -> bool:
        """Whether any live supervisor, this one included, runs `partition`."""

    def expects_capacity(self, partition: Partition, /) -> bool:
        """Whether a job that gets no slot in this plan only needs a worker to finish or wake."""

    def list_handover_claims(self, partition: Partition, /) -> list[Claim] | None:
        """Return this supervisor's claims in `partition`, or `None` if it wants no successors."""


class AdmittedJobs(Struct, gc=False):
    """Consecutive jobs of one partition, each of this `cost`, that the plan starts."""

    candidate: Candidate
    cost: Meters
    ids: list[int]
    has_rate: bool  # Whether a rate applies to them.
    partition: Partition  # That of `candidate`, with only the chosen member of each `AnyOf`.
    adaptive_keys: tuple[LimitKey, ...]  # See `Claim`.
    is_successor: bool = False

    def build_claim(self, now: float) -> Claim:
        claim = Claim(self.partition, self.cost, self.ids, now, self.has_rate)
        claim.adaptive_keys, claim.is_successor = self.adaptive_keys, self.is_successor
        return claim
