"""Declaring and inspecting limits, and changing them at run time."""

from typing import TYPE_CHECKING, Any, Final, Unpack

from headrace.domain.limit_key import (
    format_limit_key,
    make_limit_key,
    parse_limit_key,
)
from headrace.domain.validation import parse_search_text, validate_integer
from headrace.engine.lock import run_locked
from headrace.policy.limits.settings import (
    GroupOptions,
    LimitOptions,
    parse_settings,
)
from headrace.tasks.app_core import AppCore, make_async

if TYPE_CHECKING:
    from headrace.engine.transaction import AdmissionTransaction
    from headrace.monitoring.limit_shares import Shares
    from headrace.monitoring.limit_status import LimitStatus

MAX_SEARCH_RESULTS: Final = 1_000


class Limits(AppCore):
    def group(self, name: str, **limits: Unpack[GroupOptions]) -> None:
        """Declare a group. With a `*` in the name, each group that matches has its own limits."""
        self._declare("group", name, limits)

    def _declare(self, kind: str, name: str, limits: LimitOptions) -> None:
        key = make_limit_key(kind, name)
        settings = parse_settings(limits, f"the {format_limit_key(key)}", kind)
        self.registry.declare_limit(key, settings)

    def limits(self, name: str) -> LimitStatus:
        """Return the declaration, overrides and usage of `"queue:name"` or `"group:name"`."""
        from headrace.monitoring.limit_status import get_limit_status

        return self.client.run_read(
            get_limit_status, parse_limit_key(name), self.registry.get_local_manifest()
        )

    def search_limits(self, search: str = "", limit: int = 50) -> list[LimitStatus]:
        """Return the limits whose names contain `search`, ignoring case, the busiest first."""
        from headrace.monitoring.limit_search import search_limits

        text = parse_search_text(search)
        max_count = validate_integer(limit, "The limit", 1, MAX_SEARCH_RESULTS)
        return self.client.run_read(
            search_limits, text, max_count, self.registry.get_local_manifest()
        )

    def shares(self, name: str) -> Shares:
        """Return the running and blocked jobs of the limit `name`, by task and tenant."""
        from headrace.monitoring.limit_shares import compute_shares

        return self.client.run_read(
            compute_shares, parse_limit_key(name), self.registry.get_local_manifest()
        )

    def set_limit(self, /, name: str, **values: Any) -> None:
        """Override settings. `None` removes an override, and `"unlimited"` is a value."""
        from headrace.app.limit_changes import prepare_overrides

        run_locked(self.client, prepare_overrides(self, name, values))

    def pause(self, name: str) -> None:
        """Stop admitting the jobs of a queue or group. Running jobs continue."""
        self._set_paused(name, True)

    def resume(self, name: str) -> None:
        """Undo `pause`. A pause of a pattern that matches `name` still applies."""
        self._set_paused(name, False)

    def _set_paused(self, name: str, paused: bool) -> None:
        from headrace.engine import limit_operations

        key = parse_limit_key(name)

        def update_limit(transaction: AdmissionTransaction) -> None:
            limit_operations.require_known_limit(
                transaction.limits, key, self.registry.get_local_manifest()
            )
            limit_operations.set_paused(transaction, key, paused)

        run_locked(self.client, update_limit)

    alimits = make_async(limits)
    asearch_limits = make_async(search_limits)
    ashares = make_async(shares)
    aset_limit = make_async(set_limit)
    apause = make_async(pause)
    aresume = make_async(resume)
