"""Managed-collision tables and tensor pools, whose rows also change outside the backward pass."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.tensor_pool import TensorPoolSharder
from torchrec.distributed.types import ObjectPoolShardingPlan, ObjectPoolShardingType, ShardingPlan
from torchrec.modules.tensor_pool import TensorPool

import trainer_hooks
from ps_client import Client, errors
from tests.support.collisions import Hashed, assert_raw_ids_match, raw_ids_of_step, shard_hashed
from tests.support.ranks import RankPool, pool_fixture
from tests.support.recsys import flush_and_compare, whole
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_same_bits, assert_server_has, copy_of

pytestmark = pytest.mark.torchrec
ranks = pool_fixture(2)


def train_hashed(to, pooled=True):
    model, ever, now = shard_hashed(pooled), set(), set()
    with trainer_hooks.attach(model, **to) as stream, Client(*to.values()) as client:
        stream.flush()
        for step in range(6):
            loss = model(raw_ids_of_step(step)).sum()
            if step != 4:  # an eviction with no backward pass after it must be sent too
                loss.backward()
            state = flush_and_compare(stream, model)
            now = assert_raw_ids_match(client, state)
            ever |= now
            dist.barrier()
        assert stream.verify().ok
    assert ever - now
    return state


@pytest.mark.parametrize("pooled", [True, False], ids=["bags", "sequences"])
def test_rows_are_found_by_raw_id_until_it_is_evicted(ranks, to, pooled):
    ranks.run(train_hashed, to, pooled)


def test_an_unsharded_table_sends_its_raw_ids(to, client):
    model = Hashed(device="cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with trainer_hooks.attach(model, **to) as stream:
        for step in range(6):
            model(raw_ids_of_step(step)).sum().backward()
            optimizer.step()
            stream.flush()
            assert_raw_ids_match(client, copy_of(model.state_dict()))
        model.load_state_dict(Hashed(device="cpu").state_dict())
    assert_server_has(client, model.state_dict())
    assert not assert_raw_ids_match(client, copy_of(model.state_dict()))


def restore_hashed(to, ids):
    model = shard_hashed().eval()
    with trainer_hooks.attach(model, **to) as stream:
        trainer_hooks.restore(model, **to)
        differing = stream.verify().differing
    assert not [name for name in differing if name.endswith("embedding_bags.t")]
    with torch.no_grad():
        return model(ids).tolist()


def fail_to_restore_hashed(to):
    with pytest.raises(errors.ConflictError, match="trained on 2 ranks"):
        trainer_hooks.restore(shard_hashed(), **to)


def test_raw_ids_keep_their_rows_when_restored_on_whole_shards(ranks, to, client):
    state, _ = ranks.run(train_hashed, to)
    ids = sorted(map(int, assert_raw_ids_match(client, state)))
    expected = client.get("t", ids, by_raw_id=True).rows.tolist()
    assert ranks.run(restore_hashed, to, ids) == [expected] * 2
    unsharded = Hashed(device="cpu").eval()
    trainer_hooks.restore(unsharded, **to)
    assert unsharded(ids).tolist() == expected
    with RankPool(3) as three:
        three.run(fail_to_restore_hashed, to)


def shard_pool():
    model = nn.ModuleDict({"pool": TensorPool(11, 3, torch.int64)})
    plan = ShardingPlan({"pool": ObjectPoolShardingPlan(ObjectPoolShardingType.ROW_WISE)})
    return DistributedModelParallel(model, plan=plan, sharders=[TensorPoolSharder()])


def update_a_sharded_pool(to):
    model, other, rank = shard_pool(), shard_pool(), dist.get_rank()
    with trainer_hooks.attach(model, **to) as stream:
        flush_and_compare(stream, model)
        ids = torch.tensor([rank, 10 - rank, 5 + rank])
        model.module["pool"].update(ids=ids, values=ids[:, None].repeat(1, 3) + 2**40)
        state = flush_and_compare(stream, model)
    trainer_hooks.restore(other, **to)
    assert_same_bits(whole(other.state_dict()), state)
    return np.flatnonzero(state["pool._pool"][:, 0]).tolist()


def test_a_sharded_pool_is_streamed_and_restored(ranks, to, client):
    assert ranks.run(update_a_sharded_pool, to)[0] == [0, 1, 5, 6, 9, 10]
    assert client.table("pool._pool").kind == "pool"


def test_a_pools_update_starts_the_stream_unless_it_evaluates(to, client):
    pool = TensorPool(5, 2, torch.float32, torch.device("cpu")).eval()
    with trainer_hooks.attach(pool, **to, interval=0.05, every_steps=10) as stream:
        pool.update(torch.tensor([1]), torch.ones(1, 2))
        assert not stream.started
        pool.train().update(torch.tensor([2]), torch.ones(1, 2))
        wait_until(lambda: stream.stats().run_step == 0)
        pool.update(torch.tensor([4, 4]), torch.full((2, 2), 7.0))
        wait_until(lambda: client.get("_pool", [4]).rows.any())
        assert_server_has(client, pool.state_dict())
