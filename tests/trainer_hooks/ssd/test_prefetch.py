"""A prefetch stores ahead of time the rows that its batch will evict."""

import threading

import numpy as np
import pytest
import torch

from ps_core.errors import ExhaustedError
from tests.support.ssd import touch
from trainer_hooks import SSDTable
from trainer_hooks.ssd.keyspace import Keyspace

TABLE = SSDTable("user", 4, 8)
OLD, NEW = np.arange(8), np.arange(10, 18)


def prefetch_and_wait(bags, ids):
    bags.prefetch(torch.tensor(ids), torch.arange(len(ids) + 1))
    bags._cache._prefetcher._making_room.result(60)


def move_on(bags):
    """An empty lookup, since the rows of the last one are never taken to be next to go."""
    bags(torch.zeros(0, dtype=torch.int64), torch.zeros(2, dtype=torch.int64))


def test_the_lookup_that_evicts_rows_does_not_write_them(open_bags, monkeypatch):
    bags = open_bags(TABLE, learning_rate=1.0)
    touch(bags, OLD)
    move_on(bags)
    writers, put = [], Keyspace.put
    monkeypatch.setattr(
        Keyspace, "put", lambda *a: writers.append(threading.get_ident()) or put(*a)
    )
    prefetch_and_wait(bags, NEW)
    touch(bags, NEW)
    assert len(writers) == 1 and threading.get_ident() not in writers
    assert np.array_equal(bags.get("user", OLD).rows, TABLE.initial_rows(OLD) - 1)


@pytest.mark.parametrize("passes", [1, 2])
def test_a_row_is_not_taken_for_stored_while_its_update_is_under_way(open_bags, passes):
    bags = open_bags(TABLE, learning_rate=1.0)
    output = bags(torch.tensor(OLD), torch.arange(9))
    move_on(bags)
    output.grad_fn.register_prehook(lambda _: prefetch_and_wait(bags, NEW))
    for _ in range(passes):
        output.sum().backward(retain_graph=True)
    touch(bags, NEW)
    assert np.allclose(bags.get("user", OLD).rows, TABLE.initial_rows(OLD) - passes)


def test_a_write_that_fails_ahead_of_time_is_logged_and_the_lookup_raises(
    open_bags, monkeypatch, caplog
):
    def full(*_):
        raise ExhaustedError("the disk is full")

    bags = open_bags(TABLE, learning_rate=1.0)
    touch(bags, OLD)
    move_on(bags)
    with monkeypatch.context() as patch:
        patch.setattr(Keyspace, "put", full)
        prefetch_and_wait(bags, NEW)
        assert "the disk is full" in caplog.text
        with pytest.raises(ExhaustedError):
            touch(bags, NEW)
    touch(bags, NEW)
    assert np.array_equal(bags.get("user", OLD).rows, TABLE.initial_rows(OLD) - 1)


@pytest.mark.parametrize("meanwhile", ["nothing", "eviction", "reset", "reuse of the buffer"])
def test_a_lookup_gets_its_own_rows_whatever_came_after_its_prefetch(open_bags, meanwhile):
    bags = open_bags(TABLE, learning_rate=1.0)
    touch(bags, OLD)
    ids, offsets = torch.tensor([6, 7, 10, 10]), torch.arange(5)
    bags.prefetch(ids, offsets)
    if meanwhile == "eviction":
        touch(bags, NEW + 10)
    elif meanwhile == "reset":
        bags.reset()
    elif meanwhile == "reuse of the buffer":
        ids.copy_(torch.tensor([11, 1, 0, 12]))
    trained = np.isin(ids, OLD)[:, None] & (meanwhile != "reset")
    assert np.allclose(bags(ids, offsets).detach(), TABLE.initial_rows(ids.numpy()) - trained)
