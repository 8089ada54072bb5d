"""A user's own connection to the test's database."""

import sqlite3


def connect(url, autocommit=False):
    if url.startswith("sqlite"):
        level = None if autocommit else ""
        return sqlite3.connect(url.removeprefix("sqlite:///"), timeout=40, isolation_level=level)
    import psycopg

    return psycopg.connect(url, autocommit=autocommit)
