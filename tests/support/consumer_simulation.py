"""A consumer on a simulated clock, driven by the real batching and scaling policies."""

import heapq
import random
from bisect import insort
from itertools import count, takewhile

from msgspec.structs import replace

from headrace.messaging.policy.batching import MessageRange, pack_batches, shrink_batch_size
from headrace.policy.autoscale import Autoscaler, Invocation
from headrace.policy.limits.caps import MAX_CONSUMER_CONCURRENCY

TICK = 0.02


class Simulation:
    """`downstream(simulation, ids)` returns a call's duration in seconds and whether it fails."""

    def __init__(
        self,
        seed,
        downstream,
        *,
        batch_size=100,
        timeout=5.0,
        max_concurrency=MAX_CONSUMER_CONCURRENCY,
    ):
        self.random = random.Random(seed)
        self.downstream = downstream
        self.batch_size, self.timeout, self.max_concurrency = batch_size, timeout, max_concurrency
        self.autoscaler = Autoscaler()
        self.now = 0.0
        self.waiting, self.running, self.failed_ids = [], [], []
        self.sent = self.backlog = 0
        self.invocations, self.samples = [], []
        self.order = count()

    def send_messages(self, messages):
        if messages:
            self._enqueue_range(
                MessageRange(self.sent + 1, [1] * messages, self.now, self.now, self.now)
            )
            self.sent += messages
            self.backlog += messages

    def send_batches(self, batches):
        for _ in range(batches):
            self.send_messages(self.batch_size)

    def advance_time(self, seconds, rate=0):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            self.send_messages(self.random.binomialvariate(100, rate * TICK / 100))
            while self.running and self.running[0][0] <= self.now:
                self._finish_invocation(*heapq.heappop(self.running)[2:])
            self.autoscaler.decay_ceiling(self.now, len(self.running))
            self._start_invocations()
            self.samples.append(
                (self.now, len(self.running), self.backlog, self.autoscaler.ceiling)
            )

    def list_concurrency(self, since=0):
        return [running for at, running, _, _ in self.samples if at >= since]

    def compute_success_rate(self):
        return sum(not invocation.failed for invocation in self.invocations) / len(self.invocations)

    def _enqueue_range(self, message_range):
        insort(
            self.waiting,
            message_range,
            key=lambda message_range: (message_range.due_at, message_range.first_id),
        )

    def _pack_due_batches(self, max_batches):
        message_ranges = takewhile(
            lambda message_range: message_range.due_at <= self.now, self.waiting
        )
        batches = pack_batches(message_ranges, self.batch_size, self.timeout, max_batches)
        return [batch for batch in batches if batch.due_at <= self.now]

    def _get_capacity(self):
        return max(
            0, self.autoscaler.get_allowed_count(self.now, self.max_concurrency) - len(self.running)
        )

    def _start_invocations(self):
        if len(self._pack_due_batches(self._get_capacity() + 1)) > self._get_capacity():
            self.autoscaler.raise_ceiling(self.now, self.max_concurrency)
        while self._get_capacity() and (due := self._pack_due_batches(1)):
            message_ranges = due[0].message_ranges
            for message_range in message_ranges:
                index = next(
                    i
                    for i, old in enumerate(self.waiting)
                    if old.first_id == message_range.first_id
                )
                if remainder := self.waiting.pop(index).slice_messages(len(message_range)):
                    self._enqueue_range(remainder)
            ids = [
                id
                for message_range in message_ranges
                for id in range(message_range.first_id, message_range.last_id + 1)
            ]
            seconds, failed = self.downstream(self, ids)
            span = min(ids), max(ids)
            invocation = Invocation(
                failed, self.now, len(self.running) + 1, span, message_ranges[0].attempts > 0
            )
            heapq.heappush(self.running, (self.now + seconds, next(self.order), invocation, due[0]))

    def _finish_invocation(self, invocation, batch):
        self.invocations.append(invocation)
        self.autoscaler.record_invocation(invocation, self.now)
        for message_range in batch.message_ranges:
            attempts = message_range.attempts + 1
            if invocation.failed and attempts < 4:
                due_at, size_limit = (
                    self.now + 2 * 5 ** (attempts - 1),
                    shrink_batch_size(batch.message_count, 4 - attempts),
                )
                self._enqueue_range(
                    replace(
                        message_range, attempts=attempts, due_at=due_at, max_batch_size=size_limit
                    )
                )
                continue
            self.backlog -= len(message_range)
            if invocation.failed:
                self.failed_ids += range(message_range.first_id, message_range.last_id + 1)
