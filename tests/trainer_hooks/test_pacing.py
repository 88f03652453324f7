"""What a reported step covers, what holds a stream back, and how it says so."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import trainer_hooks
from ps_client import errors
from tests.support.pacing import await_pause
from tests.support.ranks import pool_fixture
from tests.support.servers import wait_until
from trainer_hooks.stream import loop

two_ranks = pool_fixture(2)


class Counter(nn.Module):
    """After step n, every parameter is n, and so is Adam's count."""

    def __init__(self, width=4):
        super().__init__()
        self.table, self.top = nn.Embedding(4, 2), nn.Linear(width, width)
        for parameter in self.parameters():
            parameter.data.zero_()
        self.optimizers = [
            torch.optim.SGD(self.table.parameters(), lr=1),
            torch.optim.Adam(self.top.parameters(), lr=1, betas=(0.0, 0.0), eps=0),
        ]

    def backward(self):
        self.zero_grad()
        (-sum(parameter.sum() for parameter in self.parameters())).backward()

    def fit(self, steps=1):
        for _ in range(steps):
            self.backward()
            for optimizer in self.optimizers:
                optimizer.step()


def least(client, table):
    return client.get(table, [0]).rows.min()


@pytest.mark.parametrize("every_steps", [None, 1])
def test_a_reported_step_covers_dense_tensors_and_their_optimizer_state(to, client, every_steps):
    model, seen = Counter(), set()
    options = {"interval": 0.01, "every_steps": every_steps, "optimizers": model.optimizers}
    with trainer_hooks.attach(model, **to, **options) as stream:
        stream.flush()
        while len(seen) < 10:
            model.fit()
            seen.add(step := client.progress().step)
            for table in ("table", "top.weight", "top.bias.optimizer.step"):
                assert least(client, table) >= step


def test_a_step_is_not_reported_between_its_optimizers(to, client):
    model = Counter()
    with trainer_hooks.attach(model, **to, interval=0.01) as stream:
        model.fit(2)
        model.backward()
        model.optimizers[0].step()
        wait_until(lambda: client.tables() and least(client, "table") == 3)
        wait_until(lambda: stream.stats().run_step)
        await_pause(stream)
        assert stream.stats().run_step == 2
        model.optimizers[1].step()
        wait_until(lambda: stream.stats().run_step == 3)


def test_costly_dense_tensors_hold_the_step_back_but_not_the_tables(to, client, monkeypatch):
    monkeypatch.setattr(loop, "_DENSE_BYTES_PER_SECOND", 1)
    model = Counter(width=16)
    with trainer_hooks.attach(model, **to, interval=0.01, dense_interval=600) as stream:
        stream.flush()
        # A flush that the streaming thread has forestalled finds nothing, and so costs nothing.
        while stream._loop._dense_due < time.monotonic() + 60 or not stream.step:
            model.fit()
            stream.flush()
        flushed = stream.step
        model.fit(2)
        wait_until(lambda: least(client, "table") == flushed + 2)
        wait_until(lambda: stream.stats().lag_seconds > 0.1)
        assert (client.progress().step, least(client, "top.weight")) == (flushed, flushed)
        assert "dense tensors" in stream.stats().waiting_for
        stream.flush()
        lags = []  # read on the streaming thread, since a search that is under way counts as lag
        stream._loop.call(lambda: lags.append(stream.stats().lag_seconds), timeout=10)
        assert (client.progress().step, lags) == (flushed + 2, [0])


def test_dense_interval_bounds_their_wait(to, client, monkeypatch):
    monkeypatch.setattr(loop, "_DENSE_BYTES_PER_SECOND", 1)
    model = Counter(width=16)
    with trainer_hooks.attach(model, **to, interval=600, every_steps=1, dense_interval=0.2) as s:
        model.fit()
        s.flush()
        model.fit(2)
        wait_until(lambda: s.stats().run_step == 3)
        assert least(client, "top.weight") == 3


def test_an_error_in_an_unrelated_optimizer_does_not_stall_the_stream(to):
    model, stray = Counter(), nn.Parameter(torch.zeros(2))
    stray.grad = torch.ones(2)
    with trainer_hooks.attach(model, **to, interval=0.01) as stream:
        with pytest.raises(RuntimeError, match="dense gradients") as kept:
            torch.optim.SparseAdam([stray]).step()
        model.fit(3)
        wait_until(lambda: stream.stats().run_step == 3)
        assert kept.traceback


def test_a_stall_raises_the_lag_and_is_logged_with_its_cause(to, caplog, monkeypatch):
    monkeypatch.setattr(loop, "STALL_SECONDS", 1.1)
    model, seen = Counter(), []

    def stuck():
        wait_until(lambda: "stalled" in caplog.text)
        seen.append(stream.stats())

    with trainer_hooks.attach(model, **to, interval=0.01) as stream:
        model.fit()
        model.backward()
        torch.optim.SGD(model.parameters(), lr=1).step(lambda: (model.backward(), stuck()))
    assert "SGD.step() has kept the tables from being read" in caplog.text
    assert seen[0].lag_seconds > 0.1 and seen[0].errors == 1 and "SGD" in seen[0].waiting_for


def test_the_lag_goes_on_rising_after_streaming_has_failed(to):
    model = Counter()
    model.register_buffer("grows", torch.zeros(2))
    stream = trainer_hooks.attach(model, **to, interval=0.01)
    model.grows = torch.zeros(3)
    model.fit()
    wait_until(lambda: stream.stats().failed and stream.stats().lag_seconds > 0.2)
    with pytest.raises(errors.PSError, match="changed its shape"):
        stream.close()


@pytest.mark.parametrize("method", ["_run", "_watch"])
def test_a_failure_on_a_streams_thread_is_raised_by_flush(to, monkeypatch, method):
    monkeypatch.setattr(loop.SendLoop, method, lambda _: 1 / 0)
    stream = trainer_hooks.attach(Counter(), **to)
    with pytest.raises(errors.PSError, match="ZeroDivisionError"):
        stream.flush()
        wait_until(lambda: stream.error)
        stream.flush()
    with pytest.raises(errors.PSError, match="ZeroDivisionError"):
        stream.close()


def test_attach_takes_the_writers_bounds(to, client):
    model = nn.Embedding(4096, 64)
    with trainer_hooks.attach(model, **to, dirty_limit=8) as stream:
        stream.flush()
        model.weight.data += 1
        stream.flush()
        assert stream.stats().full_sends == 2
    stream = trainer_hooks.attach(model, **to, max_bytes_per_second=1000)
    with pytest.raises(errors.FlushTimeoutError):
        stream.flush(0.01)
    wait_until(lambda: "max_bytes_per_second" in (stream.stats().waiting_for or ""))
    with pytest.raises(errors.FlushTimeoutError):
        stream.close(0.01)


def attach_then_wrap(to, which):
    rank, model = dist.get_rank(), nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 1))
    options = {"group": dist.group.WORLD} if which == "with group" else {}
    attaches = which != "on one rank" or rank == 0
    stream = trainer_hooks.attach(model, **to, **options) if attaches else None
    nn.parallel.DistributedDataParallel(model)(torch.tensor([rank])).sum().backward()
    dist.barrier()
    try:
        return stream and (stream.close() or stream.run)
    except errors.PSError as error:
        return str(error)


@pytest.mark.slow
def test_attaching_before_the_ddp_wrap_gives_one_run_or_names_the_cure(two_ranks, to, client):
    said = two_ranks.run(attach_then_wrap, to, "on both")
    assert sorted("pass group=" in each for each in said) == [False, True]
    assert client.progress().run in said
    assert two_ranks.run(attach_then_wrap, to, "with group") == [client.progress().run] * 2
    assert two_ranks.run(attach_then_wrap, to, "on one rank") == [client.progress().run, None]
