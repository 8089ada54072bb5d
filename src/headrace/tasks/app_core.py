"""The part of `App` that handles depend on: the database client and the registry."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate

from headrace.database.client import Client
from headrace.database.transaction import Transaction
from headrace.database.url import open_database
from headrace.domain.units import Duration, parse_duration
from headrace.domain.validation import validate_name
from headrace.policy.limits.caps import Caps
from headrace.tasks.code_identity import infer_app_name
from headrace.tasks.registry import Registry


class AppCore:
    def __init__(
        self,
        url: str | None = None,
        *,
        name: str | None = None,
        keep_finished: Duration = "7d",
        migrate: bool = True,
        schema: str | None = None,
    ) -> None:
        self.name = (
            infer_app_name(self) if name is None else validate_name(name, "The name of an app")
        )
        self.schema = schema
        self.client = Client(open_database(url, schema), migrate)
        self.registry = Registry(
            self.name, parse_duration(keep_finished, "keep_finished"), self._load_effective_caps
        )
        self.registry.get_client = lambda: self.client

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.client.database.name}>"

    def close(self) -> None:
        """Close the idle connections. The app stays usable, and reconnects when it needs to."""
        self.client.close()

    def _load_effective_caps(self, limit_key: str) -> Caps:
        """Return the caps that this app declares for a limit, with stored overrides applied."""
        from headrace.engine.repositories.limits import LimitRepository
        from headrace.engine.repositories.supervisors import SupervisorRegistry
        from headrace.policy.limits.rules import LimitRules

        def load_caps(tx: Transaction) -> Caps:
            limits = LimitRepository(SupervisorRegistry(tx))
            limits.rules = LimitRules([self.registry.build_local_manifest()])
            return limits[limit_key].caps

        return self.client.run_read(load_caps)


def make_async[S, **P, T](
    method: Callable[Concatenate[S, P], T],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """Return an async wrapper that runs the blocking `method` in a thread."""

    @wraps(method)
    async def run_in_thread(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        import asyncio

        return await asyncio.to_thread(method, self, *args, **kwargs)

    return run_in_thread
