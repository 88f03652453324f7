"""TorchRec's training pipelines on any device, against a run that is not streamed."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.train_pipeline import train_pipelines
from torchrec.distributed.types import ShardingPlan
from torchrec.streamable import Pipelineable

import trainer_hooks
from ps_client import Client
from tests.support.installing import uninstall
from tests.support.recsys import FLAG, ROWWISE_ADAGRAD, dense_optimizer, whole
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_server_has

ROWS, STEPS = 3000, 12


@dataclass
class Batch(Pipelineable):
    users: KeyedJaggedTensor
    films: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return Batch(*(ids.to(device, non_blocking) for ids in (self.users, self.films)))

    def record_stream(self, stream):
        self.users.record_stream(stream)
        self.films.record_stream(stream)


def batches():
    generator = torch.Generator().manual_seed(dist.get_rank())
    while True:
        # Few ids are popular, so that a row is read while it is trained again.
        ids = (torch.rand(2, 64, generator=generator) ** 4 * ROWS).long()
        lengths = torch.ones(64, dtype=torch.int32)
        yield Batch(*(KeyedJaggedTensor(["f"], row, lengths=lengths) for row in ids))


class TwoCollections(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("users", "films"):
            table = EmbeddingBagConfig(ROWS, 8, name, feature_names=["f"])
            self.add_module(name, EmbeddingBagCollection([table], device=torch.device("meta")))
        self.top = nn.Linear(8, 1)

    def forward(self, batch):
        rows = self.users(batch.users).values() + self.films(batch.films).values()
        loss = (self.top(rows) - 1).square().mean()
        return loss, loss.detach()


def build(device, kernel="fused", **fused_params):
    """Both tables are on the first rank, so any other has no shard."""
    torch.manual_seed(0)
    model, size = TwoCollections(), dist.get_world_size()
    sharder = EmbeddingBagCollectionSharder(fused_params=ROWWISE_ADAGRAD | fused_params)
    plans = {
        name: sharding_plan.construct_module_sharding_plan(
            getattr(model, name),
            {name: sharding_plan.table_wise(0)},
            sharder,
            size,
            size,
            device.type,
        )
        for name in ("users", "films")
    }
    for name, plan in plans.items():
        plan[name].compute_kernel = kernel
    model.top.to(device)
    return DistributedModelParallel(model, None, device, ShardingPlan(plans), [sharder])


def check_exact(to, name, device, pipeline_options, kernel="fused", slow_down=None, **fused_params):
    """With the flag alone, a batch is a step, and each row is read with its value at its step."""

    def pipeline_for(model):
        kind, data = getattr(train_pipelines, name), batches()
        pipeline = kind(model, dense_optimizer(model), device, **pipeline_options)
        return lambda: pipeline.progress(data)

    reference = build(device, kernel, **fused_params)
    advance, history = pipeline_for(reference), [None]
    for _ in range(STEPS):
        advance()
        if device.type == "cuda":
            torch.cuda.synchronize()
        history.append(whole(reference.state_dict()))

    trainer_hooks.install(**to, every_steps=1, dense_interval=0, interval=0.05)
    try:
        model = build(device, kernel, **FLAG, **fused_params)
        advance = pipeline_for(model)
        advance()
        with (
            trainer_hooks.attach(model) as stream,
            Client(to["address"], to["model_name"]) as client,
        ):
            reads = []
            for part in stream._parts:
                if part.schema.kind == "embedding":
                    _record_reads(part, reads)
            for step in range(2, STEPS + 1):
                assert stream.step == step - 1
                if slow_down:
                    slow_down()
                advance()
                if step % 4 == 0:
                    wait_until(lambda: stream.stats().run_step == stream.step)
                    assert_server_has(client, history[step])
                    dist.barrier()
            assert stream.verify().ok
            assert stream.stats().full_sends <= len(stream._parts)
    finally:
        uninstall()
    assert reads or dist.get_rank()
    for key, batch in reads:
        for step in np.unique(batch.steps):
            at = batch.steps == step
            assert np.array_equal(batch.rows[at], history[step][key][batch.ids[at]]), (key, step)


def _record_reads(part, reads):
    start = part._start_read

    def recording(ids):
        finish = start(ids)
        return lambda: reads.append((part.schema.state_key, batch := finish())) or batch

    part._start_read = recording
