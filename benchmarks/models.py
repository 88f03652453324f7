"""The reference DLRM and its parts, on one thread a rank."""

import itertools
import logging
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM
from torchrec.optim.optimizers import in_backward_optimizer_filter

from benchmarks.workload import BATCH, CAPPED_ROWS, DIM, TABLES, draw

_LENGTHS = torch.ones(len(TABLES) * BATCH, dtype=torch.int32)
_steps = itertools.count()

# TorchRec's planner warns of things that do not apply here.
logging.getLogger("torchrec").setLevel(logging.ERROR)


def _collection(device: str, sizes: list[int] = CAPPED_ROWS) -> EmbeddingBagCollection:
    tables = [
        EmbeddingBagConfig(name=name, embedding_dim=DIM, num_embeddings=rows, feature_names=[name])
        for name, rows in zip(TABLES, sizes, strict=True)
    ]
    return EmbeddingBagCollection(tables, device=torch.device(device))


def dlrm(device: str = "meta", sizes: list[int] = CAPPED_ROWS) -> DLRM:
    return DLRM(_collection(device, sizes), 13, [512, 256, DIM], [512, 512, 256, 1])


class Bags(torch.nn.Module):
    """The embedding part alone."""

    def __init__(self, device: str = "meta") -> None:
        super().__init__()
        self.bags = _collection(device)

    def forward(self, features: KeyedJaggedTensor) -> torch.Tensor:
        return self.bags(features).values()


def sharded(model: torch.nn.Module) -> DistributedModelParallel:
    """With each rank's tables in one fused TBE."""
    torch.set_num_threads(1)
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    sharders = [EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.01})]
    fused = dict.fromkeys(TABLES, ParameterConstraints(["table_wise"], ["fused"]))
    planner = EmbeddingShardingPlanner(Topology(dist.get_world_size(), "cpu"), constraints=fused)
    return DistributedModelParallel(model, sharders=sharders, plan=planner.plan(model, sharders))


def fresh_ids() -> torch.Tensor:
    seed = next(_steps) + (dist.get_rank() << 32 if dist.is_initialized() else 0)
    return torch.from_numpy(draw(seed, CAPPED_ROWS).reshape(-1))


def fresh_features() -> KeyedJaggedTensor:
    return KeyedJaggedTensor(TABLES, fresh_ids(), lengths=_LENGTHS)


def embedding_step(model: Callable[[Any], torch.Tensor]) -> Callable[[Any], None]:
    gradient = torch.randn(BATCH, len(TABLES) * DIM) / BATCH
    return lambda features: model(features).backward(gradient)


def whole_step(model: torch.nn.Module) -> Callable[[Any], None]:
    dense, labels = torch.rand(BATCH, 13), torch.randint(2, (BATCH, 1)).float()
    parameters = [p for _, p in in_backward_optimizer_filter(model.named_parameters())]
    optimizer = torch.optim.SGD(parameters, lr=0.01)

    def step(features: Any) -> None:
        optimizer.zero_grad()
        logits = model(dense, features)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()

    return step


def milliseconds_a_step(step: Callable[[Any], None], batches: list[Any]) -> float:
    started = time.perf_counter()
    for batch in batches:
        step(batch)
    return (time.perf_counter() - started) * 1000 / len(batches)
