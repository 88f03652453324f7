"""One small recommender: as three kinds of job train it, and as a replica serves it in int8.

A state is {(table, id): the row's bytes}, where a table is a `state_dict` key without ".weight".
"""

import hashlib

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.types import ShardingPlan
from torchrec.inference.modules import quantize_embeddings

import serving_hooks
import trainer_hooks
from tests.support import recsys

DIM = 16
ROWS = {"user": 1000, "item": 200}
QUERIES = np.random.default_rng(0).integers(-(2**63), 2**63, 400)
"""The ids of the SSD table."""
_QUERY_TABLE = "dynamic.embedding_bags.query"
_FUSED = {**recsys.ROWWISE_ADAGRAD, "learning_rate": 0.1}


def _configs(rows):
    return [EmbeddingBagConfig(n, DIM, name, feature_names=[name]) for name, n in rows.items()]


def _collection(rows, device="cpu"):
    return EmbeddingBagCollection(_configs(rows), device=torch.device(device))


def _one_id_a_bag(ids):
    values = torch.cat([torch.as_tensor(some) for some in ids.values()])
    return KeyedJaggedTensor(list(ids), values, lengths=torch.ones(len(values), dtype=torch.int32))


class Model(nn.Module):
    def __init__(self, device="cpu", dynamic=None):
        super().__init__()
        self.sparse, self.dynamic = _collection(ROWS, device), dynamic
        self.top = nn.Sequential(nn.Linear(DIM, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def forward(self, ids, queries):
        if self.training:
            self.batches += 1
        rows = self.sparse(_one_id_a_bag(ids)).values().reshape(-1, DIM)
        if self.dynamic is not None:
            rows = torch.cat((rows, self.dynamic(_one_id_a_bag({"query": queries})).values()))
        return rows, self.top(rows)


class Loader:
    def __init__(self):
        self._position = 0

    def __next__(self):
        self._position += 1
        rng = np.random.default_rng((self._position, dist.get_rank()))
        ids = {name: rng.integers(count, size=6) for name, count in ROWS.items()}
        return ids, rng.choice(QUERIES, 6)

    def state_dict(self):
        return {"position": self._position}

    def load_state_dict(self, state):
        self._position = state["position"]


def _fused(_):
    model, sharder = Model("meta"), EmbeddingBagCollectionSharder(fused_params=dict(_FUSED))
    plan = recsys.plan_for(model.sparse, sharder, {"user": "row_wise", "item": "column_wise"})
    model = DistributedModelParallel(model, plan=ShardingPlan({"sparse": plan}), sharders=[sharder])
    return model, [torch.optim.Adam(model.module.top.parameters(), 0.01)]


def _ssd(folder):
    model = Model("meta", _collection({"query": 1000}, "meta"))
    kernel = trainer_hooks.Kernel(
        "ssd", directory=folder, cache_rows=48, expire_steps=15, expire_every=4
    )
    sharders = trainer_hooks.kernel_sharders({"query": kernel}, fused_params=dict(_FUSED))
    constraints = {
        "user": ParameterConstraints(["row_wise"], ["fused"]),
        "item": ParameterConstraints(["table_wise"], ["fused"]),
    }
    plan = trainer_hooks.kernel_plan(model, sharders, constraints=constraints)
    model = DistributedModelParallel(model, plan=plan, sharders=sharders)
    return model, [torch.optim.Adam(model.module.top.parameters(), 0.01)]


def _fsdp2(_):
    model, mesh = Model(), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model.top, model):
        fully_shard(module, mesh=mesh)
    tables = torch.optim.SGD(model.sparse.parameters(), 0.1)
    return model, [torch.optim.Adam(model.top.parameters(), 0.01), tables]


class Training:
    """A rank's part of a job. Its steps depend on all that `resume` must bring back."""

    def __init__(self, kind, folder, seed):
        torch.manual_seed(seed)
        self.model, self.optimizers = {"fused": _fused, "ssd": _ssd, "fsdp2": _fsdp2}[kind](folder)
        torch.manual_seed(seed + 1 + dist.get_rank())
        self._loader = Loader()
        self._decay = torch.optim.lr_scheduler.StepLR(self.optimizers[0], 7, gamma=0.995)
        self.stateful = {"data": self._loader, "decay": self._decay}

    def step(self, after_forward=lambda: None):
        _, scores = self.model(*next(self._loader))
        after_forward()
        (scores - torch.randn_like(scores)).square().mean().backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self._decay.step()

    def state(self):
        """Of all ranks together. A collective."""
        tensors = {
            key: value.full_tensor() if isinstance(value, DTensor) else value
            for key, value in self.model.state_dict().items()
        }
        state = {
            (key.removesuffix(".weight"), number): row.tobytes()
            for key, array in recsys.whole(tensors).items()
            for number, row in enumerate(np.atleast_2d(array))
        }
        return state | self.on_ssd()

    def on_ssd(self):
        mine = {
            (_QUERY_TABLE, int(row_id)): row.tobytes()
            for bags in trainer_hooks.ssd_modules(self.model)
            for batch in bags.scan("query")
            for row_id, row in zip(batch.ids, batch.rows, strict=True)
        }
        dist.all_gather_object(parts := [None] * dist.get_world_size(), mine)
        return {key: row for part in parts for key, row in part.items()}


def served(kind):
    model = quantize_embeddings(Model().eval(), torch.qint8, inplace=True)
    if kind == "ssd":
        model.dynamic = serving_hooks.CachedEmbeddingBagCollection(
            _configs({"query": 1000}), 2 * len(QUERIES), timeout=60, strict=False
        )
    return model


def prediction(model, queries=QUERIES):
    """A digest of one call, which reads every row and every dense layer."""
    ids = {name: np.arange(max(ROWS.values())) % count for name, count in ROWS.items()}
    with torch.no_grad():
        outputs = torch.cat(model(ids, queries), dim=1) + 0.0  # which makes -0 and 0 alike
    return hashlib.sha256(outputs.numpy().tobytes()).hexdigest()[:16]


def prediction_at(kind, state):
    """That of a model that is freshly quantized from this state."""
    model = Model(dynamic=_collection({"query": len(QUERIES)}) if kind == "ssd" else None).eval()
    for key, tensor in model.state_dict().items():
        table, rows = key.removesuffix(".weight"), np.atleast_2d(tensor.numpy())
        ids = QUERIES.tolist() if table == _QUERY_TABLE else range(len(rows))
        data = b"".join(state.get((table, row_id), bytes(rows[0].nbytes)) for row_id in ids)
        rows[:] = np.frombuffer(data, rows.dtype).reshape(rows.shape)
    model = quantize_embeddings(model, torch.qint8, inplace=True)
    return prediction(model, np.arange(len(QUERIES)))
