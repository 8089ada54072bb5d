import textwrap

import pytest

ALLOCATOR_SOURCE = """
    MIB = 2**20

    def allocate_memory(mib):
        \"\"\"In steps, as most programs do, so that a starved supervisor still sees it grow.\"\"\"
        chunks = []
        for done in range(0, mib, 20):
            chunks.append(b"x" * (min(20, mib - done) * MIB))
            time.sleep(0.005)
        return chunks

    app.on_worker_start(lambda: log.record_event("spawned"))
    app.on_worker_stop(lambda: log.record_event("stopped"))
"""


@pytest.fixture
def memory_project(project):
    """Jobs can call `allocate_memory(mib)`, and workers log "spawned" and "stopped"."""
    return lambda source: project(textwrap.dedent(ALLOCATOR_SOURCE) + textwrap.dedent(source))
