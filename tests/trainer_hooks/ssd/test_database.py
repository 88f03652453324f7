import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from ps_core.errors import ConflictError, CorruptionError, ExhaustedError, InvalidInputError
from tests.support.servers import wait_until
from tests.support.ssd import contents, touch, train
from trainer_hooks import EmbeddingKVDB, SSDTable
from trainer_hooks.ssd.keyspace import Edit

TABLE = SSDTable("user", 4, 20)


def as_a_crash_leaves_it(tmp_path):
    shutil.copytree(tmp_path / "kvdb", tmp_path / "crashed")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_closed_directory_resumes_exactly(open_bags):
    whole = open_bags(TABLE, name="whole", optimizer="adagrad")
    train(whole, range(20))
    for steps in (range(10), range(10, 20)):
        with open_bags(TABLE, optimizer="adagrad") as bags:
            assert bags.step == steps.start
            train(bags, steps)
            rows = contents(bags)
    assert rows == contents(whole)


def test_a_crashed_directory_is_refused_until_its_tables_are_replaced(open_bags, tmp_path):
    bags = open_bags(TABLE)
    touch(bags, [1])
    bags.flush()
    touch(bags, [1])  # changes nothing but the cache
    as_a_crash_leaves_it(tmp_path)
    for _ in range(2):  # opening and closing it must not make it look sound
        with open_bags(TABLE, name="crashed") as crashed, torch.no_grad():
            for use in (lambda: touch(crashed, [1]), lambda: contents(crashed), crashed.flush):
                with pytest.raises(CorruptionError, match="left by a crash"):
                    use()
    with pytest.raises(CorruptionError, match="accept_crashed"):
        EmbeddingKVDB(tmp_path / "crashed", ["user"], table_dims=4)
    crashed = open_bags(TABLE, name="crashed")
    crashed.reset()
    touch(crashed, [2])
    assert list(contents(crashed)["user"]) == [2]


def test_a_table_stays_refused_after_a_crash_though_its_neighbour_was_reset(open_bags, tmp_path):
    other = SSDTable("item", 4, 20)
    train(open_bags(TABLE, other), range(10))
    as_a_crash_leaves_it(tmp_path)
    with open_bags(TABLE, name="crashed") as alone:
        alone.reset()
    with open_bags(TABLE, name="crashed") as alone:
        assert alone.count("user") == 0
    with open_bags(TABLE, other, name="crashed") as both:
        with pytest.raises(CorruptionError, match="left by a crash"):
            both.count("item")
        both.reset()
    assert open_bags(TABLE, other, name="crashed").count("item") == 0


def test_a_crash_after_a_flush_loses_nothing(open_bags, tmp_path):
    bags = open_bags(TABLE)
    train(bags, range(10))
    bags.flush()
    as_a_crash_leaves_it(tmp_path)
    assert contents(open_bags(TABLE, name="crashed")) == contents(bags)


@pytest.mark.parametrize(("ending", "status"), [("os.kill(os.getpid(), 9)", -9), ("1 / 0", 1)])
def test_a_crashed_kvdb_keeps_what_was_set_for_whoever_accepts_that(tmp_path, ending, status):
    script = (
        "import os, sys, numpy, trainer_hooks\n"
        "db = trainer_hooks.EmbeddingKVDB(sys.argv[1], ['user'], table_dims=4)\n"
        "db.set([7], numpy.ones((1, 4), 'f4'), table='user')\n"
    )
    assert subprocess.run([sys.executable, "-c", script + ending, tmp_path]).returncode == status
    with pytest.raises(CorruptionError):
        EmbeddingKVDB(tmp_path, ["user"], table_dims=4)
    with EmbeddingKVDB(tmp_path, ["user"], table_dims=4, accept_crashed=True) as db:
        assert db.get([7], table="user").rows.tolist() == [[1] * 4]


def test_a_directory_in_use_is_refused(open_bags):
    first = open_bags(TABLE)
    with pytest.raises(ConflictError, match="in use"):
        open_bags(TABLE)
    touch(first, [1])


def test_a_foreign_newer_or_different_directory_is_refused_untouched(open_bags, tmp_path):
    with open_bags(TABLE) as bags:
        touch(bags, [1])
    shutil.copytree(tmp_path / "kvdb", tmp_path / "newer")
    manifest = tmp_path / "newer" / "kvdb.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign" / "notes.txt").write_text("mine")
    before = files_in(tmp_path)
    for table, options, message in [
        (TABLE, {"name": "foreign"}, "other files"),
        (TABLE, {"name": "newer"}, "format 2"),
        (SSDTable("user", 8, 20), {}, "dim 4, not 8"),
        (TABLE, {"optimizer": "adagrad"}, "with state"),
        (TABLE, {"shard": (0, 2)}, "with ids"),
    ]:
        with pytest.raises(ConflictError, match=message):
            open_bags(table, **options)
    with pytest.raises(InvalidInputError, match="cannot use"):
        open_bags(TABLE, name="foreign/notes.txt")
    assert files_in(tmp_path) == before


def test_a_damaged_file_is_an_error_and_never_a_shorter_table(open_bags, tmp_path):
    with open_bags(SSDTable("user", 4, 2000)) as bags:
        touch(bags, list(range(2000)))
    (path,) = tmp_path.rglob("*.sst")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    bags = open_bags(TABLE)
    with pytest.raises(CorruptionError):
        contents(bags)
    with pytest.raises(CorruptionError):
        bags.get("user", np.arange(2000))


def test_a_write_that_fails_loses_no_row(open_bags, monkeypatch):
    bags, whole = open_bags(TABLE), open_bags(TABLE, name="whole")
    train(bags, range(5))

    def full(_):
        raise Exception("IO error: No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Edit, "batch", full)
        with pytest.raises(ExhaustedError, match="No space left"):
            train(bags, [5])
    train(bags, range(5, 10))
    train(whole, range(10))
    assert contents(bags) == contents(whole)


def test_a_stalled_rocksdb_holds_up_no_other_thread(tmp_path, monkeypatch):
    with EmbeddingKVDB(tmp_path, ["user"], table_dims=4) as db:
        rocksdb, row = db._database._db, np.ones((1, 4), np.float32)
        rocksdb.set_options({"level0_file_num_compaction_trigger": "100"})
        for row_id in range(3):
            db.set([row_id], row, table="user")
            db.flush()
        rocksdb.set_options({"level0_stop_writes_trigger": "2"})
        assert rocksdb.property_int_value("rocksdb.is-write-stopped")
        attempts, batch = [], Edit.batch
        monkeypatch.setattr(Edit, "batch", lambda edit: attempts.append(edit) or batch(edit))
        with ThreadPoolExecutor(1) as pool:
            stalled = pool.submit(db.set, [3], row, table="user")
            wait_until(lambda: len(attempts) > 1)  # so RocksDB has refused the first
            assert not stalled.done()
            rocksdb.set_options({"level0_stop_writes_trigger": "200"})
            stalled.result()
        assert db.get([3], table="user").found.all()
