"""Wait lists, and the planner's view of the partitions in them.

Each partition with a waiting job is in exactly one wait list, sorted by priority and then by
virtual time:

- A *ready* list holds the partitions of one task that need only a worker.
- A *blocked* list holds the partitions of one queue that one cap blocks. It is loaded only when
  that limit releases capacity or `recheck_at` is due, so a blocked backlog costs a plan nothing.

Partitions whose `AnyOf` has no member with capacity are in a blocked list of the first member. Each
other member has an empty *sibling* list, and loading any of the siblings loads them all.
"""

from collections import deque
from collections.abc import Sequence
from typing import Final

from msgspec import Struct, field
from msgspec.structs import replace

from headrace.domain.records import ANY_CODE, JOBS, CodeRequirements, Meters, Partition
from headrace.policy.limits.cap import Cap
from headrace.policy.limits.quota import QuotaCap
from headrace.policy.limits.state import Block, Limit

UNIT_STRIDE: Final = 1 << 18  # The virtual time that 1 unit costs a tenant of weight 1.
MAX_STRIDE_UNITS: Final = 1 << 16  # Strides accumulate in a 64-bit column.
# The offset of a new partition. At 0, a steady stream of new tenants would keep the base time
# from advancing, and starve the tenants that have already been served.
INITIAL_OFFSET: Final = UNIT_STRIDE
TEMPORARY_REASONS: Final = ("full", "lent", "rate", "throttled")  # These need no operator to end.


class Level(Struct, frozen=True, array_like=True, cache_hash=True, gc=False):
    """The scope in which tenants take turns. Stored by position."""

    queue: str
    priority: int
    resource: str  # The id of the contended cap, or "" for slots and workers.


class Tenant(Struct, frozen=True, array_like=True, cache_hash=True, gc=False):
    """The partitions that share one virtual time. Stored by position."""

    level: Level
    name: str  # See `tenants.resolve_tenant`.


class WaitListKey(
    Struct, frozen=True, array_like=True, omit_defaults=True, cache_hash=True, gc=False
):
    """The primary key of a wait list. Stored by position: never reorder the fields."""

    queue: str
    limit: str  # The key of the blocking limit, or "" for a ready list.
    reason: str  # A `BlockReason`, or the runnable key for a ready list.
    detail: str  # Separates partitions that must not share a list.
    code: CodeRequirements = ANY_CODE  # That of a ready list's partitions.
    members: tuple[str, ...] = ()  # The limit keys of an `AnyOf` that blocks its partitions.

    @property
    def depends_on_cost(self) -> bool:
        """Whether a partition could be in another list if its first job were cheaper."""
        if self.reason == "rate" and not self.members:
            return not self.detail.startswith(f"{JOBS}/")  # Every job costs 1 in a request rate.
        return self.reason == "quota" or bool(self.members)

    def list_siblings(self) -> list[WaitListKey]:
        """Return this key for each of `members`. The first is the one that has partitions."""
        return [replace(self, limit=member) for member in self.members]


def get_ready_key(partition: Partition) -> WaitListKey:
    """Return the key of the ready list for `partition`, whose members need the same worker."""
    detail = f"{partition.isolated:d} {partition.memory}"
    return WaitListKey(partition.queue, "", partition.runnable_key, detail, partition.code)


def get_blocked_key(partition: Partition, block: Block) -> WaitListKey:
    """Return the key of the blocked list for `partition`.

    The planner stops reading a list at its first blocked partition, so partitions share a list
    only if whatever blocks the first must also hold back the rest. A rate may have capacity for a
    cheap job while a costly one waits, so it has a list for each power of two of the cost.
    """
    detail = ""
    if (cap := block.cap) and block.reason == "rate":
        detail = f"{cap.key}<{1 << block.required.bit_length()}"
    elif isinstance(cap, QuotaCap) and block.reason != "full":
        detail = f"{cap.key}={block.required}"  # Credit may pay for one cost and not the next.
    elif cap:
        detail = f"{cap.key}>{cap.capacity if block.reason == 'too big' else 0}"
    detail = " ".join([detail, *map(str, partition.hold_ids)])  # They bypass the other waiters.
    return WaitListKey(partition.queue, block.limit.key, block.reason, detail)


def get_any_of_key(partition: Partition, blocks: Sequence[Block], cost: Meters) -> WaitListKey:
    """Return the key of the blocked list for a job of `cost` that has a block in every member.

    It must not change as the members alternate between full, throttled and out of rate, since each
    change would move every partition in the list.
    """
    is_temporary = any(block.reason in TEMPORARY_REASONS for block in blocks)
    detail = [f"{meter}<{1 << amount.bit_length()}" for meter, amount in sorted(cost.items())]
    if not is_temporary and any(isinstance(block.cap, QuotaCap) for block in blocks):
        detail = [f"{meter}={amount}" for meter, amount in sorted(cost.items())]
    detail += [block.limit.key for block in blocks if block.reason == "too big"]
    detail += map(str, partition.hold_ids)
    members = tuple([block.limit.key for block in blocks])
    reason = "full" if is_temporary else blocks[0].reason
    return WaitListKey(partition.queue, members[0], reason, " ".join(detail), members=members)


class HeadJob(Struct, array_like=True, gc=False):
    """A job at the front of its partition. The fields are in the order that SQL returns them."""

    id: int
    args_size: int  # Bytes.
    cost: Meters


class WaitList(Struct, eq=False):
    """A wait list. The first four fields are stored, and the rest last for one plan."""

    key: WaitListKey
    base_times: dict[int, int] = {}  # The base virtual time of each priority.
    recheck_at: float | None = None  # When to load a blocked list even if nothing was released.
    tenant_offsets: dict[Tenant, int] = {}  # Of the tenants served last, the most recent last.
    loaded: bool = False  # Whether its first page was loaded.
    has_more: bool = True  # Whether partitions may follow `last_loaded`.
    closed: bool = False  # Whether the plan skips its remaining partitions.
    stalled: bool = False  # Whether its front waits for a worker, so no further page is loaded.
    last_loaded: Candidate | None = None


class Candidate(Struct, eq=False):
    """A partition that was loaded for this plan, with its first few jobs."""

    id: int
    partition: Partition
    min_job_id: int  # No waiting job of the partition has a lower id.
    virtual_time: int
    offset: int  # `virtual_time` minus the base time of its wait list, when it was loaded.
    stored_key: WaitListKey  # The wait list that it was loaded from.
    wait_list_key: WaitListKey  # The wait list that the plan assigns it to.
    limits: list[Limit] = []  # Sorted by `Limit.get_sort_key`, with every `AnyOf` member.
    head_jobs: deque[HeadJob] = field(default_factory=deque)
    has_more: bool = True  # Whether jobs may follow `head_jobs`.
    # The scheduler sets the rest.
    tenant: Tenant = Tenant(Level("", 0, ""), "")
    weight: int = 1
    shared_limits: list[Limit] = []  # Those of `limits` that other tenants may use.
    shared_caps: list[tuple[Limit, Cap]] = []  # Those of their caps that can be contended.

    def get_oldest_id(self) -> int:
        return self.head_jobs[0].id if self.head_jobs else self.min_job_id

    @property
    def is_empty(self) -> bool:
        return not self.head_jobs and not self.has_more
