"""How a replay compares a call's arguments with the recorded ones, and values that repeat."""

import textwrap
import uuid
from contextlib import closing

import pytest

from headrace import App, InvalidState, InvalidValue, RunFailed


@pytest.fixture
def inputs():
    """What a body reads from outside its source, as it would a set's order or its configuration."""
    return {}


@pytest.fixture
def deploy_version(url, executed, inputs):
    """`deploy_version(source)` runs the test's one run on a new app, whose body cache is empty."""
    apps = []

    def deploy_version(source, **options):
        apps.append(app := App(url))

        @app.task(max_attempts=1)
        def ask(prompt, suffix=""):
            executed.append(prompt)
            assert prompt not in inputs.get("failing", ())
            return f"{prompt}{suffix}".upper()

        names = {"ask": ask, "inputs": inputs, "uuid": uuid}
        exec("async def flow(wf):\n" + textwrap.indent(textwrap.dedent(source), "    "), names)
        workflow = app.workflow(names["flow"], **options)
        run = workflow.dispatch() if len(apps) == 1 else app.run(app.runs()[0].id)
        app.work(once=True)
        return run

    yield deploy_version
    for app in apps:
        app.close()


def build_steps(*prompts):
    return f"""
        answers = [await wf.step(ask, prompt) for prompt in {prompts!r}]
        await wf.wait_for("go")
        return answers
    """


def build_for_each(items, suffix=""):
    return f"""
        items = {items}
        answers = await wf.for_each(ask, items, {{"suffix": {suffix!r}}})
        await wf.wait_for("go")
        return dict(zip(items, answers))
    """


def replay_with(deploy_version, old_source, new_source, **options):
    deploy_version(old_source, **options).signal("go")
    return deploy_version(new_source, **options).result(timeout=0)


NONDETERMINISTIC_SOURCE = """
    answer = await wf.step(ask, "order", suffix=str(uuid.uuid4()))
    await wf.wait_for("go")
    return answer
"""


def test_nondeterministic_argument_fails_the_run_and_names_the_parameter(deploy_version):
    with pytest.raises(RunFailed, match="BodyChanged") as raised:
        replay_with(deploy_version, NONDETERMINISTIC_SOURCE, NONDETERMINISTIC_SOURCE)
    message = str(raised.value)
    for text in ['parameter "suffix"', "wf.generate_uuid()", "configuration", "match_arguments"]:
        assert text in message
    assert '"prompt"' not in message


def test_match_arguments_false_turns_the_check_off(deploy_version):
    source = NONDETERMINISTIC_SOURCE
    assert replay_with(deploy_version, source, source, match_arguments=False).startswith("ORDER")


def test_calls_recorded_without_digests_match_by_name(deploy_version):
    deploy_version(NONDETERMINISTIC_SOURCE, match_arguments=False).signal("go")
    assert deploy_version(NONDETERMINISTIC_SOURCE).result(timeout=0).startswith("ORDER")


@pytest.mark.parametrize("options", [{"match_arguments": "no"}, {"match_argument": False}])
def test_invalid_match_arguments_is_an_error(sqlite_url, options):
    async def flow(wf): ...

    with pytest.raises(InvalidValue, match="match_arguments"):
        App(sqlite_url).workflow(flow, **options)


def test_dict_order_does_not_change_the_digest(deploy_version, inputs):
    source = """
        await wf.step(ask, dict.fromkeys(inputs["keys"], 1))
        return await wf.wait_for("go")
    """
    inputs["keys"] = "ab"
    deploy_version(source).signal("go")
    inputs["keys"] = "ba"
    assert deploy_version(source).result(timeout=0) is True


@pytest.mark.parametrize("prompts", [("a", "short b", "a"), ("short a", "b", "a")])
def test_reworded_argument_gets_the_recorded_result(deploy_version, executed, prompts):
    assert replay_with(deploy_version, build_steps("a", "b", "a"), build_steps(*prompts)) == [
        "A",
        "B",
        "A",
    ]
    assert executed == ["a", "b", "a"]


@pytest.mark.parametrize("prompts", [("new", "a"), ("b", "new"), ("b", "a")])
def test_arguments_that_move_to_another_recorded_call_fail_the_run(deploy_version, prompts):
    with pytest.raises(RunFailed, match=r"BodyChanged.*results would shift"):
        replay_with(deploy_version, build_steps("a", "b"), build_steps(*prompts))


def test_arguments_that_move_to_a_new_call_fail_the_run(deploy_version, executed):
    new_source = build_steps("new").replace("return answers", 'return await wf.step(ask, "a")')
    with pytest.raises(RunFailed, match=r"BodyChanged.*results would shift"):
        replay_with(deploy_version, build_steps("a"), new_source)
    assert executed == ["a"]


def test_reordered_items_get_their_own_results(deploy_version, inputs):
    source = build_for_each('inputs["items"]')
    inputs["items"] = list("abcad")
    deploy_version(source).signal("go")
    inputs["items"] = list("cdaab")
    assert deploy_version(source).result(timeout=0) == {item: item.upper() for item in "abcd"}


def test_reordered_children_of_a_join_get_their_own_results(url, inputs):
    def declare_parent():
        app = App(url)

        @app.workflow
        async def child(wf, name):
            return name.upper()

        @app.workflow
        async def parent(wf):
            children = {name: await wf.start(child, name) for name in "abc"}
            results = await wf.join(*[children[name] for name in inputs["order"]])
            await wf.wait_for("go")
            return dict(zip(inputs["order"], results, strict=True))

        return parent

    def drain_with_order(order):
        inputs["order"] = order
        with closing(declare_parent().app) as app:
            app.work(once=True)

    run = declare_parent().dispatch()
    drain_with_order("abc")
    run.signal("go")
    drain_with_order("cab")
    assert run.result(timeout=0) == {"a": "A", "b": "B", "c": "C"}


def test_other_items_with_unchanged_source_fail_the_run(deploy_version, inputs):
    source = build_for_each('inputs["items"]')
    inputs["items"] = list("ab")
    deploy_version(source).signal("go")
    inputs["items"] = list("ax")
    with pytest.raises(RunFailed, match=r'BodyChanged.*parameter "prompt"'):
        deploy_version(source).result(timeout=0)


@pytest.mark.parametrize(
    ("items", "expected"),
    [("cab", {"a": "A.", "b": "B.", "c": "C."}), ("axc", {"a": "A.", "x": "B.", "c": "C."})],
)
def test_reworded_for_each_gets_the_recorded_results(deploy_version, items, expected):
    old_source, new_source = build_for_each(list("abc"), "."), build_for_each(list(items), "!")
    assert replay_with(deploy_version, old_source, new_source) == expected


def test_item_inserted_before_recorded_items_fails_the_run(deploy_version):
    with pytest.raises(RunFailed, match=r"BodyChanged.*results would shift"):
        replay_with(
            deploy_version, build_for_each(list("abc"), "."), build_for_each(list("xab"), "!")
        )


def test_retry_of_reordered_items_repeats_only_the_failed_item(deploy_version, inputs, executed):
    source = build_for_each('inputs["items"]')
    inputs.update(items=list("abc"), failing="c")
    deploy_version(source).retry()
    inputs.update(items=list("cab"), failing="")
    deploy_version(source).signal("go")
    inputs.update(items=list("bca"))
    assert deploy_version(source).result(timeout=0) == {"a": "A", "b": "B", "c": "C"}
    assert executed == list("abcc")


def test_failed_step_is_retried_and_replayed_with_corrected_configuration(deploy_version, inputs):
    source = """
        answer = await wf.step(ask, inputs["host"])
        await wf.wait_for("go")
        return answer
    """
    inputs.update(host="old", failing=["old"])
    deploy_version(source).retry()
    inputs["host"] = "new"
    deploy_version(source).signal("go")
    assert deploy_version(source).result(timeout=0) == "NEW"


def test_run_that_failed_with_body_changed_keeps_signals_for_its_retry(deploy_version):
    source = """
        await wf.wait_for("go")
        return [await wf.wait_for("vote"), await wf.wait_for("vote")]
    """
    deploy_version(source).signal("go")
    run = deploy_version('await wf.step(ask, "a")')
    assert "BodyChanged" in run.status().error
    for value, event_id in [(1, "first"), (1, "first"), (2, "second")]:
        run.signal("vote", value, event_id)
    assert run.status().state == "failed"
    run.retry()
    assert deploy_version(source).result(timeout=0) == [1, 2]


def test_run_that_failed_with_another_error_refuses_signals(deploy_version):
    with pytest.raises(InvalidState, match="takes no more signals"):
        deploy_version("raise ValueError").signal("go")


def test_uuids_and_random_values_repeat_on_replay(deploy_version, inputs):
    source = """
        values = []
        for name in ["a", "b"]:
            values += [str(wf.generate_uuid()), str(wf.generate_uuid()), wf.random.random()]
            values += [wf.random.gauss(), str(wf.random.sample(range(1000), 9))]
            await wf.step(ask, values)
        inputs.setdefault("seen", []).append(values)
        await wf.wait_for("go")
    """
    deploy_version(source).signal("go")
    deploy_version(source).result(timeout=0)
    first, replayed = inputs["seen"]
    assert first == replayed
    assert len(set(first)) == 10
    assert uuid.UUID(first[0]).version == 4
    assert 0 <= first[2] < 1


def test_runs_generate_different_uuids(app):
    @app.workflow
    async def create_id(wf) -> uuid.UUID:
        return wf.generate_uuid()

    runs = [create_id.dispatch() for _ in range(3)]
    app.work(once=True)
    assert len({run.result(timeout=0) for run in runs}) == 3


def test_source_digest_covers_imported_modules_and_not_the_hash_seed(project, monkeypatch):
    monkeypatch.syspath_prepend(project.directory)
    prompts = project.directory / "replayed_prompts.py"
    prompts.write_text('PROMPT = "summary"')
    tasks = project("""
        import uuid
        import replayed_prompts as prompts

        @app.task
        async def echo(value):
            return value

        @app.task
        async def count_words(words: set[str]):
            return len(words)

        @app.workflow
        async def reworded(wf):
            answer = await wf.step(echo, prompts.PROMPT)
            await wf.wait_for("go")
            return answer

        @app.workflow
        async def unordered(wf):
            words = {*"abcdefgh"}
            await wf.step(count_words, words)
            answers = await wf.for_each(echo, list(words))
            await wf.wait_for("go")
            return answers == list(words)

        @app.workflow
        async def nondeterministic(wf):
            await wf.step(echo, str(uuid.uuid4()))
            await wf.wait_for("go")
    """)
    runs = [each.dispatch() for each in (tasks.reworded, tasks.unordered, tasks.nondeterministic)]
    tasks.drain_jobs("--workers=1", env={"PYTHONHASHSEED": "1"})
    for run in runs[1:]:
        run.signal("go")
    tasks.drain_jobs("--workers=1", env={"PYTHONHASHSEED": "2"})
    assert runs[1].result(timeout=0) is True
    assert "BodyChanged" in runs[2].status().error

    prompts.write_text('PROMPT = "short summary"')
    runs[0].signal("go")
    tasks.drain_jobs("--workers=1")
    assert runs[0].result(timeout=0) == "summary"
