"""Writes that no hook sees, into tables that are not scanned."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec.modules.tensor_pool import TensorPool

import trainer_hooks
from ps_client import Client
from tests.support.ranks import pool_fixture
from tests.support.recsys import (
    ROWWISE_ADAGRAD,
    Model,
    dense_optimizer,
    flush_and_compare,
    shard,
    train,
)
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_same_bits, assert_server_has
from tests.trainer_hooks import test_collisions_and_pools as collisions
from tests.trainer_hooks.test_tbe import assert_exact, fit, make_tbe

pytestmark = pytest.mark.torchrec
ranks = pool_fixture(2)
LARGE = [(50_000, 8), (9, 4)]  # the first is larger than its sample


def load_in_place(to, folder):
    model = shard(Model(), {"a": "row_wise", "b": "column_wise"}, fused_params=ROWWISE_ADAGRAD)
    optimizer, fused = dense_optimizer(model), model.fused_optimizer
    with trainer_hooks.attach(model, **to, optimizer_state=True) as stream:
        train(model, optimizer, range(2))
        saved = flush_and_compare(stream, model)
        dcp.save({"model": model.state_dict(), "fused": fused.state_dict()}, checkpoint_id=folder)
        train(model, optimizer, range(2, 4))
        stream.flush()
        dcp.load({"model": model.state_dict()}, checkpoint_id=folder)
        assert_same_bits(flush_and_compare(stream, model), saved)
        dcp.load({"fused": fused.state_dict()}, checkpoint_id=folder)
    dist.barrier()
    assert stream.verify().ok


def test_a_distributed_checkpoint_reaches_the_server_with_its_optimizer_state(ranks, to, tmp_path):
    ranks.run(load_in_place, to, tmp_path)


def load_collisions_in_place(to, folder):
    model = collisions.shard_hashed()
    with trainer_hooks.attach(model, **to) as stream:
        for step in range(8):
            model(collisions.raw_ids_of_step(step)).sum().backward()
            if step == 2:
                dcp.save(model.state_dict(), checkpoint_id=folder)
        stream.flush()
        dcp.load(model.state_dict(), checkpoint_id=folder)
        state = flush_and_compare(stream, model)
        with Client(to["address"], to["model_name"]) as client:
            assert collisions.assert_raw_ids_match(client, state)


def test_raw_ids_follow_a_map_that_is_loaded_in_place(ranks, to, tmp_path):
    ranks.run(load_collisions_in_place, to, tmp_path)


@pytest.mark.parametrize(
    "write",
    [
        lambda large, small: large[12_345].fill_(7),
        lambda large, small: torch.nn.init.normal_(large),
        lambda large, small: large.data.mul_(2),
        lambda large, small: large.numpy()[1000:2000].fill(7),
        lambda large, small: small.data[2].fill_(7),
    ],
    ids=["one_row", "init", "data", "numpy", "data_of_a_trained_row"],
)
def test_a_write_is_sent_by_the_next_flush(to, client, write):
    tbe = make_tbe(LARGE)
    with trainer_hooks.attach(tbe, **to) as stream:
        fit(tbe, [1], [2])
        stream.flush()
        write(*tbe.split_embedding_weights())
    assert_exact(client, tbe)


def test_a_write_is_sent_without_a_flush(to, client):
    tbe = make_tbe()
    with trainer_hooks.attach(tbe, **to, interval=0.05) as stream:
        stream.flush()
        tbe.split_embedding_weights()[0][5] = 7
        wait_until(lambda: client.get("table_0", [5]).rows.min() == 7)


def test_a_table_that_is_written_at_every_step_is_not_sent_in_full_at_each(to, client):
    tbe = make_tbe(LARGE)
    with trainer_hooks.attach(tbe, **to, interval=600) as stream:
        stream.flush()
        for step in range(5):
            sent = stream.stats().rows_sent
            fit(tbe, [1], [2])
            tbe.split_embedding_weights()[0][100 + step] = 0
            stream.flush()
        assert stream.stats().rows_sent - sent == 3
    assert_exact(client, tbe)


@pytest.mark.parametrize("load", ["in_place", "load_state_dict"])
def test_a_load_before_the_first_step_is_sent_once(to, client, load):
    tbe, other = make_tbe(), make_tbe()
    with trainer_hooks.attach(tbe, **to) as stream:
        if load == "in_place":
            tbe.weights_host.data.copy_(other.weights_host)
        else:
            tbe.load_state_dict(other.state_dict())
        stream.flush()
        stream.flush()
        assert stream.stats().rows_sent == 29
    assert_exact(client, other)


def test_training_beside_the_checks_raises_no_false_alarm(to, client, monkeypatch):
    monkeypatch.setattr("trainer_hooks.capture.marked_part._SAMPLE_SECONDS", 0)
    tbe, generator = make_tbe([(300, 4), (300, 4)]), torch.Generator().manual_seed(0)
    with trainer_hooks.attach(tbe, **to, interval=0.001) as stream:
        for _ in range(500):
            fit(tbe, *torch.randint(300, (2, 5), generator=generator).tolist())
        stream.flush()
        assert stream.stats().full_sends == 2
    assert_exact(client, tbe)


def test_a_pool_tells_its_own_updates_from_other_writes(to, client):
    pool = TensorPool(50_000, 2, torch.float32, torch.device("cpu"))
    with trainer_hooks.attach(pool, **to) as stream:
        stream.flush()
        pool.update(torch.tensor([3]), torch.ones(1, 2))
        stream.flush()
        assert stream.stats().rows_sent == 50_001
        pool.state_dict()["_pool"][12_345] = 7
        pool.update(torch.tensor([4]), torch.ones(1, 2))
    assert_server_has(client, pool.state_dict())
