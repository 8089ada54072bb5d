"""Waiting jobs follow a deploy that adds, changes or removes an `AnyOf`."""

import pytest

from headrace import AnyOf, current_job
from headrace.worker.inline import InlineAttempt


@pytest.fixture
def declare_version(create_app):
    def declare_version(groups):
        app = create_app()
        app.group("key:*", concurrency_limit=1)

        @app.task(concurrency_group=groups)
        def ask() -> str:
            return current_job().groups[0]

        return ask

    return declare_version


@pytest.mark.parametrize("old_groups", [None, "key:a", AnyOf("key:a", "key:c")], ids=repr)
def test_waiting_jobs_take_the_new_members(declare_version, start_supervisor, old_groups):
    old = declare_version(old_groups)
    start_supervisor(old.app).stop()
    old.enqueue_many([()] * 4)
    jobs = start_supervisor(declare_version(AnyOf("key:b", "key:a")).app).claim_jobs()
    assert [job.groups for job in jobs] == [("key:b",), ("key:a",)]


def test_a_job_under_two_declarations_obeys_both_and_sees_its_own_first(
    declare_version, start_supervisor
):
    old, new = declare_version("key:a"), declare_version(AnyOf("key:b", "key:c"))
    old.enqueue_many([()] * 2)
    start_supervisor(old.app)
    [job] = start_supervisor(new.app).claim_jobs()
    assert job.groups == ("key:a", "key:b")
    outcomes = []
    InlineAttempt(new.app.registry, job, outcomes.append, bool, bool, None).run_job()
    assert [outcome.result for outcome in outcomes] == ['"key:b"']
