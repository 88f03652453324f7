"""In a loop that says where its steps end, SIGTERM costs no work. And ranks wait for each other."""

import os
import signal
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import trainer_hooks
from ps_client import errors
from tests.support import recsys
from tests.support.ranks import RankError, RankPool, pool_fixture
from tests.support.resuming import await_snapshot
from tests.trainer_hooks.resume.plain_jobs import adam_for, fit, net
from trainer_hooks.base.ranks import Ranks

pytestmark = pytest.mark.slow
two_ranks = pool_fixture(2)

# After step n, every weight is n. SIGTERM comes before the backward pass of step 3.
TRAINER = """
    import os, signal, threading, torch, trainer_hooks

    model = torch.nn.Embedding(4, 2, _weight=torch.zeros(4, 2))
    sgd = torch.optim.SGD(model.parameters(), lr=1)
    stream = trainer_hooks.resume(model, **to)

    def train(step):
        sgd.zero_grad()
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        (-model.weight.sum()).backward()
        sgd.step()
"""
STEPS = "for step in stream.steps(5): train(step)"


def assert_one_snapshot_at(client, step):
    (snapshot,) = client.snapshots()
    assert (snapshot.whole, snapshot.progress.step) == (True, step)
    assert (client.get("weight", [0], snapshot=snapshot.name).rows == step).all()


@pytest.mark.parametrize("loop", [STEPS, "for step in range(5): train(step); stream.end_step()"])
def test_sigterm_lets_the_step_finish_and_takes_a_snapshot(program, to, client, loop):
    ending = program.run(TRAINER, loop, "print('survived')", to=to)
    assert (ending.status, "survived" in ending.output) == (-signal.SIGTERM, False)
    assert_one_snapshot_at(client, 3)


def test_a_handler_of_the_programs_own_gets_a_snapshot_and_keeps_the_say(program, to, client):
    handler = "signal.signal(signal.SIGTERM, lambda *_: None)"
    assert program.run(TRAINER, handler, STEPS, to=to).status == 0
    assert_one_snapshot_at(client, 3)


def test_sigterm_ends_a_step_that_never_finishes(program, to):
    loop = "for step in stream.steps(5): train(step); step == 2 and threading.Event().wait()"
    assert program.run(TRAINER, loop, to=to | {"exit_timeout": 0.5}).status == -signal.SIGTERM


def test_sigterm_after_the_loop_is_not_put_off(program, to, client):
    after = "os.kill(os.getpid(), signal.SIGTERM); print('survived')"
    ending = program.run(TRAINER, STEPS.replace("5", "2"), after, to=to)
    assert (ending.status, "survived" in ending.output) == (-signal.SIGTERM, False)
    assert (client.progress().step, client.progress().settled) == (2, True)


def train_until_signalled(to, as_on_gpus):
    model = DistributedDataParallel(net())
    adam = adam_for(model)
    with mock.patch.object(Ranks, "waits_on_gpu", as_on_gpus):
        for step in trainer_hooks.resume(model, **to).steps(50):
            if (step, dist.get_rank()) == (4, 1):
                os.kill(os.getpid(), signal.SIGTERM)
            fit(model, adam)


@pytest.mark.parametrize(("as_on_gpus", "step"), [(False, 5), (True, 6)])
def test_sigterm_on_one_rank_saves_all_at_one_step(any_client, as_on_gpus, step):
    to = {"address": any_client.address, "model_name": any_client.model}
    with RankPool(2) as pool, pytest.raises(RankError, match="it died"):
        pool.run(train_until_signalled, to, as_on_gpus)
    assert [(each.whole, each.progress.step) for each in any_client.snapshots()] == [(True, step)]


def outlast_the_group(fails):
    """Rank 1 works until a collective that rank 0 had begun at once would have timed out."""
    group = dist.new_group()
    Ranks(group).gather(None)
    group.set_timeout(timedelta(seconds=1))

    def work():
        if dist.get_rank() == 1:
            threading.Event().wait(2.5)
            if fails:
                raise errors.NotFoundError("no such row")
        return dist.get_rank()

    try:
        return Ranks(group).patiently(work)
    except errors.NotFoundError as error:
        return str(error)


def test_a_rank_that_finishes_early_does_not_wait_in_a_collective(two_ranks):
    assert two_ranks.run(outlast_the_group, False) == [0, 1]


def test_a_rank_that_waits_learns_of_a_late_failure(two_ranks):
    assert two_ranks.run(outlast_the_group, True) == ["on rank 1: no such row", "no such row"]


def accumulate_on_the_dense_kernel(to):
    """Only the first rank holds the tables, whose gradients cannot be saved."""
    model = recsys.shard(recsys.Model(), "table_wise", "dense")
    optimizer = recsys.dense_optimizer(model)
    with trainer_hooks.resume(model, **to, snapshot_every=2) as stream:
        for step in stream.steps(6):
            await_snapshot(stream)
            recsys.train(model, optimizer, [step], accumulate=3)
        await_snapshot(stream)


@pytest.mark.torchrec
def test_all_ranks_put_a_snapshot_off_while_one_cannot_save_its_gradients(two_ranks, to, client):
    two_ranks.run(accumulate_on_the_dense_kernel, to)
    assert [(s.whole, s.progress.step) for s in client.snapshots()] == [
        (True, n) for n in (0, 3, 6)
    ]
