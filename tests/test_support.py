"""The tests' own instruments read true: a judge that sees nothing would pass everything."""

from support.joblog import JobLog


def test_peak_adds_up_only_the_spans_that_overlap(tmp_path):
    log = JobLog(tmp_path)
    with log.record_span(cost=2), log.record_span("other", cost=3):
        assert len(log.get_open_spans()) == 2
    with log.record_span(cost=4):
        pass
    assert (log.get_peak_cost(), log.get_peak_cost("job"), log.get_open_spans()) == (5, 4, [])
    assert log.get_peak_window_cost(3600) == 9


def test_holding_more_than_the_capacity_is_a_breach(tmp_path):
    log = JobLog(tmp_path)
    with log.hold_slots("pool", 5, cost=3):
        with log.hold_slots("pool", 5, cost=2):
            assert log.count_entries("breach") == 0
        with log.hold_slots("pool", 5, cost=3):
            assert log.count_entries("breach") == 1
