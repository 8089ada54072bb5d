"""`headrace deploy`, and `headrace messages`."""

import pytest

from headrace import App, Fail
from support.commands import Commands

CONSUMER = '[[queues.consumers]]\nqueue = "events"\n'
LIMITS = """
[limits.queues.providers]
cost_budget = 20

[limits.groups."tenant:acme"]
cost_budget = 6
rate = ["10/s", "500/min"]
"""
WRANGLER = """{
  // As `wrangler init` leaves it.
  "$schema": "node_modules/wrangler/config-schema.json",
  "name": "shop", "main": "src/index.ts", "compatibility_date": "2026-01-01",
  "limits": { "cpu_ms": 100 },
  "vars": { "URL": "https://example.com/*not a comment*/" },
  "queues": {
    "producers": [{ "binding": "EVENTS", "queue": "events" }],
    "consumers": [
      { "queue": "events", "max_batch_size": 2, "max_retries": 0, /* none */
        "dead_letter_queue": "dead", "max_concurrency": null, },
    ],
  },
  "env": {
    "staging": { "queues": { "consumers": [{ "queue": "events", "max_concurrency": 2 }] } },
  },
}"""


def declare_consumer(app):
    app.queue("providers", cost_budget=5)
    app.group("tenant:*", cost_budget=1)
    batch_sizes = []

    @app.consumer("events", max_concurrency=7)
    def consume(batch):
        batch_sizes.append(len(batch.messages))
        raise Fail("no")

    app.work(once=True)
    return batch_sizes


@pytest.fixture
def batch_sizes(app):
    return declare_consumer(app)


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_file(text, name="headrace.toml"):
        (tmp_path / name).write_text(text, newline="")
        return name

    return write_file


def test_a_deploy_sets_overrides_and_the_next_removes_omitted_ones(
    app, batch_sizes, cli, write_file
):
    write_file(CONSUMER + "max_concurrency = 1\nmax_batch_timeout = 2\n" + LIMITS)
    changes = [
        "group:tenant:acme cost_budget: as declared -> 6",
        'group:tenant:acme rate: as declared -> ["10/s","500/min"]',
        "queue:events max_batch_timeout: as declared -> 2s",
        "queue:events max_concurrency: as declared -> 1",
        "queue:providers cost_budget: as declared -> 20",
    ]
    assert cli.read_rows("deploy", "--dry-run") == [*changes, "Would make 5 changes."]
    assert app.limits("queue:providers").override == {}
    assert cli.read_rows("deploy") == [*changes, "Made 5 changes."]
    assert app.limits("queue:providers").override == {"cost_budget": 20}
    assert app.queue("events").status().max_concurrency == 1
    assert cli.read_rows("deploy") == ["Nothing to change."]

    write_file(CONSUMER)
    assert [change["new"] for change in cli.read_json("deploy")["changes"]] == [None] * 5
    assert app.limits("group:tenant:acme").override == {}
    assert app.queue("events").status().max_concurrency == 7


def test_other_files_and_operators_keep_their_overrides(app, batch_sizes, cli, write_file):
    cli("deploy", write_file('name = "shop"\n' + LIMITS, "limits.toml"))
    cli("deploy", write_file('name = "shop"\n' + CONSUMER + "max_concurrency = 1"))
    app.set_limit("queue:events", max_concurrency=3)
    assert cli.read_rows("deploy", write_file('name = "shop"')) == ["Nothing to change."]
    assert app.queue("events").status().max_concurrency == 3
    assert app.limits("queue:providers").override == {"cost_budget": 20}


def test_a_wrangler_file_with_bom_and_crlf_configures_the_consumer(
    app, batch_sizes, cli, write_file
):
    write_file("\ufeff" + WRANGLER.replace("\n", "\r\n"), "wrangler.jsonc")
    cli("deploy")
    events = app.queue("events")
    assert events.status().max_concurrency is None
    events.send_batch(range(5))
    app.work(once=True)
    assert batch_sizes == [2, 2, 1]
    assert app.messages("dead").status().backlog == 5
    assert cli.read_json("deploy", "--env", "staging")["changes"] == [
        {"name": "queue:events", "setting": "max_concurrency", "old": "auto", "new": 2}
    ]


def test_a_deploy_is_all_or_nothing(app, batch_sizes, cli, write_file):
    write_file(
        CONSUMER + "max_concurrency = 1\n" + LIMITS + "[limits.queues.provders]\nrate = '1/s'"
    )
    assert 'Did you mean "queue:providers"' in cli("deploy", status=1)
    assert app.queue("events").status().max_concurrency == 7
    assert app.limits("group:tenant:acme").override == {}


def test_a_misspelt_queue_causes_a_warning_and_leaves_no_queue(app, batch_sizes, cli, write_file):
    write_file('[[queues.consumers]]\nqueue = "evnets"\nmax_retries = 1')
    assert 'Did you mean "events"' in cli.read_json("deploy")["warnings"][0]
    cli("deploy", write_file(CONSUMER))
    assert [status.name for status in app.message_queues()] == ["events"]


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.toml", CONSUMER + "max_retries = = 1", "Syntax error on line 3"),
        ("a.jsonc", '{\n"queues": {\n"consumers": [}', "Syntax error on line 3"),
        ("a.toml", CONSUMER + "max_concurrency = 251", "[0].max_concurrency must be from 1 to 250"),
        ("a.toml", CONSUMER + "max_batch_size = 0", "max_batch_size must be from 1 to 10,000"),
        ("a.toml", CONSUMER + "max_concurency = 1", 'Did you mean "max_concurrency"'),
        ("a.toml", CONSUMER + 'max_concurrency = "1"', "Remove the quotes"),
        ("a.json", "", "Syntax error on line 1"),
        ("a.toml", CONSUMER + CONSUMER, "a second consumer"),
        ("a.toml", CONSUMER + 'dead_letter_queue = "events"', "itself"),
        ("a.toml", '[[env.live.queues.consumers]]\nqueue = "events"', "Pass --env live"),
        ("a.toml", '[queues.consumers]\nqueue = "events"', "[[queues.consumers]]"),
        ("a.toml", '[[queue.consumers]]\nqueue = "events"', 'Did you mean "queues"'),
        ("a.toml", "[limits.queues.providers]\ncost_budget = -1", "cost_budget of limits.queues"),
        ("a.toml", "[limits.queues.providers]\nbudget = 1", 'Did you mean "cost_budget"'),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.yaml", "queues:", "must end in"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_cause(sqlite_url, write_file, name, text, message):
    App(sqlite_url).counts()
    assert message in Commands(sqlite_url)("deploy", write_file(text, name), status=1)


def test_messages_are_peeked_at_redriven_and_purged(app, batch_sizes, cli):
    app.queue("events").send_batch([{"id": 2**53 + 1}, "\x1b[31m[red]"])
    app.work(once=True)
    output = cli("messages", "peek", "events", "--failed")
    assert "9007199254740993" in output and "[red]" in output and "Fail: no" in output
    assert "\x1b" not in output
    assert cli.read_json("messages", "peek", "events", "--limit=1")[0]["body"] == {"id": 2**53 + 1}
    assert cli.read_json("messages", "redrive", "events") == {"redriven": 2}
    assert "give --to" in cli("messages", "redrive", "events")
    assert "Redrove 2 messages" in cli("messages", "redrive", "events", "--to", "providers")
    assert 'Did you mean "events"' in cli("messages", "purge", "evnets", status=1)
    assert cli.read_json("messages", "purge", "providers") == {"purged": 2}
    assert "no messages" in cli("messages", "peek", "providers")
