import numpy as np
import pytest

from ps_client import Client, errors
from ps_core.v1 import service_pb2 as rpc
from tests.support.raw import raw_stub
from tests.support.tables import Mirror, contents, put_once, random_rows


def test_a_snapshot_keeps_what_was_acknowledged(any_client):
    any_client.create_table("t", dim=4)
    before = put_once(any_client, "t", range(100), random_rows(100), step=7)
    snapshot = any_client.create_snapshot("../good one")
    assert (snapshot.progress.step, snapshot.progress.settled, snapshot.complete) == (7, True, True)
    put_once(any_client, "t", range(50, 150), random_rows(100, seed=1), step=8)
    assert contents(any_client, "t", snapshot=snapshot.name) == before
    assert any_client.get("t", [99, 100], snapshot=snapshot.name).found.tolist() == [True, False]
    assert any_client.snapshots() == [snapshot]
    with pytest.raises(errors.ConflictError):
        any_client.create_snapshot(snapshot.name)
    any_client.delete_snapshot(snapshot.name)
    with pytest.raises(errors.NotFoundError, match="no snapshot"):
        any_client.tables(snapshot=snapshot.name)


def test_rollback_restores_one_model_fences_its_run_and_reaches_followers(any_client):
    other = Client(any_client.address, any_client.model + "-other")
    for client in (any_client, other):
        client.create_table("t", dim=4, raw_ids=True)
    writer = any_client.writer()
    writer.put("t", range(100), random_rows(100), step=1, raw_ids=np.arange(100) + 1000)
    writer.flush()
    good = contents(any_client, "t")
    any_client.create_snapshot("good")
    any_client.create_table("later", dim=4)
    writer.put("t", range(50, 150), random_rows(100, seed=1), step=2)
    writer.delete("t", range(10))
    writer.flush()
    untouched = put_once(other, "t", range(5), random_rows(5))

    with any_client.subscribe() as subscription:
        mirror = Mirror().follow(subscription, 2)
        epoch = any_client.progress().epoch
        any_client.rollback("good")
        assert mirror.follow(subscription, 1).tables == {"t": good}
    assert contents(any_client, "t") == good and contents(other, "t") == untouched
    assert any_client.get("t", [1003, 1099], by_raw_id=True).ids.tolist() == [3, 99]
    assert any_client.progress().settled and any_client.progress().epoch > epoch
    with pytest.raises(errors.FencedError, match="rolled back"), writer:
        writer.put("t", [0], random_rows(1))
    with pytest.raises(errors.FencedError, match="takeover=True"):
        put_once(any_client, "t", [0], random_rows(1))
    good |= put_once(any_client, "t", [0], random_rows(1, seed=2), takeover=True)
    assert contents(any_client, "t") == good


def test_a_fleet_rollback_that_is_interrupted_says_so_until_it_is_run_again(start_fleet):
    shards = start_fleet([1, 1])
    with Client(shards[0].address) as client:
        client.create_table("t", dim=4)
        good = put_once(client, "t", range(100), random_rows(100))
        client.create_snapshot("good")
        put_once(client, "t", range(200), random_rows(200, seed=1))
        for shard, phase in ((0, "PREPARE"), (1, "PREPARE"), (0, "APPLY")):
            with raw_stub(shards[shard].address) as stub:
                stub.Rollback(rpc.RollbackRequest(snapshot="good", phase=f"PHASE_{phase}"))
        shards[1].kill()
        shards[1].start()
        for read in (client.tables, lambda: client.get("t", [1]), lambda: contents(client, "t")):
            with pytest.raises(errors.NotReadyError, match="run the same rollback again"):
                read()
        client.rollback("good")
        assert contents(client, "t") == good


def test_a_rollback_outlives_write_backs_during_recovery(server):
    with Client(server.address) as client:
        client.create_table("t", dim=64)
        good = put_once(client, "t", range(100), random_rows(100, 64))
        client.create_snapshot("good")
        put_once(client, "t", range(20_000), random_rows(20_000, 64, seed=1))
        client.rollback("good")
        server.kill()
        server.flags += ["--cache-size", "1MiB"]  # so that replaying the log fills the hot rows
        server.start()
        assert contents(client, "t") == good
