"""Text keys beside a trainer, which neither writes them nor is disturbed by them."""

import logging

import torch
from torch import nn

import serving_hooks
import trainer_hooks
from ps_client.sources.fleet import FleetSource


def network():
    return nn.ModuleDict({"item": nn.Embedding(8, 4)})


def train(to, steps, meanwhile=lambda stream: None):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with trainer_hooks.resume(model, optimizers=[optimizer], **to) as stream:
        first = stream.step
        for _ in range(steps):
            model["item"](torch.tensor([1, 2])).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            meanwhile(stream)
    return first, model


def test_a_trainer_takes_snapshots_while_keys_are_being_set(client, to):
    def name_a_row(stream):
        stream.flush()
        with client.writer() as other:  # as a call that is under way, and has not flushed
            client.set_keys("item", [stream.step], [f"k{stream.step}"])
            other.put("item#keys", [7], [[0]], 99)
            other.flush(settle=False)
            stream.snapshot(f"s{stream.step}")

    train(to, 2, name_a_row)
    progress = client.snapshots()[-1].progress
    assert (progress.step, progress.settled) == (2, True)
    assert client.get_keys("item", [1, 2], snapshot="s1") == ["k1", None]


def test_the_next_run_resumes_and_keeps_the_keys(client, to, caplog):
    train(to, 2)
    client.set_keys("item", [1], ["a"])
    with caplog.at_level(logging.WARNING):
        first, model = train(to, 1)
        trainer_hooks.restore(network(), **to)
    assert first == 2 and "#key" not in caplog.text
    assert not any(table.leftover for table in FleetSource.of(client).key_tables.values())
    assert client.get("item", keys=["a"]).rows.tolist() == model["item"].weight[1:2].tolist()


def test_a_replica_follows_a_model_that_has_keys(client, to):
    _, model = train(to, 2)
    client.set_keys("item", [1], ["a"])
    with serving_hooks.follow(served := network(), **to) as replica:
        replica.wait_until_ready()
        assert replica.step == 2 and torch.equal(served["item"].weight, model["item"].weight)
