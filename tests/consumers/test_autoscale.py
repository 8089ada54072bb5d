from statistics import mean, median

import pytest

from headrace.policy.autoscale import HALF_LIFE
from support.consumer_simulation import Simulation

seeds = pytest.mark.parametrize("seed", range(3))


def make_downstream(seconds, fails=lambda simulation, ids: False, failure_seconds=None):
    def call_downstream(simulation, ids):
        failed = fails(simulation, ids)
        duration = failure_seconds if failed and failure_seconds is not None else seconds
        return duration * simulation.random.uniform(0.95, 1.05), failed

    return call_downstream


def make_overload_check(capacity):
    return lambda simulation, ids: len(simulation.running) >= capacity


@seeds
def test_concurrency_converges_to_the_arrival_rate(seed):
    simulation = Simulation(seed, make_downstream(5))
    simulation.advance_time(120, rate=100)
    steady_state = simulation.list_concurrency(since=20)
    assert median(steady_state) in (5, 6)
    assert 4 <= min(steady_state) <= max(steady_state) <= 7
    assert max(backlog for _, _, backlog, _ in simulation.samples) < 800


@seeds
def test_backlog_scales_concurrency_up_before_the_first_batch_ends(seed):
    simulation = Simulation(seed, make_downstream(10))
    simulation.send_batches(200)
    simulation.advance_time(7)
    assert not simulation.invocations
    assert len(simulation.running) == 200


def test_max_concurrency_bounds_the_ramp():
    simulation = Simulation(0, make_downstream(1), max_concurrency=3)
    simulation.send_batches(200)
    simulation.advance_time(10)
    assert max(simulation.list_concurrency()) == 3


@seeds
@pytest.mark.parametrize("seconds, failure_seconds", [(1, 0), (1, 1), (0.1, 0), (0.1, 0.1), (3, 0)])
def test_concurrency_converges_to_the_downstream_capacity(seed, seconds, failure_seconds):
    simulation = Simulation(
        seed, make_downstream(seconds, make_overload_check(10), failure_seconds), batch_size=10
    )
    simulation.send_batches(1000)
    simulation.advance_time(60 * seconds)
    assert 8.5 <= mean(simulation.list_concurrency(since=20 * seconds)) <= 12
    assert simulation.compute_success_rate() >= 0.8


@seeds
@pytest.mark.parametrize("seconds, failure_seconds", [(1, 0), (1, 1), (10, 2)])
def test_an_outage_takes_concurrency_to_one_and_recovery_is_quick(seed, seconds, failure_seconds):
    down = make_downstream(
        seconds, lambda simulation, ids: 5 < simulation.now < 60, failure_seconds
    )
    simulation = Simulation(seed, down, batch_size=10, max_concurrency=100)
    simulation.send_batches(3000)
    simulation.advance_time(60)
    assert max(simulation.list_concurrency(since=35)) == 1
    while simulation.invocations[-1].failed:
        simulation.advance_time(0.1)
    simulation.advance_time(6)
    assert len(simulation.running) == 100


def test_an_outage_does_not_use_up_the_deliveries_of_the_backlog():
    simulation = Simulation(0, make_downstream(0, lambda simulation, ids: True), batch_size=10)
    simulation.send_batches(1000)
    simulation.advance_time(120)
    assert len(simulation.invocations) < 100
    assert not simulation.failed_ids


@seeds
def test_the_ceiling_rises_again_when_the_downstream_grows(seed):
    grows = make_downstream(
        1,
        lambda simulation, ids: simulation.now < 20 and make_overload_check(10)(simulation, ids),
        0,
    )
    simulation = Simulation(seed, grows, batch_size=10, max_concurrency=100)
    simulation.send_batches(3000)
    simulation.advance_time(45)
    assert len(simulation.running) == 100


@seeds
@pytest.mark.parametrize("batches", [1, 3, 500])
def test_one_poison_message_fails_alone_and_does_not_reduce_the_ceiling(seed, batches):
    simulation = Simulation(
        seed, make_downstream(1, lambda simulation, ids: 42 in ids), max_concurrency=20
    )
    simulation.send_batches(batches)
    simulation.advance_time(100)
    assert simulation.failed_ids == [42]
    ceilings = [ceiling for at, *_, ceiling in simulation.samples if at < HALF_LIFE]
    assert ceilings == sorted(ceilings)
    assert not simulation.autoscaler.reduced_at


@seeds
def test_a_few_random_failures_do_not_hold_concurrency_down(seed):
    flaky = make_downstream(1, lambda simulation, ids: simulation.random.random() < 0.03)
    simulation = Simulation(seed, flaky, batch_size=10, max_concurrency=50)
    simulation.send_batches(2000)
    simulation.advance_time(30)
    assert mean(simulation.list_concurrency(since=10)) > 45


@pytest.mark.parametrize("capacity", [3, 250])
def test_a_burst_after_an_idle_period_ramps_up_as_the_first_did(capacity):
    simulation = Simulation(0, make_downstream(1, make_overload_check(capacity), 0), batch_size=1)
    simulation.send_batches(600 if capacity == 250 else 30)
    simulation.advance_time(500)
    simulation.downstream = make_downstream(10)
    simulation.send_batches(200)
    simulation.advance_time(0.5)
    assert len(simulation.running) <= 8
    simulation.advance_time(6)
    assert len(simulation.running) == 200


def test_a_ceiling_that_long_invocations_use_does_not_decay():
    simulation = Simulation(0, make_downstream(150), batch_size=1, max_concurrency=16)
    simulation.send_batches(100)
    simulation.advance_time(330)
    assert {ceiling for at, *_, ceiling in simulation.samples if at > 5} == {16}
