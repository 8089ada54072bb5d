"""An independent model of limits, in exact arithmetic."""

from dataclasses import dataclass, field
from fractions import Fraction

WINDOW_SECONDS = 4
QUOTA_SECONDS = 7  # The length of a calendar period, which tests of quotas substitute.


def draw_settings(rng, chance):
    """Return random caps. Each job that the model enqueues fits each of them when it is idle."""
    choices = {
        "concurrency_limit": rng.randint(1, 5),
        "cost_budget": rng.randint(6, 12),
        "rate": draw_rate(rng, rng.randint(3, 9), min_burst=1),
        "cost_rate": draw_rate(rng, rng.randint(6, 30), min_burst=6),
    }
    return {k: v for k, v in choices.items() if rng.random() < chance / (1 + ("rate" in k))}


def find_short_period(unit, anchor, now):
    start = int(now) // QUOTA_SECONDS * QUOTA_SECONDS
    return start, start + QUOTA_SECONDS


def draw_rate(rng, amount, min_burst):
    burst = f" burst {rng.randint(min_burst, 2 * amount)}" if rng.random() < 0.4 else ""
    return f"{amount}/{WINDOW_SECONDS}s{burst}"


def get_cost(setting, job):
    return job.cost if setting.startswith("cost") else 1


@dataclass
class ReferenceLimit:
    settings: dict
    running: list = field(default_factory=list)
    starts: list = field(default_factory=list)  # Recent (time, job), oldest first.
    full_at: dict = field(default_factory=dict)  # By setting: when its token bucket is full.
    spent: int = 0  # By the jobs that ended in the current calendar period.

    def list_rates(self):
        return [setting for setting in ("rate", "cost_rate") if setting in self.settings]

    def parse_rate(self, setting):
        """Return the amount, the period, and the burst or `None`."""
        rate, _, burst = self.settings[setting].partition(" burst ")
        amount, period = map(int, rate.removesuffix("s").split("/"))
        return amount, period, int(burst) if burst else None

    def start_job(self, job, now):
        self.running.append(job)
        self.starts = [*self.starts[-300:], (now, job)]
        for setting in self.list_rates():
            amount, period, _ = self.parse_rate(setting)
            duration = Fraction(get_cost(setting, job) * period, amount)
            self.full_at[setting] = max(self.full_at.get(setting, 0), Fraction(now)) + duration

    def end_jobs(self, jobs, now):
        if now % QUOTA_SECONDS == 0:
            self.spent = 0
        self.spent += sum(job.cost for job in self.running if job in jobs)
        self.running = [job for job in self.running if job not in jobs]

    def has_slots(self, jobs):
        """Whether `jobs` fit the caps on running jobs, and what is left of any quota."""
        cost = sum(job.cost for job in [*self.running, *jobs])
        if (quota := self.settings.get("quota")) and self.spent + cost > int(quota.split("/")[0]):
            return False
        return all(
            sum(get_cost(setting, job) for job in [*self.running, *jobs]) <= self.settings[setting]
            for setting in ("concurrency_limit", "cost_budget")
            if setting in self.settings
        )

    def get_fit_time(self, setting, job, now, started=(), margin=0):
        """Return when a rate admits `job`, if the jobs in `started` start now.

        `margin` is added to the cost in a token bucket, whose fractional tokens admission ignores.
        """
        amount, period, burst = self.parse_rate(setting)
        if burst:
            cost = sum(get_cost(setting, other) for other in [*started, job]) + margin
            full_at = max(self.full_at.get(setting, 0), Fraction(now))
            return max(full_at + Fraction((cost - burst) * period, amount), now)
        # A start is confirmed after its claim, so it expires after every start recorded so far.
        total, later = get_cost(setting, job), Fraction(now) + Fraction(1, 1_000)
        for at, other in reversed([*self.starts, *[(later, other) for other in started]]):
            total += get_cost(setting, other)
            if total > amount or at + period <= now:
                return max(at + period, now)
        return now

    def can_admit(self, job, now):
        rates = self.list_rates()
        return self.has_slots([job]) and all(self.get_fit_time(r, job, now) == now for r in rates)
