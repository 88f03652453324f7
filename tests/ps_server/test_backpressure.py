"""What writers meet when RocksDB's compaction falls behind."""

import contextlib

import numpy as np
import pytest

from ps_core.batch import RowBatch
from ps_core.errors import ExhaustedError
from ps_core.placement import Placement
from ps_core.schema import TableSchema
from ps_server.engine import write_back
from ps_server.engine.directory import DataDirectory
from ps_server.engine.engine import Engine, EngineOptions
from ps_server.state import tables
from ps_server.state.commit import Commit
from ps_server.state.edits import RowEdits


@pytest.fixture
def engine(tmp_path):
    with contextlib.closing(DataDirectory(tmp_path, Placement(), 0)) as directory:
        with contextlib.closing(Engine(directory, EngineOptions(1 << 20, 1 << 20))) as engine:
            schema = TableSchema("t", 4)
            engine.committer.apply(lambda catalog: tables.create(catalog, "m", schema)).result()
            yield engine


def write(engine):
    edits, ids = RowEdits(engine.live.lookup), np.arange(100)
    rows = RowBatch(ids, np.ones((100, 4), np.float32), ids)
    edits.put(engine.live.catalog.model("m").find("t"), rows, 1)
    engine.committer.apply(lambda _: Commit(blocks=edits.blocks)).result()


def test_a_writers_pause_doubles_with_eight_files_of_backlog_and_later_with_each(engine):
    pauses = []
    for files in (27, 28, 36, 52, 53):
        engine.cold.uncompacted_files = lambda files=files: files
        write(engine)
        pauses.append(engine.committer.counters.pop("write_stall_seconds", 0))
    assert pauses[0] == 0 < pauses[1]
    assert pauses[2:] == pytest.approx([2 * pauses[1], 8 * pauses[1], 16 * pauses[1]])
    assert engine.committer.stall == "compaction is 53 files behind"


def test_a_compaction_that_never_comes_is_an_error_until_it_does(engine, monkeypatch):
    monkeypatch.setattr(write_back, "_STUCK_SECONDS", 0.1)
    write(engine)
    engine.cold.uncompacted_files = lambda: write_back.STOP_AT_FILES
    with pytest.raises(ExhaustedError, match="cannot compact"):
        engine.committer.write_back_all()
    del engine.cold.uncompacted_files
    engine.committer.write_back_all()
    assert engine.cold.written.position == engine.live.catalog.position
