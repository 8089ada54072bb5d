import random

import pytest

from headrace.messaging.policy.batching import (
    BATCH_BYTES,
    MessageRange,
    pack_batches,
    shrink_batch_size,
)


def make_range(first_id, count, due_at=0.0, max_batch_size=0, size=1):
    return MessageRange(first_id, [size] * count, 0.0, 0.0, due_at, max_batch_size=max_batch_size)


def list_ids(message_ranges):
    return [
        id
        for message_range in message_ranges
        for id in range(message_range.first_id, message_range.last_id + 1)
    ]


def test_a_batch_that_raised_shrinks_geometrically():
    assert [shrink_batch_size(100, 3), shrink_batch_size(22, 2), shrink_batch_size(5, 1)] == [
        22,
        5,
        1,
    ]


@pytest.mark.parametrize("size", [1, 2, 10, 100, 10_000])
@pytest.mark.parametrize("retries", [1, 2, 3, 100])
def test_last_delivery_has_a_batch_size_of_one(size, retries):
    for attempts_left in range(retries, 0, -1):
        size = shrink_batch_size(size, attempts_left)
    assert size == 1


def test_a_full_batch_is_due_at_once_and_the_tail_after_the_timeout():
    batches = pack_batches(
        [make_range(0, 7, due_at=1), make_range(100, 6, due_at=2)], 10, 5, max_batches=9
    )
    assert [(batch.message_count, batch.due_at) for batch in batches] == [(10, 2), (3, 7)]


def test_large_bodies_close_a_batch_early():
    batches = pack_batches([make_range(0, 5, size=BATCH_BYTES // 2)], 10, 5, max_batches=9)
    assert [batch.message_count for batch in batches] == [2, 2, 1]


def test_packing_reads_no_more_than_it_needs():
    message_ranges = iter([make_range(100 * n, 1) for n in range(1000)])
    pack_batches(message_ranges, 10, 5, max_batches=2)
    assert len(list(message_ranges)) == 980


@pytest.mark.parametrize("seed", range(20))
def test_every_message_is_packed_once_and_within_its_max_batch_size(seed):
    rng = random.Random(seed)
    message_ranges = [
        make_range(100 * n, rng.randint(1, 100), n, rng.choice([0, 1, 5])) for n in range(30)
    ]
    batches = pack_batches(message_ranges, 20, 5, max_batches=10_000)
    assert sorted(id for batch in batches for id in list_ids(batch.message_ranges)) == list_ids(
        message_ranges
    )
    for batch in batches:
        (max_batch_size,) = {message_range.max_batch_size for message_range in batch.message_ranges}
        assert 0 < len(list_ids(batch.message_ranges)) <= (max_batch_size or 20)
