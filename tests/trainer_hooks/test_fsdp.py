"""FSDP2 and other `DTensor` parameters."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import trainer_hooks
from ps_client import Client, errors
from ps_core.schema import TableSchema
from tests.support import fsdp
from tests.support.ranks import RankPool, pool_fixture
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_same_bits, assert_server_has
from trainer_hooks.capture.dense import _blocks
from trainer_hooks.capture.dtensor import Share

ranks = pool_fixture(2)


def restore_sharded(to):
    model = fsdp.sharded(seed=2)
    trainer_hooks.restore(model, **to, progress=False)
    return fsdp.whole(model)


def test_fsdp_streams_verifies_resumes_and_restores_unsharded(ranks, to):
    expected, _ = ranks.run(fsdp.stream_and_resume, to)
    plain = fsdp.Tower(seed=2)
    trainer_hooks.restore(plain, **to, optimizers=[torch.optim.Adam(plain.parameters())])
    assert_same_bits(plain.state_dict(), expected)


def test_an_unsharded_model_is_restored_under_fsdp(ranks, to):
    with trainer_hooks.attach(plain := fsdp.Tower(), **to) as stream:
        stream.flush()
    assert_same_bits(ranks.run(restore_sharded, to)[0], plain.state_dict())


def tensor_parallel(seed=0, shape=(2,)):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor")[-len(shape) :])
    model = fsdp.Tower(seed)
    model.wide, model.top = nn.Linear(6, 20_000), nn.Linear(20_000, 1)
    plan = {"wide": ColwiseParallel(), "top": RowwiseParallel()}
    parallelize_module(model, mesh["tensor"], plan)
    model.ranks_per_batch = 2
    return model if len(shape) == 1 else fully_shard(model, mesh=mesh["data"])


def test_tensor_parallel_layers_are_sharded_by_rows_and_by_columns(ranks, to):
    ranks.run(fsdp.stream_and_resume, to, tensor_parallel)


@pytest.mark.slow
def test_meshes_of_two_dimensions_and_another_world_size(ranks, to):
    with RankPool(4) as four:
        other = to | {"model_name": to["model_name"] + "-parallel"}
        four.run(fsdp.stream_and_resume, other, tensor_parallel, shape=(2, 2))
        expected, *_ = four.run(fsdp.stream_and_resume, to, shape=(2, 2))
    assert_same_bits(ranks.run(restore_sharded, to)[0], expected)


def accumulate_without_a_flush(to):
    model = fsdp.Tower()
    model.wide = checkpoint_wrapper(model.wide)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    fully_shard(model.wide, mp_policy=policy, mesh=(mesh := init_device_mesh("cpu", (2,))))
    fully_shard(model, mp_policy=policy, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.tensor([0]))  # so that `attach` meets the whole copies
    with trainer_hooks.attach(model, **to, interval=0.05) as stream:
        for step in range(4):
            model.set_requires_gradient_sync(step % 2 == 1)
            model(torch.tensor([step])).backward()
            assert (stream.step, stream._clock.finished()) == (step + 1, step)
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        expected = fsdp.whole(model)
        with Client(to["address"], to["model_name"]) as client:
            wait_until(lambda: client.tables() and client.progress().step == 4)
            assert_server_has(client, expected)
        dist.barrier()


def test_steps_count_under_accumulation_mixed_precision_and_checkpointing(ranks, to):
    ranks.run(accumulate_without_a_flush, to)


def interrupt_a_backward_pass(to):
    model = fsdp.sharded()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def interrupt(_):
        raise KeyboardInterrupt

    def arm(_module, _inputs, output):
        output.register_hook(interrupt)  # after `top` has its gradient, and before any is reduced

    with pytest.raises(KeyboardInterrupt), trainer_hooks.attach(model, **to):
        fsdp.train(model, optimizer, range(3))
        expected = fsdp.whole(model)
        model.wide.register_forward_hook(arm)
        fsdp.train(model, optimizer, [3])
    return expected["items.weight"]


def test_a_step_that_is_interrupted_before_any_gradient_is_reduced_is_not_reported(
    ranks, to, client
):
    after_three_steps, _ = ranks.run(interrupt_a_backward_pass, to)
    assert (client.progress().step, client.progress().settled) == (3, False)
    assert client.get("items", range(11)).rows.tobytes() == after_three_steps.tobytes()


def attach_on_one_rank(to):
    model = fsdp.Tower()
    fully_shard(model.wide, mesh=init_device_mesh("cpu", (2,)))
    if dist.get_rank() == 0:
        with trainer_hooks.attach(model, **to, dense=False) as stream:
            stream.flush()


def test_sharded_layers_that_are_left_out_make_attach_no_collective(ranks, to, client):
    ranks.run(attach_on_one_rank, to)
    assert sorted(table.name for table in client.tables()) == ["items", "rare"]


def refuse(to):
    mesh, holder = init_device_mesh("cpu", (2,)), nn.Module()
    for tensor, cause in [
        (DTensor.from_local(torch.ones(2), mesh, [Partial()]), "partial sum"),
        (distribute_tensor(torch.ones(2, 2, 4), mesh, [Shard(2)]), "along its first dimension"),
    ]:
        holder.odd = nn.Parameter(tensor)
        with pytest.raises(errors.InvalidInputError, match=f"'odd'.*{cause}"):
            trainer_hooks.attach(holder, **to)


def test_a_placement_that_is_no_block_of_a_table_is_refused_by_name(ranks, to):
    ranks.run(refuse, to)


@given(st.lists(st.integers(0, 10_000), min_size=1, max_size=5))
def test_the_shards_of_a_vector_cover_its_table_once(sizes):
    total = sum(sizes) or sizes.append(1) or 1
    schema = TableSchema.for_tensor("v", (total,), "float32", kind="parameter")
    places = torch.full((schema.num_rows, schema.dim), -1)
    for number, size in enumerate(sizes):
        offset = sum(sizes[:number])
        for block in _blocks(schema, Share((total,), (offset,), (size,), False)):
            rows, columns = (slice(r.start, r.stop) for r in (block.rows, block.columns))
            view = places[rows, columns]
            assert (view == -1).all()
            view.copy_(offset + block.start + torch.arange(view.numel()).view_as(view))
    assert torch.equal(places.flatten(), torch.arange(places.numel()))
