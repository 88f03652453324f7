"""A cached managed-collision table gives what the trainer's model does, for any raw id."""

import numpy as np
import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

import serving_hooks
import trainer_hooks
from ps_client import errors
from tests.support.ranks import pool_fixture
from tests.support.recsys import plan_for

pytestmark = pytest.mark.torchrec
ranks = pool_fixture(2)

DIM = 8
ASKED = [*range(8), *range(496, 504), 999, 1000, 1001, 2**62 - 1, 2**62, 2**62 + 1, -1, -2]


def tables():
    return [EmbeddingBagConfig(6, DIM, "words", feature_names=["text"])]


def text(ids):
    return KeyedJaggedTensor(["text"], torch.tensor(ids), lengths=torch.ones(len(ids)).int())


def hashed(device, input_hash_size):
    device, policy = torch.device(device), mc_modules.LRU_EvictionPolicy()
    remap = {"words": mc_modules.MCHManagedCollisionModule(6, device, policy, 1, input_hash_size)}
    bags = EmbeddingBagCollection(tables(), device=device)
    collisions = mc_modules.ManagedCollisionCollection(remap, bags.embedding_bag_configs())
    return nn.Sequential(ManagedCollisionEmbeddingBagCollection(bags, collisions))


def in_int8(rows):
    fused = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(rows, 8)
    return torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(fused, 8)


def train_and_serve(to, input_hash_size, sharded):
    """Each step evicts ids, and trains the shared rows. Returns how many ids shared a row."""
    trained = hashed("meta" if sharded else "cpu", input_hash_size)
    optimizer = None if sharded else torch.optim.SGD(trained.parameters(), lr=0.1)
    if sharded:
        sharder = ManagedCollisionEmbeddingBagCollectionSharder()
        plan = ShardingPlan({"0": plan_for(trained[0], sharder, {"words": "row_wise"})})
        trained = DistributedModelParallel(trained, plan=plan, sharders=[sharder])
    cached = serving_hooks.CachedEmbeddingBagCollection(
        tables(), 100, path="_embedding_module", timeout=30
    )
    with trainer_hooks.attach(trained, **to) as stream:
        stream.flush()
        with serving_hooks.follow(cached, **to) as replica:
            for step in (1, 2, 3):
                trained.train()(text(ASKED[step::2]))[0].values().square().sum().backward()
                if optimizer:
                    optimizer.step()
                stream.flush()
                replica.wait_for_step(step, 60)
                got = cached(text(ASKED)).values()
                with torch.no_grad():
                    expected = trained.eval()(text(ASKED))[0].values()
                torch.testing.assert_close(got, in_int8(expected), rtol=0, atol=1e-6)
    return len(ASKED) - len(np.unique(expected, axis=0))


def test_mapped_evicted_and_unseen_ids_give_the_trainers_rows(to):
    assert train_and_serve(to, 2**63 - 1, sharded=False) >= len(ASKED) - 6


@pytest.mark.slow
@pytest.mark.parametrize("input_hash_size", [2**63 - 1, 999, 0])
def test_an_unmapped_id_gives_the_shared_row_of_its_own_rank(ranks, to, input_hash_size):
    assert min(ranks.run(train_and_serve, to, input_hash_size, True)) >= len(ASKED) - 6


def test_a_table_that_does_not_name_its_shared_rows_is_refused(client, to):
    client.create_table("_embedding_module.embedding_bags.words", DIM, num_rows=6, raw_ids=True)
    with pytest.raises(errors.ConflictError, match="which rows its unmapped ids share"):
        serving_hooks.follow(serving_hooks.CachedEmbeddingBag(DIM, 9, table="words"), **to)
