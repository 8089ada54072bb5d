import pytest

from headrace.messaging.policy.retention import FlowMeter, forecast_expiry


@pytest.mark.parametrize(
    "backlog, oldest_age, arrival_rate, drain_rate, expected",
    [
        (0, 0, 10, 0, None),
        (500, 50, 10, 10, None),
        (500, 50, 5, 10, None),
        (500, 30, 10, 0, 70),
        (500, 150, 0, 10, 0),
        (2000, 0, 0, 10, 100),
        (500, 25, 20, 10, 150),
    ],
)
def test_forecast_returns_seconds_until_the_first_expiry(
    backlog, oldest_age, arrival_rate, drain_rate, expected
):
    assert forecast_expiry(100, backlog, oldest_age, arrival_rate, drain_rate) == expected


def test_rates_weight_recent_traffic():
    flow = FlowMeter()
    for second in range(1, 600):
        flow.record_messages(second, entered=100 if second < 100 else 10, left=5)
    assert flow.compute_rates(599) == pytest.approx((10, 5), rel=0.02)
