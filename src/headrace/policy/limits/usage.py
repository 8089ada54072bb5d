"""The usage that counts against the caps of one limit."""

from typing import Protocol

from msgspec import Struct

from headrace.domain.records import Meters

type Borrower = tuple[tuple[int, ...], Meters]  # The holds that work is inside, and its usage.


class Bucket(Struct, array_like=True, gc=False):
    """Usage between the times `first` and `last`, all counted at `last`. Stored by position."""

    first: float
    last: float
    amount: int


type Window = list[Bucket]  # Oldest first.


class TokenDeficit(Struct, array_like=True, gc=False):
    """The tokens that a token bucket lacked at `updated_at`. Stored by position."""

    amount: float
    updated_at: float
    full_at: float  # When the bucket will have refilled, and this record can be deleted.
    # Ascending (time, deficit). The first entry after a time bounds the deficit since from below.
    minima: list[tuple[float, float]] = []


class PeriodSpend(Struct, array_like=True, gc=False):
    """What was spent in the calendar period that ends at `ends_at`. Stored by position."""

    ends_at: int
    amount: int = 0
    from_credit: int = 0  # The part of `amount` that credit paid for.


class StoredUsage(Protocol):
    """The usage that outlives its jobs, by `Cap.key`."""

    windows: dict[str, Window]
    deficits: dict[str, TokenDeficit]
    spend: dict[str, PeriodSpend]
    credit: Meters


class LimitUsage(Protocol):
    running: Meters  # The total cost of the jobs in flight, with their count as "jobs".
    pending: Meters  # The part of `running` that is not yet in `record`.
    excess: Meters  # What the jobs in flight have charged beyond `running`.
    quota_offset: Meters  # What permits reserve in quotas, minus what they add to `running`.

    @property
    def record(self) -> StoredUsage: ...

    @property
    def reserved_start_at(self) -> float:
        """When the job that capacity is reserved for is due to start, or 0."""
