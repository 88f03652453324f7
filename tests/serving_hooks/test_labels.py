"""Replicas and caches on a label or a snapshot. In snapshot N, every value that is read is N."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from prometheus_client import REGISTRY
from torch import nn

import serving_hooks
from ps_client import Client, TableSchema, errors
from serving_hooks.replica import entrance, stage
from serving_hooks.replica.sink import ModelSink
from tests.support import inference
from tests.support.servers import wait_until

pytestmark = pytest.mark.torchrec

ROWS, DIM = 300, 4
IDS = torch.arange(ROWS)


class Model(nn.Module):
    def __init__(self, capacity=None, strict=True):
        super().__init__()
        self.users = nn.Embedding(ROWS, DIM)
        self.items = nn.Embedding(ROWS, DIM)
        if capacity:
            self.items = serving_hooks.CachedEmbeddingBag(
                DIM, capacity, mode=None, timeout=30, strict=strict
            )
        self.bias = nn.Parameter(torch.zeros(3))
        for parameter in self.parameters():
            parameter.detach().zero_()

    def forward(self, ids=IDS):
        """The distinct values that it reads."""
        parts = self.users(ids), self.items(ids), self.bias
        return torch.cat([part.flatten() for part in parts]).unique().tolist()


class Trainer:
    def __init__(self, client, writer):
        self.client, self.writer = client, writer
        for name in ("users", "items"):
            writer.declare(TableSchema(name, DIM, num_rows=ROWS))
        writer.declare(TableSchema.for_tensor("bias", [3], "float32", kind="parameter"))

    def train(self, step, ids=IDS):
        for name in ("users", "items"):
            self.writer.put(name, ids, np.full((len(ids), DIM), step, np.float32), step)
        self.writer.put("bias", [0], np.full((1, 3), step, np.float32), step)
        self.writer.flush()

    def snapshot(self, step, ids=IDS):
        self.train(step, ids)
        return self.client.create_snapshot(f"s{step}").name


@pytest.fixture
def trainer(client, writer):
    return Trainer(client, writer)


@pytest.fixture
def fleet_trainer(shared_fleet, model_name):
    with Client(shared_fleet[0].address, model_name) as client, client.writer() as writer:
        yield Trainer(client, writer)


def follow(model, trainer, **options):
    options = options if "snapshot" in options else {"label": "production"} | options
    client = trainer.client
    return serving_hooks.follow(model, client.address, model_name=client.model, **options)


def promote(trainer, replica, name):
    trainer.client.promote(name)
    replica.wait_for_snapshot(name, 60)


@pytest.mark.parametrize(("capacity", "memory_limit"), [(None, 1 << 20), (100, 2000)])
def test_a_prediction_sees_one_snapshot_across_tables_shards_and_dense_layers(
    fleet_trainer, capacity, memory_limit
):
    trainer, model, done = fleet_trainer, Model(capacity, strict=False), threading.Event()
    names = [trainer.snapshot(step) for step in (1, 2)]
    trainer.train(9)

    def predict(seed):
        generator, seen = torch.Generator().manual_seed(seed), set()
        while not done.wait(0.001):
            with replica.paused():
                name = replica.snapshot
                values = model(torch.randint(ROWS, (60,), generator=generator))
            assert values == [int(name[1:]) if name else 0]
            seen.add(tuple(model()))
        return seen

    with follow(model, trainer, memory_limit=memory_limit) as replica, ThreadPoolExecutor() as pool:
        predictions = pool.map(predict, range(2))
        try:
            for name in names * 3:
                promote(trainer, replica, name)
                assert model() == [replica.step] == [int(name[1:])]
        finally:
            done.set()
        assert set.union(*predictions) <= {(0,), (1,), (2,)}
        assert (replica.stats().switches, replica.stats().errors) == (6, 0)


def test_a_switch_either_way_moves_only_the_rows_that_differ(fleet_trainer):
    trainer, model, heard = fleet_trainer, Model(), []
    trainer.snapshot(1)
    trainer.writer.delete("users", [7], 2)
    trainer.snapshot(2, IDS[:5])
    trainer.train(3)

    def on_update(update):
        if update.table == "users":
            heard.extend([*update.ids.tolist(), *(-update.deleted).tolist()])
            assert model.bias[0] == replica.step

    with follow(model, trainer, on_update=on_update) as replica:
        promote(trainer, replica, "s1")
        for name, values, seventh in (("s2", [2] * 5 + [1, 1, 0], -7), ("s1", [1] * 8, 7)):
            before = replica.stats()
            heard.clear()
            promote(trainer, replica, name)
            after = replica.stats()
            assert model.users.weight[:8, 0].tolist() == values
            assert after.rows_applied - before.rows_applied == 11 + (name == "s1")
            assert (after.table_copies, after.errors) == (before.table_copies, 0)
            assert sorted(heard, key=abs) == [0, 1, 2, 3, 4, seventh]


def test_a_sharded_int8_model_equals_a_fresh_one_of_each_snapshot(client):
    model, state, states = inference.sharded(sharding="row_wise"), inference.dlrm().state_dict(), {}
    with client.writer() as writer:
        inference.publish(writer, state, 1)
        for step in (2, 3):
            inference.change_rows(writer, state, step, deletes=2)
            states[client.create_snapshot(f"s{step}").name] = inference.freshly_quantized(state)
    options = {"model_name": client.model, "label": "production", "memory_limit": 0}
    with serving_hooks.follow(model, client.address, **options) as replica:
        for name in ("s3", "s2", "s3"):
            client.promote(name)
            replica.wait_for_snapshot(name, 60)
            assert torch.equal(inference.outputs(model), inference.outputs(states[name]))


@pytest.mark.parametrize("choice", [{"label": "latest"}, {"snapshot": "s1"}, {"label": "blue"}])
def test_what_does_not_exist_yet_is_waited_for_and_readiness_says_why(trainer, choice):
    (wanted,) = choice.values()
    trainer.train(1)
    with follow(model := Model(), trainer, **choice) as replica:
        with pytest.raises(TimeoutError, match=r"snapshot|label|not answered"):
            replica.wait_until_ready(0.01)
        wait_until(lambda: wanted in replica.stats().waiting_for)
        assert (replica.ready, replica.snapshot, model()) == (False, None, [0])
        trainer.client.promote(trainer.snapshot(1), "blue")
        replica.wait_until_ready(60)
        trainer.snapshot(2)
        if wanted == "latest":
            replica.wait_for_step(2, 60)
        assert model() == [2 if wanted == "latest" else 1]
        assert replica.stats().waiting_for == ""


def test_a_snapshot_that_does_not_fit_is_refused_and_the_next_is_taken(trainer):
    trainer.snapshot(1)
    trainer.snapshot(2)
    trainer.writer.close()
    trainer.client.drop_table("bias")
    trainer.client.create_snapshot("odd")
    with follow(model := Model(), trainer) as replica:
        promote(trainer, replica, "s1")
        trainer.client.promote("odd")
        wait_until(lambda: "'odd' is refused" in replica.stats().waiting_for)
        assert (model(), replica.snapshot, replica.ready, replica.error) == ([1], "s1", True, None)
        with pytest.raises(errors.ConflictError, match="no table 'bias'"):
            follow(Model(), trainer)
        promote(trainer, replica, "s2")
        assert model() == [2]


def test_a_label_goes_back_and_forth_over_a_table_that_grew(trainer):
    trainer.snapshot(1)
    trainer.writer.declare(TableSchema("items", DIM, num_rows=ROWS + 1))
    trainer.writer.put("items", [ROWS], np.full((1, DIM), 2, np.float32), 2)
    trainer.snapshot(2)
    with follow(model := Model(capacity=999), trainer) as replica:
        for name, value in (("s1", 0), ("s2", 2), ("s1", 0)):
            promote(trainer, replica, name)
            assert model.items(torch.tensor([ROWS]))[0, 0] == value
        assert not replica.stats().errors


def in_mid_switch(monkeypatch, action):
    """Calls it once, on the follower's thread, after the next rows have come."""
    write = ModelSink.write

    def interrupted(sink, changes):
        write(sink, changes)
        if changes:
            monkeypatch.setattr(ModelSink, "write", write)
            action()

    monkeypatch.setattr(ModelSink, "write", interrupted)


def move_label(trainer, replica, name):
    """Returns once the replica can know."""
    trainer.client.promote(name) if name else trainer.client.remove_label("production")
    wait_until(lambda: getattr(replica._follower._choice.wait(0), "name", None) == name)


@pytest.mark.parametrize("instead", ["s1", None], ids=["moved back", "removed"])
def test_a_promotion_that_is_taken_back_in_mid_switch_is_never_served(
    trainer, monkeypatch, instead
):
    trainer.snapshot(1)
    trainer.snapshot(2)
    with follow(model := Model(), trainer) as replica:
        promote(trainer, replica, "s1")
        copied = replica.stats().rows_applied
        in_mid_switch(monkeypatch, lambda: move_label(trainer, replica, instead))
        trainer.client.promote("s2")
        wait_until(lambda: (now := replica.stats()).rows_applied > copied and not now.switching)
        assert (model(), replica.stats().switches, replica.stats().staged_bytes) == ([1], 1, 0)
        promote(trainer, replica, "s2")
        assert model() == [2]


@pytest.mark.parametrize("first", [False, True], ids=["switch", "first snapshot"])
def test_a_snapshot_that_a_newer_one_replaces_in_mid_switch_is_never_served(
    trainer, monkeypatch, first
):
    for step, ids in ((1, IDS), (2, IDS), (3, IDS[:5])):
        trainer.snapshot(step, ids)
    with follow(model := Model(), trainer) as replica:
        if not first:
            promote(trainer, replica, "s1")
        before = replica.stats()
        in_mid_switch(monkeypatch, lambda: move_label(trainer, replica, "s3"))
        trainer.client.promote("s2")
        replica.wait_for_snapshot("s3", 60)
        after = replica.stats()
        assert (model(IDS[:5]), model(IDS[5:])) == ([3], [2, 3])
        assert after.switches - before.switches == 1
        assert after.rows_applied - before.rows_applied == (2 * ROWS + 1) + (2 * 5 + 1)


def test_a_snapshot_that_is_withdrawn_while_a_prediction_delays_its_switch_is_never_served(trainer):
    for step in (1, 2, 3):
        trainer.snapshot(step)
    with follow(model := Model(), trainer) as replica:
        promote(trainer, replica, "s1")
        with replica.paused():
            trainer.client.promote("s2")
            wait_until(lambda: replica._gate._wanted)
            move_label(trainer, replica, "s3")
        replica.wait_for_snapshot("s3", 60)
        assert (model(), replica.stats().switches) == ([3], 2)


def test_a_follower_of_latest_finishes_a_switch_that_latest_has_outrun(trainer, monkeypatch):
    served = []

    def outrun():
        trainer.snapshot(3)
        wait_until(lambda: replica._follower._choice.wait(0).name == "s3")

    with follow(
        Model(), trainer, label="latest", on_update=lambda _: served.append(replica.step)
    ) as replica:
        replica.wait_for_snapshot(trainer.snapshot(1), 60)
        trainer.train(2)
        in_mid_switch(monkeypatch, outrun)
        trainer.client.create_snapshot("s2")
        replica.wait_for_snapshot("s3", 60)
    assert set(served) == {1, 2, 3}


def test_a_follower_of_latest_never_serves_a_snapshot_that_is_rolled_back_in_mid_switch(
    trainer, monkeypatch
):
    def roll_back():
        trainer.client.rollback("s1")
        trainer.client.create_snapshot("again")
        wait_until(lambda: replica._follower._choice.wait(0).name == "again")

    with follow(model := Model(), trainer, label="latest") as replica:
        replica.wait_for_snapshot(trainer.snapshot(1), 60)
        trainer.train(2)
        trainer.writer.close()
        in_mid_switch(monkeypatch, roll_back)
        trainer.client.create_snapshot("s2")
        replica.wait_for_snapshot("again", 60)
        assert (model(), replica.stats().switches) == ([1], 2)


def test_the_first_snapshot_is_not_staged(trainer, monkeypatch):
    monkeypatch.setattr(stage.tempfile, "TemporaryFile", None)
    trainer.client.promote(trainer.snapshot(1))
    with follow(model := Model(), trainer, memory_limit=0) as replica:
        replica.wait_until_ready(60)
        assert model() == [1]


def test_a_call_during_the_first_snapshot_waits_for_all_of_it(trainer, monkeypatch):
    trainer.snapshot(1)
    model, calls = Model(), []

    def call():
        calls.append(pool.submit(model))
        wait_until(lambda: replica._gate._stalled_since)

    with follow(model, trainer) as replica, ThreadPoolExecutor() as pool:
        in_mid_switch(monkeypatch, call)
        promote(trainer, replica, "s1")
        assert calls[0].result(60) == [1]


def test_a_call_raises_if_the_first_snapshot_stays_unfinished(trainer, monkeypatch):
    monkeypatch.setattr(entrance, "_STALL_SECONDS", 0.01)
    trainer.snapshot(1)
    with follow(model := Model(), trainer) as replica:
        in_mid_switch(monkeypatch, lambda: move_label(trainer, replica, None))
        trainer.client.promote("s1")
        wait_until(lambda: (now := replica.stats()).rows_applied and not now.switching)
        with pytest.raises(errors.NotReadyError, match="only a part of a snapshot"):
            model()


def test_a_full_disk_leaves_the_old_snapshot_served_until_there_is_room(trainer, monkeypatch):
    trainer.snapshot(1)
    trainer.snapshot(2)
    with follow(model := Model(), trainer, memory_limit=100) as replica:
        promote(trainer, replica, "s1")
        monkeypatch.setattr(stage.tempfile, "TemporaryFile", lambda dir: open("/dev/full", "r+b"))  # noqa: PTH123, SIM115
        trainer.client.promote("s2")
        wait_until(lambda: "No space left" in replica.stats().last_error)
        assert (model(), replica.snapshot) == ([1], "s1")
        monkeypatch.undo()
        replica.wait_for_snapshot("s2", 60)
        assert model() == [2]


def test_the_server_and_the_metrics_show_the_snapshot_that_is_served(trainer):
    def metric(name):
        labels = {"model": trainer.client.model, "name": "one"}
        return REGISTRY.get_sample_value(f"ps_replica_{name}", labels)

    def shown():
        return [(f["name"], f["snapshot"]) for f in trainer.client.stats()[0]["followers"]]

    with follow(Model(), trainer, name="one") as replica:
        for step in (1, 2):
            promote(trainer, replica, trainer.snapshot(step))
        wait_until(lambda: shown() == [("one", "s2")])
        assert [metric(name) for name in ("step", "switches_total", "switching")] == [2, 2, 0]
        assert metric("pause_seconds") > 0
        assert metric("lag_steps") is None


@pytest.mark.slow
def test_retention_spares_the_snapshot_that_a_replica_serves_until_it_has_moved_on(start_server):
    server, steps = start_server("--lease-seconds", 1), itertools.count(1)
    with Client(server.address) as client, client.writer() as writer:
        trainer = Trainer(client, writer)

        def cut():
            trainer.train(step := next(steps))
            return writer.cut(step, keep=1).result(60).name

        def expired(name):
            cut()
            return name not in [each.name for each in client.snapshots()]

        with follow(model := Model(capacity=10), trainer, label="latest") as replica:
            replica.wait_for_snapshot(first := cut(), 60)
            with replica.paused():
                second = cut()
                wait_until(lambda: replica.stats().switching)
                third = cut()
                wait_until(lambda: expired(third))
                assert (replica.snapshot, model()) == (first, [1])
            wait_until(lambda: expired(first) and expired(second))


@pytest.mark.slow
def test_it_serves_through_a_restart_and_takes_a_replacement_servers_snapshot_whole(server):
    model = Model(capacity=999)
    with serving_hooks.follow(model, server.address, label="production") as replica:
        with Client(server.address) as client:
            with client.writer() as writer:
                trainer = Trainer(client, writer)
                trainer.snapshot(1)
                trainer.snapshot(2)
            promote(trainer, replica, "s1")
            assert model() == [1]
            server.kill()
            wait_until(lambda: not replica.stats().connected)
            assert (model(), replica.ready) == ([1], True)
            server.start()
            promote(trainer, replica, "s2")
            assert (model(), replica.stats().table_copies) == ([2], 3)
        server.wipe()
        server.start()
        wait_until(lambda: replica.stats().waiting_for)
        assert (model(), replica.ready) == ([2], True)
        with Client(server.address) as client, client.writer() as writer:
            trainer = Trainer(client, writer)
            promote(trainer, replica, trainer.snapshot(3, IDS[:10]))
        assert (model(IDS[:10]), model(IDS[10:])) == ([3], [0, 3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "a", "snapshot": "b"}, "not both"),
        ({"label": ""}, "non-empty"),
        ({"memory_limit": "1GiB"}, "number of bytes"),
        ({"spill_dir": "no/such/folder"}, "not a folder"),
        ({"on_update": 3}, "function of one Update"),
    ],
)
def test_bad_options_are_refused_and_leave_the_model_free(trainer, options, message):
    with pytest.raises(errors.InvalidInputError, match=message):
        follow(model := Model(), trainer, **options)
    assert "forward" not in vars(model)
