"""A model with one managed-collision (MCH) table."""

import numpy as np
import torch
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_embedding_modules, mc_modules

from ps_core.schema import NO_RAW_ID
from tests.support.recsys import plan_for

SLOTS = 12
MAP = "hashed._managed_collision_collection._managed_collision_modules.t._mch_"


class Hashed(nn.Module):
    def __init__(self, pooled=True, device="meta"):
        super().__init__()
        device = torch.device(device)
        config = EmbeddingBagConfig if pooled else EmbeddingConfig
        tables = [config(SLOTS, 4, "t", feature_names=["f"])]
        policy = mc_modules.LRU_EvictionPolicy()
        module = mc_modules.MCHManagedCollisionModule(SLOTS, device, policy, 1, 1000)
        collisions = mc_modules.ManagedCollisionCollection({"t": module}, tables)
        if pooled:
            embeddings = EmbeddingBagCollection(tables, device=device)
            wrapper = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection
        else:
            embeddings = EmbeddingCollection(tables, device=device)
            wrapper = mc_embedding_modules.ManagedCollisionEmbeddingCollection
        self.hashed, self.pooled = wrapper(embeddings, collisions), pooled

    def forward(self, ids):
        lengths = torch.ones(len(ids), dtype=torch.int32)
        found, _ = self.hashed(KeyedJaggedTensor(["f"], torch.tensor(ids), lengths=lengths))
        return found.values() if self.pooled else found["f"].values()


def shard_hashed(pooled=True):
    model = Hashed(pooled)
    kinds = (
        ManagedCollisionEmbeddingCollectionSharder,
        ManagedCollisionEmbeddingBagCollectionSharder,
    )
    sharder = kinds[pooled]()
    plan = plan_for(model.hashed, sharder, {"t": "row_wise"})
    return DistributedModelParallel(model, plan=ShardingPlan({"hashed": plan}), sharders=[sharder])


def raw_ids_of_step(step):
    return [step, 10 + step, 500 + step, 900 + step]


def assert_raw_ids_match(client, state):
    """Every id in the map finds its row, and every other id is missing."""
    mapped = dict(
        zip(state[MAP + "sorted_raw_ids"], state[MAP + "remapped_ids_mapping"], strict=True)
    )
    mapped.pop(NO_RAW_ID)
    (weights,) = (rows for key, rows in state.items() if key.endswith("t.weight"))
    got = client.get("t", np.arange(1000), by_raw_id=True)
    assert np.flatnonzero(got.found).tolist() == sorted(mapped)
    assert got.rows[got.found].tolist() == [weights[mapped[i]].tolist() for i in sorted(mapped)]
    return set(mapped)
