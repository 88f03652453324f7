"""Labels, and reading and following the snapshots that they point at."""

import contextlib

import numpy as np
import pytest

from ps_client import Client, errors, events
from ps_client.snapshots.label_watch import LabelWatch
from ps_core.v1 import service_pb2 as rpc
from tests.support.inspecting import Inspector
from tests.support.raw import raw_stub
from tests.support.servers import wait_until
from tests.support.tables import DictSource, Mirror, contents, put_once, random_rows


def two_snapshots(client):
    """What "old" and "new" hold. They differ in 12 rows, and the live model differs from both."""
    client.create_table("t", 4)
    old = put_once(client, "t", range(500), random_rows(500), step=1)
    client.create_snapshot("old")
    new = old | put_once(client, "t", range(495, 505), random_rows(10, seed=1), step=2)
    with client.writer() as writer:
        writer.delete("t", [0, 1], step=2)
    client.create_snapshot("new")
    put_once(client, "t", [7], random_rows(1, seed=2), step=3)
    return {"old": old, "new": {i: row for i, row in new.items() if i > 1}}


def test_a_label_moves_both_ways_and_reads_follow_it(any_client):
    held = two_snapshots(any_client)
    for asked, name, step in (("old", "old", 1), ("latest", "new", 2), ("old", "old", 1)):
        assert any_client.promote(asked).snapshot == name
        assert contents(any_client, "t", label="production") == held[name]
        assert any_client.count("t", label="production") == len(held[name])
        assert any_client.get("t", [7], label="production").rows.tobytes() == held[name][7]
        assert any_client.table("t", label="production").progress.step == step
    any_client.promote("production", label="canary")
    labels = any_client.labels()
    assert {name: label.snapshot for name, label in labels.items()} == {
        "canary": "old",
        "latest": "new",
        "production": "old",
    }
    assert [each.snapshot for each in labels["production"].history] == ["old", "new", "old"]


def test_a_snapshot_is_safe_from_deletion_until_its_label_is_removed(any_client):
    two_snapshots(any_client)
    any_client.promote("old")
    with pytest.raises(errors.ConflictError, match="production"):
        any_client.delete_snapshot("old")
    assert all(each.complete for each in any_client.snapshots())
    any_client.remove_label("production")
    any_client.delete_snapshot("old")
    assert list(any_client.labels()) == ["latest"]


def test_mistakes_are_named(client):
    with pytest.raises(errors.NotFoundError, match="no snapshot that is at one step"):
        client.promote("latest")
    two_snapshots(client)
    with pytest.raises(errors.NotFoundError, match="no snapshot 'odl'; it has 'old', 'new'"):
        client.promote("odl")
    with pytest.raises(errors.InvalidInputError, match="by itself"):
        client.promote("old", label="latest")
    with pytest.raises(errors.NotFoundError, match=r"no label 'prod' \(it has 'latest'\)"):
        client.get("t", [1], label="prod")
    with pytest.raises(errors.InvalidInputError, match="not both"):
        client.tables(snapshot="old", label="latest")


def test_a_promotion_that_reached_only_the_first_shard_holds(shared_fleet, model_name):
    with Client(shared_fleet[-1].address, model_name) as client:
        held = two_snapshots(client)
        client.promote("old")
        with raw_stub(shared_fleet[0].address) as stub:
            (label,) = stub.ListSnapshots(rpc.ListSnapshotsRequest(model=model_name)).labels
            version = label.history[-1].version + 1
            stub.Promote(
                rpc.PromoteRequest(
                    model=model_name, label="production", snapshot="new", version=version
                )
            )
        assert contents(client, "t", label="production") == held["new"]
        with pytest.raises(errors.ConflictError):
            client.delete_snapshot("new")
        assert all(each.complete for each in client.snapshots())


def test_latest_passes_over_a_snapshot_that_some_shard_lacks(shared_fleet, model_name):
    with Client(shared_fleet[0].address, model_name) as client:
        two_snapshots(client)
        with raw_stub(shared_fleet[1].address) as stub:
            stub.DeleteSnapshot(rpc.DeleteSnapshotRequest(model=model_name, name="new"))
        assert client.labels()["latest"].snapshot == "old"
        with pytest.raises(errors.NotFoundError, match="missing on shard 1"):
            client.promote("new")


def test_a_subscriber_switches_either_way_by_the_rows_that_differ(any_client):
    held, mirror, cursor = two_snapshots(any_client), Mirror(), None
    for name, step in (("old", 1), ("new", 2), ("old", 1)):
        any_client.promote(name)
        mirror.history.clear()
        with any_client.subscribe(cursor=cursor, label="production") as subscription:
            assert mirror.follow(subscription, step).tables["t"] == held[subscription.snapshot]
            batches = [change.batch for change in mirror.seen(events.Changes)]
            assert sum(len(b) + len(b.deleted) for b in batches) == (12 if cursor else 500)
            cursor = subscription.cursor


def test_a_table_that_grows_is_announced_only_to_those_who_ask(client):
    client.create_table("t", 4, num_rows=10)
    put_once(client, "t", [1], random_rows(1), step=1)
    with client.subscribe(table_changes=True) as asking, client.subscribe() as plain:
        mirrors = [Mirror().follow(each, 1) for each in (asking, plain)]
        client.create_table("t", 4, num_rows=20)
        put_once(client, "t", [15], random_rows(1), step=2)
        assert mirrors[0].follow(asking, 2).seen(events.TableChanged)[-1].table.num_rows == 20
        assert not mirrors[1].follow(plain, 2).seen(events.TableChanged)


def test_a_watch_waits_for_a_label_and_keeps_up_with_it(any_client):
    two_snapshots(any_client)
    with contextlib.closing(LabelWatch(any_client, "production")) as watch:
        wait_until(lambda: "no label 'production'" in watch.reason)
        assert watch.wait(0) is None
        for name in ("new", "old"):
            any_client.promote(name)
            assert (watch.wait(60).name, watch.reason) == (name, None)
            assert watch.wait(0).name == name
        any_client.remove_label("production")
        assert watch.wait(60) is None and "no label" in watch.reason


@pytest.mark.slow
def test_a_watch_keeps_its_answer_through_an_outage_and_tells_of_it(server):
    with (
        Client(server.address) as client,
        contextlib.closing(LabelWatch(client, "latest")) as watch,
    ):
        two_snapshots(client)
        wait_until(lambda: (found := watch.wait(1)) and found.name == "new")
        server.kill()
        wait_until(lambda: "cannot reach" in str(watch.reason))
        assert watch.wait(0).name == "new"
        server.start()
        client.create_snapshot("newest")
        assert watch.wait(60).name == "newest"


def test_leftover_tables_are_shown_as_such_and_do_not_count(any_client):
    for step, names in ((1, ["user", "item"]), (2, ["user_v2", "item"])):
        with any_client.writer(whole_model=True) as writer:
            for name in names:
                source = DictSource(name)
                source.set([1], np.ones((1, 4), np.float32))
                writer.track(source)
            writer.advance(step)
    assert [table.name for table in any_client.tables() if table.leftover] == ["user"]
    assert (any_client.progress().step, any_client.progress().settled) == (2, True)
    for command in ("tables", "stats"):
        lines = Inspector(any_client).text(command).splitlines()
        assert [line.split()[0] for line in lines if "left over" in line] == ["user"]


def test_ps_inspect_promotes_and_shows_the_history_and_who_serves_what(any_client):
    held, inspect = two_snapshots(any_client), Inspector(any_client)
    assert "'old', which is at one step (1)" in inspect.text("promote", "old")
    with (
        any_client.subscribe(label="production", name="replica-1") as stale,
        any_client.subscribe(name="mirror") as live,
    ):
        Mirror().follow(stale, 1)
        Mirror().follow(live, 3)
        assert "It pointed at 'old'" in inspect.text("promote", "latest")
        shown = inspect.json("labels", "production")
        assert [each["snapshot"] for each in shown["labels"][0]["history"]] == ["old", "new"]
        assert shown["followers"] == [
            {"name": "mirror", "snapshot": None, "arrived": True},
            {"name": "replica-1", "snapshot": "old", "arrived": True},
        ]
        lines = [line.split() for line in inspect.text("labels").splitlines()]
    assert ["replica-1", "old", "-", "serving"] in lines
    history = [(line[1], line[2], line[-3]) for line in lines if line[:1] == ["production"]]
    assert history == [("new", "2", "current"), ("old", "1", "earlier")]
    assert inspect.json("snapshot", "list")[-1]["labels"] == ["latest", "production"]
    rows = inspect.json("scan", "t", "--label", "production")
    assert {row["id"]: np.float32(row["values"]).tobytes() for row in rows} == held["new"]
    assert "Removed" in inspect.text("unlabel", "production")
    assert "no label 'production'" in inspect.error("get", "t", 1, "--label", "production")
