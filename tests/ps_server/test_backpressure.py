"""What writers meet when RocksDB's compaction falls behind."""

import pytest

from ps_core.errors import ExhaustedError
from ps_server.engine import write_back
from tests.support.engines import put


def test_a_writers_pause_doubles_with_eight_files_of_backlog_and_later_with_each(engine):
    put(engine, "m", [0])  # so that the paced commits hold only rows
    pauses = []
    for files in (27, 28, 36, 52, 53):
        engine.cold.uncompacted_files = lambda files=files: files
        put(engine, "m", range(100))
        pauses.append(engine.committer.counters.pop("write_stall_seconds", 0))
    assert pauses[0] == 0 < pauses[1]
    assert pauses[2:] == pytest.approx([2 * pauses[1], 8 * pauses[1], 16 * pauses[1]])
    assert engine.committer.stall == "compaction is 53 files behind"


def test_a_compaction_that_never_comes_is_an_error_until_it_does(engine, monkeypatch):
    monkeypatch.setattr(write_back, "_STUCK_SECONDS", 0.1)
    put(engine, "m", range(100))
    engine.cold.uncompacted_files = lambda: write_back.STOP_AT_FILES
    with pytest.raises(ExhaustedError, match="cannot compact"):
        engine.committer.write_back_all()
    del engine.cold.uncompacted_files
    engine.committer.write_back_all()
    assert engine.cold.written.position == engine.live.catalog.position
