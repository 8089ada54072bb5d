"""Stores once what the arguments of a run's jobs have in common."""

from functools import partial
from typing import Final

from headrace.domain.records import NewJob
from headrace.engine.repositories.chunked_args import encode_chunked_args
from headrace.engine.repositories.job_cache import MAX_ARGS_SIZE
from headrace.engine.repositories.sql_fragments import SHARED_ARGS_MARKER
from headrace.workflows.persistence.repository import RunRepository
from headrace.workflows.policy.activation import Command
from headrace.workflows.policy.journal import CallKind, RunRecord, count_bytes

MAX_INLINE_LENGTH: Final = 256  # Up to this, a copy in each job is cheaper than a lookup.


def attach_shared_args(repository: RunRepository, record: RunRecord, command: Command) -> None:
    """Give each job a copy of `command.shared_args`, or a reference that `JOB_ARGS` resolves.

    A step's arguments are chunked if they are too large for a supervisor to cache.
    """
    if command.kind is CallKind.STEP and len(command.jobs[0].args) > MAX_ARGS_SIZE:
        _share_chunks(repository, record, command.jobs[0])
    if command.shared_args == "{}" or not command.jobs:
        return
    prefix, shared_size = command.shared_args.removesuffix("}") + ",", 0
    if len(prefix) > MAX_INLINE_LENGTH:
        shared_size = len(prefix)
        prefix = SHARED_ARGS_MARKER + repository.add_shared_value(record, prefix)
    for job in command.jobs:
        job.args, job.shared_args_size = prefix + job.args.removeprefix("{"), shared_size


def _share_chunks(repository: RunRepository, record: RunRecord, job: NewJob) -> None:
    size = count_bytes(job.args)
    job.args = encode_chunked_args(job.args, size, partial(repository.add_shared_value, record))
    job.shared_args_size = size - len(job.args)
