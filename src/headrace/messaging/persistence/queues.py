"""`QueueRepository`: the queue records that a transaction has loaded, and its range changes."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Final, Self

import msgspec
from msgspec import Struct, field

from headrace.database.transaction import Rows
from headrace.domain.errors import NotFound
from headrace.domain.limit_key import LimitKey, make_queue_key, select_names
from headrace.domain.records import UNITS, JobSpec, Partition
from headrace.domain.validation import format_value, suggest_name
from headrace.engine.repositories.limits import LimitRepository
from headrace.messaging.persistence import ranges
from headrace.messaging.persistence.ranges import Position
from headrace.messaging.persistence.send import SELECT_QUEUES
from headrace.messaging.policy.batching import MessageRange, Stage
from headrace.messaging.policy.delivery import (
    DeliverySettings,
    get_declared_queues,
    merge_declarations,
)
from headrace.messaging.policy.retention import FlowMeter
from headrace.policy.autoscale import Autoscaler
from headrace.policy.limits.caps import AUTO, MAX_CONCURRENCY
from headrace.policy.limits.manifest import AppManifest
from headrace.serialization.rows import decode_spec, to_json

DEFAULT_PULL_BATCH_SIZE: Final = 5

SELECT_ALL_QUEUES: Final = "SELECT name, body FROM headrace_queues"
UPSERT_QUEUES: Final = """
INSERT INTO headrace_queues SELECT * FROM bulk(:r, name text, needs_maintenance int, body text)
WHERE true
ON CONFLICT (name) DO UPDATE
SET needs_maintenance = excluded.needs_maintenance, body = excluded.body
"""
# Returns the columns of `DRAIN_SEND_LOG`. The position is a lower bound, not exact. `id > 0` forces
# an index scan, because a table that a burst has bloated keeps its size when it is empty.
SUM_SEND_LOG: Final = """
SELECT queue, min(due), min(id), sum(messages), sum(size) FROM headrace_send_log
WHERE id > 0 GROUP BY queue
"""


class Registration(Struct):
    """A consumer that was created over HTTP."""

    type: str
    script_name: str | None
    created_at: float


class LimitedLease(Struct, array_like=True):
    """A pulled batch that counts as one invocation in `max_concurrency` and in `limit_keys`."""

    limit_keys: list[LimitKey]
    expires_at: float
    message_count: int = 0  # Those that are still leased.


class QueueRecord(Struct, omit_defaults=True):
    """A queue's stored state. Only the holder of the admission lock changes it."""

    counts: list[int] = field(default_factory=lambda: [0] * len(Stage))
    backlog_bytes: int = field(default=0, name="size")
    # Messages with a reduced `max_batch_size`.
    capped_count: int = field(default=0, name="capped")
    # Lower bounds for index scans, which would otherwise start at the dead rows of past messages.
    min_positions: dict[Stage, Position] = field(default_factory=dict, name="floors")
    min_enqueued_at: int = field(default=0, name="age_floor")  # Microseconds.
    sent: int = 0
    acked: int = 0
    expired: int = 0
    errors: int = 0
    last_error: str | None = None
    flow: FlowMeter = field(default_factory=FlowMeter)
    autoscaler: Autoscaler = field(default_factory=Autoscaler, name="scale")
    # The ids of jobs that wait for admission. They get their messages when they are claimed.
    pending_invocations: dict[Stage, list[int]] = field(default_factory=dict, name="tickets")
    spec: str = ""  # The job spec of `pending_invocations`, as JSON.
    # The concurrency at each running invocation's start, by job id.
    running: dict[int, int] = {}
    # The last declared value, which expiry still needs while the consumer is not running.
    dead_letter_queue: str | None = None
    overrides: dict[str, Any] = {}
    sources: dict[str, str] = {}  # The deploy file that set each override, if one did.
    registration: Registration | None = None
    created: bool = False  # Whether it was created over HTTP, or as a dead-letter queue.
    created_at: float = 0.0
    modified_at: float = 0.0
    # (started_at, completed)
    last_purge: tuple[float, bool] = field(default=(0.0, False), name="purge")
    sampled: tuple[int, int, int] = (0, 0, 0)  # The last sample's time and backlog, and `errors`.
    peak_concurrency: int = field(default=0, name="peak")  # Since the last sample.
    dead_letter_counts: dict[str, int] = {}  # Its messages by `source_queue`.
    deployed: bool = False  # Whether a deploy file names it.
    limited_leases: dict[int, LimitedLease] = {}  # By holder id.

    @property
    def backlog(self) -> int:
        return sum(self.counts[: Stage.FAILED])

    @property
    def is_used(self) -> bool:
        return self.created or self.sent > 0

    @property
    def exists(self) -> bool:
        return self.is_used or bool(self.overrides)

    @property
    def needs_maintenance(self) -> bool:
        """Whether it has a backlog, or activity that its last sample does not show."""
        _, sampled_backlog, sampled_errors = self.sampled
        is_active = bool(self.backlog or self.peak_concurrency)
        return is_active or bool(sampled_backlog) or self.errors != sampled_errors

    @property
    def pull_batch_size(self) -> int:
        size: int = self.overrides.get("max_batch_size", DEFAULT_PULL_BATCH_SIZE)
        return size

    def count_leases(self, now: float) -> int:
        """Return how many pulled batches count in `max_concurrency`."""
        return sum(lease.expires_at > now for lease in self.limited_leases.values())

    def lower_min_position(self, stage: Stage, position: Position) -> None:
        self.min_positions[stage] = min(self.min_positions.get(stage, position), position)


_decode_record: Final = msgspec.json.Decoder(QueueRecord).decode
_EMPTY_RECORD_JSON: Final = to_json(QueueRecord())


class QueueRepository:
    """A unit of work: it caches records and buffers range changes until `save_changes`."""

    def __init__(self, limits: LimitRepository, local_manifest: AppManifest | None = None) -> None:
        self.limits, self.tx, self.local_manifest = limits, limits.supervisors.tx, local_manifest
        self.records: dict[str, QueueRecord] = {}
        self._stored: dict[str, str] = {}
        self._changes: dict[int, tuple[str, MessageRange] | None] = {}

    @classmethod
    def open_read_only(cls, limits: LimitRepository, *names: str) -> Self:
        """Return a repository for reading only, whose counts include the undrained send log.

        The queues in `names` are loaded in the same round trip.
        """
        queues = cls(limits, limits.local_manifest)
        send_log_rows = queues.tx.submit_query(SUM_SEND_LOG)
        queues.load_records(names)
        queues.apply_send_log(send_log_rows())
        return queues

    def __getitem__(self, name: str) -> QueueRecord:
        """Return the queue's mutable record. `save_changes` writes it if it has changed."""
        self.load_records([name])
        return self.records[name]

    def load_records(self, names: Iterable[str]) -> None:
        if missing := [name for name in names if name not in self.records]:
            rows = self.tx.fetch_rows(SELECT_QUEUES, r=[(name,) for name in missing])
            self.cache_records(rows, missing)

    def load_all_records(self) -> None:
        self.cache_records(self.tx.fetch_rows(SELECT_ALL_QUEUES))

    def cache_records(self, rows: Rows, requested: Iterable[str] = ()) -> None:
        """Cache (name, body) `rows`, and an empty record for each of `requested` that has none."""
        for name, body in [*rows, *[(name, _EMPTY_RECORD_JSON) for name in requested]]:
            if name not in self.records:
                record = self.records[name] = _decode_record(body)
                self._stored[name] = body
                record.autoscaler.decay_ceiling(self.tx.now, len(record.running))

    def apply_send_log(self, send_log_rows: Rows) -> None:
        """Add send log rows to their queues' counts."""
        totals: dict[str, tuple[Position, int, int]] = {}
        for name, due, first_id, count, size in send_log_rows:
            position, total_count, total_size = totals.get(name, ((due, first_id), 0, 0))
            totals[name] = (min(position, (due, first_id)), total_count + count, total_size + size)
        self.load_records(totals)
        for name, (position, count, size) in totals.items():
            record = self.records[name]
            record.counts[Stage.WAITING] += count
            record.backlog_bytes += size
            record.sent += count
            record.lower_min_position(Stage.WAITING, position)
            record.min_enqueued_at = min(record.min_enqueued_at, position[0])
            record.flow.record_messages(self.tx.now, entered=count)

    @cached_property
    def manifests(self) -> list[AppManifest]:
        """The local app manifest, followed by those of the supervisors."""
        local = self.local_manifest
        return [*([local] if local else []), *self.limits.supervisors.get_manifests(local)]

    def list_names(self, include_unused: bool = True) -> list[str]:
        """Return the queues that have messages, settings or a consumer, sorted.

        `include_unused` adds the other declared or deployed queues, except "default".
        """
        self.load_all_records()
        names = {
            name
            for name, record in self.records.items()
            if record.exists or (include_unused and record.deployed)
        }
        for manifest in self.manifests:
            names.update(get_declared_queues(manifest))
            if include_unused:
                names.update(set(select_names(manifest.limits, "queue")) - {"default"})
        return sorted(names)

    def is_declared(self, name: str) -> bool:
        return any(make_queue_key(name) in manifest.limits for manifest in self.manifests)

    def is_known(self, name: str) -> bool:
        return self[name].exists or self[name].deployed or self.is_declared(name)

    def require_queue(self, name: str) -> None:
        if not self.is_known(name):
            raise NotFound(
                f"There is no queue {format_value(name)}.{suggest_name(name, self.list_names())}"
            )

    def is_paused(self, name: str) -> bool:
        return self.limits.get_record(make_queue_key(name)).paused

    def get_declared_settings(self, name: str) -> dict[str, Any]:
        key = make_queue_key(name)
        declared = merge_declarations(
            [
                get_declared_queues(manifest).get(name, {})
                for manifest in self.manifests
                if key in manifest.limits
            ]
        )
        if "spec" not in declared:
            declared["dead_letter_queue"] = self[name].dead_letter_queue
        return declared

    def get_consumer_spec(self, name: str) -> JobSpec | None:
        """Return the job spec of the queue's consumer, if any app manifest declares one."""
        spec_json = self.get_declared_settings(name).get("spec")
        return decode_spec(spec_json) if spec_json else None

    def get_pull_spec(self, name: str) -> JobSpec:
        """Return the spec whose limits and cost apply to a pull: the consumer's, if any."""
        return self.get_consumer_spec(name) or JobSpec(
            Partition("", name, kind="batch"), {UNITS: 1}
        )

    def resolve_settings(self, name: str) -> DeliverySettings:
        """Return the queue's effective settings."""
        overrides = dict(self[name].overrides)
        caps = self.limits.get_record(make_queue_key(name)).overrides.get(MAX_CONCURRENCY)
        if isinstance(caps, tuple):
            overrides[MAX_CONCURRENCY] = caps[0].amount if caps else AUTO
        return DeliverySettings.from_settings(self.get_declared_settings(name), overrides)

    def get_dead_letter_queue(self, name: str) -> str | None:
        override: str | None = self[name].overrides.get("dead_letter_queue")
        return override or self.get_declared_dead_letter_queue(name)

    def get_declared_dead_letter_queue(self, name: str) -> str | None:
        return self.get_declared_settings(name).get("dead_letter_queue")

    def scan_ranges(self, name: str, stage: Stage, page_size: int) -> Iterator[MessageRange]:
        """Yield the ranges in `stage` by `due_at`. Do not change any while iterating."""
        record = self[name]
        if record.counts[stage] <= 0:
            return
        self.flush_ranges()
        start = record.min_positions.get(stage, (0, 0))
        message_ranges = ranges.scan_ranges(self.tx, name, stage, start, page_size)
        if (head := next(message_ranges, None)) is not None:
            record.min_positions[stage] = ranges.get_position(head)
            yield head
            yield from message_ranges

    def find_oldest_range(self, name: str) -> MessageRange | None:
        """Return the range in the backlog that has waited longest."""
        return self.advance_min_enqueued_at(name) if self[name].backlog > 0 else None

    def advance_min_enqueued_at(self, name: str) -> MessageRange | None:
        """Advance `min_enqueued_at` to the oldest range in the backlog, and return that range."""
        record, now = self[name], self.tx.now
        self.flush_ranges()
        oldest = ranges.load_oldest(self.tx, name, record.min_enqueued_at, now, Stage.LEASED, 1)
        record.min_enqueued_at = ranges.to_microseconds(oldest[0].enqueued_at if oldest else now)
        return oldest[0] if oldest else None

    def remove_range(self, name: str, message_range: MessageRange) -> None:
        """Remove a range exactly as it was read. Messages that are not put back are deleted."""
        self._update_counts(name, message_range, -1)
        self._changes[message_range.first_id] = None

    def put_range(self, name: str, message_range: MessageRange) -> None:
        self._update_counts(name, message_range, 1)
        record = self.records[name]
        record.lower_min_position(message_range.stage, ranges.get_position(message_range))
        if message_range.stage is not Stage.FAILED:
            enqueued_at = ranges.to_microseconds(message_range.enqueued_at)
            record.min_enqueued_at = min(record.min_enqueued_at, enqueued_at)
        self._changes[message_range.first_id] = (name, message_range)

    def _update_counts(self, name: str, message_range: MessageRange, sign: int) -> None:
        record = self.records.get(name) or self[name]
        record.counts[message_range.stage] += sign * len(message_range)
        if lease := record.limited_leases.get(message_range.holder_id or 0):
            lease.message_count += sign * len(message_range)
        if source := message_range.source_queue:
            count = record.dead_letter_counts.pop(source, 0) + sign * len(message_range)
            if count:
                record.dead_letter_counts[source] = count
        if message_range.stage is not Stage.FAILED:
            record.backlog_bytes += sign * sum(message_range.sizes)
            record.capped_count += sign * len(message_range) * bool(message_range.max_batch_size)

    def flush_ranges(self) -> None:
        changes, self._changes = self._changes, {}
        ranges.write_ranges(self.tx, filter(None, changes.values()))
        deleted_ids = [first_id for first_id, change in changes.items() if change is None]
        ranges.delete_ranges(self.tx, deleted_ids)

    def save_changes(self) -> None:
        """Write the buffered ranges and the changed records."""
        self.flush_ranges()
        rows = []
        for name, record in self.records.items():
            if (body := to_json(record)) != self._stored[name]:
                if not record.created_at:
                    record.created_at = record.modified_at = self.tx.now
                    body = to_json(record)
                rows.append((name, int(record.needs_maintenance), body))
                self._stored[name] = body
        if rows:
            self.tx.execute(UPSERT_QUEUES, r=rows)

    def delete_record(self, name: str) -> None:
        self.tx.execute("DELETE FROM headrace_queues WHERE name = :name", name=name)
        self.tx.execute("DELETE FROM headrace_queue_samples WHERE queue = :name", name=name)
        self.records.pop(name, None)
