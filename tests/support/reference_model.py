"""Random limits, costs, groups and endings, checked against an independent model."""

import random
import re
from bisect import insort
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from itertools import count

from headrace.domain.records import Partition
from headrace.policy.limits.manifest import AppManifest
from headrace.policy.limits.settings import parse_settings
from headrace.serialization.rows import compute_partition_id
from support.reference_limits import WINDOW_SECONDS, ReferenceLimit, draw_settings, get_cost

MAX_WAIT_STEPS = 400  # Steps that the head of a partition may wait, under an endless load.


@dataclass
class Job:
    id: int
    partition: Partition
    cost: int
    held_keys: tuple = ()  # The limits of its latest attempt.


def list_requirements(partition):
    """Return lists of limit keys, of each of which a job needs one."""
    choices = [[f"group:{name}" for name in entry] for entry in partition.alternatives]
    return choices + [[key] for key in partition.limit_keys if not any(key in c for c in choices)]


@dataclass
class Machine:
    manifest: AppManifest
    slot_count: int
    held: set[int] = field(default_factory=set)

    def can_start(self, partition):
        return len(self.held) < self.slot_count and self.manifest.can_run(
            partition.queue, partition.runnable_key
        )


class ReferenceModel:
    """With `fleet`, each machine runs only some of the work.

    With `has_operator`, jobs are cancelled, limits are paused, and rates are replaced.

    With `has_any_of`, most partitions have a choice among groups.

    With `has_quotas`, some limits have a quota for which their jobs wait."""

    def __init__(self, seed, fleet=False, has_operator=False, has_any_of=False, has_quotas=False):
        rng = self.rng = random.Random(seed)
        self.has_any_of = has_any_of
        self.declared = {
            name: draw_settings(rng, chance)
            for name, chance in [
                *[(f"queue:{queue}", 0.15) for queue in "pqr"],
                *[(f"group:{group}", 0.45) for group in ("a", "b", "c", "tenant:*")],
            ]
        }
        self.declared["group:thread:*"] = draw_settings(rng, 0.1)
        self.declared["group:tenant:*"]["tenant"] = rng.random() < 0.5
        self.declared["group:tenant:0"] = {"weight": rng.randint(1, 3)}
        for name, settings in self.declared.items() if has_quotas else ():
            if name != "group:tenant:0" and rng.random() < 0.35:
                settings |= {"quota": f"{rng.randint(8, 40)}/day", "on_quota_exceeded": "wait"}
        limits = {name: parse_settings(item, name) for name, item in self.declared.items()}
        self.priorities = rng.choice([[0], [0], [0, 1]])
        self.partitions = {
            self.draw_partition(): rng.choice([1, 1, 3, 6]) for _ in range(rng.randint(2, 9))
        }
        served = [("pqr", "xy")]
        if fleet:
            by_queue, by_task = [("p", "xy"), ("qr", "xy")], [("pqr", "x"), ("pqr", "y")]
            served = rng.choice([by_queue, by_task, [*by_task, ("pq", "xy")], served * 2])
        self.machines = [
            Machine(
                AppManifest(limits, list(queues), [f"job:{task}" for task in tasks], 1e9),
                rng.choice([1000, 1000, 2 if fleet else 1000, 5]),
            )
            for queues, tasks in served
        ]
        self.has_operator, self.paused = has_operator, set()
        self.waiting, self.running = defaultdict(deque), []
        self.limits = {
            name: ReferenceLimit(dict(self.declared[re.sub(r":\d$", ":*", name)]))
            for partition in self.partitions
            for name in partition.limit_keys
        }
        # By limit: until when a new rate may count earlier jobs at their end, not their start.
        self.restored_until = Counter()
        self.now = 1000.0

    def draw_partition(self):
        rng = self.rng
        names = ["a", "b", "c", f"tenant:{rng.randrange(3)}", f"thread:{rng.randrange(5)}"]
        groups = rng.sample(names, rng.randint(0, 3))
        partition = Partition(rng.choice("xy"), rng.choice("pqr"), rng.choice(self.priorities))
        entries = [(group,) for group in groups]
        if self.has_any_of and rng.random() < 0.7:
            members = tuple(rng.sample("abc", rng.randint(2, 3)))
            entries = [members, *[entry for entry in entries if entry[0] not in members]]
        return partition.replace_groups(entries)

    def run_simulation(self, driver, steps):
        since, longest = Counter(), 0
        for step in count():
            if step < steps:
                self.enqueue_jobs(driver)
            elif not self.running and not any(self.waiting.values()):
                return longest
            assert step < steps + MAX_WAIT_STEPS, "the backlog never drained"
            ended = [job for job in self.running if self.rng.random() < 0.4]
            self.running = [job for job in self.running if job not in ended]
            for limit in self.limits.values():
                limit.end_jobs(ended, self.now)
            retried = (
                self.apply_operator_actions(driver, ended, step < steps)
                if self.has_operator
                else []
            )
            for machine in self.machines:
                machine.held -= {job.id for job in ended}
            self.start_jobs(driver.admit_jobs(ended, retried))
            self.check_nothing_is_idle(driver.get_reservations())
            for partition, jobs in self.waiting.items():
                if jobs and partition.priority == max(self.priorities):
                    since[jobs[0].id] += 1
                    longest = max(longest, since[jobs[0].id])
            self.now += 1
        return None

    def enqueue_jobs(self, driver):
        for partition, cost in self.partitions.items():
            while len(self.waiting[partition]) < 3 and self.rng.random() < 0.9:
                units = self.rng.choice([cost, cost, 0, 1])
                self.waiting[partition].append(
                    Job(driver.add_job(partition, units), partition, units)
                )

    def apply_operator_actions(self, driver, ended, may_pause):
        """Cancel, pause and resume at random, and return the ended jobs that are to run again."""
        rng = self.rng
        for jobs in self.waiting.values():
            if jobs and rng.random() < 0.02:
                jobs.remove(job := rng.choice(jobs))
                driver.cancel(job.id)
        for name in sorted(self.paused):
            if rng.random() < 0.3:
                self.paused.remove(name)
                driver.pause(name, False)
        if may_pause and rng.random() < 0.1:
            self.paused.add(name := rng.choice(rng.choice(list(self.partitions)).limit_keys))
            driver.pause(name, True)
        if rng.random() < 0.03:
            name, period = rng.choice(sorted(self.limits)), WINDOW_SECONDS * rng.randint(1, 2)
            rate = self.limits[name].settings["cost_rate"] = f"{rng.randint(15, 40)}/{period}s"
            self.restored_until[name] = self.now + 2 * WINDOW_SECONDS + 1
            driver.override(name, parse_settings({"cost_rate": rate}, name))
        retried = [job for job in ended if rng.random() < 0.1]
        for job in retried:
            insort(self.waiting[job.partition], job, key=lambda item: item.id)
        return retried

    def start_jobs(self, started):
        for partition, id, groups in started:
            job = self.waiting[partition].popleft()
            assert job.id == id, "a partition is first in, first out"
            job.held_keys = (f"queue:{partition.queue}", *[f"group:{name}" for name in groups])
            counts = [len({*keys} & {*job.held_keys}) for keys in list_requirements(partition)]
            assert counts == [1] * len(job.held_keys), "a job holds one limit of each requirement"
            assert self.paused.isdisjoint(job.held_keys), "a paused job started"
            self.running.append(job)
            for name in job.held_keys:
                assert self.limits[name].can_admit(job, self.now), f"{name} was exceeded"
                self.limits[name].start_job(job, self.now)
        assert all(len(machine.held) <= machine.slot_count for machine in self.machines)

    def check_nothing_is_idle(self, reserved):
        heads = [jobs[0] for jobs in self.waiting.values() if jobs]
        for job in heads:
            if any(machine.can_start(job.partition) for machine in self.machines):
                assert any(
                    self.is_blocked(other, names, reserved, heads)
                    for names in list_requirements(job.partition)
                    for other in self.list_peers(job, names, heads)
                ), f"{job} could have started"

    def list_peers(self, job, names, heads):
        """A job may wait behind one of its queue that has the same `AnyOf` and about its cost."""
        return [job] + [
            other
            for other in heads
            if len(names) > 1
            and names in list_requirements(other.partition)
            and other.partition.queue == job.partition.queue
            and other.cost.bit_length() == job.cost.bit_length()
        ]

    def is_blocked(self, job, names, reserved, heads):
        return all(
            name in self.paused or self.is_held_back(job, name, reserved, heads) for name in names
        )

    def is_held_back(self, job, name, reserved, heads):
        limit = self.limits[name]
        if not limit.can_admit(job, self.now) or self.restored_until[name] > self.now:
            return True
        if name not in reserved:
            return False
        # Under a reservation, a job may also wait behind a blocked job of its queue. For a rate,
        # that job must have about the same cost.
        holders = [holder for holder in reserved[name] if self.may_reserve(holder)]
        for waiter in heads:
            if waiter.partition.queue != job.partition.queue:
                continue
            if name not in waiter.partition.limit_keys:
                continue
            others = [holder for holder in holders if holder is not waiter]
            if not limit.has_slots([*others, waiter]):
                return True
            for rate in limit.list_rates():
                if get_cost(rate, waiter).bit_length() == get_cost(rate, job).bit_length() and (
                    limit.get_fit_time(rate, waiter, self.now) > self.now
                    or any(self.would_delay(waiter, other, limit, rate) for other in others)
                ):
                    return True
        return False

    def would_delay(self, job, holder, limit, rate):
        """Whether starting `job` now would postpone `holder`, by using this `rate` of `limit`."""
        required = [
            self.limits[name] for name, *rest in list_requirements(holder.partition) if not rest
        ]
        limits = [limit, *required]
        times = [
            other.get_fit_time(other_rate, holder, self.now)
            for other in limits
            for other_rate in other.list_rates()
            # A reservation reflects this step's starts in other limits from its next recheck.
            if other is limit or all(at < self.now for at, _ in other.starts[-1:])
        ]
        if not all(lim.has_slots([holder]) for lim in limits):
            times = [self.now]  # A slot may be released at any time.
        return limit.get_fit_time(rate, holder, self.now, [job], margin=1) > max(times)

    def may_reserve(self, job):
        """A job that fits may not reserve if it could run only after jobs of higher priority."""
        partition = job.partition
        if not all(self.limits[name].can_admit(job, self.now) for name in partition.limit_keys):
            return True
        priorities = {other.id: other.partition.priority for other in self.running}
        return any(
            machine.can_start(partition)
            or any(priorities[id] <= partition.priority for id in machine.held)
            for machine in self.machines
            if machine.manifest.can_run(partition.queue, partition.runnable_key)
        )

    def get_reserved_jobs(self, records):
        """Return the waiting job that each limit reserves capacity for."""
        kept = {}
        for name, record in records.items():
            for reservation in record.reservations[:1]:
                kept[name] = [
                    jobs[0]
                    for partition, jobs in self.waiting.items()
                    if jobs
                    and name in partition.limit_keys
                    and compute_partition_id(partition) == reservation.partition_id
                ]
        return kept
