"""A caller's transaction in each library that `connection=` supports."""

from contextlib import asynccontextmanager, closing

import psycopg
import pytest
from psycopg.rows import dict_row
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from support.connections import connect


def build_sqlalchemy_url(url, driver):
    scheme, _, rest = url.partition(":")
    return f"{scheme}+{driver}:{rest}"


class ExternalTransaction:
    """One library's transaction, with each of its calls made awaitable."""

    def __init__(self, connection, is_async, wrap=str):
        self.connection, self.is_async, self.wrap = connection, is_async, wrap

    async def call_method(self, target, method, *args, async_prefix="", **kwargs):
        if self.is_async:
            return await getattr(target, async_prefix + method)(*args, **kwargs)
        return getattr(target, method)(*args, **kwargs)

    async def enqueue(self, task, *args, **options):
        task = task.using(connection=self.connection, **options)
        return await self.call_method(task, "enqueue", *args, async_prefix="a")

    async def execute(self, sql):
        await self.call_method(self.connection, "execute", self.wrap(sql))

    async def end_transaction(self, method):
        await self.call_method(self.connection, method)


@asynccontextmanager
async def open_transaction(library, url):
    kind, _, driver = library.partition("+")
    if kind == "sqlite3":
        with closing(connect(url)) as connection:
            connection.row_factory = lambda cursor, row: {"row": row}
            yield ExternalTransaction(connection, False)
    elif kind == "psycopg":
        with psycopg.connect(url, row_factory=dict_row) as connection:
            yield ExternalTransaction(connection, False)
    elif kind == "async-psycopg":
        async with await psycopg.AsyncConnection.connect(url, row_factory=dict_row) as connection:
            yield ExternalTransaction(connection, True)
    elif kind == "session":
        engine = create_engine(build_sqlalchemy_url(url, driver))
        with Session(engine) as session:
            yield ExternalTransaction(session, False, text)
        engine.dispose()
    else:
        engine = create_async_engine(build_sqlalchemy_url(url, driver))
        async with AsyncSession(engine) as session:
            yield ExternalTransaction(session, True, text)
        await engine.dispose()


LIBRARIES = pytest.mark.parametrize(
    ("url", "library"),
    [
        ("sqlite", "sqlite3"),
        ("sqlite", "session+pysqlite"),
        ("sqlite", "async-session+aiosqlite"),
        ("postgres", "psycopg"),
        ("postgres", "async-psycopg"),
        ("postgres", "session+psycopg"),
        ("postgres", "async-session+psycopg"),
        ("postgres", "async-session+asyncpg"),
    ],
    indirect=["url"],
)
