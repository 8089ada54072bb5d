"""When a supervisor runs its next admission cycle, and whether that cycle includes maintenance."""

import asyncio
import math
import random
import time
from typing import Final

from headrace.engine.cycle import MIN_PEER_GROUP_SIZE, CycleReply
from headrace.supervisor.database_client import DatabaseClient

MIN_POLL_INTERVAL: Final = 0.004
MAX_POLL_INTERVAL: Final = 0.5
BUSY_POLL_INTERVAL: Final = 1.0  # The longest for a supervisor that has jobs, in any fleet.
# The mean number of peers that respond to a notification. With a probability below e ** -8, or
# 1 in 2,900, none does, and the job waits for a poll.
RESPONDER_COUNT: Final = 8
MAINTENANCE_INTERVAL: Final = 1.0
MAINTENANCE_BATCH_INTERVAL: Final = 0.02


class CycleSchedule:
    def __init__(self, database_client: DatabaseClient) -> None:
        self.requested = asyncio.Event()
        self._database_client = database_client
        self._poll_interval = MAX_POLL_INTERVAL
        self._peer_count = 1
        self._maintenance_at = 0.0
        self._is_maintenance_required = True

    def handle_wakeup(self, is_direct: bool, needs_polls: bool) -> None:
        """Request a cycle for a notification, unless it is left to other peers.

        `is_direct` is whether it was addressed to this supervisor, and `needs_polls` whether its
        producer may skip the next ones.
        """
        if not self._database_client.client.database.uses_leases:
            self._poll_interval = MAX_POLL_INTERVAL
        elif is_direct or random.random() * self._peer_count < RESPONDER_COUNT:
            # The cycle may be skipped in favour of a peer's, which has not seen the new job.
            if needs_polls or self._peer_count > 1:
                self._poll_interval = MIN_POLL_INTERVAL
        else:
            return
        self.requested.set()

    def is_maintenance_due(self, now: float) -> bool:
        """Return whether a cycle that starts at `now` should offer to run maintenance."""
        return now >= self._maintenance_at

    def is_maintenance_required(self, now: float) -> bool:
        """Return whether that alone justifies a cycle. In a peer group, other cycles suffice."""
        return self._is_maintenance_required and now >= self._maintenance_at

    def record_reply(self, reply: CycleReply, offered_maintenance: bool) -> None:
        self._peer_count, has_more = reply.peer_count, reply.has_more_maintenance
        if offered_maintenance:
            interval = MAINTENANCE_BATCH_INTERVAL if has_more else MAINTENANCE_INTERVAL
            self._maintenance_at = time.monotonic() + interval
            self._is_maintenance_required = has_more or reply.peer_count < MIN_PEER_GROUP_SIZE
        if reply.jobs and not self._database_client.listening:
            self._poll_interval = MIN_POLL_INTERVAL

    def advance_poll_interval(self, is_busy: bool) -> float:
        """Return the seconds until the next poll, which backs off while nothing happens."""
        interval = min(self._poll_interval, BUSY_POLL_INTERVAL if is_busy else math.inf)
        max_interval = MAX_POLL_INTERVAL / 4
        if self._database_client.listening:
            # Any peer's poll finds new work, and notifies the others if they are needed.
            max_interval = MAX_POLL_INTERVAL * max(1, self._peer_count / MIN_PEER_GROUP_SIZE)
        self._poll_interval = min(interval * 3, max_interval)
        if self._is_maintenance_required:
            until_maintenance = self._maintenance_at - time.monotonic()
            return min(interval, max(until_maintenance, MAINTENANCE_BATCH_INTERVAL))
        return interval

    async def wait_for_request(self, timeout: float) -> None:
        timer = asyncio.get_running_loop().call_later(max(timeout, 0.001), self.requested.set)
        await self.requested.wait()
        timer.cancel()
