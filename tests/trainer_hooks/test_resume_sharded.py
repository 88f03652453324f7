"""`resume` on several ranks and shards, for every kind of table."""

import os
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torchrec.modules import mc_modules

import trainer_hooks
from ps_client import Client
from tests.support import recsys, sharded_job
from tests.support.collisions import shard_hashed
from tests.support.ranks import pool_fixture
from tests.support.resuming import CrashError
from tests.support.servers import free_port
from tests.support.sharded_job import ShardedJob
from tests.support.ssd import contents, train
from tests.support.state_dicts import assert_same_bits, stored_state
from trainer_hooks import SSDEmbeddingBags, SSDTable

pytestmark = [pytest.mark.torchrec, pytest.mark.slow]
one_rank, two_ranks, three_ranks = pool_fixture(1), pool_fixture(2), pool_fixture(3)


def unbroken(steps, *arguments):
    job = ShardedJob(*arguments)
    for _ in range(steps):
        job.step()
    return job.state()


def crash_and_resume(to, *arguments):
    job = ShardedJob(*arguments)
    with suppress(CrashError), job.resume(**to, snapshot_every=4) as stream:
        for _ in range(7):
            job.step()
        stream.flush()
        job.step()  # at which the snapshot is taken, after the scheduler
        job.step()
        raise CrashError
    dist.barrier()
    job = ShardedJob(*arguments, seed=99)
    with job.resume(**to) as stream:
        first = stream.step
        for _ in range(first, 14):
            job.step()
        assert stream.verify().ok
    return first, job.state()


@pytest.mark.parametrize(
    "arguments",
    [
        ("column_wise", "fused", ("step", "decay", "zero")),
        ("table_wise", "fused", ("step", "zero", "decay")),  # in which fused rates lag by a step
        ("table_wise", "dense", ("step", "decay", "zero")),
    ],
    ids=["columns", "lagging", "dense"],
)
def test_a_sharded_model_goes_on_bit_for_bit(two_ranks, shared_fleet, model_name, arguments):
    to = {"address": shared_fleet[0].address, "model_name": model_name}
    (first, state), _ = two_ranks.run(crash_and_resume, to, *arguments)
    assert first in (4, 8)  # the second is refused if the first is still in flight
    assert_same_bits(state, two_ranks.run(unbroken, 14, *arguments)[0])


def hashed_job(to, seed, stop):
    torch.manual_seed(seed)
    model = shard_hashed()
    for module in model.modules():
        if isinstance(module, mc_modules.MCHManagedCollisionModule):
            module._eviction_interval = 4
    with trainer_hooks.resume(model, **to) as stream:
        for step in range(stream.step, stop):
            torch.manual_seed(step)  # for the rows that an eviction resets
            model([step, 10 + step, 500 + step, 900 + 3 * dist.get_rank()]).sin().sum().backward()
    dist.barrier()
    return recsys.whole(model.state_dict())


def test_managed_collision_goes_on_between_two_evictions(two_ranks, to):
    two_ranks.run(hashed_job, to, 0, 6)
    resumed, _ = two_ranks.run(hashed_job, to, 1, 13)
    other = to | {"model_name": to["model_name"] + "-unbroken"}
    assert_same_bits(resumed, two_ranks.run(hashed_job, other, 0, 13)[0])


def test_ssd_tables_go_on_with_their_ages_and_sightings(to, client, tmp_path):
    tables = SSDTable("a", 4, 20, admit_after=3, expire_steps=7), SSDTable("b", 4, 20, max_rows=25)

    def open_bags(name):
        return SSDEmbeddingBags(tables, tmp_path / name, optimizer="adagrad", expire_every=4)

    with open_bags("twin") as twin, open_bags("first") as first, open_bags("second") as second:
        for bags in (twin, first):
            bags.set_learning_rate(0.5)
        train(twin, range(30))
        with suppress(CrashError), trainer_hooks.resume(first, **to, interval=0.01) as stream:
            train(first, range(14))
            stream.async_snapshot().result(60)
            train(first, range(14, 25))
            raise CrashError
        with trainer_hooks.resume(second, **to) as stream:
            assert stream.step == 14
            train(second, range(14, 30))
            assert stream.verify().ok
        assert contents(second) == contents(twin)
    assert client.table("a").name == "a"


def skip_a_cut(to):
    job = ShardedJob()
    with job.resume(**to) as stream:
        job.step()
        stream.flush()
        dist.barrier()
        if dist.get_rank() == 1:
            job.batches.position = object()
        failure = stream.async_snapshot().exception(100)
        job.batches.position = 1
        job.step()
        return str(failure), stream.async_snapshot().result(100).progress.step


def test_a_rank_that_cannot_join_a_snapshot_fails_it_on_all_and_the_next_works(two_ranks, to):
    for failure, step in two_ranks.run(skip_a_cut, to):
        assert ("stateful['data']['position'] is a object" in failure, step) == (True, 2)


def resume_elsewhere(to):
    job = ShardedJob(seed=5)
    with warnings.catch_warnings(record=True) as said, job.resume(**to) as stream:
        rates = {group["lr"] for group in job.optimizer.param_groups}
        state = job.state()
        return stream.step, job.batches.position, rates, state, [str(w.message) for w in said]


@pytest.mark.thorough
def test_a_job_that_torchrun_restarts_after_kill_9_ends_like_an_unbroken_one(
    start_fleet, one_rank, two_ranks, three_ranks, tmp_path
):
    address, steps, kills = start_fleet([1, 1])[0].address, 90, 5
    # Workers are forked from an agent that has imported TorchRec, so that a restart takes no time.
    agent = f"import {sharded_job.__name__}, torch.distributed.run as run; run.main()"
    options = ["--nproc-per-node=2", f"--max-restarts={kills}", "--monitor-interval=0.1"]
    options += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    options += ["--start-method=fork", "--run-path", sharded_job.__file__]
    done = subprocess.run(
        [sys.executable, "-c", agent, *options, *map(str, (tmp_path, steps, kills))],
        env=os.environ | {"PS_ADDRESS": address, "GLOO_SOCKET_IFNAME": "lo"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    starts = list(map(int, (tmp_path / "starts").read_text().split()))
    assert (tmp_path / f"store-{kills}").exists(), starts
    assert starts == sorted(starts) and starts[-1] > 0
    expected = two_ranks.run(unbroken, steps)[0]
    with Client(address) as client:
        assert_same_bits(stored_state(client, snapshot="end"), expected)
    for ranks in (one_rank, three_ranks):
        for step, position, rates, state, said in ranks.run(resume_elsewhere, {"address": address}):
            assert (step, position) == (steps, steps)
            assert sorted(rates) == pytest.approx([0.01 * 0.95**steps, 0.1 * 0.95**steps])
            assert any("rank r % 2" in message for message in said)
            assert_same_bits(state, expected)
