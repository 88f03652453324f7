"""What else goes on in a process that trains on a GPU: its settings, memory, threads and ranks."""

import copy
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import trainer_hooks
from tests.cuda.test_torch import fit, layers
from tests.support.gpu import lag, on_host
from tests.support.programs import program  # noqa: F401 - a fixture
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_same_bits, assert_server_has
from trainer_hooks.capture.tensor_part import TensorPart


@pytest.fixture
def default_device():
    torch.set_default_device("cuda")
    yield
    torch.set_default_device(None)


def test_a_job_whose_default_device_is_the_gpu_resumes(to, default_device):
    models = layers(), layers(seed=1)
    adams = [torch.optim.Adam(model.parameters()) for model in models]
    with trainer_hooks.resume(models[0], **to, optimizers=adams[:1], interval=600) as stream:
        stream.flush()
        fit(models[0], adams[0], range(3))
        assert stream.async_snapshot().result(60).whole  # which copies on this thread
        assert stream.verify().ok
    trainer_hooks.resume(models[1], **to, optimizers=adams[1:]).close()
    for model, adam in zip(models, adams, strict=True):
        fit(model, adam, range(3, 6))
    assert_same_bits(*(on_host(model.state_dict()) for model in models))


def test_streaming_goes_on_once_the_gpu_has_memory_again(to, client):
    model = nn.Embedding(1 << 17, 64, device="cuda")  # a scan needs more than any cached block
    with trainer_hooks.attach(model, **to, interval=0.01) as stream:
        stream.flush()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1e-9)
        try:
            model.weight.detach().add_(1)
            stream.set_step(1)
            wait_until(lambda: "out of memory" in (stream.stats().waiting_for or ""))
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        wait_until(lambda: stream.stats().run_step == 1)
        assert stream.error is None
        assert_server_has(client, on_host(model.state_dict()))


def test_sigterm_flushes_a_job_that_only_runs_backward_passes(program, to, client):  # noqa: F811
    """With fused tables alone, nothing of ours runs on the main thread after the first update."""
    pytest.importorskip("fbgemm_gpu")
    code = """
        import os, signal, trainer_hooks
        from tests.cuda.test_fbgemm import LAYOUTS, fit, make_tbe
        tbe = make_tbe(LAYOUTS["device"])
        trainer_hooks.attach(tbe, **to, interval=600)
        fit(tbe, range(3))
        os.kill(os.getpid(), signal.SIGTERM)
    """
    assert program.run(code, to=to).status == -signal.SIGTERM
    assert (client.progress().step, client.progress().settled) == (3, True)


def test_snapshots_are_exact_while_torchrec_stashes_optimizer_state(to, client):
    """The loop makes the calls of `TrainPipelineSparseDistOptStash`, in its order."""
    stashing = pytest.importorskip("torchrec.distributed.memory_stashing").MemoryStashingManager
    model, rows = nn.Linear(1024, 1024, device="cuda"), torch.rand(8, 1024, device="cuda")
    twin = copy.deepcopy(model)
    adam, twins_adam = (torch.optim.Adam(each.parameters()) for each in (model, twin))
    options = {"optimizers": [adam], "interval": 0.001, "dense_interval": 0}
    stashing.set_streams(torch.cuda.Stream(), torch.cuda.Stream())
    stash = None
    try:
        with trainer_hooks.attach(model, **to, **options) as stream:
            for _ in range(6):
                for each, optimizer in ((twin, twins_adam), (model, adam)):
                    optimizer.zero_grad()
                    lag()
                    each(rows).square().mean().backward()
                if stash:
                    await_restore, _ = stash.result()
                    stashing.restore_optimizer_state_threaded().result()
                    await_restore()
                twins_adam.step()
                adam.step()
                stash = stashing.stash_optimizer_state_threaded(adam)
                name = stream.async_snapshot().result(60).name
                stored = client.get("weight.optimizer.exp_avg", range(1024), snapshot=name).rows
                assert stored.tolist() == twins_adam.state[twin.weight]["exp_avg"].tolist()
            stash.result()
    finally:
        stashing.reset()


def restore_at_own_pace(rank, to, rendezvous, expected):
    torch.cuda.set_device(rank)
    patience = timedelta(seconds=15)
    dist.init_process_group("nccl", rendezvous, patience, world_size=2, rank=rank)
    write, delays = TensorPart.write, [2 * patience.seconds * rank]

    def late_write(part, batch):
        time.sleep(delays.pop() if delays else 0)
        write(part, batch)

    TensorPart.write = late_write
    model = nn.Embedding(50, 4, device="cuda")
    trainer_hooks.restore(model, **to, group=dist.group.WORLD)
    assert model.weight.tolist() == expected
    dist.destroy_process_group()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_rank_that_restores_early_outwaits_the_timeout_of_nccl(to, tmp_path):
    model = nn.Embedding(50, 4)
    with trainer_hooks.attach(model, **to) as stream:
        stream.flush()
    arguments = to, f"file://{tmp_path}/rendezvous", model.weight.tolist()
    torch.multiprocessing.spawn(restore_at_own_pace, arguments, nprocs=2)
