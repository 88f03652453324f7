"""Cuts, expiry and labels, as a client in another language meets them."""

import grpc
import pytest

from ps_client import Client, errors
from ps_core.v1 import service_pb2 as rpc
from tests.support.raw import raw_change, raw_stub
from tests.support.servers import wait_until


def row(row_id, value):
    return raw_change("t", [row_id], [[value]])


def values(client, **options):
    return client.get("t", [0, 1], **options).rows.ravel().tolist()


@pytest.fixture
def ranks(join):
    return [join(rank=rank, world_size=2) for rank in range(2)]


def test_what_follows_a_marker_waits_for_the_other_ranks_and_the_rank_is_told(ranks, client):
    ranks[0].mark(5, row(0, 5))
    ranks[0].begin(row(0, 6), step=6)
    assert "needs every rank" in next(ranks[0].call).waiting
    ranks[1].mark(5, row(1, 5))
    first, second = (rank.ack().snapshot for rank in ranks)
    assert first == second and (first.name, first.expires) == ("step-5-run", True)
    assert (first.progress.step, first.progress.settled) == (5, True)
    ranks[0].ack()
    assert values(client, snapshot=first.name) == [5, 5] and values(client) == [6, 5]


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ({"step": 6}, "rank 1 went on to step 6"),
        ({"close": True}, "rank 1 closed"),
        ({"cut": {"step": 5, "failure": "too much is unsent"}}, "too much is unsent"),
        ({"step": 5, "flushed": True, "cut": {"step": 5, "name": "other"}}, "name it both"),
        ({"step": 5, "cut": {"step": 5}}, "NaN or infinity"),
    ],
)
def test_a_rank_that_does_not_take_part_fails_the_cut_by_name(ranks, client, batch, cause):
    before = client.stats()[0]["counters"]["cuts_failed"]
    ranks[0].mark(5, row(0, 5))
    ranks[1].write(**batch)
    assert cause in ranks[0].ack().cut_failure
    assert ranks[0].write(row(0, 6), step=6).sequence == 2
    assert client.snapshots() == [] and client.stats()[0]["counters"]["cuts_failed"] > before


@pytest.mark.parametrize(("declined", "absent"), [(None, [3, 4]), (1, [4]), (2, [])])
def test_a_rank_is_absent_once_it_has_sent_no_marker_for_three_cuts(ranks, declined, absent):
    found = []
    for count in range(1, 5):
        ranks[0].mark(step := 2 * count, row(0, step))
        if count == declined:
            ranks[1].write(cut={"step": step, "failure": "the last one is in progress"})
        ranks[1].write(step=step + 1)
        found += [count] * ranks[0].ack().rank_absent
    assert found == absent


def test_a_cut_fails_with_a_dead_rank_and_outlives_a_restart(start_server, join, model_name):
    server = start_server("--lease-seconds", 1)
    with raw_stub(server.address) as stub:
        ranks = [join(rank=rank, world_size=2, to=stub) for rank in range(2)]
        ranks[0].mark(1, row(0, 1))
        assert "rank 1 has been silent" in ranks[0].ack().cut_failure
        ranks[0].mark(2, row(0, 2))
        wait_until(lambda: values(Client(server.address, model_name)) == [2, 0])
    server.kill()
    server.flags.clear()
    with raw_stub(server.start().address) as stub:
        ranks = [join(rank=rank, world_size=2, to=stub) for rank in range(2)]
        ranks[0].sequence = 1
        for number, rank in enumerate(ranks):
            rank.mark(2, row(number, 2))
        assert {rank.ack().snapshot.name for rank in ranks} == {"step-2-run"}


def test_only_a_snapshot_that_nobody_has_named_labelled_or_is_reading_expires(stub, join, client):
    def expire(name):
        return stub.ExpireSnapshot(rpc.DeleteSnapshotRequest(model=client.model, name=name)).kept

    writer = join()
    for step, name in enumerate(["named", "", "", "", "", ""]):
        writer.mark(step, row(0, step), name=name)
        assert writer.ack().snapshot.name
    client.promote("step-1-run")
    values(client, snapshot="step-2-run")
    with client.subscribe(snapshot="step-3-run", name="replica") as subscription:
        next(subscription)
        assert client.stats()[0]["followers"][0]["snapshot"] == "step-3-run"
        assert [expire(snapshot.name) for snapshot in client.snapshots()] == [
            "it was given a name",
            "it is a recent target of the label 'production'",
            "it is being read",
            "it is being read",
            "",
            "it is the newest",
        ]
    wait_until(lambda: not expire("step-3-run"))
    assert [each.name for each in client.snapshots()] == [
        "named",
        "step-1-run",
        "step-2-run",
        "step-5-run",
    ]
    with pytest.raises(errors.ConflictError, match="has the label"):
        client.delete_snapshot("step-1-run")


def test_a_late_promotion_does_not_move_a_label_and_a_listing_waits_for_one_that_does(stub, client):
    def promote(snapshot, version):
        request = rpc.PromoteRequest(
            model=client.model, label="l", snapshot=snapshot, version=version
        )
        return [each.snapshot for each in stub.Promote(request).history]

    client.create_table("t", dim=1)
    for name in "ab":
        client.create_snapshot(name)
    request = rpc.ListSnapshotsRequest(model=client.model)
    request.unless_version = stub.ListSnapshots(request).version
    assert promote("b", 20) == promote("b", 20) == ["b"]
    assert stub.ListSnapshots(request).labels[0].name == "l"
    assert promote("a", 10) == ["a", "b"]
    for snapshot, version, cause in (("c", 30, "no snapshot"), ("a", 2**63, "century")):
        with pytest.raises(grpc.RpcError, match=cause):
            promote(snapshot, version)
    assert promote("a", 0) == ["a", "b", "a"]
