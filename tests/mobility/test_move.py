import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ps_client import Client, TableSchema, errors, events
from ps_client.connection.location import Location
from ps_client.snapshots.label_watch import LabelWatch
from ps_client.sources import residence
from ps_client.sources.fleet import FleetSource
from ps_core import limits
from ps_tools.mobility.move import Move
from tests.support.backups import SCHEMAS, Model, rows_of
from tests.support.copies import registry, rows_at
from tests.support.inspecting import Inspector
from tests.support.servers import importing_from, wait_until

pytestmark = pytest.mark.slow

IDS, TABLE = np.arange(100), TableSchema("t", 2)


class Killed(BaseException):
    pass


def move(source, target):
    return Inspector(source).json("move", "--to", target.address, "--yes")


def role(client):
    return next(model.role for model in client.models() if model.name == client.model)


def put(writer, value, ids=IDS):
    writer.put("t", ids, np.full((len(ids), 2), value, np.float32), value)


def move_until(stage, source, target, monkeypatch):
    """As if the mover were killed on its way into that method, with no chance to clean up."""

    def die(*_):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Move, stage, die)
        patch.setattr("ps_tools.mobility.move._thaw", lambda *_: None)
        move(source, target)


def test_a_model_moves_with_its_history_and_live_rows_and_comes_back(here, there):
    model = Model(here)
    here.promote(first := model.train())
    model.train(30, deleted=5)
    with here.writer() as writer:  # which no snapshot has
        writer.put_many(model.change(10, deleted=2))
    before = registry(here), here.progress()

    move(here, there)
    assert (registry(there), there.progress()) == before and rows_at(there) == model.rows
    assert (role(here), role(there)) == ("moved", "home")
    model.train(10)
    assert len(here.placement()) == 3  # the old client has followed

    assert move(there, here)[0]["rows"] <= 3 * 10 * len(SCHEMAS)
    assert (role(here), role(there)) == ("home", "moved")
    assert rows_at(here) == model.rows and rows_at(here, first) == model.at[first]


def test_a_writer_and_a_reader_by_label_go_on_through_a_move(here, there):
    stop, written = threading.Event(), {}
    with here.writer() as writer, ThreadPoolExecutor() as pool:
        writer.declare(TABLE)
        put(writer, 1)
        here.promote(writer.cut(1, "release").result(60).name)

        def write():
            while not stop.wait(0.002):
                ids = np.array([100 + len(written), 100 + len(written) // 2])
                put(writer, step := len(written) + 2, ids)
                written.update(dict.fromkeys(ids.tolist(), step))

        def read():
            while not stop.wait(0.002):
                assert set(here.get("t", IDS, label="production").rows.flat) == {1}

        jobs = [pool.submit(write), pool.submit(read)]
        try:
            move(here, there)
            count = len(written)
            wait_until(lambda: len(written) > count + 5)
        finally:
            stop.set()
        for job in jobs:
            job.result()
    assert there.get("t", list(written)).rows[:, 0].tolist() == list(written.values())
    assert there.progress().settled


def refusal_of_a_write(client):
    """A client would wait for the move. On a busy machine, this one may give up unanswered."""
    with (
        Client(client.address, client.model, timeout=0.2) as hasty,
        pytest.raises(errors.UnavailableError) as refusal,
    ):
        hasty.create_table("other", 1)
    return str(refusal.value)


@pytest.mark.parametrize("stage", ["finish", "_copy_the_rest", "_record", "_open"])
def test_a_move_that_was_cut_short_never_has_two_homes_and_is_finished_again(
    here, there, monkeypatch, stage
):
    with here.writer() as writer:
        writer.declare(TABLE)
        put(writer, 1)
        here.promote(writer.cut(1, "release").result(60).name)
        move_until(stage, here, there, monkeypatch)
        assert role(there) == "arriving"
        wait_until(lambda: "is being moved here" in refusal_of_a_write(there))
        assert set(here.get("t", IDS, label="production").rows.flat) == {1}
        put(writer, 2, IDS[:50])
        move(here, there)
    assert there.get("t", IDS).rows[:, 0].tolist() == [2] * 50 + [1] * 50
    assert move(here, there)[0]["rows"] == 0


def test_a_move_can_be_cancelled_until_it_has_switched(here, there, monkeypatch):
    model = Model(here, SCHEMAS[:1])
    model.train()
    move_until("_record", here, there, monkeypatch)
    assert Inspector(here).json("move", "--cancel") == {"cancelled": [here.model]}
    model.train(10)
    move_until("_open", here, there, monkeypatch)
    assert Inspector(here).json("move", "--cancel") == {"cancelled": []}
    move(here, there)
    assert rows_at(there) == model.rows


def test_a_move_that_fails_lets_the_old_fleet_take_writes_again(here, there, monkeypatch):
    Model(here, SCHEMAS[:1]).train()

    def fail(*_):
        raise errors.ExhaustedError("the disk is full")

    monkeypatch.setattr(Move, "_copy_the_rest", fail)
    assert "disk is full" in Inspector(here).error("move", "--to", there.address, "--yes")
    assert role(here) == "home"


def test_leases_and_fences_move_with_the_model(here, there):
    with here.writer() as holder:
        fenced = here.writer("old")
        fenced.declare(TABLE)
        put(fenced, 1)
        fenced.close()
        holder.declare(TABLE)
        put(holder, 2)
        holder.flush()
        move(here, there)
        rival = there.writer()
        put(rival, 3)
        with pytest.raises(errors.FlushTimeoutError, match=f"belongs to run '{holder.run}'"):
            rival.close(1)
        with pytest.raises(errors.FencedError), there.writer("old", takeover=True) as again:
            put(again, 4)
    assert set(there.get("t", IDS).rows.flat) == {2}


def test_a_replacement_that_a_move_interrupts_fails_by_name(here, there):
    with pytest.raises(errors.DataLostError, match="was being replaced"), here.writer() as writer:
        writer.declare(TABLE, replace=True)
        put(writer, 1)
        writer.flush(settle=False)
        move(here, there)
        wait_until(lambda: writer.error)
    assert there.table("t").loading


def test_a_scan_a_subscription_and_a_label_watch_follow_a_move(here, there):
    wide = np.ones((60, limits.BATCH_BYTES // 32), np.float32)  # so that a scan has many pages
    here.create_table("wide", wide.shape[1])
    here.create_table("t", 2)
    with here.writer() as writer:
        writer.put("wide", np.arange(60), wide)
        put(writer, 0)
    here.promote(here.create_snapshot("a").name)
    scan, watch = here.scan("wide", label="production"), LabelWatch(here, "production")
    with here.subscribe(["t"]) as subscription:
        ids = next(scan).ids.tolist()
        assert watch.wait(60).name == "a"
        next(e for e in subscription if isinstance(e, events.Position) and not e.loading)
        move(here, there)
        with there.writer() as writer:
            put(writer, 5, IDS[:1])
        there.promote(there.create_snapshot("b").name)

        assert ids + [id_ for batch in scan for id_ in batch.ids.tolist()] == list(range(60))
        assert watch.wait(60).name == "b"
        next(e for e in subscription if isinstance(e, events.Changes) and e.batch.rows.any())
        assert len(subscription.placement) == 3
    watch.close()


def test_a_scan_that_is_under_way_leaves_the_old_fleet(here, there):
    wide = np.ones((600, 1 << 15), np.float32)  # far more than the open streams have room for
    here.create_table("wide", wide.shape[1])
    with here.writer() as writer:
        writer.put("wide", np.arange(600), wide, wait=True)
    ids = next(scan := here.scan("wide")).ids.tolist()
    move(here, there)
    with there.writer() as writer:
        writer.put("wide", [599], 2 * wide[:1])
    for batch in scan:
        ids += batch.ids.tolist()
    assert ids == list(range(600)) and (batch.rows[-1] == 2).all()


def test_a_scan_that_is_sent_round_in_a_circle_gives_up(here, there, monkeypatch):
    Model(here, SCHEMAS[:1]).train()
    source = FleetSource.of(here)
    move(here, there)
    monkeypatch.setattr(Location, "address", here._connection.address)  # never the new one
    with pytest.raises(errors.MovedError):
        list(source.rows(SCHEMAS[0].name))


def test_retiring_on_the_old_fleet_spares_the_model_that_has_moved(here, there):
    model = Model(here, SCHEMAS[:1])
    model.train()
    move(here, there)
    Inspector(here).text("retire", "--yes")
    assert rows_at(there) == model.rows
    with residence.staying(here) as old:
        assert old.tables() == old.snapshots() == []


def test_a_move_must_be_confirmed_and_overwrites_nothing(here, there):
    Model(here, SCHEMAS[:1]).train()
    theirs = Model(there, SCHEMAS[1:2])
    theirs.train()
    assert "pass --yes" in Inspector(here).error("move", "--to", there.address)
    assert "is not a copy" in Inspector(here).error("move", "--to", there.address, "--yes")
    assert role(here) == "home" and rows_at(there) == theirs.rows


def test_a_client_of_the_last_release_is_told_where_the_model_went(here, there, released):
    Model(here, SCHEMAS[:1]).train()
    move(here, there)
    program = f"import ps_client; ps_client.Client({here.address!r}, {here.model!r}).tables()"
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=importing_from(released),
        capture_output=True,
        text=True,
    )
    assert f"has moved to the fleet at {residence.addresses(there)}" in done.stderr


def test_a_restore_of_the_live_model_goes_on_through_a_move(here, there):
    model = Model(here, SCHEMAS[:2])
    model.train()
    source = FleetSource.of(here)
    move(here, there)
    assert rows_of(source) == model.rows
    source.check_unchanged()
    model.train(1)
    with pytest.raises(errors.NotReadyError, match="changed while it was read"):
        source.check_unchanged()
