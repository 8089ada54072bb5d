"""A short campaign passes, and fails against a Headrace with a safeguard taken out."""

import pytest

from chaos import faults
from chaos.campaign import Campaign
from chaos.charges import ChargingRuns


@pytest.mark.timeout(240)
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_promises_hold_through_every_kind_of_fault(database, tmp_path):
    kind_count = len(faults.MACHINE_FAULTS[database] | faults.SHARED_FAULTS[database])
    campaign = Campaign(database, tmp_path, jobs=3000, faults=kind_count, seed=1)
    assert campaign.run() == []
    assert len(campaign.fault_counts) == kind_count


@pytest.mark.timeout(240)
def test_checker_reports_a_removed_admission_lock(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("chaos.campaign.PROGRESS_TIMEOUT", 10)
    load = {"jobs": 100_000, "faults": 25, "seed": 1, "only": {faults.cut_connections: 1}}
    # The races can also strand jobs before a limit is passed. That fails the campaign too.
    violation = "stuck"
    while violation.startswith("stuck"):
        directory = tmp_path_factory.mktemp("unlocked")
        [violation, *_] = Campaign(
            "postgres", directory, sabotage="remove_admission_lock", **load
        ).run()
    assert violation.startswith("limit passed")


def test_checker_reports_a_removed_version_check(tmp_path):
    load = {"jobs": 100_000, "faults": 25, "seed": 1, "only": {faults.lower_limit: 1}}
    campaign = Campaign("sqlite", tmp_path, sabotage="remove_version_check", **load)
    assert campaign.run()[0].startswith("limit passed")


def test_checker_reports_removed_fencing(tmp_path):
    only = {faults.lower_limit: 1, faults.freeze_supervisor_of_a_long_job: 5}
    campaign = Campaign(
        "postgres", tmp_path, jobs=15_000, faults=30, seed=1, only=only, sabotage="remove_fencing"
    )
    assert campaign.run()[0].startswith("limit passed")


def test_checker_reports_dropped_charges(tmp_path):
    only = {faults.kill_worker_after_charge: 1}
    campaign = Campaign(
        "sqlite", tmp_path, jobs=0, faults=1, seed=1, only=only, sabotage="drop_charges"
    )
    violations = [item.partition(" has ")[0] for item in campaign.run()]
    [run] = campaign.get_workload(ChargingRuns).acknowledged.values()
    subjects = ["usage", "the rate window", f"the budget of run {run.id}"]
    assert violations[:3] == [f"uncounted: {subject}" for subject in subjects]
