"""Refusals and bad signals are identified by the fields of `Failure`, and never by its text."""

from contextlib import closing

import pytest

from headrace import App, BudgetExceeded, InvalidState, RunFailed
from headrace.database.migrations.v2 import error_codes
from headrace.engine.lock import run_locked
from support.connections import connect


def test_refusal_raised_again_with_another_message_keeps_its_budget_and_run(app, work):
    @app.task(cost_units=2)
    def spend() -> None: ...

    @app.workflow
    async def child(wf) -> None:
        try:
            await wf.step(spend)
        except BudgetExceeded as error:
            raise BudgetExceeded(error.limit, "Too expensive.") from error

    @app.workflow(max_cost_units=1)
    async def parent(wf) -> None:
        await wf.call(child)

    work()
    run = parent.dispatch()
    with pytest.raises(BudgetExceeded, match="Too expensive") as raised:
        run.result(timeout=20)
    assert (raised.value.limit, raised.value.run_id) == ("max_cost_units", run.id)


@pytest.mark.parametrize("name", ["BudgetExceeded", "BadSignal"])
def test_user_exception_with_the_same_name_and_message_is_an_ordinary_failure(app, work, name):
    @app.task(max_attempts=1)
    def fail() -> None:
        raise type(name, (Exception,), {})('It would pass the max_cost_units of run 1 of "flow"')

    @app.workflow
    async def flow(wf) -> None:
        await wf.step(fail)

    work()
    run = flow.dispatch()
    with pytest.raises(RunFailed):
        run.result(timeout=20)
    [call] = run.history()
    assert call.state == "failed"
    assert [failure.code for failure in app.job(call.job_ids[0]).status().errors] == [None]


def read_documents(url):
    """Return every stored document that can hold a failure, concatenated."""
    with closing(connect(url)) as connection:
        rows = connection.execute(
            "SELECT errors FROM headrace_jobs WHERE errors IS NOT NULL"
            " UNION ALL SELECT body FROM headrace_runs UNION ALL SELECT body FROM headrace_journal"
        ).fetchall()
    return "".join(text for (text,) in rows)


def remove_error_codes(url, run_id):
    """Rewrite the stored failures as format 1 had them."""
    columns = {"headrace_jobs": "errors", "headrace_runs": "body", "headrace_journal": "body"}
    suffixes = [
        f',"code":"budget_exceeded","budget":"max_cost_units","budget_run_id":"{run_id}"',
        ',"code":"bad_signal","budget":null,"budget_run_id":null',
        ',"code":"body_changed","budget":null,"budget_run_id":null',
        ',"code":null,"budget":null,"budget_run_id":null',
    ]
    with closing(connect(url)) as connection:
        for table, column in columns.items():
            for suffix in suffixes:
                connection.execute(
                    f"UPDATE {table} SET {column} = replace({column}, '{suffix}', '')"
                )
        connection.commit()


def test_migration_restores_the_codes_that_results_and_retries_depend_on(app, url, monkeypatch):
    monkeypatch.setattr(error_codes, "PAGE_SIZE", 1)
    lookalike = {"type": "BadSignal", "message": "A user's value.", "size": 2**70}

    @app.task(cost_units=2)
    def spend() -> int:
        return 7

    @app.workflow
    async def child(wf) -> int:
        return await wf.step(spend)

    @app.workflow(max_cost_units=1)
    async def parent(wf) -> str:
        return (await wf.start(child)).id

    @app.workflow
    async def listener(wf, value: dict) -> int:
        return await wf.wait_for("count", type=int)

    owner, listening = parent.dispatch(), listener.dispatch(lookalike)
    listening.signal("count", "many")
    app.work(once=True)
    refused = app.run(owner.result(timeout=0))
    remove_error_codes(url, owner.id)
    assert "budget_run_id" not in read_documents(url)

    run_locked(app.client, lambda transaction: error_codes.add_error_codes(transaction.tx))

    # The child's job, its record and its step's entry; the listener's job and its record.
    documents = read_documents(url)
    assert (documents.count("budget_exceeded"), documents.count("bad_signal")) == (3, 2)
    assert listening.tree().input == {"value": lookalike}
    with pytest.raises(BudgetExceeded) as raised:
        refused.result(timeout=0)
    assert (raised.value.limit, raised.value.run_id) == ("max_cost_units", owner.id)
    owner.retry(max_cost_units=2)
    listening.retry()
    listening.signal("count", 3)
    app.work(once=True)
    assert (refused.result(timeout=0), listening.result(timeout=0)) == (7, 3)


def test_migration_lets_a_run_that_failed_with_body_changed_take_signals(app, url):
    @app.workflow
    async def flow(wf):
        await wf.wait_for("first")
        return await wf.wait_for("second")

    run = flow.dispatch()
    app.work(once=True)
    run.signal("first")
    with closing(App(url)) as changed_app:

        @changed_app.workflow(name="flow")
        async def changed_flow(wf): ...

        changed_app.work(once=True)
    remove_error_codes(url, run.id)
    with pytest.raises(InvalidState):
        run.signal("second", 1)

    run_locked(app.client, lambda transaction: error_codes.add_error_codes(transaction.tx))

    run.signal("second", 2)
    run.retry()
    app.work(once=True)
    assert run.result(timeout=0) == 2
