"""A column slice is stored without reading its row, and every reader still sees whole rows."""

from unittest import mock

import numpy as np
import pytest

from ps_client import Client, RowBatch, StateField, TableSchema
from ps_server.state import tables
from ps_server.state.commit import Commit
from ps_server.state.edits import RowEdits
from ps_server.state.entries import StoredTable
from tests.support.engines import opened, put, stored
from tests.support.tables import Mirror, as_dict, contents, put_once, random_rows

IDS = np.arange(100)
QUARTERS = [(start, start + 4) for start in range(0, 16, 4)]


@pytest.fixture
def engine(tmp_path):
    """Its table's rows are only in RocksDB."""
    with opened(tmp_path) as engine:
        put(engine, "m", IDS)
        engine.committer.write_back_all()
    with opened(tmp_path) as engine:
        yield engine


def put_slice(engine, rows, columns):
    entry = engine.live.catalog.model("m").find("t").entry
    table = StoredTable(tables.with_boundaries(entry, range(0, 17, 4)))
    edits = RowEdits(engine.live.lookup, slices_alone=True)
    edits.put(table, RowBatch(IDS, rows[:, slice(*columns)], IDS * 0, column=columns[0]), 1)
    commit = Commit(blocks=edits.blocks)
    commit.stored.tables.append(table.entry)
    engine.committer.apply(lambda _: commit).result()


def test_all_slices_of_cold_rows_are_stored_without_a_read_and_logged_once(engine):
    rows = random_rows(len(IDS), 16, seed=1)
    with mock.patch.object(engine.cold, "values", wraps=engine.cold.values) as reads:
        for columns in QUARTERS:
            put_slice(engine, rows, columns)
        engine.committer.write_back_all()
    assert not reads.called
    assert engine.counters()["log_written_bytes"] < 3 * rows.nbytes  # with ids, steps and stamps
    assert stored(engine.live, "m") == as_dict(IDS, rows)


def test_a_lookup_that_a_write_back_overtakes_mixes_no_slices(engine):
    put_slice(engine, random_rows(len(IDS), 16, seed=1), QUARTERS[0])
    fill, expected = engine.cold.fill_unread, {}

    def overtaken(*arguments):
        with mock.patch.object(engine.cold, "fill_unread", fill):
            if not expected:
                expected.update(put(engine, "m", IDS, seed=2))
                engine.committer.write_back_all()
        return fill(*arguments)

    space = engine.live.catalog.model("m").find("t").rows
    with mock.patch.object(engine.cold, "fill_unread", overtaken):
        records = engine.live.lookup(space, IDS)
    assert as_dict(IDS, space.layout.fields(records)["row"]) == expected


def test_a_lone_slice_keeps_the_values_and_state_of_the_others_through_kills(server):
    fields = (StateField("sum", np.float32, per_row=True), StateField("moment", np.float16))
    rows, new = random_rows(len(IDS)), random_rows(len(IDS), 2, seed=1)
    ones = np.ones(len(IDS), np.float32)
    with Client(server.address) as client:
        with client.writer() as writer:
            writer.declare(TableSchema("t", 4, state=fields))
            writer.put("t", IDS, rows, 1, state={"sum": ones, "moment": rows.astype(np.float16)})
        for name in ("writes the rows back", "and lets memory forget them"):
            client.create_snapshot(name)
            client.create_table(name.split()[0], 1)
        with client.writer() as writer:
            state = {"sum": 3 * ones, "moment": new.astype(np.float16)}
            writer.put("t", IDS, new, 2, column=2, state=state)
        rows[:, 2:] = new
        server.kill()
        server.start()
        assert np.array_equal(client.get_many({"t": IDS})["t"].rows, rows)
        for snapshot in (None, client.create_snapshot("after").name):
            found = client.get("t", IDS, state=True, snapshot=snapshot)
            assert np.array_equal(found.rows, rows) and set(found.steps) == {1}
            assert np.array_equal(found.state["moment"], rows.astype(np.float16))
            assert set(found.state["sum"]) == {2}


def test_a_follower_gets_whole_rows_for_slices_from_before_and_after_its_return(client):
    client.create_table("t", 4)
    rows, mirror = random_rows(len(IDS)), Mirror()
    put_once(client, "t", IDS, rows)

    def put_half(step, column):
        rows[:50, column : column + 2] = step
        with client.writer() as writer:
            writer.put("t", IDS[:50], rows[:50, column : column + 2], step, column=column)

    with client.subscribe() as subscription:
        mirror.follow(subscription, 1)
    put_half(2, 0)
    with client.subscribe(cursor=subscription.cursor) as subscription:
        assert mirror.follow(subscription, 2).tables == {"t": as_dict(IDS, rows)}
        put_half(3, 2)
        assert mirror.follow(subscription, 3).tables == {"t": as_dict(IDS, rows)}
    assert contents(client, "t") == as_dict(IDS, rows)
