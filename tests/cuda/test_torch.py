"""What needs only torch on a GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel

import serving_hooks
import trainer_hooks
from ps_client import errors
from tests.support import fsdp, parts
from tests.support.gpu import lag, no_host_sync, on_host
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_same_bits, assert_server_has
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.part import take_all
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.capture.marked_part import MarkedPart
from trainer_hooks.capture.tensor_part import ScannedPart, TensorPart


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_rows_are_read_and_written_by_global_id(dtype):
    parts.check_reads_and_writes("cuda", dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64, torch.uint8])
def test_a_scan_finds_any_flipped_bit(dtype):
    parts.check_scan("cuda", dtype)


def test_reads_fall_between_updates_that_are_pending_on_several_streams():
    rows, ids = torch.zeros(100, 8, device="cuda"), torch.tensor([7, 3], device="cuda")
    part, clock = parts.part_of(TensorPart, rows)
    streams, reads = [torch.cuda.Stream() for _ in range(3)], []
    torch.cuda.synchronize()
    with no_host_sync():
        for value in range(1, 7):
            with torch.cuda.stream(streams[value % 3]), clock.changing():
                lag(20 * (value % 2))
                part.mark(ids)
                rows.index_fill_(0, ids, value)
            reads.append((part.start_take(), part.start_read(np.array([3, 7]))))
    for value, (take, read) in enumerate(reads, 1):
        assert take().tolist() == [3, 7]
        assert (read().rows == value).all()


def test_no_mark_is_lost_to_a_take_that_runs_beside_it():
    count = 1 << 24
    part, clock = parts.part_of(TensorPart, torch.zeros(count, 1, device="cuda"))
    batches, taken = torch.randperm(count, device="cuda").view(4096, -1), []
    torch.cuda.synchronize()

    def train():
        with torch.cuda.stream(torch.cuda.Stream()):
            for batch in batches:
                with clock.changing():
                    part.mark(batch)

    training = threading.Thread(target=train)
    training.start()
    while training.is_alive():
        taken.append(part.take_dirty())
    taken.append(part.take_dirty())
    assert sum(map(bool, map(len, taken))) > 2
    assert np.array_equal(np.sort(np.concatenate(taken)), np.arange(count))


def test_all_tables_wait_for_training_together():
    """Work that is enqueued once the takes and reads have started holds none of them up."""
    clock, ids = StepClock(), np.arange(50)
    tables = [
        parts.part_of(kind, torch.zeros(100, 8, device="cuda"), clock=clock)[0]
        for kind in (MarkedPart, ScannedPart) * 10
    ]
    for warm in (False, True):  # the first round allocates, which may wait
        clock.begin_flush()
        with no_host_sync():
            takes, reads = take_all(tables), [part.start_read(ids) for part in tables]
        lag(2000 * warm)
        assert [len(found) for _, found in takes] == [0] * 20
        assert [len(read()) for read in reads] == [50] * 20
    assert not torch.cuda.current_stream().query()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_new_thread_uses_the_tables_device_alone():
    part, _ = parts.part_of(ScannedPart, torch.ones(100, 8, device="cuda:1"))
    before = torch.cuda.memory_stats(0).get("allocation.all.allocated")
    with ThreadPoolExecutor(1) as thread:
        assert not len(thread.submit(part.take_dirty).result())
        assert thread.submit(part.read, np.arange(100)).result().rows.all()
    assert torch.cuda.memory_stats(0).get("allocation.all.allocated") == before


def layers(seed=0, sparse=False):
    torch.manual_seed(seed)
    bags = nn.EmbeddingBag(5000, 16, sparse=sparse, mode="sum")
    return nn.Sequential(bags, nn.BatchNorm1d(16), nn.Linear(16, 5000), nn.Linear(5000, 1)).cuda()


def fit(model, optimizer, steps):
    for step in steps:
        ids = (torch.arange(24, device="cuda") * 97 + step).view(8, 3)
        optimizer.zero_grad()
        model(ids).square().mean().backward()
        lag(5)
        optimizer.step()


@pytest.mark.parametrize("sparse", [False, True])
def test_a_model_that_trains_on_a_side_stream_is_exact_without_a_flush(to, client, sparse):
    model = layers(sparse=sparse)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    with trainer_hooks.attach(model, **to, every_steps=1) as stream:
        stream.flush()
        with torch.cuda.stream(torch.cuda.Stream()):
            fit(model, optimizer, range(20))
        wait_until(lambda: stream.stats().run_step == 20)
        torch.cuda.synchronize()
        assert_server_has(client, on_host(model.state_dict()))


def test_a_step_never_waits_for_the_device(to):
    model = layers()[1:]
    optimizer, rows = torch.optim.SGD(model.parameters(), 0.001), torch.rand(8, 16).cuda()
    with trainer_hooks.attach(model, **to, every_steps=1) as stream:
        for warm in (False, True):
            stream.flush()
            lag(2000 * warm)
            for _ in range(5):
                model(rows).sum().backward()
                optimizer.step()
        assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_adam_resumes_bit_for_bit(to, options):
    models = layers(), layers(seed=1)
    adams = [torch.optim.Adam(model.parameters(), **options) for model in models]
    with trainer_hooks.attach(models[0], **to, optimizers=adams[:1]):
        fit(models[0], adams[0], range(3))
    assert trainer_hooks.restore(models[1], **to, optimizers=adams[1:]) == 3
    for model, adam in zip(models, adams, strict=True):
        fit(model, adam, range(3, 6))
    assert_same_bits(*(on_host(model.state_dict()) for model in models))


def test_the_ranks_of_a_default_group_agree(default_group):
    ranks = Ranks(dist.group.WORLD)
    assert [found.tolist() for found in ranks._all_gather(torch.tensor([4, 2]))] == [[4, 2]]


@pytest.mark.parametrize("options", [{}, {"offload_policy": CPUOffloadPolicy()}])
def test_fsdp_streams_and_resumes(default_group, to, options):
    fsdp.stream_and_resume(to, device="cuda", **options)


def test_the_first_fsdp_is_refused_by_name(default_group, to):
    with pytest.raises(errors.InvalidInputError, match="fully_shard"):
        trainer_hooks.attach(FullyShardedDataParallel(layers()), **to)


@pytest.mark.parametrize("how", ["make_graphed_callables", "reduce-overhead"])
def test_dense_layers_in_a_cuda_graph_stream(to, client, how):
    model = layers()
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    with trainer_hooks.attach(model, **to, every_steps=1, dense_interval=0) as stream:
        if how == "reduce-overhead":  # it captures in later steps, while the stream reads
            model[2].compile(mode=how)
        else:
            torch.cuda.make_graphed_callables(
                model[2], (torch.rand(8, 16).cuda().requires_grad_(),)
            )
        fit(model, optimizer, range(10))
        wait_until(lambda: stream.stats().run_step == 10)
        assert_server_has(client, on_host(model.state_dict()))


def test_capturing_an_optimizer_step_is_refused_and_the_stream_goes_on(to):
    model = layers()
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    with trainer_hooks.attach(model, **to, interval=600) as stream:
        fit(model, optimizer, range(2))
        stream.flush()
        with pytest.raises(errors.InvalidInputError, match="CUDA graph"):
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                optimizer.step()
        fit(model, optimizer, range(2))
        assert stream.verify().ok


def test_the_raw_streamer_takes_tensors_on_the_device(to, client):
    rows, flag = torch.zeros(2, 4, device="cuda"), torch.zeros(1, dtype=torch.int32, device="cuda")
    ids, meta = torch.tensor([3, -1]).cuda(), torch.tensor([[5, 6], [0, 0]]).cuda()
    with trainer_hooks.RawEmbeddingStreamer(["t"], [0], [9], **to) as streamer:
        lag()
        streamer.stream(ids, rows.fill_(2), ids, meta, copy_done_flag=flag.fill_(1))
    (batch,) = client.scan("t", state=True)
    assert (batch.rows.tolist(), batch.state["runtime_meta_1"].tolist()) == ([[2] * 4], [6])


def test_memory_is_reported_where_it_is(to):
    table = nn.Embedding(1000, 4, device="cuda")
    with trainer_hooks.attach(table, **to):
        report = trainer_hooks.memory_report(table)
    assert (report.total(kind="weights").gpu, report.total(kind="streaming").gpu) == (16000, 9000)


def test_a_real_cuda_snapshot_shows_a_layers_weights():
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        layer = torch.nn.Linear(512, 512, device="cuda")
        result = trainer_hooks.attribute_allocations(torch.cuda.memory._snapshot())
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert result.live["parameter"] >= layer.weight.nbytes


def test_a_replica_writes_each_tensor_on_its_own_device(to):
    source, model = layers(), layers(seed=1)
    model[2].cpu()
    with trainer_hooks.attach(source, **to):
        fit(source, torch.optim.SGD(source.parameters(), 0.001), range(2))
    with serving_hooks.follow(model, to["address"], model_name=to["model_name"]) as replica:
        replica.wait_for_step(2)
    assert model[1].running_mean.is_cuda
    assert_same_bits(on_host(model.state_dict()), on_host(source.state_dict()))
