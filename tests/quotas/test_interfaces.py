"""Quotas through the command line, deploy files, the JSON API and metrics, on both databases."""

import pytest

from headrace import QuotaExceeded

ACME = "group:tenant:acme"


@pytest.fixture
def spend(app):
    """A task of an app that a supervisor has registered, and whose code declares no quota."""
    app.group("tenant:*")
    app.group("provider")
    app.define_plan("pro", quota={"cents": "2000/month"})
    task = app.task(
        lambda cents: None,
        name="spend",
        concurrency_group=["tenant:acme", "provider"],
        cost_units={"cents": lambda cents: cents},
    )
    task.enqueue(120)
    app.work(once=True)
    return task


@pytest.mark.parametrize("flag", ["--rate=fast", "--add-credit=cnets=5"])
def test_command_line_changes_nothing_if_one_flag_is_rejected(app, spend, cli, flag):
    before = app.limits(ACME)
    assert flag.split("=")[1] in cli("limit", ACME, "--plan=pro", "--weight=7", flag, status=2)
    after = app.limits(ACME)
    assert (after.plan, after.override) == (before.plan, before.override)


def test_command_line_sets_a_plan_credit_and_a_quota(app, spend, cli):
    for _ in range(2):
        output = cli("limit", ACME, "--plan=pro", "--add-credit=cents=50", "--idempotency-key=k")
    assert "120 of 2000/month cents, 50 in credit" in output and "pro" in output
    anchor = "2027-01-17T00:00:00[Europe/Vilnius]"
    flags = ["--quota=cents=0/month", f"--quota-anchor={anchor}", "--on-quota-exceeded=wait"]
    assert cli.read_json("limit", ACME, *flags)["override"] == {
        "quota": {"cents": "0/month"},
        "quota_anchor": anchor,
        "on_quota_exceeded": "wait",
    }
    job = spend.enqueue(10)
    app.work(once=True)
    assert "0 cents left of its quota of 0/month" in cli("why", job.id)
    assert "120 of 0/month cents" in cli("status")
    assert cli.read_json("limit", ACME, "--plan=none", "--reset")["caps"] == []
    assert 'Did you mean "pro"' in cli("limit", ACME, "--plan=por", status=2)


def test_deploy_file_adds_a_quota_that_counts_earlier_spend(app, spend, cli, tmp_path):
    path = tmp_path / "headrace.toml"
    path.write_text(
        '[limits.groups."tenant:*"]\n'
        'quota = { cents = "150/month" }\n'
        "quota_anchor = 2027-01-17T00:00:00+02:00\n"
    )
    assert len(cli.read_json("deploy", str(path))["changes"]) == 2
    assert cli.read_json("deploy", str(path))["changes"] == []
    with pytest.raises(QuotaExceeded, match="30 cents left"):
        spend.enqueue(31)


def test_deploy_file_assigns_a_plan_and_removes_only_its_own(app, spend, cli, tmp_path):
    path = tmp_path / "headrace.toml"
    table = '[limits.groups."tenant:acme"]\n'

    def deploy_text(text, *flags):
        path.write_text(text)
        changes = cli.read_json("deploy", str(path), *flags)["changes"]
        return [(change["setting"], change["old"], change["new"]) for change in changes]

    assert deploy_text(table + 'plan = "pro"', "--dry-run") == [("plan", None, "pro")]
    assert app.get_quota(ACME) == {}
    assert deploy_text(table + 'plan = "pro"') == [("plan", None, "pro")]
    assert app.get_quota(ACME)["cents"].remaining == 1880
    assert deploy_text("") == [("plan", "pro", None)]
    assert app.get_quota(ACME) == {}

    deploy_text(table + 'plan = "pro"')
    app.set_plan(ACME, "pro")
    assert deploy_text("") == []
    path.write_text(table + 'plan = "por"')
    assert 'Did you mean "pro"' in cli("deploy", str(path), "--dry-run", status=1)


def test_json_api_changes_a_quota_and_metrics_report_it(app, spend, site):
    name = "group:provider"
    assert site.post("/api/limit/plan", name=name, plan="pro")["plan"] == "pro"
    site.post("/api/limit/set", name=name, quota={"cents": "200/week"})
    site.post("/api/limit/credit", name=name, amounts={"cents": 5}, idempotency_key="k")
    quota = site.get("/api/limit/quota", name=name)["cents"]
    assert (quota["limit"], quota["used"], quota["remaining"]) == (200, 120, 85)
    usage = site.get("/api/usage", by="group", group="tenant:*")
    assert {name: used["cost"]["cents"] for name, used in usage.items()} == {"tenant:acme": 120}
    labels = f'{{limit="{name}",meter="cents",period_seconds="0",setting="quota"}}'
    metrics = site.client.get("/metrics").text
    assert f"headrace_limit_used{labels} 120.0" in metrics
    assert f"headrace_limit_allowed{labels} 205.0" in metrics
    assert site.client.get("/limit", params={"name": name}).status_code == 200


def test_show_prints_a_run_that_a_quota_failed(app, spend, cli):
    @app.workflow
    async def overspend(wf) -> None:
        await wf.step(spend, 10)

    run = overspend.dispatch()
    app.set_limit(ACME, quota={"cents": "0/month"})
    app.work(once=True)
    with pytest.raises(QuotaExceeded) as raised:
        run.result(0)
    output = cli("show", run.id)
    assert "overspend" in output and str(raised.value) in output.partition("Error\n")[2]
