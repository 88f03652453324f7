"""Tiny TorchRec models, and the comparison of a server with their `state_dict`."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import EnumerableShardingSpec, ShardingPlan, ShardMetadata
from torchrec.optim.optimizers import in_backward_optimizer_filter

from ps_client import Client
from ps_core.arrays import as_array
from tests.support.state_dicts import assert_server_has

FLAG = {"enable_raw_embedding_streaming": True}
ADAGRAD = {"optimizer": EmbOptimType.EXACT_ADAGRAD}
ROWWISE_ADAGRAD = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
DIM = 16
ROWS = {"a": 101, "b": 50}
FEATURES = {"a": ["a0", "a1"], "b": ["b0"]}  # two features share table a


class Model(nn.Module):
    def __init__(self, pooled=True, dtype=DataType.FP32, rows=ROWS, device="meta"):
        super().__init__()
        config = EmbeddingBagConfig if pooled else EmbeddingConfig
        tables = [
            config(count, DIM, name, data_type=dtype, feature_names=FEATURES[name])
            for name, count in rows.items()
        ]
        collection = EmbeddingBagCollection if pooled else EmbeddingCollection
        self.sparse = collection(tables, device=torch.device(device))
        self.top = nn.Linear(DIM, 1)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.pooled = pooled

    def forward(self, features):
        self.calls += 1
        found = self.sparse(features)
        if self.pooled:
            rows = found.values().view(-1, DIM)
        else:
            rows = torch.cat([found[key].values() for key in ("a0", "a1", "b0")])
        return (self.top(rows.float()) - 1).square().mean()


def grid(parameter, local_size, *arguments):
    """Two blocks of columns, each split by rows. TorchRec's helper needs a host for each block."""
    plan = sharding_plan.table_row_wise(0)(parameter, local_size, *arguments)
    half = DIM // 2
    shards = [
        ShardMetadata([s.shard_offsets[0], column], [s.shard_sizes[0], half], s.placement)
        for column in (0, half)
        for s in plan.sharding_spec.shards
    ]
    spec = EnumerableShardingSpec(shards)
    return replace(plan, sharding_type="grid_shard", ranks=plan.ranks * 2, sharding_spec=spec)


def placement(sharding, rank=0):
    everyone = list(range(dist.get_world_size()))
    return {
        "table_wise": lambda: sharding_plan.table_wise(rank),
        "row_wise": sharding_plan.row_wise,
        "column_wise": lambda: sharding_plan.column_wise((everyone * 4)[:4]),
        "table_row_wise": lambda: sharding_plan.table_row_wise(0),
        "grid": lambda: grid,
        "data_parallel": sharding_plan.data_parallel,
    }[sharding]()


def plan_for(module, sharder, shardings, kernel="fused"):
    plan = sharding_plan.construct_module_sharding_plan(
        module,
        {table: placement(sharding) for table, sharding in shardings.items()},
        sharder=sharder,
        local_size=dist.get_world_size(),
        world_size=dist.get_world_size(),
        device_type="cpu",
    )
    for table, entry in plan.items():
        entry.compute_kernel = "dense" if shardings[table] == "data_parallel" else kernel
    return plan


def shard(model, sharding, kernel="fused", fused_params=None, edit_plan=None, sharder=None):
    """`sharding` is one name for all tables, or a name for each."""
    kind = sharder or (
        EmbeddingBagCollectionSharder if model.pooled else EmbeddingCollectionSharder
    )
    sharder = kind(fused_params={"learning_rate": 0.1, **(fused_params or {})})
    shardings = dict.fromkeys(ROWS, sharding) if isinstance(sharding, str) else sharding
    plan = plan_for(model.sparse, sharder, shardings, kernel)
    if edit_plan:
        edit_plan(plan)
    return DistributedModelParallel(model, plan=ShardingPlan({"sparse": plan}), sharders=[sharder])


def dense_optimizer(model, kind=torch.optim.SGD, **settings):
    parameters = [p for _, p in in_backward_optimizer_filter(model.named_parameters())]
    return kind(parameters, **{"lr": 0.05, **settings})


def batch(step, rows=ROWS, size=4, variable=False):
    """The same for a given step and rank, whatever came before."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    generator = torch.Generator().manual_seed(1000 * step + rank)
    keys = [(feature, rows[table]) for table in rows for feature in FEATURES[table]]
    # Variable sizes add up alike on all ranks, since gloo cannot gather unequal tensors.
    sizes = [1 + (i + step + rank) % len(keys) if variable else size for i in range(len(keys))]
    lengths = [torch.randint(1, 3, (count,), generator=generator) for count in sizes]
    values = [
        torch.randint(count, (int(length.sum()),), generator=generator)
        for (_, count), length in zip(keys, lengths, strict=True)
    ]
    names = [name for name, _ in keys]
    extra = {}
    if variable:
        inverse = torch.stack([torch.arange(size) % count for count in sizes])
        extra = {
            "stride_per_key_per_rank": [[count] for count in sizes],
            "inverse_indices": (names, inverse),
        }
    return KeyedJaggedTensor(names, torch.cat(values), lengths=torch.cat(lengths), **extra)


def train(model, optimizer, steps, accumulate=1, **batch_options):
    for step in steps:
        model(batch(step, **batch_options)).backward()
        if (step + 1) % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()


def whole(state):
    """A `state_dict` with its sharded tensors put together, as arrays. A collective."""
    mine = []
    for key, value in state.items():
        if isinstance(value, ShardedTensor):
            pieces = [(s.metadata.shard_offsets, s.tensor) for s in value.local_shards()]
        else:
            pieces = [([0] * value.dim(), value)] if dist.get_rank() == 0 else []
        mine += [
            (key, tuple(value.size()), at, as_array(piece.cpu()).copy()) for at, piece in pieces
        ]
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    arrays, filled = {}, defaultdict(int)
    for key, shape, offsets, piece in (entry for theirs in everyone for entry in theirs):
        array = arrays.setdefault(key, np.zeros(shape, piece.dtype))
        array[tuple(slice(at, at + n) for at, n in zip(offsets, piece.shape, strict=True))] = piece
        filled[key] += piece.size
    assert all(filled[key] == array.size for key, array in arrays.items())
    return arrays


def flush_and_compare(stream, model, without=()):
    """On every rank. The server must then hold the `state_dict`, and nothing else."""
    stream.flush()
    expected = {k: v for k, v in whole(model.state_dict()).items() if k not in without}
    if dist.get_rank() == 0:
        with Client(stream.address, stream.model_name) as client:
            assert_server_has(client, expected)
    dist.barrier()
    return expected
