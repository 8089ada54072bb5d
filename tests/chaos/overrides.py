"""Limits that the campaign overrides under load, and the checks of what was admitted meanwhile.

An override binds only the jobs that are claimed while it is set, so each execution logs its claim
time. It and the overrides' times are on the wall clock, which the database shares.
"""

import math
import time
from bisect import bisect_right
from operator import attrgetter
from typing import NamedTuple


class Override(NamedTuple):
    limit: str
    value: object
    set_at: float
    reset_at: float
    set_monotonic: float

    def binds(self, execution):
        return self.set_at < execution.claimed_at < self.reset_at


def set_override(app, log, limit, setting, value):
    app.set_limit(limit, **{setting: value})
    log.record_event("override_set", limit=limit, value=value, at=time.time())


def reset_override(app, log, limit, setting):
    log.record_event("override_reset", limit=limit, at=time.time())
    app.set_limit(limit, **{setting: None})


def pause_limit(app, log, limit):
    """A pause is checked as an override of 0."""
    app.pause(limit)
    log.record_event("override_set", limit=limit, value=0, at=time.time())


def resume_limit(app, log, limit):
    log.record_event("override_reset", limit=limit, at=time.time())
    app.resume(limit)


def list_overrides(entries):
    """Return each override with the period in which it was certainly set."""
    overrides = []
    for entry in entries["override_set"]:
        resets = (
            reset.at
            for reset in entries["override_reset"]
            if reset.limit == entry.limit and reset.at > entry.at
        )
        reset_at = min(resets, default=math.inf)
        overrides.append(Override(entry.limit, entry.value, entry.at, reset_at, entry.start))
    return overrides


def find_in_flight_violations(entries, executions, get_costs):
    """Check `executions` against lowered limits. `get_costs` maps one to its costs by limit."""
    overrides = list_overrides(entries)
    end_by_token = {entry.token: entry.start for entry in entries["returned"]}
    running = []
    for execution in executions:
        # One that did not return has no known end, so it counts only as it starts.
        running = [other for other in running if end_by_token.get(other.token, 0) > execution.start]
        running.append(execution)
        for override in overrides:
            if override.binds(execution) and override.limit in get_costs(execution):
                used = sum(
                    get_costs(other).get(override.limit, 0)
                    for other in running
                    if other.claimed_at <= execution.claimed_at
                )
                if used > override.value:
                    yield f"limit passed: {override.limit} had {used} of {override.value} in use"


def find_rate_violations(entries, executions, limit, old_period):
    """Check `executions` against the overrides of the rate of `limit`, such as "60/4s".

    The starts that were within `old_period` as an override was set must count in its window.
    """
    for override in list_overrides(entries):
        if override.limit != limit:
            continue
        max_count, period = map(float, override.value.removesuffix("s").split("/"))
        for execution in filter(override.binds, executions):
            # A job logs its start a moment after the start itself, hence the short windows.
            since = max(execution.start - 0.9 * period, override.set_monotonic - 0.9 * old_period)
            recent = executions[bisect_right(executions, since, key=attrgetter("start")) :]
            count = sum(other.claimed_at <= execution.claimed_at for other in recent)
            if count > max_count:
                yield f"limit passed: {count} jobs started under a rate of {override.value}"
