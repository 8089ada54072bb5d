"""The kind of job that is a run. The hooks import this eagerly, so it must stay small."""

from typing import Final

RUN_KIND: Final = "run"


def is_run(job_kind: str) -> bool:
    return job_kind == RUN_KIND
