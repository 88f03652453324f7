"""The promises, for SSD-backed tables against a real server."""

import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch

import trainer_hooks
from ps_client import Client
from ps_client.events import Changes, CopyFinished
from ps_client.sources.fleet import FleetSource
from ps_core.errors import (
    CorruptionError,
    FencedError,
    FlushTimeoutError,
    NonFiniteError,
    UnavailableError,
)
from tests.support.installing import installed
from tests.support.servers import wait_until
from tests.support.ssd import EDGE_IDS, contents, on_server, touch, train
from trainer_hooks import SSDTable, load_tables, save_tables

TABLES = SSDTable("a", 4, 20), SSDTable("b", 8, 20, expire_steps=15)
USER = SSDTable("user", 4, 8)


@pytest.fixture
def open_streaming(open_bags):
    def make(client, *tables, **options):
        defaults = {"interval": 0.02, "expire_every": 5, "optimizer_state": True}
        return open_bags(
            *tables,
            enable_raw_embedding_streaming=True,
            address=client.address,
            model_name=client.model,
            **defaults | options,
        )

    return make


@pytest.fixture
def own_client(server):
    with Client(server.address) as client:
        yield client


def delivered(bags):
    return (bags.stream.stats().delivered_step or 0) >= bags.step


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_exact_the_server_equals_the_trainer_after_a_flush(open_streaming, client, precision):
    bags = open_streaming(client, *TABLES, optimizer="adagrad", weights_precision=precision)
    for start in range(0, 90, 30):
        train(bags, range(start, start + 30))
        bags.flush()
        assert on_server(client, state=True) == contents(bags)
    assert bags.stream.stats().rows_deleted
    assert (client.progress().step, client.progress().settled) == (90, True)
    assert bags.stream.verify().ok


def test_exact_a_row_and_its_state_are_never_torn(open_streaming, client):
    table = SSDTable("user", 64, 3000, init_range=(0, 0))
    bags = open_streaming(client, table, optimizer="adagrad", every_steps=1, learning_rate=1.0)
    touch(bags, [0])
    bags.flush()
    ids, checked = list(range(2000)), 0
    values = -np.cumsum([0, *np.arange(1, 100) ** -0.5])
    for step in range(40):
        touch(bags, ids if step % 4 else list(range(1000, 4000)))
        for batch in client.scan("user", state=True):
            updates = batch.state["sum"][:, :1].astype(int)
            assert (batch.state["sum"] == updates).all()
            assert np.allclose(batch.rows, values[updates], atol=1e-4)
            checked += len(batch)
    assert checked


def test_durable_unblocking_and_self_healing_in_mid_training(open_streaming, server, own_client):
    bags = open_streaming(own_client, *TABLES, optimizer="rowwise_adagrad")
    train(bags, range(20))
    bags.flush()
    acknowledged = contents(bags)
    server.kill()
    server.start()
    wait_until(lambda: _answers(own_client))
    assert on_server(own_client, state=True) == acknowledged

    for start, wipe in ((20, False), (60, True)):
        train(bags, range(start, start + 10))
        server.kill()
        train(bags, range(start + 10, start + 30))
        with pytest.raises(FlushTimeoutError):
            bags.flush(timeout=0.1)
        if wipe:
            server.wipe()
        server.start()
        train(bags, range(start + 30, start + 40))
        bags.flush()
        wait_until(lambda: _answers(own_client))
        assert on_server(own_client, state=True) == contents(bags)
    assert bags.stream.stats().errors
    bags.close()


def _answers(client):
    try:
        return bool(client.tables())
    except ConnectionError:
        return False


def test_ordered_a_frozen_server_ends_with_the_newest_rows(open_streaming, server, own_client):
    bags = open_streaming(own_client, *TABLES, every_steps=1)
    train(bags, range(10))
    bags.flush()
    server.pause()
    train(bags, range(10, 60))
    server.resume()
    bags.flush()
    assert on_server(own_client) == contents(bags)
    bags.close()


def test_fenced_an_old_run_trains_on_but_writes_nothing(open_streaming, client):
    old = open_streaming(client, *TABLES)
    train(old, range(30))
    old.flush()
    new = open_streaming(client, *TABLES, name="new", takeover=True)
    train(new, range(100, 105))
    new.flush()
    train(old, range(30, 40))
    with pytest.raises(FencedError):
        old.close()
    assert on_server(client) == contents(new)
    assert open_streaming(client, *TABLES).step == 40  # its directory was closed all the same


def test_loud_a_diverged_row_is_named_and_its_last_good_value_stays(open_streaming, client):
    bags = open_streaming(client, USER)
    touch(bags, [1, 2])
    bags.flush()
    good = on_server(client)
    (bags(torch.tensor([2]), torch.arange(2)) * torch.nan).sum().backward()
    with pytest.raises(NonFiniteError) as raised:
        bags.close()
    assert raised.value.ids == {"user": [2]}
    assert on_server(client) == good


def test_rows_that_never_leave_the_cache_arrive_when_training_pauses(open_streaming, client):
    bags = open_streaming(client, USER, every_steps=1000)
    for _ in range(2):
        touch(bags, EDGE_IDS)
        wait_until(lambda: delivered(bags))
        assert on_server(client) == contents(bags)


def test_a_row_that_was_created_but_never_updated_reaches_the_server(open_streaming, client):
    bags = open_streaming(client, USER)
    touch(bags, [1])
    bags.flush()
    bags(torch.tensor([2]), torch.arange(2))
    bags.flush()
    assert list(on_server(client)["user"]) == [1, 2]


def test_evaluating_leaves_the_server_as_it_was(open_streaming, client):
    with open_streaming(client, USER) as bags, torch.no_grad():
        bags(torch.tensor([1]), torch.arange(2))
    assert not client.tables()


def test_an_expired_row_is_deleted_in_followers(open_streaming, client):
    bags = open_streaming(client, SSDTable("user", 4, 8, max_rows=2))
    touch(bags, [1])
    touch(bags, [2, 3])
    bags.flush()
    with client.subscribe() as subscription:
        while not isinstance(subscription.poll(60), CopyFinished):
            pass
        assert bags.expire() == 1
        while not isinstance(event := subscription.poll(60), Changes):
            assert event is not None
    assert event.batch.deleted.tolist() == [1]


def test_too_many_unsent_ids_become_a_full_send(open_streaming, client, monkeypatch):
    monkeypatch.setattr("trainer_hooks.ssd.bags.MAX_DIRTY_IDS", 16)
    bags = open_streaming(client, *TABLES, interval=1000)
    train(bags, range(10))
    bags.flush()
    full_sends = bags.stream.stats().full_sends
    train(bags, range(10, 50))
    assert all(dirty.nbytes <= 8 * 16 for dirty in bags._cache.dirty_ids.values())
    bags.flush()
    assert bags.stream.stats().full_sends > full_sends
    assert on_server(client) == contents(bags)


@pytest.mark.parametrize("same_run", [True, False])
def test_resuming_from_an_older_checkpoint_removes_later_ids(
    open_streaming, client, tmp_path, same_run
):
    bags = open_streaming(client, *TABLES)
    train(bags, range(5))
    save_tables(bags, tmp_path / "saved")
    older = contents(bags)
    train(bags, range(5, 30))
    bags.flush()
    assert on_server(client)["a"].keys() > older["a"].keys()
    if not same_run:
        bags.close()
        bags = open_streaming(client, *TABLES)
    load_tables(bags, tmp_path / "saved")
    bags.flush()
    assert on_server(client) == older
    assert client.progress().step == 5


def test_verify_names_and_repairs_missing_and_extra_rows(open_streaming, client):
    with open_streaming(client, USER) as bags:
        touch(bags, EDGE_IDS)
    with client.writer() as writer:
        writer.delete("user", [-1])
        writer.put("user", [5, 6], np.ones((2, 4), np.float32))
    bags = open_streaming(client, USER)
    assert bags.stream.verify().differing["user"].tolist() == [-1, 5, 6]
    assert bags.stream.verify(repair=True).ok
    assert on_server(client) == contents(bags)


def test_restored_tables_train_on_bit_for_bit(open_streaming, open_bags, client):
    first = open_streaming(client, TABLES[0], optimizer="adagrad")
    train(first, range(20))
    first.flush()
    second = open_bags(TABLES[0], name="second", optimizer="adagrad")
    train(second, range(100, 130))
    step = trainer_hooks.restore(second, client.address, model_name=client.model, progress=False)
    assert step == second.step == 20
    for bags in (first, second):
        train(bags, range(20, 30))
    assert contents(second) == contents(first)


def test_restoring_a_snapshot_under_a_running_stream_rewinds_the_server(open_streaming, client):
    bags = open_streaming(client, TABLES[0])
    train(bags, range(5))
    bags.stream.snapshot("early")
    early = contents(bags)
    train(bags, range(5, 30))
    trainer_hooks.restore(bags, client.address, model_name=client.model, snapshot="early")
    bags.flush()
    assert on_server(client) == contents(bags) == early
    assert client.progress().step == bags.step == 5


def test_a_restore_that_breaks_off_leaves_no_trusted_table(
    open_streaming, open_bags, client, monkeypatch
):
    with open_streaming(client, *TABLES) as first:
        train(first, range(3))
    read_all = FleetSource.read_all

    def read_only_a(self, reads):
        yield from read_all(self, [read for read in reads if read.table == "a"])
        raise UnavailableError("the server has gone")

    monkeypatch.setattr(FleetSource, "read_all", read_only_a)
    with pytest.raises(UnavailableError), open_bags(*TABLES, name="second") as second:
        trainer_hooks.restore(second, client.address, model_name=client.model)
    with pytest.raises(CorruptionError):
        open_bags(*TABLES, name="second").count("a")


def test_an_exception_in_a_with_block_leaves_the_model_unsettled(open_streaming, client):
    with suppress(KeyError), open_streaming(client, USER) as bags:
        touch(bags, [1])
        raise KeyError
    assert list(on_server(client)["user"]) == [1]
    assert not client.progress().settled


def test_the_options_of_install_reach_a_module_with_the_flag(open_bags, to):
    with installed(**to):
        stream = open_bags(USER, enable_raw_embedding_streaming=True, res_server_port=0).stream
    assert {"address": stream.address, "model_name": stream.model_name} == to


def test_attach_streams_a_module_under_its_path_in_the_model(open_bags, client):
    model = torch.nn.ModuleDict({"sparse": open_bags(USER)})
    with trainer_hooks.attach(model, client.address, model_name=client.model):
        touch(model["sparse"], EDGE_IDS)
    assert on_server(client) == {"sparse.user": contents(model["sparse"])["user"]}


SCRIPT = """
import sys, torch, trainer_hooks
bags = trainer_hooks.SSDEmbeddingBags(
    [trainer_hooks.SSDTable("user", 4, 8)], sys.argv[1], enable_raw_embedding_streaming=True,
    address=sys.argv[2], model_name=sys.argv[3], every_steps=4, interval=1000,
)
loader = torch.utils.data.DataLoader(range(35), 7, num_workers=2, multiprocessing_context="fork")
for epoch in range(3):
    for ids in loader:
        bags.prefetch(ids, torch.arange(8))
        bags(ids, torch.arange(8)).sum().backward()
"""


def test_a_script_with_forking_workers_leaves_all_its_rows_at_exit(open_bags, client, tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path / "kvdb", client.address, client.model]
    subprocess.run(command, check=True, timeout=240)
    bags = open_bags(USER)
    assert (bags.step, bags.count("user")) == (15, 35)
    assert on_server(client) == contents(bags)
