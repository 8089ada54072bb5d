"""The program that a watchdog starts to record its dead or frozen supervisor's spend logs.

The argument is their directory, and `$HEADRACE_URL` names the database. If this fails, the host's
next supervisor records them.
"""

import os
import sys
from contextlib import closing, suppress
from pathlib import Path

from headrace.database.client import Client
from headrace.database.url import open_database
from headrace.domain.errors import DatabaseError
from headrace.supervisor.spend_logs import record_directory

if __name__ == "__main__":
    client = Client(open_database(os.environ["HEADRACE_URL"]), migrate=False)
    with closing(client), suppress(DatabaseError):
        record_directory(client, Path(sys.argv[1]))
