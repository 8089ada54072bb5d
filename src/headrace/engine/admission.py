"""The second phase of an admission cycle: load what the planner needs, and store its plan."""

from collections.abc import Sequence
from typing import Final

from headrace.domain.failure import Failure
from headrace.domain.records import JobTransition, Partition, State, StoredJob
from headrace.engine.hooks import EnqueueLogHook
from headrace.engine.permit_admission import PermitAdmission
from headrace.engine.placement import Placement
from headrace.engine.redeclaration import BacklogUpdate, SpecBuilder
from headrace.engine.repositories import partitions, timers
from headrace.engine.repositories.ready_queue import (
    MAX_LOG_ENTRIES,
    READ_AHEAD_HEAD_COUNT,
    LogEntry,
    ReadyQueue,
)
from headrace.engine.repositories.wait_lists import MAX_DUE_WAIT_LISTS, WaitListRepository
from headrace.engine.transaction import AdmissionTransaction
from headrace.policy.admission.planner import MAX_PLAN_BYTES, Planner, Quanta
from headrace.policy.admission.wait_lists import (
    INITIAL_OFFSET,
    Candidate,
    WaitList,
    WaitListKey,
    get_ready_key,
)
from headrace.policy.limits.manifest import AppManifest
from headrace.policy.limits.quota import QuotaCap
from headrace.serialization.rows import decode_partition, to_json

# These bound how long one cycle holds the admission lock.
MAX_CANDIDATES: Final = 3_000
MAX_LOAD_ROUNDS: Final = 12
MAX_PAGE_SIZE: Final = 2_048


class AdmissionPass:
    """The I/O around one `Planner`. Call `claim_jobs` once."""

    def __init__(
        self,
        transaction: AdmissionTransaction,
        placement: Placement,
        manifest: AppManifest,
        quanta: Quanta,
        build_spec: SpecBuilder | None,
    ) -> None:
        queue_rotation = transaction.supervisors.global_state.queue_rotation
        self.planner = Planner(placement, queue_rotation, transaction.now, quanta)
        self.log_entry_count = 0  # Consumed from the enqueue log.
        # One partition of each ready list with jobs that another supervisor could claim.
        self.unclaimed_work: dict[WaitListKey, Partition] = {}
        self._transaction, self._tx, self._manifest = transaction, transaction.tx, manifest
        self._placement, self._build_spec = placement, build_spec
        self._permits = PermitAdmission(transaction, self.planner)
        self._repository = WaitListRepository(transaction.tx)
        self._ready_queue = transaction.tx.get_cache(ReadyQueue)
        self._wait_lists, self._candidates = self.planner.wait_lists, self.planner.candidates
        self._is_incomplete = False  # Whether another cycle should follow at once.

    def claim_jobs(self, expected_count: int) -> list[StoredJob]:
        """Consume the enqueue log, plan, and return the admitted jobs in the plan's order.

        `expected_count` sizes the reads. With 0, no job is claimed.
        """
        wakeups = self._transaction.wakeups
        # Submitted first, to share a round trip. `_save_wait_lists` adds the times that it sets.
        fetch_timers = timers.query_next_timers(self._tx)
        fetch_next_recheck = self._repository.query_next_recheck()
        self._tx.send_statements()  # The outcomes are stored while this plans.
        max_due_lists = MAX_DUE_WAIT_LISTS if expected_count else 0
        released_keys = wakeups.pop_rechecks()
        wait_lists = self._repository.load_active(released_keys, max_due_lists)
        self._wait_lists |= {wait_list.key: wait_list for wait_list in wait_lists}
        self._load_siblings()
        self._apply_log_entries(self._ready_queue.consume_log())
        self._update_stale_jobs()
        self._permits.add_due_permits(released_keys)
        # Until the whole log is consumed, it may hide a job of higher priority.
        self._is_incomplete = self.log_entry_count >= MAX_LOG_ENTRIES
        if expected_count and not self._is_incomplete:
            blocked_count = sum(bool(wait_list.key.limit) for wait_list in wait_lists)
            self._is_incomplete = blocked_count >= MAX_DUE_WAIT_LISTS
            self._run_planner(expected_count)
        if self._permits.has_candidates and not self._candidates:
            self.planner.admit_jobs()  # A supervisor that claims no jobs still grants permits.
        self._ready_queue.save_head_jobs(self._candidates.values())
        self._save_plan()
        self._permits.save_changes()
        jobs = self._ready_queue.claim_jobs(
            [(a.candidate.id, a.ids) for a in self.planner.admissions]
        )
        if len(jobs) < READ_AHEAD_HEAD_COUNT // 2:  # A larger batch repays its own round trips.
            self._ready_queue.read_ahead([a.candidate for a in self.planner.admissions])
        for wakeup_at in (*fetch_timers(), fetch_next_recheck()):
            if wakeup_at is not None:
                wakeups.schedule_wakeup(wakeup_at)
        if self._is_incomplete:
            wakeups.schedule_wakeup(self._tx.now)
        return jobs

    def _load_siblings(self) -> None:
        """Add the siblings of the plan's lists, so that any member of an `AnyOf` wakes its list."""
        if keys := {key for loaded in self._wait_lists for key in loaded.list_siblings()}:
            self._load_wait_lists(keys)

    def _apply_log_entries(self, entries: list[LogEntry]) -> None:
        """Count the new jobs, and create their partitions or lower their `min_job_id`."""
        self.log_entry_count = len(entries)
        oldest_ready: dict[int, tuple[int, str]] = {}  # By partition id: a job id, and its JSON.
        decoded = []
        for job_id, partition_id, is_ready, added_count, body in entries:
            partition = decode_partition(body)
            decoded.append((job_id, partition, added_count))
            counter_key = (partition.kind, partition.queue, partition.task)
            self._transaction.counters.add_jobs(counter_key, State.WAITING, added_count)
            oldest = oldest_ready.get(partition_id)
            if is_ready and (oldest is None or job_id < oldest[0]):
                oldest_ready[partition_id] = (job_id, body)
        changed_ids = {entry[1] for entry in entries if entry[2] and not entry[3]}
        for partition_id, min_job_id in self._remove_cost_waiters(changed_ids).items():
            job_id, body = oldest_ready[partition_id]
            oldest_ready[partition_id] = (min(job_id, min_job_id), body)
        rows = []
        for partition_id, (min_job_id, body) in oldest_ready.items():
            partition = decode_partition(body)
            key = get_ready_key(partition)
            base_times = self._wait_lists.setdefault(key, WaitList(key)).base_times
            virtual_time = base_times.setdefault(partition.priority, 0) + INITIAL_OFFSET
            rows.append((partition_id, partition.priority, virtual_time, min_job_id, key, body))
            if not self._placement.can_run(partition):
                self.unclaimed_work[key] = partition
        partitions.add_partitions(self._tx, rows)
        for hook in self._transaction.hooks.select_hooks(EnqueueLogHook):
            hook.on_log_entries(decoded)

    def _remove_cost_waiters(self, partition_ids: set[int]) -> dict[int, int]:
        """Delete the partitions whose wait list depends on a cost, and return each `min_job_id`.

        These partitions may have a new first job, which may be cheaper.
        """
        rows = partitions.load_partitions(self._tx, partition_ids) if partition_ids else []
        min_job_ids = {row[0]: row[2] for row in rows if row[-1].depends_on_cost}
        partitions.delete_partitions(self._tx, [*min_job_ids])
        return min_job_ids

    def _update_stale_jobs(self) -> None:
        """Apply this supervisor's declarations to a batch of the jobs that lack them."""
        router, manifest = self._placement.router, self._manifest
        stale_lists = [
            wait_list
            for key, wait_list in self._wait_lists.items()
            if not key.limit and router.must_update(manifest, key.reason, key.code)
        ]
        if stale_lists and self._build_spec:
            BacklogUpdate(self._transaction, manifest, self._build_spec).update_jobs(stale_lists)

    def _run_planner(self, expected_count: int) -> None:
        """Alternate between planning and loading what the planner lacks, in growing pages."""
        wait_lists = [
            wait_list
            for key, wait_list in self._wait_lists.items()
            if key.limit or self._placement.can_claim(key.queue, key.reason, key.code)
        ]
        if not wait_lists:
            return
        # A limit may stop a partition before its quantum is used, so assume two thirds of one.
        quantum = max(self.planner.quanta.values(), default=1)
        page_size = expected_count // (len(wait_lists) * (quantum - quantum // 3)) + 2
        self._load_pages(wait_lists, page_size, expected_count)
        head_count = expected_count // max(len(self._candidates), 1) + 2
        for load_round in range(MAX_LOAD_ROUNDS):
            exhausted = self.planner.admit_jobs()
            if exhausted is None or len(self._candidates) > MAX_CANDIDATES:
                break
            if isinstance(exhausted, WaitList):
                page_size = self._estimate_page_size(expected_count, min_size=4 << load_round)
                self._load_pages([exhausted], page_size, page_size * quantum)
            else:
                drained = [c for c in self._candidates.values() if c.has_more and not c.head_jobs]
                head_count = min(head_count * 4, MAX_PAGE_SIZE // len(drained) + 2)
                self._ready_queue.query_head_jobs(drained, head_count)()
        self._is_incomplete |= (
            exhausted is not None or self.planner.admitted_bytes >= MAX_PLAN_BYTES
        )

    def _estimate_page_size(self, expected_count: int, min_size: int) -> int:
        """Return how many more partitions give `expected_count` jobs, at the plan's rate so far."""
        size = loaded_count = len(self._candidates)
        admitted_count = sum([len(batch.ids) for batch in self.planner.admissions])
        if 0 < admitted_count <= expected_count:
            size = min(size, loaded_count * (expected_count - admitted_count) // admitted_count)
        return min(size + min_size, MAX_PAGE_SIZE)

    def _load_pages(
        self, wait_lists: Sequence[WaitList], page_size: int, expected_count: int
    ) -> None:
        """Give the planner the next `page_size` partitions of each of `wait_lists`."""
        candidates = []
        pages = partitions.load_pages(self._tx, wait_lists, page_size)
        for wait_list, rows in zip(wait_lists, pages, strict=True):
            wait_list.loaded, wait_list.has_more = True, len(rows) == page_size
            for _, virtual_time, partition_id, min_job_id, partition in rows:
                if partition_id not in self._candidates:
                    candidates.append(
                        self._create_candidate(
                            partition_id, partition, min_job_id, virtual_time, wait_list
                        )
                    )
                wait_list.last_loaded = self._candidates[partition_id]
        self._add_candidates(candidates, wait_lists, expected_count)

    def _create_candidate(
        self,
        partition_id: int,
        partition: Partition,
        min_job_id: int,
        virtual_time: int,
        wait_list: WaitList,
    ) -> Candidate:
        offset = max(virtual_time - wait_list.base_times.setdefault(partition.priority, 0), 0)
        key = wait_list.key
        candidate = Candidate(partition_id, partition, min_job_id, virtual_time, offset, key, key)
        self._candidates[partition_id] = candidate
        return candidate

    def _add_candidates(
        self, candidates: list[Candidate], wait_lists: Sequence[WaitList], expected_count: int
    ) -> None:
        """Load the head jobs and limits of `candidates`, and add them to the planner.

        Partitions with a reservation in those limits are added too: a reservation stays valid only
        while every plan that it affects confirms it.
        """
        limits = self._transaction.limits
        limit_keys = {key for candidate in candidates for key in candidate.partition.limit_keys}
        if candidates:
            head_count = expected_count // len(candidates) + 2
            receive_heads = self._ready_queue.query_head_jobs(candidates, head_count)
            limits.load_records(limit_keys)
            receive_heads()
        for candidate in candidates:
            candidate.limits = limits.get_partition_limits(candidate.partition)
        self.planner.add_candidates(candidates, wait_lists)
        self._permits.add_competing_permits(limit_keys)
        reserved = [record for key in limit_keys if (record := limits.records[key]).reservations]
        holder_ids = {
            reservation.partition_id for record in reserved for reservation in record.reservations
        }
        if unloaded_ids := holder_ids - self._candidates.keys():
            self._load_reservation_holders(unloaded_ids)
            for record in reserved:  # Drop the reservations of partitions that no longer exist.
                record.reservations = [
                    r for r in record.reservations if r.partition_id in self._candidates
                ]

    def _load_reservation_holders(self, partition_ids: set[int]) -> None:
        """Give the planner these partitions, and the front of each blocked list that has one."""
        rows = partitions.load_partitions(self._tx, partition_ids)
        keys = {row[-1] for row in rows}
        self._load_wait_lists(keys)
        candidates = [self._create_candidate(*row[:-1], self._wait_lists[row[-1]]) for row in rows]
        self._add_candidates(candidates, (), len(candidates))
        blocked_lists = [self._wait_lists[key] for key in keys if key.limit]
        if unloaded := [wait_list for wait_list in blocked_lists if not wait_list.loaded]:
            self._load_pages(unloaded, page_size=2, expected_count=0)

    def _load_wait_lists(self, keys: set[WaitListKey]) -> None:
        """Add `keys` to the plan, merging in the stored base times and `recheck_at` of each."""
        for key in keys - self._wait_lists.keys():
            self._wait_lists[key] = WaitList(key)
        unloaded = [key for key in keys if key.limit and key not in self._repository]
        for stored in self._repository.load_by_keys(unloaded):
            wait_list = self._wait_lists[stored.key]
            wait_list.base_times = stored.base_times
            wait_list.tenant_offsets = stored.tenant_offsets
            times = [at for at in (wait_list.recheck_at, stored.recheck_at) if at is not None]
            wait_list.recheck_at = min(times, default=None)

    def _save_plan(self) -> None:
        planner, candidates = self.planner, self._candidates.values()
        occupied = {c.wait_list_key: c.partition for c in candidates if not c.is_empty}
        occupied_keys = set(occupied)
        self._load_wait_lists(occupied_keys)
        self._load_siblings()
        changed = {
            candidate.id: candidate
            for candidate in planner.scheduler.advance_virtual_times(self._wait_lists, candidates)
        }
        changed |= {
            candidate.id: candidate
            for candidate, _ in planner.oversized_jobs
            if not candidate.is_empty
        }
        partitions.update_partitions(self._tx, changed.values())
        partitions.delete_partitions(self._tx, [c.id for c in candidates if c.is_empty])
        self.unclaimed_work |= {key: occupied[key] for key in occupied_keys if not key.limit}
        self._save_wait_lists(occupied_keys)
        if planner.released_limits:
            self._transaction.wakeups.request_recheck(planner.released_limits)
            self._is_incomplete = True
        if planner.oversized_jobs:
            self._move_oversized_jobs()
        if planner.refused_jobs:
            self._fail_refused_jobs()

    def _save_wait_lists(self, occupied_keys: set[WaitListKey]) -> None:
        """Delete the wait lists known to be empty, and store the others with their `recheck_at`."""
        now, retained, empty_keys = self._tx.now, [], []
        for key, wait_list in self._wait_lists.items():
            # A sibling exists for as long as the list that has the partitions.
            owner = self._wait_lists[key.list_siblings()[0]] if key.members else wait_list
            may_have_unloaded = owner.has_more if owner.loaded else bool(owner.base_times)
            if owner.key not in occupied_keys and not may_have_unloaded:
                empty_keys.append(key)
                continue
            retained.append(wait_list)
            if owner is not wait_list:
                if owner.loaded:
                    wait_list.recheck_at = None
            elif key.limit and wait_list.loaded and not wait_list.closed:
                # Its limit has capacity left, so no release would trigger the next recheck.
                wait_list.recheck_at = now
                self._is_incomplete |= wait_list.stalled and self.planner.workers.has_capacity()
            elif wait_list.recheck_at is not None and wait_list.recheck_at > now:
                self._transaction.wakeups.schedule_wakeup(wait_list.recheck_at)
        self._repository.save_changes(retained, empty_keys)

    def _move_oversized_jobs(self) -> None:
        """Give jobs that cost more than a cap their own partitions, so that later jobs can run."""
        keys = [(candidate.id, head.id) for candidate, head in self.planner.oversized_jobs]
        partitions.dequeue_jobs(self._tx, keys)
        jobs = self._transaction.jobs.load_unfinished(job_id for _, job_id in keys)
        for job in jobs:
            job.spec = job.spec.replace_partition(oversized_cost=to_json(job.spec.cost))
        self._transaction.jobs.requeue(jobs)
        self._is_incomplete = True

    def _fail_refused_jobs(self) -> None:
        """Fail, unstarted, the jobs that a spent quota cannot pay for."""
        failures, refused, jobs = {}, self.planner.refused_jobs, self._transaction.jobs
        for _, head, block in refused:
            assert isinstance(block.cap, QuotaCap)
            error = block.cap.build_error(
                block.limit.key, block.limit, block.required, self._tx.now
            )
            failures[head.id] = Failure.from_exception(error)
        partitions.dequeue_jobs(
            self._tx, [(candidate.id, head.id) for candidate, head, _ in refused]
        )
        jobs.apply_transitions(
            [
                JobTransition(job, State.FAILED, failure=failures[job.id])
                for job in jobs.load_unfinished(failures)
            ]
        )
        self._is_incomplete = True
