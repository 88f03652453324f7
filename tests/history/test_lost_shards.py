import shutil

import numpy as np
import pytest

from ps_client import Client, TableSchema, errors, events
from tests.support.inspecting import Inspector
from tests.support.servers import start_all, wait_until

pytestmark = pytest.mark.slow

IDS, LOST = np.arange(100), "has lost history of model 'default'"


def fill(client, value, *, replace=False):
    with client.writer(takeover=True) as writer:
        writer.declare(TableSchema("t", 2), replace=replace)
        writer.put("t", IDS, np.full((100, 2), value, np.float32), value)
        if replace:
            writer.end_replace("t")


def values(client, **version):
    return set(client.get("t", IDS, **version).rows.flat)


@pytest.fixture
def shards(start_fleet):
    return start_fleet([1, 1], "--cache-size", "16MiB")


@pytest.fixture
def client(shards):
    with Client(shards[0].address) as client:
        fill(client, 1)
        yield client


def make_stale(shard, meanwhile):
    copy = shard.data_dir.with_name("copy")
    shard.kill()
    shutil.copytree(shard.data_dir, copy)
    shard.start()
    meanwhile()
    shard.wipe()
    copy.rename(shard.data_dir)


def test_a_wiped_shard_is_never_taken_for_an_empty_one_until_it_is_refilled(shards, client):
    shards[1].wipe()
    shards[1].start()
    client.create_table("t", 2)
    for read in (
        lambda: client.get("t", IDS),
        lambda: client.get("t", IDS, state=True),
        lambda: client.pool({"t": (IDS, [0])}),
        lambda: list(client.scan("t")),
        lambda: client.count("t"),
        lambda: client.create_snapshot("s"),
    ):
        with pytest.raises(errors.NotReadyError, match=f"shard 1 .*{LOST}"):
            read()
    assert client.snapshots() == []

    fill(client, 2)  # which adds to the table, and so says nothing of its other rows
    with pytest.raises(errors.NotReadyError, match=LOST):
        values(client)
    fill(client, 3, replace=True)
    assert values(client) == {3}
    for shard in shards:
        shard.kill()
    start_all(shards)
    assert values(client) == {3}


def test_a_stale_shard_serves_its_snapshots_but_no_follower_until_a_rollback(shards, client):
    client.promote(client.create_snapshot("old").name)
    make_stale(shards[1], lambda: (fill(client, 2), client.create_snapshot("new")))
    shards[1].start()

    assert values(client, label="production") == {1}
    with pytest.raises(errors.NotReadyError, match=f"shard 1 {LOST}"):
        values(client, label="latest")
    with client.subscribe() as subscription:
        wait_until(lambda: LOST in (subscription.last_error or ""))
        client.rollback("old")
        next(e for e in subscription if isinstance(e, events.Position) and not e.loading)
    assert values(client) == values(client, label="latest") == {1}


def test_a_stale_shard_that_starts_alone_learns_of_its_loss_when_a_peer_is_back(shards, client):
    make_stale(shards[1], lambda: fill(client, 2))
    shards[0].kill()
    shards[1].start()
    shards[0].start()
    wait_until(lambda: client.models()[0].lost_shards == (1,))


def test_accepting_a_loss_serves_the_rows_that_are_there(shards, client):
    make_stale(shards[1], lambda: fill(client, 2))
    shards[1].start()
    assert "pass --yes" in Inspector(client).error("accept-loss")
    assert "Shard 1 now serves 1 table" in Inspector(client).text("accept-loss", "--yes")
    assert values(client) == {1, 2}


def test_dropping_a_lost_table_ends_its_loss(shards, client):
    shards[1].wipe()
    shards[1].start()
    client.drop_table("t")
    fill(client, 2)
    assert values(client) == {2}


def test_a_shard_that_only_missed_a_run_has_lost_nothing(shards, client):
    shards[1].kill()
    ours = IDS[client.placement().shard_of(IDS) == 0]
    with pytest.raises(errors.FlushTimeoutError), client.writer() as writer:
        writer.put("t", IDS, np.zeros((100, 2), np.float32), 2)
        wait_until(lambda: not client.get("t", ours).rows.any())
        writer.close(0.1)
    shards[1].start()
    assert client.models()[0].lost_shards == ()


def test_a_rollback_does_not_take_the_stale_keys_in_its_snapshot_for_sound(shards, client):
    client.set_keys("t", IDS, [f"old-{i}" for i in IDS])
    keys = [f"new-{i}" for i in IDS]
    make_stale(shards[1], lambda: client.set_keys("t", IDS, keys, replace=True))
    shards[1].start()
    fill(client, 2, replace=True)
    client.rollback(client.create_snapshot("with stale keys").name)
    assert values(client) == {2}
    with pytest.raises(errors.NotReadyError, match="text keys"):
        client.get("t", keys=keys)
