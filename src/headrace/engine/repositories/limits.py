"""The stored state of limits: overrides, pauses, throttles, rate windows and reservations."""

from collections.abc import Iterable
from functools import cached_property
from typing import Final

import msgspec

from headrace.database.transaction import Transaction
from headrace.domain.limit_key import LimitKey
from headrace.domain.records import JOBS, Meters, Partition, add_meters
from headrace.engine.cache.row_cache import RowCache
from headrace.engine.cache.transaction import get_cache
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.policy.limits.holds import add_holds
from headrace.policy.limits.manifest import AppManifest
from headrace.policy.limits.rules import LimitRules
from headrace.policy.limits.state import HeldCapacity, Limit, LimitRecord
from headrace.policy.limits.usage import Borrower
from headrace.serialization.rows import to_json

SCAN_BATCH_SIZE: Final = 500

SELECT_LIMITS: Final = """
SELECT l.name, l.configured, l.body
FROM bulk(:r, name text) CROSS JOIN headrace_limits l WHERE l.name = r.name
"""
SELECT_FIRST_LIMITS: Final = """
SELECT name, configured, body FROM headrace_limits ORDER BY name LIMIT :count
"""
SCAN_LIMITS: Final = f"""
SELECT name, body FROM headrace_limits WHERE name > :after ORDER BY name LIMIT {SCAN_BATCH_SIZE}
"""
# replace() tests for a substring in a way that both databases support.
SELECT_LIMITS_BY_SOURCE: Final = """
SELECT name, body FROM headrace_limits
WHERE configured IS NOT NULL AND replace(body, :source, '') <> body
"""
UPSERT_LIMITS: Final = """
INSERT INTO headrace_limits (name, configured, body)
SELECT name, configured, body FROM bulk(:r, name text, configured int, body text) WHERE true
ON CONFLICT (name) DO UPDATE SET configured = excluded.configured, body = excluded.body
"""
DELETE_LIMITS: Final = """
DELETE FROM headrace_limits WHERE name IN (SELECT name FROM bulk(:r, name text))
"""
EMPTY_RECORD: Final = "{}"  # Such a record has no row.

decode_record: Final = msgspec.json.Decoder(LimitRecord).decode


class LimitCache(RowCache):
    tables = frozenset({"headrace_limits"})
    select_sql, select_first_sql = SELECT_LIMITS, SELECT_FIRST_LIMITS
    write_sql, delete_sql = UPSERT_LIMITS, DELETE_LIMITS
    _rules: LimitRules | None = None

    def get_rules(self, manifests: list[AppManifest]) -> LimitRules:
        """Return new rules, which reuse the declarations that earlier ones have resolved."""
        if self._rules is None or self._rules.manifests != manifests:
            self._rules = LimitRules(manifests)
        return self._rules.copy()


class LimitRepository:
    """An identity map of the limits that one transaction has read, by limit key.

    `local_manifest` supplies the declarations when no supervisor is registered.
    """

    def __init__(
        self, supervisors: SupervisorRegistry, local_manifest: AppManifest | None = None
    ) -> None:
        self.supervisors = supervisors
        self.records: dict[str, LimitRecord] = {}
        self.local_manifest = local_manifest
        self._cache = get_cache(supervisors.tx, LimitCache)
        self._stored_json: dict[str, str] = {}
        self._limits: dict[str, Limit] = {}

    @cached_property
    def rules(self) -> LimitRules:
        return self._cache.get_rules(self.supervisors.get_manifests(self.local_manifest))

    def load_records(self, keys: Iterable[str]) -> None:
        """Prefetch the records of `keys`, and of every declared pattern, in one query."""
        if missing := {*keys, *self.rules.patterns} - self.records.keys():
            bodies = {key: body for key, _, body in self._cache.load_rows(missing)}
            self._stored_json |= bodies
            for key in missing:
                self.records[key] = decode_record(bodies[key]) if key in bodies else LimitRecord()

    def get_record(self, key: str) -> LimitRecord:
        """Return the record of `key`. The caller may change it, and `save_changes` stores it."""
        if key not in self.records:
            self.load_records([key])
        return self.records[key]

    def __getitem__(self, key: str) -> Limit:
        """Return the limit of `key`, with its usage summed from all claims and leases."""
        if (limit := self._limits.get(key)) is None:
            running: Meters = {}
            for lease in self.get_record(key).leases.values():
                if lease.expires_at > self.supervisors.tx.now:
                    add_meters(running, lease.cost | {JOBS: 1})
            pending: Meters = {}
            excess: Meters = {}
            for supervisor in self.supervisors.records.values():
                if usage := supervisor.usage.running.get(key):
                    add_meters(running, usage)
                    add_meters(pending, supervisor.usage.pending.get(key, {}))
                    add_meters(excess, supervisor.usage.excess.get(key, {}))
            limit = self._limits[key] = self.rules.build_limit(
                LimitKey(key), self.records, running, pending
            )
            limit.excess = excess
            for totals in self.supervisors.list_permit_totals():
                if permit_usage := totals.usage.get(key):
                    limit.add_permit_usage(permit_usage)
            if limit.record.holds:
                add_holds(limit, self._list_borrowers(key))
        return limit

    def _list_borrowers(self, key: str) -> list[Borrower]:
        tables = [supervisor.usage.borrowers for supervisor in self.supervisors.records.values()]
        tables += [totals.borrowers for totals in self.supervisors.list_permit_totals()]
        return [borrower for table in tables for borrower in table.get(key, ())]

    def set_hold(self, key: str, hold_id: int, held: HeldCapacity | None) -> None:
        """Add a hold to the limit `key`, or with `None` remove it. Never call it during a plan."""
        holds = self.get_record(key).holds
        if held:
            holds[hold_id] = held
        else:
            del holds[hold_id]
        self._limits.pop(key, None)

    def get_partition_limits(self, partition: Partition) -> list[Limit]:
        """Return the limits of `partition`, in the global order in which capacity is reserved."""
        limits = [self[key] for key in partition.limit_keys]
        if len(limits) > 1:
            limits.sort(key=Limit.get_sort_key)
        return limits

    def save_changes(self) -> None:
        for key, record in self.records.items():
            if (body := to_json(record)) != self._stored_json.get(key, EMPTY_RECORD):
                if body == EMPTY_RECORD:
                    self._cache.delete_row(key)
                else:
                    self._cache.put_row((key, 1 if record.is_configured else None, body))


def scan_records(tx: Transaction, after_key: str) -> list[tuple[str, LimitRecord]]:
    """Return the next records in key order. Changes to them are not stored."""
    rows = tx.fetch_rows(SCAN_LIMITS, after=after_key)
    return [(key, decode_record(body)) for key, body in rows]


def list_records_by_source(tx: Transaction, source: str) -> list[tuple[str, LimitRecord]]:
    """Return the records in which the deploy file `source` may have set an override."""
    rows = tx.fetch_rows(SELECT_LIMITS_BY_SOURCE, source=to_json(source))
    return [(key, decode_record(body)) for key, body in rows]
