"""A run stores once what the large arguments of its steps have in common."""

import json
import random
from hashlib import sha256

import pytest

from headrace import RunFailed
from headrace.serialization.chunking import split_chunks


def make_message(turn):
    return {"role": "user", "content": "é" + random.Random(turn).randbytes(500).hex()}


def hash_messages(messages):
    return sha256(repr(messages).encode()).hexdigest()


def measure_database_size(app, is_postgres):
    query = (
        "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
        if is_postgres
        else "SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()"
    )
    return app.client.run_read(lambda tx: int(tx.fetch_rows(query)[0][0]))


def test_300_turns_that_pass_the_conversation_take_under_5_mb(app):
    @app.task
    def reply(turn: int, messages: list[dict], model: str) -> dict:
        assert len(messages) == turn
        return make_message(turn)

    @app.workflow
    async def converse(wf):
        messages = []
        for turn in range(300):
            messages.append(await wf.step(reply, turn, messages, "small"))
        return hash_messages(messages)

    run = converse.dispatch()
    is_postgres = app.client.database.uses_leases
    initial_size = measure_database_size(app, is_postgres)
    app.work(once=True)
    messages = [make_message(turn) for turn in range(300)]
    assert run.result(timeout=0) == hash_messages(messages)
    growth = measure_database_size(app, is_postgres) - initial_size
    assert growth < 5_000_000
    for call in run.history()[::37]:
        turn = call.number - 1
        expected = {"turn": turn, "messages": messages[:turn], "model": "small"}
        assert app.job(call.job_ids[0]).status().args == expected


@pytest.mark.parametrize("make_item", [make_message, lambda turn: f"{turn}{'x' * 1000}"])
def test_sliding_window_keeps_most_of_its_chunks(make_item):
    items = [make_item(turn) for turn in range(101)]
    old, new = (json.dumps(window, ensure_ascii=False) for window in (items[:-1], items[1:]))
    assert "".join(split_chunks(new)) == new
    assert sum(map(len, set(split_chunks(new)) - set(split_chunks(old)))) < len(new) / 10


def test_retried_step_receives_its_large_arguments(app, executed):
    text = "".join(make_message(turn)["content"] for turn in range(50)) + "x" * 50_000

    @app.task(max_attempts=1)
    def read(text: str):
        executed.append(text)
        assert len(executed) > 1

    @app.workflow
    async def flow(wf):
        await wf.step(read, text)

    run = flow.dispatch()
    app.work(once=True)
    with pytest.raises(RunFailed):
        run.result(timeout=0)
    run.retry()
    app.work(once=True)
    assert run.status().state == "succeeded"
    assert executed == [text, text]
