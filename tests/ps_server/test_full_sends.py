"""A full send is written to table files once, and compaction leaves those alone."""

import numpy as np
import pytest

from ps_client import RowBatch, TableSchema
from ps_server.engine import cold
from ps_server.engine.cold import ColdRows
from ps_server.engine.directory import model_key
from ps_server.state import tables
from ps_server.state.commit import Commit
from ps_server.state.edits import RowEdits
from ps_server.state.entries import StoredTable, edited
from tests.support.engines import put, stored
from tests.support.servers import wait_until
from tests.support.tables import DictSource, as_dict, contents, random_rows

DIM, PART = 256, 100
RANK_STARTS = (0, 1_000_000)


def send(engine, name, ids, rank):
    """Rows of a table that is loading, with their rank's stamp."""
    apply, ids = engine.committer.apply, np.array(ids, np.int64)
    catalog = apply(lambda now: tables.create(now, "m", TableSchema(name, DIM))).result()
    table = StoredTable(edited(catalog.model("m").find(name).entry, loading=True))
    edits, rows = RowEdits(engine.live.lookup), random_rows(len(ids), DIM, catalog.position)
    edits.put(table, RowBatch(ids, rows, np.zeros_like(ids)), rank + 1)
    commit = Commit(blocks=edits.blocks)
    commit.stored.tables.append(table.entry)
    apply(lambda _: commit).result()
    return as_dict(ids, rows)


def files_of(engine):
    wait_until(lambda: not engine.cold.has_compaction_due("m"))
    with engine.cold._pool.using(model_key("m")) as rows:
        return rows.table_files()


def test_the_files_of_two_ranks_and_two_tables_outlast_the_fresh_rows_between(engine, monkeypatch):
    monkeypatch.setattr(cold, "_COMPACT_AT_FILES_IN_BULK", 4)
    expected, seen = {"a": {}, "b": {}}, set()
    for turn in range(5):
        for name, rows in expected.items():
            for rank, start in enumerate(RANK_STARTS):
                sent = start + turn * PART
                rows |= send(
                    engine, name, [*range(start, sent, 97), *range(sent, sent + PART)], rank
                )
        engine.committer.write_back_all()
        seen |= {file for file in files_of(engine) if file.level == 6}

    files = files_of(engine)
    assert seen == {file for file in files if file.level == 6}
    assert sum(file.size for file in seen) > 5 * 4 * PART * 4 * DIM
    assert 5 in {file.level for file in files}  # the fresh rows, compacted
    assert {name: stored(engine.live, "m", name) for name in expected} == expected


def test_the_rows_of_small_write_backs_are_merged_without_rewriting_the_others(engine):
    expected = put(engine, "m", range(1500), dim=DIM)
    engine.committer.write_back_all()
    first = {file for file in files_of(engine) if file.size > 1_000_000}
    for turn in range(8):
        expected |= put(engine, "m", [turn, 1400 + turn], seed=turn + 1, dim=DIM)
        engine.committer.write_back_all()
    assert len(files_of(engine)) < 8
    assert first and first <= set(files_of(engine))
    assert stored(engine.live, "m") == expected


def test_a_full_send_waits_only_once_for_a_long_compaction(engine, monkeypatch):
    monkeypatch.setattr("ps_server.engine.write_back._BULK_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(ColdRows, "has_compaction_due", lambda _: True)
    expected = {}
    for turn in range(3):
        expected |= send(engine, "a", range(turn * PART, (turn + 1) * PART), 0)
        engine.committer.write_back_all()
    assert engine.counters()["compaction_stall_seconds"] == pytest.approx(0.1)
    assert stored(engine.live, "m", "a") == expected


@pytest.mark.parametrize("was_empty", [True, False])
def test_a_fresh_row_overtakes_a_full_send_unless_the_table_was_empty(client, was_empty):
    source, reads = DictSource(dim=1024), []
    source.set(range(2000), random_rows(2000, 1024))
    if not was_empty:
        with client.writer() as writer:
            writer.declare(source.schema)
            writer.put("t", [1999], random_rows(1, 1024))
    with client.writer(paced=True) as writer:

        def read(ids, read=source.read):
            if not reads:
                source.set([0, 1998], random_rows(2, 1024, seed=1))
                del source.rows[1999]
                writer.mark(source, [0, 1998, 1999])
                writer.advance(1)
            reads.append(ids.tolist())
            return read(ids)

        source.read = read
        writer.track(source)
        writer.flush()
    assert ([0] if was_empty else [0, 1998, 1999]) in reads
    assert contents(client, "t") == source.rows
