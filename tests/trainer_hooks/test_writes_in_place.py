"""Writes that no hook sees, into tables that only a flush or a snapshot scans."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType as OptimType
from torch import nn
from torchrec.modules.tensor_pool import TensorPool

import trainer_hooks
from ps_client import Client
from tests.support import collisions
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
from tests.support.tbes import assert_exact, fit, make_tbe
from trainer_hooks.capture import tensor_part

pytestmark = pytest.mark.torchrec
ranks = pool_fixture(2)
LARGE = [(50_000, 8), (9, 4)]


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


WRITES = {
    "one_row": lambda large, small: large[12_345].fill_(7),
    "init": lambda large, small: torch.nn.init.normal_(large),
    "data": lambda large, small: large.data[49_999, 3].neg_(),
    "numpy": lambda large, small: large.numpy()[1001].fill(7),
    "data_of_a_trained_row": lambda large, small: small.data[2].fill_(7),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_sent_by_the_next_flush(to, client, write):
    tbe = make_tbe(LARGE)
    with trainer_hooks.attach(tbe, **to) as stream:
        fit(tbe, [1], [2])
        stream.flush()
        WRITES[write](*tbe.split_embedding_weights())
    assert_exact(client, tbe)


@pytest.mark.parametrize("seed", range(3))
def test_snapshots_hold_hidden_writes_to_rows_and_optimizer_state(to, client, monkeypatch, seed):
    monkeypatch.setattr(tensor_part, "_RESTING_CHUNK_BYTES", 4096)
    fused = make_tbe([(700, 4)], optimizer=OptimType.EXACT_ROWWISE_ADAGRAD)
    model = nn.ModuleDict({"fused": fused, "sparse": nn.Embedding(700, 4, sparse=True)})
    model["dense"] = nn.Linear(1, 5003)  # whose bias ends within a row
    adagrad = torch.optim.Adagrad([model["sparse"].weight])
    weight, rng = model["sparse"].weight, np.random.default_rng(seed)
    tables = {
        "fused.table_0": (*fused.split_embedding_weights(), *fused.split_optimizer_states()[0]),
        "sparse": (weight, adagrad.state[weight]["sum"]),
    }
    tensors = [*tables["fused.table_0"], *tables["sparse"], model["dense"].bias]
    with trainer_hooks.attach(model, **to, optimizers=[adagrad], interval=0.001) as stream:
        for _ in range(8):
            ids = torch.from_numpy(rng.integers(700, size=20))
            adagrad.zero_grad()
            (fused(ids, torch.arange(21)) + model["sparse"](ids)).square().sum().backward()
            adagrad.step()
            for tensor in tensors:
                tensor.detach().numpy()[[ids[0], *rng.integers(len(tensor), size=2)]] += 1
            name = stream.async_snapshot().result(60).name
            for table, (rows, state) in tables.items():
                (batch,) = client.scan(table, snapshot=name, state=True)
                assert batch.rows.tolist() == rows.tolist()
                assert [each.tolist() for each in batch.state.values()] == [state.tolist()]
            bias = client.get(
                "dense.bias", range(client.table("dense.bias").num_rows), snapshot=name
            )
            assert bias.rows.ravel()[:5003].tolist() == model["dense"].bias.tolist()


def test_a_write_that_is_undone_after_its_row_was_sent_is_sent_again(to, client):
    tbe = make_tbe()
    rows = tbe.split_embedding_weights()[0].numpy()
    with trainer_hooks.attach(tbe, **to, every_steps=1) as stream:
        stream.flush()
        before = rows[1].copy()
        fit(tbe, [1], [2])
        wait_until(lambda: stream.stats().run_step == 1)
        rows[1] = before
    assert_exact(client, tbe)


def test_the_check_sends_only_the_rows_that_differ(to):
    tbe = make_tbe(LARGE)
    with trainer_hooks.attach(tbe, **to, interval=600) as stream:
        stream.flush()
        sent = stream.stats().rows_sent
        fit(tbe, [1], [2])
        tbe.split_embedding_weights()[0].data[[1, 777, 40_000]] = 0
        stream.flush()
        stream.flush()
        assert stream.stats().rows_sent - sent == 4


@pytest.mark.parametrize(("check_rows", "bits"), [(True, 65), (False, 1)])
def test_the_check_takes_eight_bytes_a_row(to, check_rows, bits):
    tbe = make_tbe([(8000, 4)])
    with trainer_hooks.attach(tbe, **to, check_rows=check_rows):
        assert trainer_hooks.memory_report(tbe).total(kind="streaming").ram == 1000 * bits


@pytest.mark.parametrize("write", ["one_row", "init"])
def test_unchecked_a_write_that_torch_counts_is_still_sent(to, client, write):
    tbe = make_tbe(LARGE)
    with trainer_hooks.attach(tbe, **to, check_rows=False) as stream:
        stream.flush()
        WRITES[write](*tbe.split_embedding_weights())
    assert_exact(client, tbe)


def test_rows_that_pruning_resets_are_sent_without_a_flush(to, client, monkeypatch):
    """FBGEMM has the op only for CUDA, so a stand-in zeroes the rows past torch's count."""
    tbe = make_tbe(optimizer=OptimType.EXACT_ROWWISE_ADAGRAD)
    tables = [rows.numpy() for rows in tbe.split_embedding_weights()]
    zero = lambda **_: tables[1][3].fill(0)  # noqa: E731
    monkeypatch.setattr(torch.ops.fbgemm, "reset_weight_momentum", zero, raising=False)
    with trainer_hooks.attach(tbe, **to, interval=0.01, check_rows=False) as stream:
        stream.flush()
        arguments = [7, 7, 3], [0, 2, 3], [1], [1]
        tbe.reset_embedding_weight_momentum(*map(torch.tensor, arguments))
        wait_until(lambda: not client.get("table_1", [3]).rows.any())


def test_a_write_is_sent_without_a_flush(to, client):
    tbe = make_tbe()
    with trainer_hooks.attach(tbe, **to, interval=0.05) as stream:
        stream.flush()
        tbe.split_embedding_weights()[0][5] = 7
        wait_until(lambda: client.get("table_0", [5]).rows.min() == 7)


def test_unchecked_a_table_that_is_written_at_every_step_is_not_sent_in_full_at_each(to, client):
    tbe = make_tbe(LARGE)
    with trainer_hooks.attach(tbe, **to, interval=600, check_rows=False) as stream:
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


def test_training_beside_the_checks_raises_no_false_alarm(to, client):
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


def test_a_closed_stream_has_freed_its_hashes(to):
    with trainer_hooks.attach(torch.nn.Embedding(1 << 15, 2, sparse=True), **to) as stream:
        (table,) = stream._parts
        held = table.nbytes
    assert held - table.nbytes == 8 << 15
