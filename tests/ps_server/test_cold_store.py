"""A RocksDB for each model: one moment for all of them, bounds, and the disk that comes back."""

import os
import shutil
import subprocess
import threading
from unittest import mock

import psutil
import pytest

from ps_client import Client
from ps_core.errors import CorruptionError, ExhaustedError
from ps_server.engine import cold, cold_pool
from ps_server.engine.cold import ColdRows
from ps_server.engine.directory import model_key
from ps_server.maintenance.reclaim import Reclaimer
from ps_server.state import tables
from ps_server.state.records import Block
from tests.support.engines import opened, put, stored, table_files
from tests.support.servers import wait_until
from tests.support.tables import contents, put_once, random_rows


def folder_of(engine, model):
    return engine.directory.rows / model_key(model)


def drop(engine, model, table="t"):
    engine.committer.apply(lambda now: tables.drop(now, model, table)).result()


def fail_ingests_after(count, monkeypatch):
    ingest, left = ColdRows.ingest, iter(range(count))

    def failing(rows, files):
        if next(left, None) is None:
            raise ExhaustedError("the disk is full")
        ingest(rows, files)

    monkeypatch.setattr(ColdRows, "ingest", failing)


@pytest.mark.parametrize("ingested", [0, 1, 2])
def test_a_start_finishes_a_write_back_that_reached_some_models_without_the_log(
    engine, tmp_path, monkeypatch, ingested
):
    for model in "ab":
        put(engine, model, range(9))
    engine.committer.write_back_all()
    expected = {model: put(engine, model, range(9), seed=ord(model)) for model in "abc"}
    fail_ingests_after(ingested, monkeypatch)
    with pytest.raises(ExhaustedError):
        engine.committer.write_back_all()
    crashed = shutil.copytree(engine.directory.path, tmp_path / "crashed")
    shutil.rmtree(crashed / "log")
    engine.close()
    monkeypatch.undo()

    with opened(crashed) as recovered:
        assert recovered.live.catalog.position == engine.live.catalog.position
        assert {model: stored(recovered.live, model) for model in "abc"} == expected


def test_a_write_back_that_failed_between_models_is_finished_with_its_changed_ids(
    engine, monkeypatch
):
    for model in "ab":
        put(engine, model, [1])
    since = engine.live.catalog.position
    for model in "ab":
        put(engine, model, [2, 3])
    fail_ingests_after(1, monkeypatch)
    with pytest.raises(ExhaustedError):
        engine.committer.write_back_all()
    monkeypatch.undo()
    engine.committer.write_back_all()

    for _ in range(2):  # so that memory no longer has those rows
        put(engine, "other", [1])
        engine.committer.write_back_all()
    for model in "ab":
        table = engine.live.catalog.model(model).find("t")
        assert list(stored(engine.live, model)) == [1, 2, 3]
        assert engine.changed_ids(table, since, since + 2, 0, 9)[0].tolist() == [2, 3]


def test_two_processes_build_the_files_of_all_models(engine):
    for model in "abcde":
        put(engine, model, [1])
    with mock.patch("subprocess.Popen", wraps=subprocess.Popen) as started:
        engine.committer.write_back_all()
    assert (started.call_count, len(table_files(engine.directory.rows))) == (2, 5)


def test_more_models_than_may_be_open_keep_their_rows_within_the_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(cold, "_OPEN_DATABASES", 4)
    with opened(tmp_path) as engine:
        expected = {str(n): put(engine, str(n), range(5), seed=n) for n in range(12)}
        engine.committer.write_back_all()
    with opened(tmp_path) as engine:
        assert {model: stored(engine.live, model) for model in expected} == expected
        paths = [file.path for file in psutil.Process().open_files()]
        assert sum(p.startswith(str(tmp_path)) and p.endswith("LOCK") for p in paths) == 4
        assert engine.gauges()["rocksdb_bytes"] == sum(table_files(tmp_path).values())


def test_the_model_that_is_furthest_behind_sets_the_backlog(engine, monkeypatch):
    monkeypatch.setattr(cold_pool, "_BACKLOG_FILES", 2)
    for models in ("ab", "ab", "ab", "b"):  # a model's first file goes to the last level
        for model in models:
            put(engine, model, [1])
        engine.committer.write_back_all()
    assert engine.cold.uncompacted_files() == 3 == engine.gauges()["rocksdb_level0_files"]


def test_the_files_of_a_sorted_send_need_no_compaction(engine):
    expected = {}
    for start in range(0, 4000, 1000):
        expected |= put(engine, "m", range(start, start + 1000))
        engine.committer.write_back_all()
    with engine.cold._pool.using(model_key("m")) as rows:
        levels = [file.level for file in rows.table_files() if file.size > 10_000]
    assert levels == [6] * 4
    assert stored(engine.live, "m") == expected


def test_small_files_of_ascending_ids_are_merged(engine):
    for row in range(9):
        put(engine, "m", [row])
        engine.committer.write_back_all()
    wait_until(lambda: len(table_files(folder_of(engine, "m"))) == 1)
    assert list(stored(engine.live, "m")) == list(range(9))


def truncate_manifest(folder, size):
    os.truncate(next(folder.glob("rows/*/MANIFEST-*")), size)


DAMAGE = {
    "a model's folder is missing": lambda folder, _: shutil.rmtree(next(folder.glob("rows/*"))),
    "its manifest lacks the last file": truncate_manifest,
    "the catalog is missing": lambda folder, _: (folder / "catalog").unlink(),
    "the catalog is truncated": lambda folder, _: os.truncate(folder / "catalog", 20),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_rows_that_do_not_go_with_the_catalog_stop_the_start(tmp_path, damage):
    with opened(tmp_path) as engine:
        for row in range(2):
            sizes = [path.stat().st_size for path in tmp_path.glob("rows/*/MANIFEST-*")]
            put(engine, "m", [row])
            engine.committer.write_back_all()
    DAMAGE[damage](tmp_path, *sizes)
    with pytest.raises(CorruptionError, match=f"damaged.*{tmp_path}"), opened(tmp_path):
        pass


def test_a_dropped_model_leaves_the_disk_although_another_has_a_snapshot(server):
    with Client(server.address, "old") as old, Client(server.address, "kept") as kept:
        old.create_table("t", dim=256)
        put_once(old, "t", range(2000), random_rows(2000, 256))
        kept.create_table("t", dim=4)
        rows = put_once(kept, "t", [1], random_rows(1))
        kept.create_snapshot("v1")
        assert sum(table_files(server.data_dir).values()) > 2_000_000
        old.drop_table("t")
        wait_until(lambda: not (server.data_dir / "rows" / model_key("old")).exists())
        server.kill()
        server.start()
        assert sum(table_files(server.data_dir).values()) < 10_000
        assert contents(kept, "t", snapshot="v1") == rows


def test_a_model_that_is_made_again_after_its_folder_went_starts_empty(engine):
    reclaimer = Reclaimer(engine)
    put(engine, "m", [1])
    engine.committer.write_back_all()
    drop(engine, "m")
    reclaimer.delete_folders()
    assert not folder_of(engine, "m").exists()
    expected = put(engine, "m", [2])
    engine.committer.write_back_all()
    engine.close()
    engine.directory.close()
    with opened(engine.directory.path) as restarted:
        assert stored(restarted.live, "m") == expected


def test_the_changed_ids_of_a_model_go_with_its_last_table(engine):
    for model in ("retired", "kept"):
        put(engine, model, [1])
    engine.committer.write_back_all()
    drop(engine, "retired")
    Reclaimer(engine).delete_folders()
    assert [path.name[:32] for path in engine.directory.changes.iterdir()] == [model_key("kept")]


def test_a_folder_that_a_rollback_is_filling_outlives_the_models_last_table(engine):
    reclaimer = Reclaimer(engine)
    put(engine, "m", [1])
    engine.committer.write_back_all()
    space = engine.live.catalog.model("m").find("t").rows
    page = engine.cold.page(space, 0, 9, 9)
    engine.cold.fill("m", [2], [Block(2, page.ids, page.records, page.ids[:0])])
    drop(engine, "m")
    reclaimer.delete_folders()
    reclaimer.compact()
    assert engine.cold.tables() == {2}
    assert engine.cold.values(2, page.ids)[1] == [page.records.tobytes()]


def test_a_model_is_deleted_while_another_waits_for_a_compaction(engine, monkeypatch):
    reclaimer, began, may_end = Reclaimer(engine), threading.Event(), threading.Event()
    for model, table in (("large", "t"), ("large", "other"), ("retired", "t")):
        put(engine, model, [1], table=table)
    engine.committer.write_back_all()
    monkeypatch.setattr(ColdRows, "free", lambda *_: (began.set(), may_end.wait(60)))
    drop(engine, "large")
    (compacting := threading.Thread(target=reclaimer.compact)).start()
    assert began.wait(60)
    drop(engine, "retired")
    reclaimer.delete_folders()
    assert compacting.is_alive() and not folder_of(engine, "retired").exists()
    may_end.set()
    compacting.join()
