"""A queue's settings while supervisors with different code run."""

from contextlib import closing

import pytest

from headrace import App
from support import wait_until
from support.inline_worker import run_inline_worker

QUEUE = "/client/v4/accounts/any/queues/events"


@pytest.mark.parametrize(("old_retention", "expected"), [(None, None), ("1h", 3600)])
def test_longest_retention_holds_until_the_old_code_stops(app, url, site, old_retention, expected):
    events = app.queue("events", retention=0.001)
    with closing(App(url)) as old_app:
        old_app.queue("events", retention=old_retention)
        with run_inline_worker(old_app):
            wait_until(lambda: app.overview().supervisors)
            events.send_batch(range(5))
            assert site.get(QUEUE)["result"]["settings"]["message_retention_period"] == expected
            assert len(site.post(f"{QUEUE}/messages/pull", batch_size=1)["result"]["messages"]) == 1
            assert (events.status().backlog, events.status().expired) == (5, 0)
    assert site.post(f"{QUEUE}/messages/pull")["result"]["messages"] == []
    assert events.status().expired == 4
