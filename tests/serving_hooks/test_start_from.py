"""`follow(start_from=URL)`."""

import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn

import serving_hooks
from ps_client import Client, TableSchema, errors
from tests.support.inspecting import Inspector
from tests.support.servers import wait_until

ROWS, DIM = 2000, 16
TABLES = ("users", "items")
FULL_BYTES = 2 * ROWS * DIM * 4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(ROWS, DIM), nn.Embedding(ROWS, DIM)


class Trainer:
    def __init__(self, client):
        self.client, self.random, self.at = client, np.random.default_rng(0), {}
        self.weights = {name: np.zeros((ROWS, DIM), np.float32) for name in TABLES}

    def train(self, step, written=20):
        """Write some rows, delete a few and take a snapshot."""
        with self.client.writer() as writer:
            for name, weight in self.weights.items():
                writer.declare(TableSchema(name, DIM, num_rows=ROWS))
                ids = self.random.permutation(ROWS)[:written]
                weight[ids] = self.random.random((written, DIM))
                writer.put(name, ids, weight[ids], step)
                weight[gone := self.random.permutation(ROWS)[:5]] = 0
                writer.delete(name, gone, step)
        self.client.create_snapshot(f"s{step}")
        self.at[step] = {name: weight.copy() for name, weight in self.weights.items()}

    def follow(self, model, url, **options):
        to = {"address": self.client.address, "model_name": self.client.model, "name": self.name}
        return serving_hooks.follow(model, start_from=url, **to, **options)

    @property
    def name(self):
        return f"replica-of-{self.client.model}"

    def bytes_sent(self):
        followers = (each for shard in self.client.stats() for each in shard["followers"])
        return sum(int(each["bytes_sent"]) for each in followers if each["name"] == self.name)

    def is_in(self, model, step):
        weights = {name: each.weight.detach().numpy() for name, each in model.named_children()}
        return all(np.array_equal(weight, self.at[step][name]) for name, weight in weights.items())


def backed_up(client, folder):
    """The backup has a base and changes, and is of the third of four snapshots."""
    trainer = Trainer(client)
    for step in (1, 2, 3, 4):
        trainer.train(step, ROWS if step == 1 else 20)
        if step in (1, 3):
            Inspector(client).text("backup", folder)
    return trainer


def test_the_shards_send_only_what_differs_from_an_older_or_newer_backup(any_client, tmp_path):
    trainer = backed_up(any_client, tmp_path)
    any_client.promote("s4")
    for step, options in ((2, {"snapshot": "s2"}), (4, {"label": "production"}), (4, {})):
        model, told, seen = Model(), {name: set() for name in TABLES}, set()

        def on_update(update, model=model, told=told, seen=seen, step=step):
            told[update.table].update(update.ids.tolist(), update.deleted.tolist())
            seen.add(trainer.is_in(model, step))

        with trainer.follow(model, tmp_path.as_uri(), on_update=on_update, **options) as replica:
            replica.wait_until_ready(60)
            assert trainer.is_in(model, step) and replica.step == step
            assert 0 < trainer.bytes_sent() < FULL_BYTES / 10
            assert told == {name: set(range(ROWS)) for name in TABLES}
            assert replica.stats().errors == 0
            if options:
                assert seen == {True}
            if "label" in options:  # which, once it serves, has no more use for the backup
                any_client.promote("s1")
                replica.wait_for_snapshot("s1", 60)
                assert trainer.is_in(model, 1) and replica.stats().rows_applied < 3 * ROWS
            elif not options:
                trainer.train(5)
                replica.wait_for_step(5, 60)
                assert trainer.is_in(model, 5)
        wait_until(lambda: not trainer.bytes_sent())


def test_a_cached_table_is_not_read_from_the_backup(client, tmp_path):
    trainer, model = backed_up(client, tmp_path), Model()
    model.items = serving_hooks.CachedEmbeddingBag(DIM, 100, mode=None, timeout=30)
    with trainer.follow(model, tmp_path, snapshot="s2") as replica:
        replica.wait_until_ready(60)
        assert replica.stats().rows_applied < 1.1 * ROWS and trainer.bytes_sent() < FULL_BYTES / 10
        assert np.array_equal(model.users.weight.detach(), trainer.at[2]["users"])
        assert np.allclose(model.items(torch.arange(ROWS)), trainer.at[2]["items"], atol=0.01)


@pytest.mark.parametrize("options", [{}, {"label": "latest"}], ids=["live", "label"])
def test_without_a_usable_backup_it_says_why_and_copies_from_the_shards(
    client, shared_fleet, tmp_path, options
):
    trainer = backed_up(client, sound := tmp_path / "sound")

    def check(trainer, folder, cause, step=4):
        with trainer.follow(model := Model(), folder, **options) as replica:
            replica.wait_until_ready(60)
            assert trainer.is_in(model, step)
            assert replica.stats().errors == 1 and cause in replica.stats().last_error

    check(trainer, tmp_path / "absent", "holds no whole backup")
    shutil.copytree(sound, damaged := tmp_path / "damaged")
    for part in damaged.glob("parts/0000000002-*"):  # which is read once the base is in the model
        part.write_bytes(part.read_bytes()[::-1])
    check(trainer, damaged, "fails its checksum")
    with Client(shared_fleet[0].address, client.model) as elsewhere:
        (other := Trainer(elsewhere)).train(1)
        check(other, sound, "other shards", 1)
    with Client(client.address, client.model + "-other") as another:
        (other := Trainer(another)).train(1)
        check(other, sound, "holds no whole backup", 1)
    client.rollback("s2")
    client.create_snapshot("again")
    check(trainer, sound, "'users'", 2)


@pytest.mark.parametrize(("url", "cause"), [("ftp://x", "not supp"), (3, "a URL")])
def test_a_url_that_can_never_work_is_refused_at_once(client, url, cause):
    with pytest.raises(errors.InvalidInputError, match=cause):
        Trainer(client).follow(Model(), url)


@pytest.fixture
def outage(server, tmp_path, monkeypatch):
    """A trainer whose server is down, with its backups named by PS_BACKUP."""
    monkeypatch.setattr("serving_hooks.replica.replica.CALL_SECONDS", 0.3)
    with Client(server.address) as client:
        trainer = backed_up(client, tmp_path / "backup")
        client.promote("s4")
        server.kill()
        monkeypatch.setenv("PS_BACKUP", str(tmp_path / "backup"))
        yield trainer


@pytest.mark.slow
@pytest.mark.parametrize(("options", "first", "last"), [({}, 3, 4), ({"snapshot": "s1"}, 1, 1)])
def test_it_serves_a_backup_while_the_shards_are_down_and_then_takes_only_the_changes(
    outage, server, options, first, last
):
    with outage.follow(model := Model(), None, **options) as replica:
        replica.wait_until_ready(60)
        assert outage.is_in(model, first) and replica.step == first
        assert replica.snapshot == options.get("snapshot") and replica.stats().waiting_for
        server.start()
        wait_until(lambda: not replica.stats().waiting_for and replica.stats().connected)
        replica.wait_for_step(last, 60)
        assert outage.is_in(model, last) and replica.stats().table_copies == 0


@pytest.mark.slow
@pytest.mark.parametrize("wiped", [False, True], ids=["down", "wiped"])
def test_a_label_replica_serves_its_labels_backup_without_the_shards(
    server, tmp_path, monkeypatch, wiped
):
    monkeypatch.setattr("serving_hooks.replica.replica.CALL_SECONDS", 0.3)
    with Client(server.address) as client:
        trainer = backed_up(client, folder := tmp_path / "backup")
        client.promote("s2")
        Inspector(client).text("backup", folder)
        server.wipe()
        if wiped:  # and filled by a job that started afresh, so it has no such label
            server.start()
            Trainer(client).train(9)
        with trainer.follow(model := Model(), folder, label="production") as replica:
            replica.wait_until_ready(60)
            assert trainer.is_in(model, 2) and replica.snapshot == "s2"


@pytest.mark.slow
def test_no_backup_stands_in_for_what_it_lacks_or_for_a_cached_table(outage, server):
    cached, heard = Model(), []
    cached.items = serving_hooks.CachedEmbeddingBag(DIM, 100, mode=None)
    wanted = [(Model(), {"label": "production"}), (Model(), {"snapshot": "s2"}), (cached, {})]
    with ExitStack() as stack:
        replicas = [
            stack.enter_context(outage.follow(model, None, **options)) for model, options in wanted
        ]
        # This one starts last, and is the proof that the others have had their chance.
        stack.enter_context(outage.follow(Model(), None)).wait_until_ready(60)
        wait_until(lambda: "no backup of snapshot 's2'" in replicas[1].stats().last_error)
        assert [(each.ready, each.stats().rows_applied) for each in replicas] == [(False, 0)] * 3
        server.start()
        for replica in replicas:
            replica.wait_until_ready(60)
            heard.append(replica.step)
        assert heard == [4, 2, 4]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"snapshot": "s3"}], ids=["live", "snapshot"])
def test_it_takes_only_the_changes_from_shards_that_were_refilled_from_its_backup(
    outage, server, tmp_path, options
):
    with outage.follow(model := Model(), None, **options) as replica:
        replica.wait_until_ready(60)
        server.wipe()
        server.start()
        Inspector(outage.client).text("recover", tmp_path / "backup")
        outage.weights = {name: weight.copy() for name, weight in outage.at[3].items()}
        outage.train(5)
        wait_until(lambda: not replica.stats().waiting_for and replica.stats().connected)
        replica.wait_for_step(step := 3 if options else 5, 60)
        assert outage.is_in(model, step) and replica.stats().table_copies == 0


def test_an_empty_start_from_turns_the_default_backup_off(client, monkeypatch):
    monkeypatch.setenv("PS_BACKUP", "ftp://x")
    (trainer := Trainer(client)).train(1)
    with trainer.follow(model := Model(), "") as replica:
        replica.wait_until_ready(60)
        assert trainer.is_in(model, 1) and not replica.stats().errors
