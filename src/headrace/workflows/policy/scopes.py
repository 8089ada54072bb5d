"""A run's holds and pending cleanups. A *scope* is a `hold_limits` block, or the whole run."""

from typing import Final

from msgspec import Struct

from headrace.domain.failure import Failure

RUN_SCOPE: Final = 0  # A block's scope is the number of the call that acquired its hold.
# In `Partition.hold_ids`: the job is inside a hold, but may borrow nothing from it.
NO_LENDER: Final = 0


class Cleanup(Struct, array_like=True, omit_defaults=True):
    """An unfinished cleanup or compensation. Its journal entry has its job. Stored by position."""

    number: int
    scope: int
    is_compensation: bool = False
    is_due: bool = False
    job_id: int = 0  # Once it has started.


class Hold(Struct, array_like=True):
    """A hold that the run has, or that a retry is restoring. Stored by position."""

    number: int
    id: int  # That of the job that first acquired it.
    scope: int  # The enclosing one.
    groups: tuple[str, ...] = ()  # Empty until a retry has acquired it again.
    job_id: int = 0  # The job that is acquiring it again.
    is_closing: bool = False
    release_number: int = 0  # The call that awaits its release.


class FinalOutcome(Struct, array_like=True):
    result: str | None
    failure: Failure | None


class Scopes(Struct, omit_defaults=True):
    cleanups: list[Cleanup] = []  # In the order of registration.
    holds: list[Hold] = []  # Enclosing holds come first.
    outcome: FinalOutcome | None = None  # Of a body that has ended, until its scopes have too.
    is_restoring: bool = False  # Whether a retried body must wait for its holds or for cleanups.
    restore_failure: Failure | None = None  # Why a hold could not be acquired again.

    @property
    def is_empty(self) -> bool:
        return not self.cleanups and not self.holds

    @property
    def is_unwinding(self) -> bool:
        """Whether a scope that has ended still has a cleanup to run or a hold to release."""
        return any(c.is_due for c in self.cleanups) or any(h.is_closing for h in self.holds)

    def find_hold(self, number: int) -> Hold | None:
        return next((hold for hold in self.holds if hold.number == number), None)

    def list_enclosing_holds(self, scope: int) -> list[Hold]:
        """Return the holds that work in `scope` is inside, outermost first."""
        hold = self.find_hold(scope)
        return [*self.list_enclosing_holds(hold.scope), hold] if hold else []
