"""A batch that is pulled over HTTP counts as one invocation in its queue's and groups' limits."""

import pytest

from support import wait_until
from support.inline_worker import run_inline_worker

MESSAGES = "/client/v4/accounts/any/queues/events/messages"


def pull_leases(site, **options):
    messages = site.post(f"{MESSAGES}/pull", batch_size=2, **options)["result"]["messages"]
    return [{"lease_id": message["lease_id"]} for message in messages]


def declare_consumer(app, message_count=20, **options):
    """Return the list to which the consumer appends its bodies."""
    bodies = []

    @app.consumer("events", concurrency_group="warehouse", max_batch_timeout=0, **options)
    def store_batch(batch):
        bodies.extend(message.body for message in batch.messages)

    app.messages("events").send_batch(range(message_count))
    return bodies


def test_pull_is_refused_while_the_group_is_paused(app, site):
    app.group("warehouse", concurrency_limit=1)
    declare_consumer(app)
    app.pause("group:warehouse")
    response = site.client.post(f"{MESSAGES}/pull")
    [error] = response.json()["errors"]
    assert (response.status_code, error["code"]) == (409, 10252)
    assert 'group "warehouse"' in error["message"]
    app.resume("group:warehouse")
    assert len(pull_leases(site)) == 2


@pytest.mark.parametrize(
    ("group_limits", "options"),
    [
        ({"concurrency_limit": 2}, {}),
        ({"cost_budget": 11}, {"cost_units": 4}),
        ({}, {"max_concurrency": 2}),
    ],
)
def test_lease_holds_capacity_until_its_last_message_is_settled(app, site, group_limits, options):
    app.group("warehouse", **group_limits)
    declare_consumer(app, **options)
    first, second, third = (pull_leases(site) for _ in range(3))
    assert (len(first), len(second), third) == (2, 2, [])
    site.post(f"{MESSAGES}/ack", acks=first[:1])
    assert pull_leases(site) == []
    site.post(f"{MESSAGES}/ack", retries=first[1:])
    assert [len(pull_leases(site)) for _ in range(2)] == [2, 0]
    events = app.messages("events")
    events.purge()
    events.send_batch(range(20))
    assert [len(pull_leases(site)) for _ in range(3)] == [2, 2, 0]


def test_pulls_count_in_the_rate_of_a_queue_without_a_consumer(app, site):
    events = app.queue("events", rate="2/h")
    assert pull_leases(site) == []  # An empty pull costs nothing.
    events.send_batch(range(20))
    for _ in range(2):
        assert site.post(f"{MESSAGES}/ack", acks=pull_leases(site))["result"]["ackCount"] == 2
    assert pull_leases(site) == []
    assert events.status().reason.startswith('held by a limit: queue "events"')


@pytest.mark.parametrize("release", ["ack", "expiry"])
def test_job_waits_for_a_lease_and_starts_when_it_ends(app, site, release):
    app.group("warehouse", concurrency_limit=1)
    declare_consumer(app, message_count=2)

    @app.task(concurrency_group="warehouse")
    async def list_message_states():
        return [message.state for message in await app.queue("events").apeek()]

    leases = pull_leases(site, visibility_timeout_ms=1000 if release == "expiry" else 600_000)
    job = list_message_states.enqueue()
    with run_inline_worker(app, queue=["default"]):
        if release == "ack":
            wait_until(lambda: "1 of 1" in job.why())
            site.post(f"{MESSAGES}/ack", acks=leases)
        assert job.result(timeout=30) == ([] if release == "ack" else ["waiting"] * 2)


def test_consumer_shares_max_concurrency_with_leases(app, site):
    app.group("warehouse")
    bodies = declare_consumer(app, message_count=4, max_concurrency=1)
    leases = pull_leases(site)
    with run_inline_worker(app):
        wait_until(lambda: app.messages("events").status().reason == "at max_concurrency of 1")
        assert bodies == []
        site.post(f"{MESSAGES}/ack", acks=leases)
        wait_until(lambda: bodies == [2, 3])
