"""An app's access to its database, through pooled or external connections."""

from collections.abc import Callable
from typing import Any

from headrace.database.pool import ConnectionPool


class Client(ConnectionPool):
    """The imports in methods keep asyncio and the driver adapters out of programs without them."""

    def get_singleton[D](self, factory: Callable[..., D], *args: object) -> D:
        """Return this process's instance of `factory(client, *args)`, which may own a thread."""
        key = (factory, args)
        instance: Any = self._singletons.get(key)
        if instance is None:
            instance = self._singletons.setdefault(key, factory(self, *args))
        return instance  # type: ignore[no-any-return]

    def write_on_connection[T](
        self, connection: object, operation: Callable[..., T], /, *args: object
    ) -> T:
        """Write in the transaction on the caller's `connection`, or in a new one if it is None."""
        if connection is None:
            return self.run_write(operation, *args)
        from headrace.database.external.dispatch import run_external

        return run_external(self, connection, lambda tx: operation(tx, *args))

    async def awrite_on_connection[T](
        self, connection: object, operation: Callable[..., T], /, *args: object
    ) -> T:
        import asyncio

        if connection is None:
            return await asyncio.to_thread(self.run_write, operation, *args)
        from headrace.database.external.dispatch import arun_external

        return await arun_external(self, connection, lambda tx: operation(tx, *args))

    def read_on_connection[T](
        self, connection: object, operation: Callable[..., T], /, *args: object
    ) -> T:
        """Read in the transaction on the caller's `connection`, which sees its own writes."""
        if connection is None:
            return self.run_read(operation, *args)
        from headrace.database.external.dispatch import run_external

        return run_external(self, connection, lambda tx: operation(tx, *args), writes=False)
