"""Snapshots beside training, and going on from them. Needs torch alone."""

import socket
from collections import Counter, OrderedDict, deque
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn

import trainer_hooks
from ps_client import Client, errors, events
from tests.support.resuming import CrashError
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_same_bits, assert_server_has, copy_of
from tests.trainer_hooks.resume.plain_jobs import Sampled
from trainer_hooks.stream import state_codec

ROWS = 2000


class Job:
    def __init__(self, seed=0, accumulate=1):
        torch.manual_seed(seed)
        layers = (
            nn.Embedding(ROWS, 4, sparse=True),
            nn.BatchNorm1d(4),
            nn.Dropout(),
            nn.Linear(4, 1),
        )
        self.model = nn.Sequential(*layers)
        self.optimizers = [
            torch.optim.SparseAdam(self.model[0].parameters(), lr=0.1),
            torch.optim.Adam(self.model[1:].parameters(), lr=0.1),
        ]
        self.decay = torch.optim.lr_scheduler.ExponentialLR(self.optimizers[1], 0.9)
        self.batches, self.accumulate = Sampled(ROWS), accumulate

    def resume(self, **options):
        options.setdefault("stateful", {"data": self.batches, "decay": self.decay})
        return trainer_hooks.resume(self.model, optimizers=self.optimizers, **options)

    def fit(self, start, stop, stream=None):
        """With a `stream`, it lets each snapshot end before the next step."""
        for step in range(start + 1, stop + 1):
            self.model(self.batches.draw()).sin().sum().backward()
            if step % self.accumulate == 0:
                for optimizer in self.optimizers:
                    optimizer.step()
                self.decay.step()
                self.model.zero_grad()
            if stream and stream._writer._cutter:
                stream._writer._cutter.join(60)
        return copy_of(self.model.state_dict())


def steps_of(client):
    return [snapshot.progress.step for snapshot in client.snapshots()]


@pytest.mark.parametrize(
    ("accumulate", "taken"), [(1, [0, 5, 10]), pytest.param(4, [0, 8, 12], marks=pytest.mark.slow)]
)
def test_a_crashed_job_goes_on_bit_for_bit(any_client, accumulate, taken):
    to = {"address": any_client.address, "model_name": any_client.model, "interval": 0.01}
    job = Job(accumulate=accumulate)
    with suppress(CrashError), job.resume(**to, snapshot_every=5) as stream:
        assert stream.step == 0
        job.fit(0, 14, stream)
        raise CrashError
    assert steps_of(any_client) == taken
    job = Job(seed=1, accumulate=accumulate)
    with job.resume(**to) as stream:
        assert stream.step == taken[-1]
        state = job.fit(stream.step, 20)
    assert_same_bits(state, Job(accumulate=accumulate).fit(0, 20))
    assert_server_has(any_client, state)


def test_a_snapshot_is_of_its_own_step_while_training_goes_on(to, client):
    job = Job()
    with trainer_hooks.attach(job.model, **to, interval=0.001) as stream:
        for start in range(0, 40, 10):
            expected = job.fit(start, start + 5)
            future = stream.async_snapshot(f"at-{start + 5}")
            job.fit(start + 5, start + 10)
            assert future.result(60).progress.step == start + 5
            assert_server_has(client, expected, snapshot=f"at-{start + 5}")
        assert (stream.stats().snapshots, stream.stats().snapshot_failures) == (4, 0)


def test_unchecked_a_sparse_table_is_scanned_only_after_a_write_in_place(to, client, monkeypatch):
    job, scans = Job(), []
    with trainer_hooks.attach(job.model, **to, interval=600, check_rows=False) as stream:
        job.fit(0, 1)
        stream.flush()
        table, scan = stream._parts[0], stream._parts[0]._scan
        monkeypatch.setattr(table, "_scan", lambda: (scans.append(stream.step), scan()))
        for step in (2, 3, 4):
            if step == 3:
                job.model[0].weight.detach()[7] += 1
            expected = job.fit(step - 1, step)
            assert_server_has(client, expected, snapshot=stream.async_snapshot().result(60).name)
        assert scans == [3]


@pytest.mark.slow
def test_a_snapshot_waits_for_no_server_and_only_one_is_in_flight(server):
    job = Job()
    with trainer_hooks.attach(job.model, server.address) as stream:
        stream.flush()
        server.kill()
        expected, first = job.fit(0, 2), stream.async_snapshot()
        job.fit(2, 4)
        assert "still in progress" in str(stream.async_snapshot().exception(0))
        assert not first.done() and stream.stats().snapshot_failures == 1
        server.start()
        with Client(server.address) as client:
            assert_server_has(client, expected, snapshot=first.result(60).name)


def test_a_snapshot_in_mid_step_fails_by_name_and_streaming_goes_on(to, client):
    job = Job(accumulate=2)
    with job.resume(**to, interval=600) as stream:
        stream.flush()
        job.fit(0, 1)
        assert "mid-step" in str(stream.async_snapshot().exception(0))
        state = job.fit(1, 2)
    assert client.snapshots() == []
    assert_server_has(client, state)


def test_only_the_newest_snapshots_without_a_name_are_kept(to, client):
    job = Job()
    with job.resume(**to, snapshot_every=2, keep_snapshots=2) as stream:
        job.fit(0, 1)
        stream.async_snapshot("named").result(60)
        job.fit(1, 8, stream)
    # A snapshot stays for a while after it has been read, and none of these was.
    assert steps_of(client) == [1, 6, 8]


def test_resuming_sends_only_what_the_dead_run_changed_and_followers_do_not_copy_again(to, client):
    job = Job()
    with suppress(CrashError), job.resume(**to) as stream:
        expected = job.fit(0, 3)
        stream.async_snapshot().result(60)
        job.fit(3, 8)
        raise CrashError
    with client.subscribe(["0"]) as subscription:
        next(event for event in subscription if isinstance(event, events.CopyFinished))
        with Job(seed=1).resume(**to) as stream:
            stream.flush()
            assert stream.stats().rows_sent < 60  # 20 of the table's, the dense ones and the state
            assert_server_has(client, expected)
        followed = 0
        for event in subscription:
            assert not isinstance(event, events.CopyStarted | events.Resynced)
            followed += len(event.batch) if isinstance(event, events.Changes) else 0
            if isinstance(event, events.Position) and event.progress.step == 3:
                break
        assert 0 < followed <= 20


def test_attach_after_restore_counts_on_and_sends_what_differs(to, client, caplog):
    job = Job()
    with trainer_hooks.attach(job.model, **to) as stream:
        job.fit(0, 3)
        stream.snapshot("three")
        job.fit(3, 6)
    job = Job(seed=1)
    trainer_hooks.restore(job.model, **to, snapshot="three")
    job.model[0].weight.data[7] = 1  # which the server cannot know of
    with trainer_hooks.attach(job.model, **to) as stream:
        state = job.fit(3, 4)
        stream.flush()
        assert stream.step == client.progress().step == 4
        assert stream.stats().rows_sent < 40
    assert_server_has(client, state)
    assert "overwrite" not in caplog.text


def test_a_restored_model_is_sent_whole_under_another_name(to, shared_server):
    job = Job()
    with trainer_hooks.attach(job.model, **to):
        state = job.fit(0, 3)
    trainer_hooks.restore(model := Job(seed=1).model, **to)
    with Client(shared_server.address, to["model_name"] + "-copy") as client:
        with trainer_hooks.attach(model, client.address, model_name=client.model) as stream:
            stream.flush()
        assert client.progress().step == 3
        assert_server_has(client, state)


def test_a_run_that_overwrites_another_warns(to, caplog):
    for expected in (False, True):
        job = Job()
        with trainer_hooks.attach(job.model, **to):
            job.fit(0, 2)
        assert ("about to overwrite" in caplog.text) == expected
    assert "step 2" in caplog.text and "resume()" in caplog.text


def test_a_job_that_ended_well_goes_on_from_its_last_step(to):
    for seed, stop in enumerate((3, 7, 9)):
        job = Job(seed)
        with job.resume(**to, snapshot_every=5 if stop == 7 else None) as stream:
            assert stream.step == (0, 3, 7)[seed]
            state = job.fit(stream.step, stop)
    assert_same_bits(state, Job().fit(0, 9))


def test_a_flush_inside_accumulation_is_no_place_to_go_on_from(to):
    job = Job(accumulate=4)
    with job.resume(**to) as stream:
        job.fit(0, 4)
        stream.async_snapshot().result(60)
        job.fit(4, 6)
        stream.flush()
    with Job(accumulate=4).resume(**to) as stream:
        assert stream.step == 4


def test_rows_that_are_set_directly_have_snapshots_on_request(to, client, tmp_path):
    with pytest.raises(errors.InvalidInputError, match="async_snapshot"):
        trainer_hooks.RawEmbeddingStreamer(["raw"], [0], [4], **to, snapshot_every=5)
    options = {"table_dims": 2, "enable_raw_embedding_streaming": True}
    with trainer_hooks.EmbeddingKVDB(tmp_path, ["kv"], **options, **to) as db:
        db.set([1], torch.ones(1, 2), table="kv", step=1)
        future = db.stream.async_snapshot("kv")
        db.delete([1], table="kv", step=2)
        assert future.result(60).whole
    with trainer_hooks.RawEmbeddingStreamer(["raw"], [0], [4], **to) as streamer:
        streamer.stream([1], torch.ones(1, 2))
        future = streamer.async_snapshot("raw")
        streamer.stream([1], torch.zeros(1, 2))
        future.result(60)
    for name in ("kv", "raw"):
        assert client.get(name, [1], snapshot=name).rows.tolist() == [[1, 1]]
    assert [table.name for table in client.tables()] == ["kv", "raw"]


def test_resume_never_starts_afresh_in_silence(to):
    with socket.socket() as closed, pytest.raises(errors.UnavailableError):
        closed.bind(("127.0.0.1", 0))
        Job().resume(address=f"127.0.0.1:{closed.getsockname()[1]}", timeout=0.3)
    job = Job()
    with suppress(CrashError), job.resume(**to):
        job.fit(0, 3)
        raise CrashError
    with pytest.raises(errors.NotReadyError, match=r"no whole step.*accept_unsettled"):
        Job().resume(**to)


def test_a_first_run_that_died_in_its_first_send_has_lost_nothing(to, client, caplog):
    slow = {"max_bytes_per_second": 1, "timeout": 0.3, "exit_timeout": 0.1}
    job = Job()
    job.model.append(nn.Embedding(100_000, 32))
    with pytest.raises(errors.FlushTimeoutError):
        job.resume(**to, **slow, snapshot_every=5)
    wait_until(client.tables)
    with Job().resume(**to, takeover=True) as stream:
        assert stream.step == 0 and "starts at step 0" in caplog.text


def test_what_does_not_fit_the_snapshot_is_refused_before_the_model_is_touched(to):
    job = Job()
    with job.resume(**to):
        job.fit(0, 2)
    job = Job(seed=1)
    before = copy_of(job.model.state_dict())
    with pytest.raises(errors.ConflictError, match="no state for 'more'"):
        job.resume(**to, stateful={"more": Sampled(ROWS)})
    job.optimizers.append(torch.optim.SGD(job.model.parameters()))
    with pytest.raises(errors.ConflictError, match="lacked the SGD"):
        job.resume(**to)
    assert_same_bits(job.model.state_dict(), before)


def test_a_model_that_was_not_saved_for_resuming_comes_back_with_a_warning(to):
    job = Job()
    with trainer_hooks.attach(job.model, **to, optimizers=job.optimizers):
        state = job.fit(0, 2)
    job = Job(seed=1)
    with pytest.warns(UserWarning, match="learning rates"), job.resume(**to, stateful={}) as stream:
        assert stream.step == 2
        assert_same_bits(job.model.state_dict(), state)


def test_state_comes_back_in_its_own_types():
    plain = {
        "numbers": [None, True, 2**80, -0.0, float("inf"), 1j, "text \ud800", b"\0", bytearray(2)],
        (1, "key"): (Counter({30: 2}), OrderedDict(a=[]), deque([1], 5), {1}, frozenset("a")),
        "lookalike": ["tensor", "list", [1]],
        "scalar": np.float32(0.1),
    }
    arrays = [np.arange(6, dtype=">u2").reshape(2, 3).T, np.array(["é"]), np.zeros((0, 2))]
    tensors = [
        torch.rand(2, 3).T.bfloat16(),
        torch.tensor(True),
        torch.zeros(0),
        torch.ones(4)[::2],
    ]
    got = state_codec.decode(*state_codec.encode({"a": plain, "b": arrays, "c": tensors}))
    assert repr(got["a"]) == repr(plain)
    for found, value in zip(got["b"] + got["c"], arrays + tensors, strict=True):
        assert (found.dtype, found.shape, found.tolist()) == (
            value.dtype,
            value.shape,
            value.tolist(),
        )


@pytest.mark.parametrize("value", [print, np.array([None]), torch.eye(2, device="meta"), "itself"])
def test_what_needs_pickle_is_refused_by_its_path(to, value):
    batches, inner = Sampled(ROWS), [0]
    inner.append(inner if isinstance(value, str) else value)
    batches.state_dict = lambda: {"workers": inner}
    with pytest.raises(errors.InvalidInputError, match=r"stateful\['data'\]\['workers'\]\[1\]"):
        Job().resume(**to, stateful={"data": batches})


@pytest.mark.parametrize(
    "options",
    [{"snapshot_every": 0}, {"keep_snapshots": 0}, {"stateful": [1]}, {"stateful": {"data": []}}],
)
def test_a_bad_option_is_named(to, options):
    with pytest.raises(errors.InvalidInputError, match=next(iter(options))):
        Job().resume(**to, **options)
