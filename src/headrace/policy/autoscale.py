"""The autoscaler, which sets the ceiling on a consumer's concurrent invocations.

Concurrency follows the arrival rate by itself, because an invocation starts whenever a batch is
due. The ceiling only limits growth, like a congestion window. It doubles while batches wait,
without waiting for an invocation to end. Failures reduce it, and it then approaches the failed
level by bisection. While it is underused, it decays to `INITIAL_CEILING`.
"""

from msgspec import Struct, field

INITIAL_CEILING = 4
RAMP_SECONDS = 1.0
# A failure adds 1 to `failure_score` and a success subtracts `SUCCESS_CREDIT`, so the score grows
# only while more than one invocation in seven fails.
MIN_FAILURE_THRESHOLD = 3
SUCCESS_CREDIT = 1 / 6
# A level that failed is probed again after this many rounds without a failure, or after
# `FAILURE_MEMORY_SECONDS`. A round is `ceiling` successful invocations.
PROBE_AFTER_ROUNDS = 6
FAILURE_MEMORY_SECONDS = 30.0
MAX_BACKOFF_SECONDS = 2.0
HALF_LIFE = 60.0  # Seconds in which a ceiling that is less than half used halves.


class Invocation(Struct, frozen=True):
    """The result of one invocation."""

    failed: bool
    started_at: float
    level: int  # The concurrency when it started, including itself.
    id_span: tuple[int, int]  # Its lowest and highest message ids.
    is_redelivery: bool


class Autoscaler(Struct):
    """A consumer's ceiling and its history. It is stored, and shared by all supervisors."""

    ceiling: int = INITIAL_CEILING
    changed_at: float = 0.0
    reduced_at: float = field(default=0.0, name="cut_at")
    needed_at: float = 0.0  # When more than half of `ceiling` was last in use.
    safe_level: int = field(default=0, name="good")  # The last ceiling that completed a round.
    # The concurrency that last failed, or 0 while doubling.
    failed_level: int = field(default=0, name="bad")
    successes: int = 0  # Successful invocations that started after `changed_at`.
    failure_score: float = field(default=0.0, name="strikes")
    # Whether an invocation has succeeded since `reduced_at`.
    has_succeeded: bool = field(default=True, name="answered")
    # Consecutive reductions at a ceiling of 1.
    outage_count: int = field(default=0, name="outage")
    last_failed_span: tuple[int, int] = field(default=(0, 0), name="suspect")

    def get_allowed_count(self, now: float, max_concurrency: int) -> int:
        """Return how many invocations may be running at `now`."""
        return 0 if now < self.backoff_until else min(self.ceiling, max_concurrency)

    @property
    def backoff_until(self) -> float:
        """When the outage backoff ends. Without it, fast failures would use up every retry."""
        if not self.outage_count:
            return 0.0
        return self.reduced_at + min(0.05 * 2.0**self.outage_count, MAX_BACKOFF_SECONDS)

    def is_failing(self, now: float) -> bool:
        """Whether recent failures limit the ceiling."""
        return self.outage_count > 0 or (
            self.failed_level > 0 and now - self.reduced_at < FAILURE_MEMORY_SECONDS
        )

    def record_invocation(self, invocation: Invocation, now: float) -> None:
        """Update the failure score and the ceiling for an invocation that has ended."""
        if 2 * invocation.level > self.ceiling:
            self.needed_at = now
        if invocation.failed:
            self._record_failure(invocation, now)
            return
        self.failure_score = max(0.0, self.failure_score - SUCCESS_CREDIT)
        self.successes += invocation.started_at >= self.changed_at
        self.has_succeeded = True
        if self.outage_count:
            # Failures in an outage do not indicate the downstream's normal capacity.
            self.outage_count, self.failed_level, self.failure_score = 0, 0, 0.0
            self._set_ceiling(INITIAL_CEILING, now)

    def decay_ceiling(self, now: float, running_count: int) -> None:
        """Halve an underused ceiling once per `HALF_LIFE`, so that the next burst ramps up anew.

        The downstream's capacity may have changed in either direction since it was measured.
        """
        idle_since = max(self.needed_at, self.changed_at)
        halvings = int((now - idle_since) // HALF_LIFE)
        is_initial = self.ceiling == INITIAL_CEILING and not self.failed_level
        if halvings < 1 or is_initial or self.outage_count or 2 * running_count > self.ceiling:
            return
        self.ceiling = max(self.ceiling >> halvings, 2 * running_count, INITIAL_CEILING)
        self.needed_at = self.changed_at = idle_since + halvings * HALF_LIFE
        self.successes = 0
        if self.ceiling == INITIAL_CEILING:
            self.safe_level = self.failed_level = 0
            self.failure_score, self.has_succeeded = 0.0, True

    def raise_ceiling(self, now: float, max_concurrency: int) -> None:
        """Raise the ceiling if that is safe. Call it when only the ceiling delays due batches."""
        if (
            self.ceiling >= max_concurrency
            or self.outage_count
            or self.failure_score > self._compute_threshold(self.ceiling) - 1
        ):
            return
        rounds = self.successes // self.ceiling
        if not self.failed_level:
            if rounds or now >= self.changed_at + RAMP_SECONDS:
                self._set_ceiling(min(self.ceiling * 2, max_concurrency), now)
        elif rounds:
            self.safe_level = self.ceiling
            self._set_ceiling(min(self._choose_probe_level(rounds, now), max_concurrency), now)

    def _choose_probe_level(self, rounds: int, now: float) -> int:
        """Return the next ceiling: bisect up to `failed_level`, then pass it in growing steps."""
        if self.ceiling >= self.failed_level:
            step = self.ceiling - self.failed_level + 1
            if self.ceiling >= 2 * self.failed_level:
                self.failed_level = 0
            return self.ceiling + step
        if self.ceiling < self.failed_level - 1:
            return (self.ceiling + self.failed_level) // 2
        # A failed probe costs as many failures at any level, so low levels wait longer.
        waited_enough = (
            rounds >= PROBE_AFTER_ROUNDS
            and self.successes >= PROBE_AFTER_ROUNDS * 2 * MIN_FAILURE_THRESHOLD
        )
        return self.ceiling + (waited_enough or now - self.reduced_at >= FAILURE_MEMORY_SECONDS)

    def _record_failure(self, invocation: Invocation, now: float) -> None:
        low, high = invocation.id_span
        # The batches that one poison message fails overlap, so they count as one failure.
        last_low, last_high = self.last_failed_span
        is_repeat = invocation.is_redelivery and low <= last_high and last_low <= high
        self.last_failed_span = invocation.id_span
        if invocation.started_at < self.reduced_at or (
            is_repeat and self.has_succeeded and self.failure_score <= 1
        ):
            return
        self.failure_score += 1
        level = min(invocation.level, self.ceiling)
        if self.outage_count or self.failure_score >= self._compute_threshold(level):
            self._reduce_ceiling(level, now)

    def _reduce_ceiling(self, level: int, now: float) -> None:
        """Reduce the ceiling after too many failures at the concurrency `level`."""
        if self.ceiling == 1 and not self.has_succeeded:
            self.outage_count = min(self.outage_count + 1, 10)
        if 0 < self.safe_level < level:
            target = max(self.safe_level, level // 2)
        else:
            target = level // (2 if self.has_succeeded else 4)
        self._set_ceiling(max(1, target), now)
        self.safe_level, self.failed_level, self.failure_score = 0, level, 0.0
        self.successes, self.reduced_at, self.has_succeeded = 0, now, False

    def _set_ceiling(self, ceiling: int, now: float) -> None:
        if ceiling != self.ceiling:
            self.ceiling, self.changed_at, self.successes = ceiling, now, 0

    @staticmethod
    def _compute_threshold(level: int) -> float:
        return max(MIN_FAILURE_THRESHOLD, level / 5)
