import urllib.request

import numpy as np
import pytest

from ps_client import Client, errors, events
from ps_client.sources.replication import Delivery
from tests.support.backups import SCHEMAS, Model
from tests.support.copies import registry, rows_at, start_mirror, state_of_slices, write_slices
from tests.support.inspecting import Inspector
from tests.support.servers import free_port, wait_until

pytestmark = pytest.mark.slow


def mirror(source, target):
    return Inspector(source).json("mirror", "--to", target.address)


def refusal(source, target):
    return Inspector(source).error("mirror", "--to", target.address)


def release(model, name, written=None, deleted=0):
    automatic = model.train(written, deleted)
    model.client.create_snapshot(name)
    model.client.delete_snapshot(automatic)
    model.at[name] = model.at[automatic]


def test_a_mirror_has_the_rows_identities_tags_and_labels_of_its_source(here, there):
    model = Model(here)
    first = model.train()
    here.promote(first, message="the first")
    here.tag(first, {"auc": 0.8})
    second = model.train(30, deleted=5)

    assert mirror(here, there)["copied"] == [first, second]
    assert registry(there) == registry(here)
    assert {name: rows_at(there, name) for name in model.at} == model.at
    assert rows_at(there) == model.rows and there.progress() == here.progress()
    assert mirror(here, there)["rows"] == 0


def test_only_changed_rows_go_to_the_mirror_and_on_to_its_followers(here, there):
    model = Model(here, SCHEMAS[:1])
    model.train()
    mirror(here, there)

    def follow(cursor):
        with there.subscribe(cursor=cursor, label="latest") as subscription:
            count = 0
            for event in subscription:
                if isinstance(event, events.Position) and not event.loading:
                    break
                if isinstance(event, events.Changes):
                    count += len(event.batch) + len(event.batch.deleted)
            return count, subscription.cursor

    _, cursor = follow(None)
    name = model.train(20, deleted=3)
    assert mirror(here, there)["rows"] == 23
    assert follow(cursor)[0] == 23
    assert rows_at(there, name) == model.rows


def test_a_rollback_reaches_the_mirror_and_what_it_abandoned_stays_abandoned(here, there):
    model = Model(here, SCHEMAS[:3])
    release(model, "good")
    release(model, "bad", 20, deleted=4)
    mirror(here, there)
    here.rollback("good")

    update = mirror(here, there)
    assert update["labels"] == {"latest": "good"} and update["rows"] == 3 * 24
    assert registry(there) == registry(here) and there.snapshots()[-1].abandoned
    assert rows_at(there) == model.at["good"]


def test_deletions_of_snapshots_labels_and_tables_reach_the_mirror(here, there):
    model = Model(here, SCHEMAS[:2])
    release(model, "old")
    here.promote("old", "canary")
    mirror(here, there)
    here.remove_label("canary")
    here.drop_table("half")
    here.create_snapshot("new")
    here.delete_snapshot("old")

    assert mirror(here, there)["deleted"] == ["old"]
    assert registry(there) == registry(here)
    assert [table.name for table in there.tables()] == ["ebc.user"]


def test_a_name_that_is_used_again_means_the_new_snapshot_on_the_mirror_too(here, there):
    model = Model(here, SCHEMAS[:1])
    release(model, "best")
    mirror(here, there)
    here.delete_snapshot("best")
    release(model, "best", 10)
    mirror(here, there)
    assert rows_at(there, "best") == model.rows and registry(there) == registry(here)


@pytest.mark.parametrize("rolled_back", [False, True])
def test_each_column_slice_keeps_its_optimizer_state(here, there, rolled_back):
    ids = np.arange(50)
    write_slices(here, ids, 1)
    here.create_snapshot("a")
    mirror(here, there)
    if rolled_back:  # so that the changes are not known, and hashes are compared
        here.rollback("a")
    write_slices(here, ids[:5], 7)
    here.create_snapshot("b")
    assert mirror(here, there)["rows"] == 5
    assert state_of_slices(there, [0, 49], snapshot="b") == [[7, 1], [9, 3]]


def test_a_pass_that_was_cut_short_leaves_no_row_of_its_snapshot_in_another(
    here, there, monkeypatch
):
    model = Model(here, SCHEMAS[:1])
    release(model, "a")
    mirror(here, there)
    release(model, "b", 40, deleted=5)
    with monkeypatch.context() as patch:
        patch.setattr(Delivery, "end", lambda *_: (_ for _ in ()).throw(errors.PSError("cut")))
        assert "cut" in refusal(here, there)
    assert there.labels()["latest"].snapshot == "a"
    here.rollback("a")
    here.delete_snapshot("b")
    here.create_snapshot("c")
    mirror(here, there)
    assert rows_at(there, "c") == model.at["a"]


def test_text_keys_go_with_their_rows(here, there):
    write_slices(here, np.arange(3), 1)
    here.set_keys("sliced", [2], ["BANANAS"])
    here.create_snapshot("a")
    mirror(here, there)
    assert there.get("sliced", keys=["BANANAS"], snapshot="a").ids.tolist() == [2]
    assert registry(there) == registry(here)


def test_a_model_that_is_no_copy_is_left_alone(here, there):
    Model(here, SCHEMAS[:1]).train()
    theirs = Model(there, SCHEMAS[1:2])
    theirs.train()
    before = registry(there)
    assert "is not a copy" in refusal(here, there)
    assert "is not a copy" in refusal(here, here)
    assert rows_at(there) == theirs.rows and registry(there) == before


def test_the_copy_of_another_source_is_left_alone(here, there, client):
    Model(here, SCHEMAS[:1]).train()
    Model(client, SCHEMAS[1:2]).train()
    mirror(here, there)
    assert "another history" in refusal(client, there)
    assert registry(there) == registry(here)


def test_a_mirror_takes_no_writes_until_a_run_takes_it_over(here, there):
    model = Model(here, SCHEMAS[:1])
    name = model.train()
    mirror(here, there)
    with pytest.raises(errors.ConflictError, match="is a mirror"), there.writer() as writer:
        writer.put_many(model.change(1))
    for change in (lambda: there.drop_table("ebc.user"), lambda: there.rollback(name)):
        with pytest.raises(errors.ConflictError, match="is a mirror"):
            change()
    Model(there, SCHEMAS[:1]).train(5)
    assert "is not a copy" in refusal(here, there)


def test_a_source_that_was_wiped_does_not_empty_its_mirror(server, there):
    with Client(server.address, there.model) as source:
        model = Model(source, SCHEMAS[:1])
        source.promote(name := model.train())
        mirror(source, there)
        server.wipe()
        server.start()
        assert "no snapshot to mirror" in refusal(source, there)
        Model(source, SCHEMAS[1:2]).train()
        assert "another history" in refusal(source, there)
    assert rows_at(there, name) == model.rows and there.labels()["production"].snapshot == name


def test_mirroring_all_models_of_an_empty_fleet_fails(server, there):
    with Client(server.address) as source:
        line = Inspector(source).error("mirror", "--to", there.address, "--all-models")
    assert "has no models" in line


def test_a_mirror_keeps_the_snapshots_that_a_recovered_source_has_lost(server, there, tmp_path):
    with Client(server.address, there.model) as source:
        model = Model(source, SCHEMAS[:1])
        release(model, "a")
        Inspector(source).text("backup", tmp_path / "backup")
        release(model, "b", 10)
        mirror(source, there)
        server.wipe()
        server.start()
        Inspector(source).text("recover", tmp_path / "backup")
        assert "is further on" in refusal(source, there)
        release(model, "c")
        for _ in range(2):
            mirror(source, there)
    assert [(s.name, s.abandoned) for s in there.snapshots()] == [
        ("a", False),
        ("b", True),
        ("c", False),
    ]


def test_a_watch_mirrors_every_model_and_refills_a_wiped_shard(start_server, start_fleet, tmp_path):
    source, shards, port = start_server(), start_fleet([1, 1]), free_port()
    with Client(source.address, "a") as here, Client(shards[0].address, "a") as there:
        model = Model(here, SCHEMAS[:1])
        here.promote(first := model.train())
        with start_mirror(source.address, there.address, port) as watcher:
            try:
                wait_until(lambda: registry(there) == registry(here))
                shards[1].wipe()
                shards[1].start()
                model.train(10)
                wait_until(lambda: registry(there) == registry(here))
                assert rows_at(there, first) == model.at[first]
                url = f"http://127.0.0.1:{port}/metrics"
                lag = b'ps_mirror_lag_seconds{model="a"} 0.0'
                wait_until(lambda: lag in urllib.request.urlopen(url).read())
                assert rows_at(there) == model.rows
            finally:
                watcher.terminate()
        assert watcher.returncode == 0
