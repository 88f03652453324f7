"""The cache against a plain dict, with answers and changes arriving in every order."""

from collections import deque

import numpy as np
import pytest

from ps_core.batch import RowBatch
from ps_core.schema import NO_RAW_ID
from serving_hooks.cache.rows import LookupCache


def ids(*values):
    return np.array(values, np.int64)


def as_rows(values):
    return np.array(values, np.int64).reshape(-1, 1).view(np.uint8)


def fill(cache, keys):
    with cache.fetching() as fetch:
        cache.fill(fetch, keys, as_rows(keys), np.ones(len(keys), bool), None)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_once_the_changes_have_arrived_no_cached_row_is_out_of_date(seed, raw):
    rng = np.random.default_rng(seed)
    cache, everything = LookupCache(12, 8), np.arange(-10, 10)
    server = {}  # row id: (key, value)
    shards, calls = [deque(), deque()], []

    def answer(keys):
        by_key = {key: (row, value) for row, (key, value) in server.items()}
        rows, values = zip(*(by_key.get(key, (0, 0)) for key in keys), strict=True)
        return as_rows(values), np.array(values) != 0, ids(*rows) if raw else None

    def change(row, key, value):
        batch = RowBatch(ids(row), as_rows([value]), ids(0), raw_ids=ids(key) if raw else None)
        server[row] = key, value
        if key == NO_RAW_ID and (not raw or rng.random() < 0.5):
            batch = batch.take(slice(0), deleted=ids(row))
        if key == NO_RAW_ID:
            del server[row]
        shards[row % 2].append(batch)

    for value in range(1, 1500):
        action, key = rng.integers(8), int(rng.choice(everything))
        row = int(rng.integers(8)) if raw else key
        if action < 2:
            for other in [r for r, (k, _) in server.items() if k == key and r != row]:
                change(other, NO_RAW_ID, value)
            change(row, key if rng.random() < 0.8 else NO_RAW_ID, value)
        elif action < 4 and (queue := shards[rng.integers(2)]):
            batch = queue.popleft()
            cache.apply(batch)
        elif action < 6:
            keys = rng.choice(everything, rng.integers(1, 16), replace=False)
            if len(keys := keys[cache.read(keys)[1]]):
                context = cache.fetching()
                calls.append((context, context.__enter__(), keys, *answer(keys)))
        elif calls:
            context, *arguments = calls.pop(rng.integers(len(calls)))
            cache.fill(*arguments)
            context.__exit__(None, None, None)
        assert len(cache) <= 12
        if not any(shards):
            rows, lacking, _ = cache.read(everything)
            np.testing.assert_array_equal(rows[~lacking], answer(everything)[0][~lacking])


def test_the_least_recently_used_rows_make_room():
    cache = LookupCache(4, 8)
    fill(cache, ids(1, 2, 3, 4))
    cache.read(ids(1, 3))
    fill(cache, ids(5, 6))
    assert cache.read(np.arange(1, 7))[1].tolist() == [False, True, False, True, False, False]


def test_an_answer_from_before_a_new_copy_is_served_but_not_kept():
    cache = LookupCache(4, 8)
    with cache.fetching() as fetch:
        cache.start_copy(0)
        served = cache.fill(fetch, ids(1), as_rows([9]), np.array([True]), None)
    assert (served.view(np.int64).item(), len(cache)) == (9, 0)
