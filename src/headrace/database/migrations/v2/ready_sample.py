"""Adds an index on a sample of the ready jobs, from which reports rank a large backlog."""

from typing import Final

from headrace.database.migrations.script import execute_script
from headrace.database.transaction import Connection

SAMPLING_INTERVAL: Final = 32
# One id of every 32 consecutive ones is sampled, so jobs that were enqueued together are sampled
# evenly. Its position is a quadratic hash of the block's number. Under a linear hash, some periods
# of a tenant that takes turns with others would put all or none of its jobs in the sample.
_BLOCK: Final = f"(id / {SAMPLING_INTERVAL} % 1000003)"
IS_SAMPLED: Final = (
    f"({_BLOCK} * 618036 % 1000003 * {_BLOCK} % 1000003 + id) % {SAMPLING_INTERVAL} = 0"
)


def add_ready_sample(connection: Connection) -> None:
    script = (
        f"CREATE INDEX headrace_ready_sample ON headrace_ready (partition_id) WHERE {IS_SAMPLED}"
    )
    execute_script(connection, script)
