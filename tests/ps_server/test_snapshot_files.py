"""What a snapshot's folder holds, its view, and the disk that it takes."""

import os
import shutil
import subprocess

import pytest

from ps_core.errors import CorruptionError, NotFoundError
from ps_server.engine import cold
from ps_server.engine.directory import model_key
from tests.support.engines import put, stored, table_files, take_snapshot


@pytest.fixture
def files(engine):
    return engine.snapshot_files


def copies_of(folder, count):
    return [shutil.copytree(folder, folder.with_name(str(n))) for n in range(count)]


def test_a_snapshot_has_the_files_and_entries_of_its_own_model_only(engine, files):
    put(engine, "other", range(100))
    rows = put(engine, "m", range(10))
    folder = take_snapshot(engine, "m", "s")
    view = files.open(folder, "s")
    assert table_files(folder) == table_files(engine.directory.rows / model_key("m"))
    assert (list(view.catalog.models), stored(view, "m")) == (["m"], rows)


def test_a_view_that_is_held_reads_its_own_rows_after_its_name_is_reused(engine, files):
    expected = {}
    for start in range(0, 20_000, 1000):  # more files than RocksDB opens at once
        expected |= put(engine, "m", range(start, start + 1000))
        engine.committer.write_back_all()
    folder = take_snapshot(engine, "m", "s")
    held = files.open(folder, "s")
    files.remove(folder)
    later = put(engine, "other", range(1000), seed=1)
    assert stored(files.open(take_snapshot(engine, "other", "s"), "s"), "other") == later
    files.delete_unread()
    assert stored(held, "m") == expected


def test_the_disk_of_a_removed_snapshot_comes_back_when_its_last_read_ends(engine, files):
    put(engine, "m", [1])
    folder = take_snapshot(engine, "m", "s")
    held = files.open(folder, "s")
    files.remove(folder)
    assert table_files(engine.directory.scratch)
    del held
    files.delete_unread()
    assert not table_files(engine.directory.scratch)


def test_a_removed_snapshot_is_not_found_and_its_folder_is_not_made_again(engine, files):
    put(engine, "m", [1])
    files.remove(folder := take_snapshot(engine, "m", "s"))
    with pytest.raises(NotFoundError, match="'s'"):
        files.open(folder, "s")
    assert not folder.exists()


def test_a_hundred_views_stay_open_when_another_snapshot_is_removed(engine, files):
    put(engine, "m", [1])
    folders = copies_of(removed := take_snapshot(engine, "m", "s"), 100)
    numbers = [files.open(folder, "").number for folder in (removed, *folders)]
    files.remove(removed)
    assert [files.if_open(folder).number for folder in folders] == numbers[1:]


def test_the_view_that_was_idle_for_longest_closes_at_the_bound(engine, files, monkeypatch):
    monkeypatch.setattr(cold, "_OPEN_DATABASES", 4)
    put(engine, "m", [1])
    first, *others = folders = copies_of(take_snapshot(engine, "m", "s"), 12)
    for folder in folders[:4]:
        files.open(folder, "")
    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    for folder in others:
        files.if_open(first)
        files.open(folder, "")
    assert list(filter(files.if_open, folders)) == [first, *others[-3:]]
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # noqa: PTH208


def newest(folder, pattern):
    return max(folder.glob(pattern))


def overwrite_middle(path):
    data = path.read_bytes()
    path.unlink()  # the live rows share the file
    path.write_bytes(data[: len(data) // 2] + b"spoilt" + data[len(data) // 2 + 6 :])


def halve(path):
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(data[: len(data) // 2])


@pytest.mark.parametrize("spoil", [overwrite_middle, halve, os.unlink])
@pytest.mark.parametrize("pattern", ["catalog", "rows/*.sst", "rows/MANIFEST-*", "rows/CURRENT"])
def test_damage_names_its_snapshot_and_stops_nothing_else(engine, files, pattern, spoil):
    rows = put(engine, "m", range(200))
    damaged, sound = (take_snapshot(engine, "m", name) for name in ("a", "b"))
    spoil(newest(damaged, pattern))
    with pytest.raises(CorruptionError, match="snapshot 'good-once' is damaged"):
        stored(files.open(damaged, "good-once"), "m")
    assert stored(files.open(sound, "b"), "m") == rows
    files.remove(damaged)


def du(*paths):
    """The bytes of the files in these folders, with hard links counted once."""
    listed = [file for path in paths for file in path.rglob("*") if file.is_file()]
    return int(subprocess.check_output(["du", "-bc", *listed]).split()[-2])


def test_disk_usage_counts_shared_files_once(engine, files):
    put(engine, "other", range(3000))
    folders = []
    for name in "ab":
        put(engine, "m", range(500), seed=ord(name))
        folders.append(take_snapshot(engine, "m", name))
    live = engine.directory.rows / model_key("m")
    usage = files.disk_usage("m", folders)
    assert usage.each == {folder: du(folder) for folder in folders}
    assert (usage.live, usage.snapshots) == (du(live), du(live, *folders) - du(live))
    assert usage.snapshots < 20_000 < usage.each[folders[0]]


def test_a_model_with_only_snapshots_has_no_live_bytes(engine, files):
    put(engine, "m", range(500))
    folder = take_snapshot(engine, "m", "s")
    usage = files.disk_usage("gone", [folder])
    assert (usage.live, usage.snapshots) == (0, du(folder))
