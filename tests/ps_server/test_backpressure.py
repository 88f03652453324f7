"""What writers meet when RocksDB's compaction falls behind."""

import contextlib

import numpy as np
import pytest

from ps_core.batch import RowBatch
from ps_core.errors import ExhaustedError
from ps_core.placement import Placement
from ps_core.schema import TableSchema
from ps_server.engine import committer as store_module
from ps_server.engine.committer import Store, StoreOptions
from ps_server.engine.directory import DataDirectory
from ps_server.state import tables
from ps_server.state.commit import Commit
from ps_server.state.edits import RowEdits


@pytest.fixture
def store(tmp_path):
    with contextlib.closing(DataDirectory(tmp_path, Placement(), 0)) as directory:
        with contextlib.closing(Store(directory, StoreOptions(1 << 20, 1 << 20))) as store:
            tables.create_table(store, "m", TableSchema("t", 4))
            yield store


def write(store):
    edits, ids = RowEdits(store), np.arange(100)
    with store.writing:
        rows = RowBatch(ids, np.ones((100, 4), np.float32), ids)
        edits.put(store.catalog.find("m", "t"), rows, 1)
        store.commit(Commit(blocks=edits.blocks))


def test_each_file_of_backlog_doubles_a_writers_pause(store):
    pauses = []
    for excess in (-1, 0, 1, 2):
        store.cold.uncompacted_files = lambda excess=excess: store_module._SLOW_AT_FILES + excess
        write(store)
        pauses.append(store.counters.pop("write_stall_seconds", 0))
    assert pauses[0] == 0 < pauses[1]
    assert pauses[2:] == [2 * pauses[1], 4 * pauses[1]]


def test_a_compaction_that_never_comes_is_an_error_until_it_does(store, monkeypatch):
    monkeypatch.setattr(store_module, "_STUCK_SECONDS", 0.1)
    write(store)
    store.cold.uncompacted_files = lambda: store_module._STOP_AT_FILES
    with pytest.raises(ExhaustedError, match="cannot compact"):
        store.write_back_all()
    del store.cold.uncompacted_files
    store.write_back_all()
    assert store.cold.load_catalog()[0] == store.position
