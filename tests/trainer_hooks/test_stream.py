"""When a stream sends, what it does about failures, and what it reports. Needs torch alone."""

import threading
import urllib.request
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from prometheus_client import REGISTRY
from torch import nn

import trainer_hooks
from ps_client import Client, IdRange, errors
from tests.support.certificates import Secrets
from tests.support.pacing import await_pause
from tests.support.servers import free_port, wait_until
from tests.support.state_dicts import assert_same_bits, assert_server_has, copy_of, stored_state
from tests.support.tables import DictSource, random_rows
from trainer_hooks.stream.verify import await_loads


class Model(nn.Module):
    def __init__(self, rows=20):
        super().__init__()
        self.table = nn.Embedding(rows, 4)
        self.top = nn.Linear(4, 1)
        self.optimizer = torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(self, *ids):
        for one in ids:
            self.optimizer.zero_grad()
            self.top(self.table(torch.tensor([one]))).sum().backward()
            self.optimizer.step()


def test_nothing_starts_before_the_first_update(to, client):
    model, threads = Model(), set(threading.enumerate())
    with trainer_hooks.attach(model, **to, interval=0.01) as stream:
        with torch.no_grad():
            model.table(torch.tensor([1]))
        model.load_state_dict(Model().state_dict())
        torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
        assert set(threading.enumerate()) <= threads
        assert stream.verify().unmatched == ["table", "top.weight", "top.bias"]
    assert client.tables() == []


def test_the_last_rows_go_out_when_training_pauses(to, client):
    model = Model()
    with trainer_hooks.attach(model, **to, interval=0.05, every_steps=1000) as stream:
        model.fit(1, 2, 3)
        wait_until(lambda: stream.stats().run_step == 3)
        assert_server_has(client, model.state_dict())


def test_whoever_sees_the_last_step_sees_its_dense_parameters(to, client):
    model = Model()
    with trainer_hooks.attach(model, **to, interval=0.05, dense_interval=600) as stream:
        stream.flush()
        model.fit(1, 2, 3)
        wait_until(lambda: client.progress().step == 3)
        assert_server_has(client, model.state_dict())


def test_every_steps_sends_at_those_steps(to, client):
    model = Model()
    with trainer_hooks.attach(model, **to, interval=600, dense_interval=600, every_steps=3) as s:
        s.flush()
        model.fit(1, 2, 3)
        wait_until(lambda: s.stats().run_step == 3)
        expected = copy_of(model.state_dict())
        model.fit(4, 5)
        assert_server_has(client, expected)
        assert s.stats().lag_steps == 2


@pytest.mark.slow
def test_verify_waits_past_its_timeout_for_a_rank_that_is_still_sending(client):
    sources = [DictSource(dim=16, id_range=IdRange(modulus=2, remainder=rank)) for rank in (0, 1)]
    sources[1].set(range(1, 600, 2), random_rows(300, 16))  # for 3 s, in batches of 0.1 s
    with ExitStack() as writers:
        for rank, source in enumerate(sources):
            writer = client.writer("job", rank=rank, world_size=2, max_bytes_per_second=8000)
            writers.enter_context(writer).track(source)
            writer.advance(0)
        wait_until(client.tables)
        await_loads(client, "job", {"t"}, 1.5)
        assert not client.table("t").loading


def test_verify_names_a_table_whose_other_rank_sends_nothing(client):
    with client.writer("job", world_size=2) as writer:
        writer.track(DictSource())
        writer.flush()
        with pytest.raises(errors.NotReadyError, match="'t' is still loading"):
            await_loads(client, "job", {"t"}, 0.05)


def test_an_idle_stream_leaves_the_model_settled(to, client):
    model = Model()
    with trainer_hooks.attach(model, **to, interval=0.01) as stream:
        model.fit(1)
        stream.flush()
        sent = stream.stats().rows_sent
        await_pause(stream)
        assert client.progress().settled
        assert stream.stats().rows_sent == sent


@pytest.mark.parametrize("next_step_begins", [False, True])
def test_a_flush_that_timed_out_settles_only_a_model_that_has_rested(server, next_step_begins):
    model = Model()
    model.norm = nn.BatchNorm1d(4)
    stream = trainer_hooks.attach(model, server.address, interval=600)
    with stream, Client(server.address) as client:
        server.stop()
        model.fit(1)
        with pytest.raises(errors.FlushTimeoutError):
            stream.flush(0)
        if next_step_begins:
            model.norm(torch.rand(2, 4))
        server.start()
        wait_until(lambda: stream.stats().run_step == 1)
        assert client.progress().settled != next_step_begins


def test_without_a_full_send_only_changed_rows_are_there(to, client):
    model = Model()
    with trainer_hooks.attach(model, **to, full_send=False):
        model.fit(3, 7)
    assert np.flatnonzero(client.get("table", range(20)).found).tolist() == [3, 7]
    with pytest.raises(errors.NotFoundError, match="18 of the 20 rows of 'table'"):
        trainer_hooks.restore(Model(), **to)


def test_the_step_can_be_set_on_resuming(to, client):
    model = Model()
    with trainer_hooks.attach(model, **to) as stream:
        stream.set_step(50)
        model.fit(1, 2)
    assert client.progress().step == client.get("table", [2]).steps[0] == 52


def test_the_caller_may_count_the_steps(to):
    model = Model()
    with trainer_hooks.attach(model, **to, count_steps=False, every_steps=1) as stream:
        model.fit(1, 2, 3, 4)
        stream.set_step(1)
        wait_until(lambda: stream.stats().run_step == 1)
        assert stream.step == 1


def test_attach_returns_the_running_stream_until_it_is_closed(to):
    model = Model()
    with trainer_hooks.attach(model, **to) as stream:
        assert trainer_hooks.attach(model) is trainer_hooks.attach(model.table, **to) is stream
        with pytest.raises(errors.ConflictError, match="another interval"):
            trainer_hooks.attach(model, interval=5)
    with pytest.raises(errors.InvalidInputError, match="closed"):
        stream.flush()
    with trainer_hooks.attach(model, **to) as second:
        assert second.run != stream.run


def test_attach_raises_if_the_running_stream_covers_only_some_of_the_model(to):
    model = Model()
    with (
        trainer_hooks.attach(model.table, **to),
        pytest.raises(errors.ConflictError, match="its Linear"),
    ):
        trainer_hooks.attach(model)


def test_a_stream_without_dense_tensors_covers_a_model_if_it_has_its_tables(to):
    model = Model()
    with trainer_hooks.attach(model.table, **to, dense=False) as stream:
        assert trainer_hooks.attach(model) is stream


def test_a_bad_timeout_leaves_the_stream_open(to):
    with trainer_hooks.attach(Model(), **to) as stream:
        with pytest.raises(errors.InvalidInputError, match="timeout"):
            stream.close(timeout=float("nan"))
        assert not stream.closed


def test_parameters_that_a_load_assigns_still_start_the_stream(to, client):
    model = Model()
    with trainer_hooks.attach(model, **to) as stream:
        for _ in range(2):
            model.load_state_dict(Model().state_dict(), assign=True)
        model.optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model.fit(1, 2)
        assert stream.step == 2
    assert_server_has(client, model.state_dict())


def test_a_close_that_cannot_send_all_leaves_the_model_unsettled(to, client):
    model = Model()
    model.register_buffer("grows", torch.zeros(2))
    stream = trainer_hooks.attach(model, **to, interval=600, dense_interval=600, every_steps=1)
    stream.flush()
    model.fit(1)
    wait_until(lambda: stream.stats().run_step == 1)
    model.grows = torch.zeros(3)
    with pytest.raises(errors.InvalidInputError, match="changed its shape"):
        stream.close()
    assert not client.progress().settled


def test_a_restored_snapshot_is_sent_even_without_a_full_send(to, client):
    model, other = Model(), Model()
    with trainer_hooks.attach(model, **to) as stream:
        stream.snapshot("start")
        other.load_state_dict(model.state_dict())
        model.fit(1)
    with trainer_hooks.attach(other, **to, full_send=False) as stream:
        trainer_hooks.restore(other, snapshot="start")
        stream.flush()
    assert_server_has(client, other.state_dict())


def test_training_goes_on_while_the_server_is_away_and_a_new_disk_is_refilled(server):
    model = Model()
    with Client(server.address) as client, trainer_hooks.attach(model, server.address) as stream:
        stream.flush()
        server.kill()
        model.fit(*range(20))
        with pytest.raises(errors.FlushTimeoutError):
            stream.flush(timeout=0.2)
        wait_until(lambda: stream.stats().errors)
        server.wipe()
        server.start()
        stream.flush()
        assert_server_has(client, model.state_dict())


@pytest.mark.parametrize("stop", [False, True])
def test_a_lasting_error_stops_training_only_on_request(to, client, stop):
    old, new = Model(), Model()
    stream = trainer_hooks.attach(old, **to, stop_on_error=stop)
    stream.flush()
    with trainer_hooks.attach(new, **to, takeover=True) as successor:
        successor.flush()
    old.fit(1)
    with pytest.raises(errors.FencedError):
        stream.flush()
    assert stream.stats().failed
    if stop:
        with pytest.raises(errors.FencedError):
            old.fit(2)
    else:
        old.fit(2)
    with pytest.raises(errors.FencedError):
        stream.close()
    old.fit(3)
    assert_server_has(client, new.state_dict())


def test_a_failure_of_the_streaming_thread_is_logged_and_raised(to, caplog):
    model = Model()
    model.register_buffer("grows", torch.zeros(2))
    stream = trainer_hooks.attach(model, **to, interval=0.01)
    stream.flush()
    model.grows = torch.zeros(3)
    model.fit(1)
    wait_until(lambda: stream.stats().failed)
    assert "streaming has stopped" in caplog.text
    with pytest.raises(errors.PSError, match="'grows' changed its shape"):
        stream.close()


def test_rows_with_nan_keep_their_last_good_value_until_they_heal(to, client):
    model = Model()
    with trainer_hooks.attach(model, **to) as stream:
        stream.flush()
        good = model.table.weight[5].tolist()
        model.table.weight.data[5, 0] = torch.nan
        model.table.weight.data[6] = 1
        for _ in range(2):
            with pytest.raises(errors.NonFiniteError) as raised:
                stream.flush()
            assert raised.value.ids == {"table": [5]}
        assert client.get("table", [5, 6]).rows.tolist() == [good, [1] * 4]
        assert stream.stats().rows_refused >= 1
        model.table.weight.data[5] = 2
        stream.flush()
        assert_server_has(client, model.state_dict())


def test_buffers_and_tables_that_opt_out_may_hold_nan(to, client):
    model = Model()
    model.register_buffer("limit", torch.tensor([torch.inf]))
    model.table.weight.data[5] = torch.nan
    with trainer_hooks.attach(model, **to, allow_non_finite=["table"]) as stream:
        stream.flush()
    assert_server_has(client, model.state_dict())


def test_a_diverged_model_is_restored_from_a_snapshot_while_it_streams(to, client):
    model = Model()
    with trainer_hooks.attach(model, **to) as stream:
        model.fit(1, 2)
        assert stream.snapshot("good") == 2
        good = copy_of(model.state_dict())
        model.top.weight.data.fill_(torch.nan)
        model.fit(3)
        with pytest.raises(errors.NonFiniteError):
            stream.snapshot("bad")
        assert trainer_hooks.restore(model, snapshot="good") == 2
        stream.set_step(2)
        assert_same_bits(model.state_dict(), good)
    assert_same_bits(stored_state(client), good)
    assert client.progress().step == 2
    assert [snapshot.name for snapshot in client.snapshots()] == ["good"]


def test_credentials_reach_the_stream_verify_and_restore(start_server, tmp_path):
    secrets = Secrets(tmp_path)
    address = start_server(*secrets.server_flags()).address
    model, other = Model(), Model()
    with trainer_hooks.attach(model, address, credentials=secrets.credentials("write")) as stream:
        model.fit(1)
        assert stream.verify().ok
    trainer_hooks.restore(other, address, credentials=secrets.credentials("read"))
    assert_same_bits(other.state_dict(), model.state_dict())
    stream = trainer_hooks.attach(other, address, credentials=secrets.credentials("read"))
    other.fit(1)
    with pytest.raises(errors.AccessDeniedError):
        stream.close()


def test_metrics_follow_the_stream(to, model_name):
    model, port = Model(), free_port()
    with trainer_hooks.attach(model, **to, metrics_port=port) as stream:
        model.fit(1, 2)
        stream.flush()
        labels = {"model": model_name, "run": stream.run, "rank": "0"}
        for name, value in [("step", 2), ("run_step", 2), ("lag_steps", 0), ("errors_total", 0)]:
            assert REGISTRY.get_sample_value(f"ps_trainer_{name}", labels) == value
        assert REGISTRY.get_sample_value("ps_trainer_rows_sent_total", labels) >= 22
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/metrics") as page:
            assert f'ps_trainer_lag_seconds{{model="{model_name}"' in page.read().decode()
    assert REGISTRY.get_sample_value("ps_trainer_step", labels) is None


@pytest.mark.parametrize(
    "options",
    [
        {"interval": 0},
        {"timeout": float("nan")},
        {"every_steps": 0.5},
        {"dense_interval": -1},
        {"allow_non_finite": True},
        {"metrics_port": 70_000},
        {"exit_timeout": "1"},
        {"optimizers": ["adam"]},
        {"group": "world"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_named(to, options):
    with pytest.raises(errors.InvalidInputError, match=next(iter(options))):
        trainer_hooks.attach(Model(), **to, **options)
