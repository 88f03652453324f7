"""Models, tags, releases and deletions, as a user of a model registry meets them."""

import getpass
import json
import shutil

import numpy as np
import pytest

from ps_client import Client, errors
from ps_core import limits
from ps_core.v1 import service_pb2 as rpc
from tests.support.inspecting import Inspector
from tests.support.raw import raw_stub
from tests.support.servers import wait_until

IDS = np.arange(50)


def train(client, *steps, keep=None, tags=None):
    client.create_table("t", 2)
    with client.writer(takeover=True) as writer:
        names = []
        for number, step in enumerate(steps):
            writer.put("t", IDS, np.full((50, 2), number, np.float32), step)
            names.append(writer.cut(step, keep=keep, tags=tags).result(60).name)
    return names


def names(client):
    return [each.name for each in client.snapshots()]


def test_training_a_step_twice_gives_two_snapshots(any_client):
    first, second = train(any_client, 5, 5)
    assert first != second
    assert any_client.get("t", IDS, label="latest").rows.max() == 1
    assert any_client.snapshots()[1].parent == first


def test_tags_come_from_the_writer_and_can_be_changed_later(any_client):
    (name,) = train(any_client, 1, tags={"loss": np.float32(0.5), "data": "june"})
    said = Inspector(any_client).text(
        "tag", "latest", "auc=0.80", "data=", "ok=true", "commit=00e1"
    )
    assert "auc=0.8, commit=00e1, loss=0.5, ok=True" in said
    assert any_client.tag(name, {"auc": 0.9}).tags["auc"] == 0.9
    assert any_client.snapshots()[0].tags == {"auc": 0.9, "commit": "00e1", "loss": 0.5, "ok": True}


@pytest.mark.parametrize(
    "tags",
    [
        {"a": [1]},
        {"a": np.zeros(2)},
        {"": 1},
        {"a": "x" * 2000},
        dict.fromkeys(map(str, range(33)), 1),
        "a=1",
    ],
)
def test_a_tag_that_cannot_be_stored_is_refused(client, tags):
    (name,) = train(client, 1)
    with pytest.raises(errors.InvalidInputError, match="tag"):
        client.tag(name, tags)


def test_a_copy_of_a_snapshot_forgets_removed_tags_as_its_source_does(client):
    """Or it would come to hold more than the next copy accepts."""
    train(client, 1)
    with raw_stub(client.address) as stub:
        listing = rpc.ListSnapshotsRequest(model=client.model)
        (snapshot,) = stub.ListSnapshots(listing).snapshots
        for version in range(1, 3 * limits.TAGS + 1):
            removed = {f"tag-{version}": rpc.Tag(json="null", version=version)}
            given = rpc.Snapshot(name=snapshot.name, token=snapshot.token, tags=removed)
            stub.CopyHistory(rpc.CopyHistoryRequest(model=client.model, snapshots=[given]))
        (snapshot,) = stub.ListSnapshots(listing).snapshots
    kept = sorted(tag.version for tag in snapshot.tags.values())
    assert kept == list(range(2 * limits.TAGS + 1, 3 * limits.TAGS + 1))


def test_the_list_shows_parents_sizes_and_what_a_rollback_abandoned(any_client):
    good, bad = train(any_client, 1, 2)
    any_client.rollback(good)
    listed = Inspector(any_client).json("snapshot", "list")
    about = [(each["parent"], each["abandoned"], each["labels"]) for each in listed]
    assert about == [(None, False, ["latest"]), (good, True, [])]
    assert all(each["bytes"] > 0 for each in listed)
    assert "abandoned" in Inspector(any_client).text("snapshot", "list")
    any_client.rollback(bad)
    assert [each.abandoned for each in any_client.snapshots()] == [False, False]


def test_a_promotion_records_its_author_and_message(any_client):
    Inspector(any_client).text("promote", *train(any_client, 1), "-m", "passed [the] canary")
    (promotion,) = any_client.labels()["production"].history
    assert promotion.author.startswith(getpass.getuser() + "@")
    assert "passed [the] canary" in Inspector(any_client).text("labels")


def test_each_promotion_of_the_previous_release_goes_further_back(any_client):
    releases, inspect = train(any_client, 1, 2, 3), Inspector(any_client)
    for name in releases:
        any_client.promote(name)
    assert [inspect.json("promote", "--previous")["snapshot"] for _ in range(2)] == releases[1::-1]
    assert "no release before" in inspect.error("promote", "--previous")


def test_models_lists_one_that_has_only_snapshots(any_client):
    (name,) = train(any_client, 7)
    any_client.promote(name)

    def listed():
        (model,) = (
            m for m in Inspector(any_client).json("models") if m["name"] == any_client.model
        )
        return model

    assert (listed()["progress"]["step"], listed()["labels"]) == (7, {"production": name})
    assert listed()["row_bytes"] > 0
    assert listed()["active_at"] >= any_client.snapshots()[0].time
    any_client.drop_table("t")
    assert (listed()["tables"], listed()["snapshots"]) == (0, 1)
    wait_until(lambda: listed()["snapshot_bytes"] > 0)


def test_retiring_a_model_leaves_nothing_of_it_and_fences_its_writer(any_client):
    any_client.promote(*train(any_client, 1))
    with pytest.raises(errors.FencedError, match="retired"), any_client.writer() as writer:
        writer.put("t", IDS, np.ones((50, 2), np.float32), 2)
        writer.flush()
        assert "pass --yes" in Inspector(any_client).error("retire")
        Inspector(any_client).text("retire", "--yes")
        writer.put("t", IDS, np.ones((50, 2), np.float32), 3)
    assert any_client.model not in [model.name for model in any_client.models()]
    assert (any_client.tables(), any_client.snapshots(), any_client.labels()) == ([], [], {})
    train(any_client, 1)
    assert any_client.snapshots()[0].parent is None


def test_a_label_that_one_shard_alone_knows_keeps_all_of_its_snapshot(shared_fleet, model_name):
    with Client(shared_fleet[0].address, model_name) as client:
        (name,) = train(client, 1)
        request = rpc.PromoteRequest(model=model_name, label="canary", snapshot=name)
        client._connection.fleet.shards[2].call("Promote", request, 10)
        with pytest.raises(errors.ConflictError, match="has the label 'canary'"):
            client.delete_snapshot(name)
        assert client.promote(name).snapshot == name
        train(client, 2, 3, keep=1)
        assert client.snapshots()[0].whole


def test_nothing_is_deleted_while_a_shard_is_away(start_fleet):
    shards = start_fleet([1, 1])
    with Client(shards[0].address, timeout=0.5) as hasty, Client(shards[0].address) as client:
        (name,) = train(client, 1)
        shards[1].kill()
        with pytest.raises(errors.UnavailableError):
            hasty.delete_snapshot(name)
        shards[1].start()
        assert client.snapshots()[0].whole


def test_a_damaged_snapshot_is_listed_by_name_and_stops_nothing_else(server):
    with Client(server.address) as client:
        first, second, third = train(client, 1, 2, 3)
        server.kill()
        for path in server.data_dir.glob("snapshots/*/snapshot.json"):
            name = json.loads(path.read_text())["name"]
            if name == third:
                path.write_text("{")
            elif name == first:
                shutil.rmtree(path.parent)
        server.start()

        assert [(s.name, bool(s.damage), s.parent) for s in client.snapshots()] == [
            (second, False, None),
            (third, True, second),
        ]
        assert client.get("t", IDS, label="latest").snapshot == second
        with pytest.raises(errors.CorruptionError, match=third):
            client.get("t", IDS, snapshot=third)
        assert "damaged" in Inspector(client).text("snapshot", "list")
        client.delete_snapshot(third)
        assert names(client) == [second]
