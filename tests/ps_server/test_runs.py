"""Runs that meet, tables that they leave over, repairs, and what the catalog forgets."""

import time

import grpc
import pytest

from ps_core.schema import Progress
from ps_core.v1 import service_pb2 as rpc
from ps_server.state import garbage_collection, runs, tables
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.entries import edited
from ps_server.state.leases import Leases
from ps_server.v1 import store_pb2 as pb
from tests.support.raw import raw_change
from tests.support.tables import contents


def test_of_two_runs_that_wait_for_each_others_table_the_later_wins(join):
    early = join("early", tables=["a"], world_size=2)
    join("late", tables=["b"], world_size=2)
    with pytest.raises(grpc.RpcError, match="belongs to run 'early'"):
        join("late", 1, tables=["a"], world_size=2)
    with pytest.raises(grpc.RpcError, match="belongs to run 'late'"):
        join("early", 1, tables=["b"], world_size=2)
    assert join("late", 1, tables=["a"], world_size=2).greeting.progress.run == "late"
    with pytest.raises(grpc.RpcError, match="is fenced"):
        early.write(step=1)


def test_no_epoch_leaves_later_runs_without_room(stub, join, client):
    with pytest.raises(grpc.RpcError, match="century"):
        join("mad", epoch=2**62)
    client.create_table("t", dim=1)
    client.create_snapshot("s")
    with pytest.raises(grpc.RpcError, match="century"):
        stub.Rollback(rpc.RollbackRequest(model=client.model, snapshot="s", epoch=2**62))
    poisoned = Commit(stored=pb.Entries(runs=[pb.Run(model="m", name="r", epoch=2**63 - 1)]))
    assert Catalog().after(poisoned)[0].next_epoch() <= time.time_ns() // 1000


def test_only_a_run_that_holds_the_whole_model_makes_leftovers(join, client):
    def launch(run, step, names, **hello):
        join(run, tables=names, **hello).write(step=step, flushed=True, close=True)
        return {table.name for table in client.tables() if table.leftover}

    launch("first", 1, ["a", "b", "c", "d"])
    assert launch("patch", 2, ["d"]) == set()
    assert launch("second", 3, ["a", "d"], whole_model=True) == {"b", "c"}
    assert launch("third", 4, ["a", "b"], whole_model=True) == {"c", "d"}
    progress = client.create_snapshot("s").progress
    assert (progress.run, progress.step, progress.settled) == ("third", 4, True)
    client.rollback("s")
    assert {table.name for table in client.tables() if table.leftover} == {"c", "d"}


def test_a_repair_ends_a_dead_runs_load_and_removes_nothing_by_itself(join, client):
    join("dead", claim={"load": 1}).write(raw_change("t", [1, 2], [[1], [2]]))
    writer = join("resumed", claim={"load": 1, "repair": True}, takeover=True)
    assert client.table("t").loading
    change = raw_change("t", [2], [[3]])
    change.load, change.ends_load = 1, True
    assert not writer.write(change, step=1, flushed=True).sweeping
    assert not client.table("t").loading and list(contents(client, "t")) == [1, 2]


def test_a_shard_that_has_lost_batches_says_which_tables_may_be_repaired(join):
    first = join(tables=["whole", "half"], claim={"load": 1})
    changes = [raw_change(name, [1], [[1]]) for name in ("whole", "half")]
    changes[0].ends_load = True
    changes[0].load = changes[1].load = 1
    first.write(*changes)
    again = join(tables=["whole", "half", "absent"], acknowledged=9).greeting
    assert again.lost and again.repairable == ["whole"]


class History:
    """A catalog, with no server around it."""

    def __init__(self):
        self.catalog, self.leases = Catalog(), Leases(1e-9)

    def apply(self, commit):
        self.catalog = self.catalog.after(commit)[0]

    def join(self, model, run, names, **hello):
        claims = [{"schema": {"name": name, "dim": 1, "dtype": 1}} for name in names]
        hello = rpc.Hello(model=model, run=run, writer=f"{model}/{run}", claims=claims, **hello)
        self.apply(runs.join(self.catalog, self.leases, hello))

    def tidy(self):
        freed = [edited(table, freed=True) for table in self.catalog.dropped.values()]
        self.apply(Commit(stored=pb.Entries(dropped=freed)))
        while commit := garbage_collection.tidy(self.catalog, self.leases):
            self.apply(commit)
        assert Catalog.restored(self.catalog.checkpoint()).checkpoint().ByteSize() == (
            self.catalog.checkpoint().ByteSize()
        )


def test_runs_that_died_and_models_that_were_dropped_are_forgotten(monkeypatch):
    for bound in ("ENDED_RUNS", "RETIRED_WRITERS", "DROPPED_TABLES"):
        monkeypatch.setattr(garbage_collection, bound, 3)
    history = History()
    for number in range(20):
        history.join("kept", f"run-{number}", ["t", f"own-{number}"])
        history.join(f"gone-{number}", "run", ["t"])
        history.apply(tables.drop(history.catalog, f"gone-{number}", "t"))
        history.tidy()
    catalog = history.catalog
    assert sum(len(model.runs) for model in catalog.models.values()) == 3 + 1
    assert len(catalog.writers) == 3 + 1 and list(catalog.claims) == ["kept/run-19"]
    assert set(catalog.models) == {"kept", "gone-17", "gone-18", "gone-19"}
    kept = catalog.models["kept"]
    assert kept.progress(kept.tables["own-0"]) == Progress(
        "run-0", kept.tables["own-0"].entry.epoch
    )
