"""`ordered` and `max_backlog` through the operator interfaces, and through deploys."""

import os
from contextlib import closing

import pytest

from headrace import App, BacklogFull
from support.fake_supervisor import start_fake_supervisor

KEY = "group:ledger"
OVERRIDE = {"ordered": True, "max_backlog": 2}


@pytest.fixture
def post(app):
    app.group("ledger")
    return app.task(lambda: None, name="post", concurrency_group="ledger")


@pytest.mark.parametrize("interface", ["command line", "deploy file", "JSON API"])
def test_each_interface_sets_them(app, post, cli, site, tmp_path, request, interface):
    supervisor = start_fake_supervisor(app)
    # On SQLite, other processes take a supervisor with no liveness lock as lost.
    if descriptor := app.client.database.acquire_liveness_lock(supervisor.id):
        request.addfinalizer(lambda: os.close(descriptor))
    first, second = post.enqueue_many([(), ()])
    supervisor.run_cycle(0)
    if interface == "command line":
        cli("limit", KEY, "--ordered=true", "--max-backlog=2")
    elif interface == "deploy file":
        path = tmp_path / "headrace.toml"
        path.write_text("[limits.groups.ledger]\nordered = true\nmax_backlog = 2")
        cli("deploy", str(path))
    else:
        site.post("/api/limit/set", name=KEY, **OVERRIDE)
    assert app.limits(KEY).override == OVERRIDE
    with pytest.raises(BacklogFull):
        post.enqueue()
    for _ in range(2):
        supervisor.run_cycle(8)
    assert list(supervisor.held) == [int(first.id)]
    assert f"ordered, and job {first.id} is first" in cli("why", second.id)
    assert "ordered" in cli("status")
    assert "ordered" in site.client.get("/metrics").text


def test_http_send_to_a_full_queue_gets_429(app, site):
    app.queue("events", max_backlog=1).send(1)
    start_fake_supervisor(app)
    path = "/client/v4/accounts/local/queues/events/messages"
    assert site.client.post(path, json={"body": 2}).status_code == 429


def test_job_that_a_deploy_moves_out_of_a_group_frees_its_turn_and_backlog(url):
    def declare_tasks(app, moved_group):
        app.group("ledger", **OVERRIDE)
        app.queue("paused")
        moved = app.task(lambda: None, name="moved", queue="paused", concurrency_group=moved_group)
        return moved, app.task(lambda: None, name="kept", concurrency_group="ledger")

    with closing(App(url, name="shop")) as old, closing(App(url, name="shop")) as new:
        moved, kept = declare_tasks(old, "ledger")
        old.pause("queue:paused")
        _, job = moved.enqueue(), kept.enqueue()
        old.work(once=True)
        assert job.status().state == "waiting"
        _, kept = declare_tasks(new, None)
        new.work(once=True)
        assert job.status().state == "succeeded"
        assert len(kept.enqueue_many([(), ()])) == 2
