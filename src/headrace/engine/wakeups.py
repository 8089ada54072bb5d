"""What an admission transaction has made runnable, and who must be told."""

import math
from collections.abc import Iterable

from headrace.database.transaction import Transaction
from headrace.engine.repositories import wait_lists


class Wakeups:
    """Collects notifications, wait list rechecks and this supervisor's next wake-up time."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self.recipient_ids: set[str] = set()  # The supervisors to notify individually.
        self._notify = False
        self._urgent = False
        self._next_at = math.inf
        self._recheck_keys: set[str] = set()

    @property
    def should_notify(self) -> bool:
        return self._notify or self._urgent or bool(self.recipient_ids)

    @property
    def next_at(self) -> float:
        """The latest database time at which this supervisor should start its next cycle."""
        return self._next_at

    def schedule_wakeup(self, at: float) -> None:
        self._next_at = min(self._next_at, at)

    def request_notification(self, urgent: bool = False) -> None:
        """Notify the other supervisors on commit.

        In a large fleet only a few of them respond, so add those that must to `recipient_ids`.
        Pass `urgent` for a change that this cycle's admission cannot act on.
        `cancel_notification` does not cancel an urgent one.
        """
        self._notify = True
        self._urgent |= urgent

    def cancel_notification(self) -> None:
        self._notify = False

    def send_notifications(self, sender: str) -> None:
        if self._notify or self._urgent:
            self._tx.notify_supervisors(sender)
        if recipient_ids := self.recipient_ids - {sender}:
            self._tx.notify_recipients(recipient_ids, sender)

    def request_recheck(self, limit_keys: Iterable[str]) -> None:
        """Have admission reconsider the partitions that are blocked on `limit_keys`."""
        self._recheck_keys.update(limit_keys)
        self._notify = True

    def request_full_recheck(self) -> None:
        """Have admission reconsider every blocked partition."""
        wait_lists.mark_all_for_recheck(self._tx)
        self._notify = True

    def pop_rechecks(self) -> set[str]:
        """Return the requested limit keys to a caller that will recheck them itself."""
        limit_keys, self._recheck_keys = self._recheck_keys, set()
        return limit_keys

    def save_rechecks(self) -> None:
        """Store the remaining recheck requests for the next cycle of any supervisor."""
        if self._recheck_keys:
            wait_lists.mark_for_recheck(self._tx, self._recheck_keys)
