"""A model for FSDP2 and tensor parallelism, on any device. It needs torch alone."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import trainer_hooks
from ps_client import Client
from tests.support.state_dicts import assert_same_bits, assert_server_has, copy_of


class Tower(nn.Module):
    """Its shards are uneven or empty, and end inside the rows of a long vector."""

    ranks_per_batch = 1

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.items = nn.Embedding(11, 6)
        self.rare = nn.Embedding(1, 6)
        self.wide = nn.Linear(6, 18_001)
        self.top = nn.Linear(18_001, 1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1
        return self.top(self.wide(self.items(ids) + self.rare(ids * 0)).tanh()).square().mean()


def sharded(device="cpu", shape=None, seed=0, **options):
    names = ("replicas", "shards")[-len(shape or [1]) :]
    mesh = init_device_mesh(device, shape or (dist.get_world_size(),), mesh_dim_names=names)
    model = Tower(seed).to(device)
    fully_shard(model.wide, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh)


def train(model, optimizer, steps):
    for step in steps:
        ids = torch.tensor([step, step + dist.get_rank() // model.ranks_per_batch])
        model(ids.to(model.calls.device)).backward()
        optimizer.step()
        optimizer.zero_grad()


def whole(model):
    """A collective."""

    def gathered(tensor):
        if not isinstance(tensor, DTensor):
            return tensor
        return tensor.full_tensor() if dist.get_world_size() > 1 else tensor.to_local()

    return copy_of({key: gathered(tensor).cpu() for key, tensor in model.state_dict().items()})


def stream_and_resume(to, build=sharded, **options):
    """On every rank. Returns the state that the server is left with."""
    model = build(**options)
    adam = torch.optim.Adam(model.parameters(), 0.01, foreach=False)
    with trainer_hooks.attach(model, **to, optimizers=[adam]) as stream:
        stream.flush()
        train(model, adam, range(3))
        assert stream.step == 3
        assert stream.verify().ok
    expected = whole(model)
    with Client(to["address"], to["model_name"]) as client:
        dist.barrier()
        assert_server_has(client, expected)

    resumed = build(seed=1, **options)
    resumed_adam = torch.optim.Adam(resumed.parameters(), 0.01, foreach=False)
    with torch.no_grad():  # FSDP2 then has whole copies in the modules
        resumed(torch.zeros(2, dtype=torch.int64, device=model.calls.device))
    assert trainer_hooks.restore(resumed, **to, optimizers=[resumed_adam], progress=False) == 3
    train(model, adam, range(3, 5))
    train(resumed, resumed_adam, range(3, 5))
    assert_same_bits(whole(resumed), whole(model))
    return expected
