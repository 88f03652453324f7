import time
from collections import Counter

import numpy as np
import pytest
import torch

from tests.support.ssd import contents, touch
from trainer_hooks import SSDTable


def ids_in(bags):
    return list(contents(bags)["user"])


def test_an_id_gets_its_row_at_its_nth_sighting(open_bags):
    table = SSDTable("user", 4, 8, admit_after=3)
    bags = open_bags(table, learning_rate=1.0)
    touch(bags, [1, 2, 2, 3, 3, 3])
    assert ids_in(bags) == [3]
    with torch.no_grad():
        bags(torch.tensor([1, 1, 1]), torch.arange(4))
    untrained = touch(bags, [1, 2])
    assert np.array_equal(untrained, table.initial_rows(np.array([1, 2])))
    assert ids_in(bags) == [2, 3]


def test_ids_that_are_not_admitted_do_not_push_rows_out_of_the_cache(open_bags):
    bags = open_bags(SSDTable("user", 4, 8, admit_after=2))
    touch(bags, [-1, -1, -2, -2])
    for step in range(20):
        touch(bags, list(range(4 * step, 4 * step + 4)))
    misses = bags._cache.misses[0]
    touch(bags, [-1, -2])
    assert bags._cache.misses[0] == misses


def test_an_expired_id_that_returns_starts_afresh(open_bags):
    table = SSDTable("user", 4, 8, expire_steps=2)
    bags = open_bags(table, optimizer="adagrad", expire_every=1)
    touch(bags, [1])
    after_one_step = contents(bags)["user"][1]
    for _ in range(2):
        touch(bags, [2])
        assert ids_in(bags) == [1, 2]
    touch(bags, [2])
    assert ids_in(bags) == [2]
    touch(bags, [1])
    assert contents(bags)["user"][1] == after_one_step


def test_rows_expire_by_time(open_bags, monkeypatch):
    bags, start = open_bags(SSDTable("user", 4, 2, expire_seconds=3600)), time.time()
    for minutes, ids in ((0, [1, 2]), (30, [3, 4]), (50, [2])):
        monkeypatch.setattr(time, "time", lambda now=start + 60 * minutes: now)
        touch(bags, ids)
    assert bags.expire() == 0
    monkeypatch.setattr(time, "time", lambda: start + 60 * 100)
    assert bags.expire() == 3
    assert ids_in(bags) == [2]


def test_expiry_that_is_turned_on_later_knows_the_age_of_old_rows(open_bags):
    with open_bags(SSDTable("user", 4, 2)) as bags:
        for row_id in (5, -4, 3, 9):
            touch(bags, [row_id])
    bags = open_bags(SSDTable("user", 4, 2, max_rows=2))
    assert bags.expire() == 2
    assert ids_in(bags) == [3, 9]


@pytest.mark.parametrize(
    "rules",
    [
        {"expire_steps": 7},
        {"max_rows": 25},
        {"admit_after": 2, "expire_steps": 9},
        {"admit_after": 3, "max_rows": 12, "expire_steps": 20},
    ],
)
def test_rows_come_and_go_as_in_a_plain_model(open_bags, monkeypatch, rules):
    monkeypatch.setattr("trainer_hooks.ssd.keyspace._AGE_PAGE", 4)
    table = SSDTable("user", 4, 12, init_range=(0, 0), **rules)
    options = {"expire_every": 3, "learning_rate": 1.0}
    bags, random = open_bags(table, **options), np.random.default_rng(0)
    rows, sightings = {}, {}  # to (the step last seen, a count)
    for step in range(120):
        if step and step % 3 == 0:
            for known in (rows, sightings):
                newest = sorted(known, key=lambda i, known=known: (known[i][0], i), reverse=True)
                for place, row_id in enumerate(newest):
                    too_old = step - known[row_id][0] >= rules.get("expire_steps", 999)
                    if too_old or place >= rules.get("max_rows", 999):
                        del known[row_id]
        ids = random.integers(0, 60, 10).tolist()
        for row_id, count in Counter(ids).items():
            sighted = sightings.pop(row_id, (0, 0))[1] + count
            if row_id in rows or sighted >= table.admit_after:
                rows[row_id] = step + 1, rows.get(row_id, (0, 0))[1] + count
            else:
                sightings[row_id] = step + 1, sighted
        bags.prefetch(torch.tensor(ids), torch.arange(11))
        touch(bags, ids)
        got = bags.get("user", np.arange(60))
        assert {i: -got.rows[i, 0] for i in np.flatnonzero(got.found)} == {
            row_id: count for row_id, (_, count) in rows.items()
        }
        assert bags.count("user") == len(rows)
        if step % 25 == 24:
            bags.close()
            bags = open_bags(table, **options)
