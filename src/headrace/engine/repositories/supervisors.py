"""The registry of supervisors: their leases and their claims."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, Final

import msgspec
from msgspec import Struct, field

from headrace.database.transaction import Transaction
from headrace.domain.records import Partition
from headrace.engine.cache.base import TableCache
from headrace.engine.cache.transaction import CachingTransaction, create_state_version, get_cache
from headrace.engine.repositories.global_state import (
    SELECT_STATE,
    UPDATE_STATE,
    GlobalState,
    decode_global_state,
)
from headrace.engine.repositories.manifests import (
    DELETE_OTHER_MANIFESTS,
    load_manifest,
    store_manifest,
)
from headrace.policy.admission.routing import CodeRouter
from headrace.policy.limits.claims import Claim, ClaimTotals
from headrace.policy.limits.manifest import AppManifest
from headrace.policy.limits.permits import PermitAccount, PermitTotals, sum_accounts
from headrace.serialization.rows import to_json

# ORDER BY forces an index scan, which skips the table's many dead rows. A cycle needs only its own
# supervisor's claims, so the others' are loaded on demand.
SELECT_SUPERVISORS: Final = """
SELECT s.id, s.serial, s.manifest_digest, s.metadata, s.usage, l.expires_at,
       CASE WHEN s.id = :id OR :id = '' THEN s.claims END,
       CASE WHEN s.id = :id OR :id = '' THEN s.permits END
FROM headrace_supervisors s CROSS JOIN headrace_leases l WHERE l.id = s.id ORDER BY s.id
"""
SELECT_HOLDERS: Final = """
SELECT s.id, s.claims, s.permits FROM bulk(:r, id text) CROSS JOIN headrace_supervisors s
WHERE s.id = r.id
"""
UPDATE_SUPERVISOR: Final = """
UPDATE headrace_supervisors
SET serial = :serial, metadata = :metadata, usage = :usage, claims = :claims, permits = :permits
WHERE id = :id
"""

_decode_totals: Final = msgspec.json.Decoder(ClaimTotals).decode
_decode_accounts: Final = msgspec.json.Decoder(dict[int, PermitAccount]).decode


class SupervisorMetadata(Struct, omit_defaults=True):
    """What a supervisor publishes about itself. Stored as JSON."""

    host: str
    pid: int
    draining: bool = False
    # Why it has no capacity, by `Partition.placement_key`.
    refusal_reasons: dict[str, str] = field(default_factory=dict, name="refused")
    # The placement keys that get a slot once its running jobs have ended.
    awaiting_capacity: list[str] = field(default_factory=list, name="next_up")
    details: dict[str, Any] = {}  # For `headrace status`.
    in_process: bool = False  # Whether its jobs run in its own process, and so can crash it.
    # By the id of a job that is blocked in `result()`: some of the ids that it waits for.
    awaited_ids: dict[int, list[int]] = {}
    # By `Headroom.scope`: the bytes that its jobs have reserved there and not yet allocated.
    reserved_bytes: dict[str, int] = {}


class SupervisorCache(TableCache):
    """The rows of `SELECT_SUPERVISORS`, and the global state. Writes are not buffered."""

    tables = frozenset({"headrace_supervisors", "headrace_leases", "headrace_state"})

    def clear(self) -> None:
        super().clear()
        self.rows: dict[str, tuple[Any, ...]] = {}
        self.state_json = ""  # Empty unless `rows` is loaded.
        self.has_current_leases = False  # They are renewed without the admission lock.

    def prefetch_rows(self, supervisor_id: str) -> None:
        if self.state_json or self.receivers:
            return
        fetch_rows = self.direct.submit_query(SELECT_SUPERVISORS, id=supervisor_id)
        fetch_state = self.direct.submit_query(SELECT_STATE)

        def receive_rows() -> None:
            self.rows = {row[0]: row for row in fetch_rows()}
            self.state_json, self.has_current_leases = fetch_state()[0][0], True

        self.receivers.append(receive_rows)

    def load_rows(self, supervisor_id: str) -> None:
        if self.tx.database.uses_leases and not self.has_current_leases:
            expiry_times = [row[5] for row in self.rows.values()]
            if expiry_times and min(expiry_times) < self.tx.now:
                self.clear()
        self.prefetch_rows(supervisor_id)
        self.receive_rows()

    def end_transaction(self) -> None:
        self.has_current_leases = False


class SupervisorRecord:
    """One supervisor's row. Its JSON columns are decoded on first use."""

    def __init__(self, tx: Transaction, row: tuple[Any, ...]) -> None:
        self._tx = tx
        self.id: str = row[0]
        self.serial: int = row[1]
        self.manifest_digest: str = row[2]
        self._metadata_json: str = row[3]
        self._usage_json: str = row[4]
        self.expires_at: float = row[5]
        self._claims_json: str | None = row[6]
        self._permits_json: str | None = row[7]

    @cached_property
    def metadata(self) -> SupervisorMetadata:
        return msgspec.json.decode(self._metadata_json, type=SupervisorMetadata)

    @cached_property
    def usage(self) -> ClaimTotals:
        return _decode_totals(self._usage_json)

    @cached_property
    def claims(self) -> list[Claim]:
        load_holders(self._tx, [self])
        return msgspec.json.decode(self._claims_json or "", type=list[Claim])

    @cached_property
    def permit_accounts(self) -> dict[int, PermitAccount]:
        """By job id. After changing one, call `update_permit_totals`."""
        if not self.has_permits:
            return {}
        load_holders(self._tx, [self])
        return _decode_accounts(self._permits_json or "")

    @cached_property
    def has_permits(self) -> bool:
        # The test of the text avoids decoding the usage of every supervisor in every cycle.
        return not self._usage_json.endswith("null]")

    def update_permit_totals(self) -> None:
        self.usage.permits = sum_accounts(self.permit_accounts.values())
        self.has_permits = bool(self.permit_accounts)

    @property
    def blocked_permit_keys(self) -> list[str]:
        return self.usage.permits.blocked_keys if self.has_permits and self.usage.permits else []

    @cached_property
    def manifest(self) -> AppManifest:
        return load_manifest(self._tx, self.manifest_digest)

    @cached_property
    def is_dead(self) -> bool:
        """Whether its jobs have certainly stopped, so that it may be reaped."""
        return self._tx.database.is_supervisor_dead(self.id, self.expires_at < self._tx.now)

    @property
    def is_draining(self) -> bool:
        # The substring test avoids decoding the metadata of every supervisor in every cycle.
        return '"draining":true' in self._metadata_json and self.metadata.draining

    def get_reserved_bytes(self, scope: str) -> int:
        # The substring test avoids decoding the metadata of every other host in every cycle.
        return self.metadata.reserved_bytes.get(scope, 0) if scope in self._metadata_json else 0

    def add_claims(self, claims: list[Claim]) -> None:
        self.claims += claims
        self.usage.add_claims(claims)

    def replace_claims(self, claims: list[Claim]) -> None:
        permits = self.usage.permits if self.has_permits else None
        self.claims, self.usage = claims, ClaimTotals(permits=permits)
        self.usage.add_claims(claims)

    def can_run(self, queue: str, runnable_key: str) -> bool:
        return self.manifest.can_run(queue, runnable_key) and not self.metadata.draining

    def save_changes(self, serial: int) -> None:
        """Store the claims, permits, metadata and `serial`. If idle, it writes nothing."""
        metadata, claims = to_json(self.metadata), to_json(self.claims)
        permits = to_json(self.permit_accounts)
        stored = (self._metadata_json, self._claims_json, self._permits_json, self.serial)
        if (metadata, claims, permits, serial) != stored:
            cache, usage = get_cache(self._tx, SupervisorCache), to_json(self.usage)
            cache.direct.execute(
                UPDATE_SUPERVISOR,
                id=self.id,
                serial=serial,
                metadata=metadata,
                usage=usage,
                claims=claims,
                permits=permits,
            )
            identity = (self.id, serial, self.manifest_digest)
            cache.rows[self.id] = (*identity, metadata, usage, self.expires_at, claims, permits)


def load_holders(tx: Transaction, supervisors: Iterable[SupervisorRecord]) -> None:
    """Load, in one query, the claims and permits that any of `supervisors` lacks."""
    if unloaded := {s.id: s for s in supervisors if s._claims_json is None}:
        cache = get_cache(tx, SupervisorCache)
        for id, claims, permits in tx.fetch_rows(SELECT_HOLDERS, r=[(id,) for id in unloaded]):
            unloaded[id]._claims_json, unloaded[id]._permits_json = claims, permits
            if row := cache.rows.get(id):
                cache.rows[id] = (*row[:6], claims, permits)


class SupervisorRegistry:
    """The supervisors and the global state, as one transaction sees them.

    Outside a cycle, the constructor submits its queries, and the first use waits for their rows.
    """

    def __init__(self, tx: Transaction, supervisor_id: str = "") -> None:
        self.tx, self._supervisor_id = tx, supervisor_id
        self._cache = get_cache(tx, SupervisorCache)
        if not supervisor_id:
            self.prefetch_rows()

    def prefetch_rows(self) -> None:
        self._cache.prefetch_rows(self._supervisor_id)

    @cached_property
    def records(self) -> dict[str, SupervisorRecord]:
        """Every unreaped supervisor, by id. A lost one's claims still count against limits."""
        self._cache.load_rows(self._supervisor_id)
        return {id: SupervisorRecord(self.tx, row) for id, row in self._cache.rows.items()}

    @property
    def live(self) -> list[SupervisorRecord]:
        return [supervisor for supervisor in self.records.values() if not supervisor.is_dead]

    @cached_property
    def _state_json(self) -> str:
        self._cache.load_rows(self._supervisor_id)
        return self._cache.state_json

    @cached_property
    def global_state(self) -> GlobalState:
        return decode_global_state(self._state_json)

    def list_permit_totals(self) -> list[PermitTotals]:
        return [s.usage.permits for s in self.records.values() if s.has_permits and s.usage.permits]

    def count_peers(self, supervisor: SupervisorRecord) -> int:
        """Count `supervisor`, and the others with its manifest that still claim jobs."""
        digest = supervisor.manifest_digest
        return sum(
            other is supervisor or (other.manifest_digest == digest and not other.is_draining)
            for other in self.records.values()
        )

    def list_digests(self) -> list[str]:
        return sorted({supervisor.manifest_digest for supervisor in self.records.values()})

    def get_manifests(self, local_manifest: AppManifest | None = None) -> list[AppManifest]:
        """Return the supervisors' manifests, else `local_manifest`, else the last registered."""
        digests = self.list_digests()
        if not digests and local_manifest:
            return [local_manifest]
        return [
            load_manifest(self.tx, digest)
            for digest in digests or self.global_state.manifest_digests
        ]

    @property
    def keep_finished(self) -> float:
        """The longest retention, in seconds, of any app, whether or not it is running."""
        retentions = [manifest.keep_finished for manifest in self.get_manifests()]
        return max([*retentions, *self.global_state.app_retentions.values()])

    def get_retention(self, partition: Partition) -> float:
        """Return for how many seconds the app that owns `partition` keeps a finished job."""
        if (retention := self.global_state.app_retentions.get(partition.code.app)) is not None:
            return retention
        retentions = [
            manifest.keep_finished
            for manifest in self.get_manifests()
            if partition.runnable_key in manifest.runnable_keys
        ]
        return max(retentions) if retentions else self.keep_finished

    def build_router(self) -> CodeRouter:
        manifests, accepting = {}, {}  # By digest, since most supervisors share one.
        for supervisor in self.records.values():
            if supervisor.manifest_digest in accepting:
                continue
            if supervisor.id == self._supervisor_id or not supervisor.is_dead:
                manifests[supervisor.manifest_digest] = supervisor.manifest
                if not supervisor.metadata.draining:
                    accepting[supervisor.manifest_digest] = supervisor.manifest
        app_names = self.global_state.app_retentions
        return CodeRouter([*manifests.values()], [*accepting.values()], app_names, self.tx.now)

    def get_running_jobs(
        self, include_successors: bool = True
    ) -> dict[int, tuple[SupervisorRecord, Claim]]:
        """Return the supervisor and the claim of every running job, by job id.

        A successor may start at any moment, so only a report for users should leave those out.
        """
        return {
            job_id: (supervisor, claim)
            for supervisor in self.records.values()
            for claim in supervisor.claims
            if include_successors or not claim.is_successor
            for job_id in claim.ids
        }

    def list_serving(self, partition: Partition) -> list[SupervisorRecord]:
        """Return the live supervisors that run `partition`, draining ones included."""
        router = self.build_router()
        return [
            supervisor
            for supervisor in self.live
            if supervisor.manifest.can_run(partition.queue, partition.runnable_key)
            and router.is_owner(supervisor.manifest, partition.code)
        ]

    def save_global_state(self, tx: CachingTransaction) -> None:
        """Store the global state and a new state version, if anything changed. Call it last."""
        is_changed = (body := to_json(self.global_state)) != self._state_json
        if (version := tx.finish_writes(is_changed)) is not None:
            tx.direct.execute(UPDATE_STATE, version=version, body=body if is_changed else None)
            if self._cache.state_json:
                self._cache.state_json = body

    def remove_supervisor(self, supervisor: SupervisorRecord, if_expired: bool = False) -> bool:
        """Delete `supervisor` and its lease, and return whether they were deleted.

        With `if_expired`, a lease renewal that commits first prevents the deletion.
        """
        if not self.tx.fetch_rows(
            "DELETE FROM headrace_leases WHERE id = :id AND expires_at < :before RETURNING id",
            id=supervisor.id,
            before=self.tx.now if if_expired else 1e18,
        ):
            return False
        self.tx.execute("DELETE FROM headrace_supervisors WHERE id = :id", id=supervisor.id)
        del self.records[supervisor.id]
        self.tx.database.remove_supervisor_files(supervisor.id)
        return True

    def delete_unused_manifests(self) -> None:
        self.tx.execute(
            DELETE_OTHER_MANIFESTS, r=[(digest,) for digest in self.global_state.manifest_digests]
        )


def register_supervisor(
    tx: Transaction,
    supervisor_id: str,
    manifest: AppManifest,
    metadata: SupervisorMetadata,
    lease_seconds: float,
) -> None:
    """Register a supervisor, idempotently. `tx` must hold the admission lock."""
    digest = store_manifest(tx, manifest)
    tx.execute(
        "INSERT INTO headrace_leases VALUES (:id, :until)"
        " ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at",
        id=supervisor_id,
        until=tx.now + lease_seconds,
    )
    tx.execute(
        "INSERT INTO headrace_supervisors VALUES (:id, 0, :digest, :metadata, :usage, '[]', '{}')"
        " ON CONFLICT DO NOTHING",
        id=supervisor_id,
        digest=digest,
        metadata=to_json(metadata),
        usage=to_json(ClaimTotals()),
    )
    tx.execute(UPDATE_STATE, version=create_state_version(), body=None)


def renew_lease(tx: Transaction, supervisor_id: str, lease_seconds: float) -> bool:
    """Extend a lease without the admission lock. Return false if its supervisor was reaped."""
    sql = "UPDATE headrace_leases SET expires_at = :until WHERE id = :id RETURNING id"
    return bool(tx.fetch_rows(sql, id=supervisor_id, until=tx.now + lease_seconds))
