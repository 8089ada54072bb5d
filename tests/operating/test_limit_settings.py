"""Token buckets, weights and tenants can be set and seen through every operator interface."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

KEY = "group:provider"
OVERRIDE = {"rate": ["9/h", "600/h burst 20"], "weight": 5, "tenant": True}


@pytest.fixture(autouse=True)
def declare_group(app):
    app.group("provider")
    app.task(name="call", concurrency_group="provider")(lambda: None).enqueue_many([()] * 3)
    app.work(once=True)


def test_command_line_sets_and_shows_them(cli):
    flags = ["--rate", "9/h", "--rate", "600/h burst 20", "--weight", "5", "--tenant", "true"]
    assert cli.read_json("limit", KEY, *flags)["override"] == OVERRIDE
    rows = cli.read_rows("limit", KEY)
    assert "weight 5" in rows
    assert any(row.endswith("3 of 600/h burst 20") for row in rows)
    assert any("3 of 600/h burst 20" in row for row in cli.read_rows("status"))
    assert cli.read_json("limit", KEY, "--reset")["attributes"]["weight"] == 1


def test_deploy_file_sets_and_reverts_them(app, cli, tmp_path):
    path = tmp_path / "headrace.toml"
    path.write_text(
        '[limits.groups.provider]\nrate = ["9/h", "600/h burst 20"]\nweight = 5\ntenant = true'
    )
    cli("deploy", str(path))
    assert app.limits(KEY).override == OVERRIDE
    assert cli.read_rows("deploy", str(path)) == ["Nothing to change."]
    path.write_text("")
    cli("deploy", str(path))
    assert app.limits(KEY).override == {}


def test_json_api_sets_them_and_metrics_stay_unique(site):
    status = site.post("/api/limit/set", name=KEY, **OVERRIDE)
    assert status["override"] == OVERRIDE
    assert [(cap["allowed"], cap["refill"]) for cap in status["caps"]] == [(9, None), (20, 600)]
    assert "refills by 600 in" in site.client.get("/limit", params={"name": KEY}).text

    families = text_string_to_metric_families(site.client.get("/metrics").text)
    [family] = [family for family in families if family.name == "headrace_limit_allowed"]
    assert [sample.value for sample in family.samples] == [9]
