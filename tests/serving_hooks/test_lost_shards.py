"""Followers of a fleet in which one shard has lost history."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn

import serving_hooks
from ps_client import Client, TableSchema, errors
from tests.support.servers import wait_until

pytestmark = [pytest.mark.torchrec, pytest.mark.slow]

IDS = torch.arange(100)
CHOICES = [{}, {"label": "production"}, {"label": "latest"}, {"snapshot": "s1"}]


def fill(client, value):
    with client.writer(takeover=True) as writer:
        writer.declare(TableSchema("words", 2, num_rows=len(IDS)), replace=True)
        writer.put("words", IDS, np.full((len(IDS), 2), value, np.float32), value)
        writer.end_replace("words")


@pytest.fixture
def shards(start_fleet):
    return start_fleet([1, 1])


@pytest.fixture
def client(shards):
    with Client(shards[0].address) as client:
        fill(client, 1)
        client.promote(client.create_snapshot("s1").name)
        yield client


def values(model, ids=IDS):
    return model["words"](ids).unique().tolist()


def test_replicas_keep_what_they_serve_and_name_the_loss_until_it_is_refilled(shards, client):
    def start(choice):
        model = nn.ModuleDict({"words": nn.Embedding(len(IDS), 2)})
        return model, stack.enter_context(serving_hooks.follow(model, client.address, **choice))

    with ExitStack() as stack:
        old = [start(choice) for choice in CHOICES]
        for _, replica in old:
            replica.wait_until_ready(60)
        shards[1].wipe()
        shards[1].start()
        new = [start(choice) for choice in CHOICES]
        for _, replica in old + new:
            wait_until(lambda replica=replica: "lost history" in replica.stats().waiting_for)
        assert [(values(model), replica.ready) for model, replica in old] == [([1], True)] * 4
        assert [(replica.ready, replica.error) for _, replica in new] == [(False, None)] * 4

        fill(client, 2)
        client.promote(client.create_snapshot("s2").name)
        for model, replica in old[:3] + new[:3]:
            replica.wait_for_step(2, 60)
            assert (values(model), replica.stats().waiting_for) == ([2], "")


def test_a_cache_names_the_loss_and_still_fetches_from_the_other_shard(shards, client):
    model = nn.ModuleDict({"words": serving_hooks.CachedEmbeddingBag(2, 200, mode=None, timeout=5)})
    on_first = IDS[client.placement().shard_of(IDS) == 0]
    with serving_hooks.follow(model, client.address) as replica:
        replica.wait_until_ready(60)
        shards[1].wipe()
        shards[1].start()
        wait_until(lambda: "lost history" in replica.stats().waiting_for)
        for _ in range(2):
            with pytest.raises(errors.PSError, match="lost history"):
                values(model)
        wait_until(lambda: 0 not in replica._follower._sink._fetcher._probes)
        assert values(model, on_first) == [1]
