"""The reads that let a cycle advance a run with no further round trip."""

from collections.abc import Sequence

from headrace.domain.records import StoredJob
from headrace.engine.cache.id_block import IdBlock
from headrace.engine.cache.transaction import CachingTransaction
from headrace.engine.repositories.job_cache import JobCache
from headrace.workflows.persistence.repository import EntryCache, RecordCache
from headrace.workflows.policy.job_kind import is_run


def prefetch_runs(tx: CachingTransaction, ended_jobs: Sequence[StoredJob]) -> None:
    """An ended step needs its run and its entry. Any activation needs new ids.

    The run's job is claimed next, unless a continuation takes the place of that activation.
    """
    run_ids, entry_keys, activated_ids = set(), [], []
    for job in ended_jobs:
        if is_run(job.spec.partition.kind):
            run_ids.add(job.id)
        elif job.run_id and job.step:
            run_ids.add(job.run_id)
            entry_keys.append((job.run_id, job.step))
            if not job.continuation:
                activated_ids.append(job.run_id)
    tx.get_cache(RecordCache).prefetch_rows(run_ids)
    tx.get_cache(EntryCache).prefetch_rows(entry_keys)
    tx.get_cache(JobCache).prefetch_rows(activated_ids)
    tx.get_cache(IdBlock).reserve_ids(len(run_ids))
