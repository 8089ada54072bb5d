"""The statements on wait lists."""

from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from typing import Final

import msgspec

from headrace.database.transaction import Rows, Transaction
from headrace.engine.cache.row_cache import RowCache
from headrace.engine.cache.transaction import get_cache
from headrace.policy.admission.wait_lists import Tenant, WaitList, WaitListKey
from headrace.serialization.rows import to_json

MAX_DUE_WAIT_LISTS: Final = 500  # Loaded in one cycle.

_COLUMNS: Final = (
    "l.list_key, l.queue, l.name, l.reason, l.recheck_at, l.base_times, l.tenant_offsets"
)

# When one list of a limit is due, all are loaded, so that their tenants take turns.
SELECT_ACTIVE_WAIT_LISTS: Final = f"""
SELECT {_COLUMNS}
FROM (SELECT name FROM bulk(:r, name text)
      UNION
      SELECT * FROM (SELECT name FROM headrace_wait_lists
                     WHERE recheck_at <= :now ORDER BY recheck_at LIMIT :count) due) active
CROSS JOIN headrace_wait_lists l WHERE l.name = active.name
"""
SELECT_WAIT_LISTS: Final = f"""
SELECT {_COLUMNS} FROM bulk(:r, list_key text) CROSS JOIN headrace_wait_lists l
WHERE l.list_key = r.list_key
"""
SELECT_FIRST_WAIT_LISTS: Final = f"""
SELECT {_COLUMNS} FROM headrace_wait_lists l ORDER BY l.list_key LIMIT :count
"""
SELECT_NEXT_RECHECK: Final = """
SELECT min(recheck_at) FROM headrace_wait_lists WHERE recheck_at > :now
"""
UPSERT_WAIT_LISTS: Final = """
INSERT INTO headrace_wait_lists
    (list_key, queue, name, reason, recheck_at, base_times, tenant_offsets)
SELECT * FROM bulk(:r, list_key text, queue text, name text, reason text, recheck_at float,
                   base_times text, tenant_offsets text)
WHERE true ON CONFLICT (list_key) DO UPDATE
SET recheck_at = excluded.recheck_at, base_times = excluded.base_times,
    tenant_offsets = excluded.tenant_offsets
"""
DELETE_WAIT_LISTS: Final = """
DELETE FROM headrace_wait_lists WHERE list_key IN (SELECT list_key FROM bulk(:r, list_key text))
"""
MARK_FOR_RECHECK: Final = """
UPDATE headrace_wait_lists SET recheck_at = 0
WHERE name IN (SELECT name FROM bulk(:r, name text)) AND coalesce(recheck_at, 1) > 0
"""
MARK_ALL_FOR_RECHECK: Final = "UPDATE headrace_wait_lists SET recheck_at = :now WHERE name <> ''"

encode_wait_list_key: Final[Callable[[WaitListKey], str]] = lru_cache(maxsize=4096)(to_json)
decode_wait_list_key: Final = lru_cache(maxsize=4096)(msgspec.json.Decoder(WaitListKey).decode)
_decode_base_times: Final = msgspec.json.Decoder(dict[int, int]).decode
_decode_tenant_offsets: Final = msgspec.json.Decoder(list[tuple[Tenant, int]]).decode


class WaitListCache(RowCache):
    tables = frozenset({"headrace_wait_lists"})
    select_sql, select_first_sql = SELECT_WAIT_LISTS, SELECT_FIRST_WAIT_LISTS
    write_sql, delete_sql = UPSERT_WAIT_LISTS, DELETE_WAIT_LISTS


class WaitListRepository:
    """Loads wait lists for one transaction, and writes back only those that have changed."""

    def __init__(self, tx: Transaction) -> None:
        self._tx, self._cache = tx, get_cache(tx, WaitListCache)
        self._stored: dict[WaitListKey, tuple[float | None, str, str]] = {}  # Mutable columns.

    def __contains__(self, key: WaitListKey) -> bool:
        return key in self._stored

    def load_active(self, limit_keys: Collection[str], max_due_count: int) -> list[WaitList]:
        """Return the ready lists, those blocked on `limit_keys`, and some due for a recheck."""
        names, now = {"", *limit_keys}, self._tx.now
        if self._cache.is_complete:
            cached = self._cache.rows.values()
            if max_due_count:  # A complete table has fewer rows than any such count.
                names.update([row[2] for row in cached if row[4] is not None and row[4] <= now])
            rows = [row for row in cached if row[2] in names]
        else:
            keys = [(name,) for name in names]
            rows = self._tx.fetch_rows(
                SELECT_ACTIVE_WAIT_LISTS, r=keys, now=now, count=max_due_count
            )
        wait_lists = self._decode_rows(sorted(rows))
        for wait_list in wait_lists:
            if wait_list.key.limit in limit_keys:
                wait_list.recheck_at = 0  # It stays due if this cycle does not plan it.
        return wait_lists

    def load_by_keys(self, keys: Collection[WaitListKey]) -> list[WaitList]:
        return self._decode_rows(self._cache.load_rows(map(encode_wait_list_key, keys)))

    def query_next_recheck(self) -> Callable[[], float | None]:
        """Return a function that gives the earliest `recheck_at` that is in the future."""
        now = self._tx.now
        if not self._cache.is_complete:
            fetch = self._tx.submit_query(SELECT_NEXT_RECHECK, now=now)
            return lambda: fetch()[0][0]
        times = [row[4] for row in self._cache.rows.values() if (row[4] or 0) > now]
        return lambda: min(times, default=None)

    def _decode_rows(self, rows: Rows) -> list[WaitList]:
        wait_lists = []
        for key, _, _, _, recheck_at, base_times, tenant_offsets in rows:
            wait_list = WaitList(
                decode_wait_list_key(key),
                _decode_base_times(base_times),
                recheck_at,
                dict(_decode_tenant_offsets(tenant_offsets)),
            )
            self._stored[wait_list.key] = (recheck_at, base_times, tenant_offsets)
            wait_lists.append(wait_list)
        return wait_lists

    def save_changes(self, retained: Iterable[WaitList], empty_keys: Iterable[WaitListKey]) -> None:
        for wait_list in retained:
            key, tenant_offsets = wait_list.key, to_json([*wait_list.tenant_offsets.items()])
            values = (wait_list.recheck_at, to_json(wait_list.base_times), tenant_offsets)
            if values != self._stored.get(key):
                reason = key.reason if key.limit else "open"
                row = (encode_wait_list_key(key), key.queue, key.limit, reason, *values)
                self._cache.put_row(row)
        for key in empty_keys:
            if key in self._stored:
                self._cache.delete_row(encode_wait_list_key(key))


def mark_for_recheck(tx: Transaction, limit_keys: Iterable[str]) -> None:
    tx.execute(MARK_FOR_RECHECK, r=[(key,) for key in limit_keys])


def mark_all_for_recheck(tx: Transaction) -> None:
    tx.execute(MARK_ALL_FOR_RECHECK, now=tx.now)
