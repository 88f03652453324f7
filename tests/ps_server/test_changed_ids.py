"""The changed ids of many write-backs: what they say, and how much is read to find that out."""

import numpy as np
import pytest

from ps_core.arrays import MAX_ID, MIN_ID
from ps_core.batch import RowBatch
from ps_core.schema import TableSchema
from ps_server.engine.changed_ids import IdFile
from ps_server.state import tables
from ps_server.state.commit import Commit
from ps_server.state.edits import RowEdits
from tests.support.engines import opened

HOT = np.arange(2000)
WRITE_BACKS = 70


def table_of(engine):
    return engine.live.catalog.model("m").find("t")


def write_back(engine, ids):
    """Returns the position of the log record that wrote the ids."""
    edits = RowEdits(engine.live.lookup)
    edits.put(table_of(engine), RowBatch(ids, np.ones((len(ids), 1), np.float32), ids * 0), 1)
    commit = Commit(blocks=edits.blocks)
    commit.stored.tables.append(table_of(engine).entry)
    position = engine.committer.apply(lambda _: commit).result().position
    engine.committer.write_back_all()
    return position


def changed(engine, since, until):
    found, first = [], MIN_ID
    while first is not None:
        ids, first = engine.changed_ids(table_of(engine), since, until, first, MAX_ID)
        found += ids.tolist()
    return found


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A restarted engine, and the ids of each write-back by position: the hot ones and another."""
    folder, schema = tmp_path_factory.mktemp("changes"), TableSchema("t", 1)
    batches = [np.append(HOT, -number) for number in range(1, WRITE_BACKS + 1)]
    with opened(folder) as engine:
        engine.committer.apply(lambda catalog: tables.create(catalog, "m", schema)).result()
        written = {write_back(engine, ids): ids for ids in batches[:30]}
    with opened(folder) as engine:
        yield engine, written | {write_back(engine, ids): ids for ids in batches[30:]}


def test_any_span_has_exactly_the_ids_of_its_write_backs(history):
    engine, written = history
    for span in np.random.default_rng(0).choice(list(written), (60, 2)):
        since, until = sorted(span.tolist())
        batches = [ids.tolist() for at, ids in written.items() if since < at <= until]
        assert changed(engine, since, until) == sorted(set().union(*batches))


def test_a_long_span_reads_a_few_files_and_not_one_for_each_write_back(history, monkeypatch):
    (engine, written), window, read = history, IdFile.window, []
    monkeypatch.setattr(IdFile, "window", lambda *given: read.append(window(*given)) or read[-1])
    assert len(changed(engine, min(written), max(written))) == len(HOT) + WRITE_BACKS - 1
    # Write-backs 2 to 4, three runs of 4, three runs of 16, a run of 4, and the last two.
    assert len(read) == 12
    assert sum(len(each.ids) for each in read) == 12 * len(HOT) + WRITE_BACKS - 1


def test_merged_files_count_towards_the_bound_on_disk(tmp_path):
    bound = 64 << 10
    with opened(tmp_path, changes_bytes=bound) as engine:
        schema = TableSchema("t", 1)
        engine.committer.apply(lambda catalog: tables.create(catalog, "m", schema)).result()
        positions = [write_back(engine, np.array([number])) for number in range(24)]
        files = list((tmp_path / "changes").iterdir())
        assert 4096 * len(files) == engine.gauges()["changed_ids_bytes"] == bound
        assert sum(file.suffix == ".merged" for file in files) == 2
        assert changed(engine, positions[10], positions[-1]) == list(range(11, 24))
