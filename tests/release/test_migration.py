"""Formats 1 and 2 become format 3, whenever the server is killed and whichever models they hold."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ps_client import Client, events
from ps_core.errors import CorruptionError
from ps_server.engine import migration, splitting
from ps_server.engine.directory import model_key
from tests.release.test_server_formats import FIXTURES, rows_of
from tests.support.engines import opened, stored, table_files
from tests.support.released import run_python
from tests.support.servers import ServerProcess, wait_until
from tests.support.tables import Mirror, contents

PIECE_BYTES = 256 << 10

# What is in the scratch folder does not count as a change, since each start empties it. Of several
# deletions in a row, only the second counts.
DIE_AT_EACH_CHANGE = f"""
import itertools, os, pathlib, signal, subprocess, sys
from ps_server.engine import splitting
from tests.support.engines import opened

splitting._PIECE_BYTES = {PIECE_BYTES}

def start(folder, changes):
    deletions = 0

    def hook(event, arguments):
        nonlocal deletions
        if event not in ("os.rename", "os.mkdir", "os.remove", "os.truncate"):
            return
        paths = [str(path) for path in arguments[:2] if str(path).startswith(str(folder))]
        is_idle = event == "os.mkdir" and os.path.exists(arguments[0])
        if not is_idle and any("/scratch" not in path for path in paths):
            deletions = deletions + 1 if event == "os.remove" else 0
            if deletions in (0, 2) and not next(changes):
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    with opened(folder):
        os._exit(0)

for count in itertools.count():
    folder = pathlib.Path(sys.argv[2], str(count))
    subprocess.run(["cp", "-a", sys.argv[1], folder], check=True)
    if not os.fork():
        start(folder, itertools.count(count, -1))
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        sys.exit(status)
"""

# Small table files give a small store the shape of a large one, with many files in its last level.
WITH_SMALL_FILES = """
import runpy
from ps_server.engine.cold import ColdRows

def with_small_files(rows, *arguments, read_only=False, original=ColdRows.__init__):
    original(rows, *arguments, read_only=read_only)
    if not read_only:
        rows._db.set_options({"target_file_size_base": "65536"})

def ingest_and_compact(rows, path, original=ColdRows.ingest):
    original(rows, path)
    if rows.uncompacted_files() >= 7:  # before RocksDB would, at a moment of its own choosing
        rows._db.compact_range(None, None)

ColdRows.__init__, ColdRows.ingest = with_small_files, ingest_and_compact
runpy.run_module("ps_server", run_name="__main__")
"""


def killed_at_each_change(sample, folder):
    subprocess.run([sys.executable, "-c", DIE_AT_EACH_CHANGE, sample, folder], check=True)
    return list(folder.iterdir())


def snapshot_folders(data):
    manifests = {p.parent: json.loads(p.read_bytes()) for p in data.glob("snapshots/*/*.json")}
    return {f"{each['model']}/{each['name']}": folder for folder, each in manifests.items()}


def read_all(engine, names):
    """Each table's rows, for each "MODEL/SNAPSHOT". The live rows have no snapshot's name."""
    folders, found = snapshot_folders(engine.directory.path), {}
    for name in names:
        model, _, snapshot = name.partition("/")
        view = engine.snapshot_files.open(folders[name], snapshot) if snapshot else engine.live
        found[name] = {t: stored(view, model, t) for t in view.catalog.model(model).tables}
    return found


PLAIN_ROWS = {
    "format1": {
        "sample/": rows_of([-(2**63), 5], 0) | rows_of([-1, 2**63 - 1], 50),
        "sample/early": rows_of([-(2**63), -1, 0, 5], 0),
    },
    "format2": {
        "sample/": rows_of([0, 1, 4, 5, 6, 7], 0) | rows_of([2], 20) | rows_of([9], 50),
        "sample/early": rows_of(range(8), 0),
        "sample/step-2-first": rows_of([0, 1, 4, 5, 6, 7], 0) | rows_of([2], 20),
    },
}


@pytest.mark.parametrize("sample", PLAIN_ROWS)
def test_a_stored_sample_loses_nothing_to_a_kill_at_any_change(tmp_path, sample):
    formats = set()
    for folder in killed_at_each_change(FIXTURES / sample / "server", tmp_path):
        formats.add(json.loads((folder / "store.json").read_bytes())["format"])
        with opened(folder) as engine:
            found = read_all(engine, PLAIN_ROWS[sample])
        assert {name: tables["plain"] for name, tables in found.items()} == PLAIN_ROWS[sample]
        assert not (folder / "migration").exists()
    assert formats == {int(sample[-1]), 3}


def test_a_directory_with_one_model_keeps_its_table_files(tmp_path):
    data = shutil.copytree(FIXTURES / "format2" / "server", tmp_path / "data")
    before = table_files(data)
    with opened(data):
        assert table_files(data) == before


@pytest.fixture(scope="module")
def two_models(released, tmp_path_factory):
    """A directory that release 0.2.0 left when it was killed, and the rows that it was sent."""
    folder = tmp_path_factory.mktemp("two-models")
    no_chores = "import ps_server.shard; ps_server.shard._RECLAIM_SECONDS = 3600"
    launcher = ("-c", no_chores + WITH_SMALL_FILES)
    server = ServerProcess(folder / "data", "--cache-size=512KiB", launcher=launcher)
    server.source, program = released, Path(__file__).with_name("released_models.py")
    try:
        said = run_python(released, program, cwd=folder, PS_ADDRESS=server.start().address)
    finally:
        server.kill()
    return server.data_dir, {
        name: {t: {int(i): bytes.fromhex(r) for i, r in rows.items()} for t, rows in tables.items()}
        for name, tables in json.loads(said).items()
    }


@pytest.fixture
def data(two_models, tmp_path):
    subprocess.run(["cp", "-a", two_models[0], tmp_path / "data"], check=True)  # keeps hard links
    return tmp_path / "data"


@pytest.fixture
def written(two_models):
    return two_models[1]


@pytest.mark.slow
@pytest.mark.thorough
def test_two_models_lose_nothing_to_a_kill_at_any_change(data, written, tmp_path):
    (tmp_path / "killed").mkdir()
    folders = killed_at_each_change(data, tmp_path / "killed")
    assert max(len(list(folder.glob("migration/pieces/*"))) for folder in folders) > 2
    for folder in folders:
        with opened(folder) as engine:
            assert read_all(engine, written) == written


@pytest.mark.slow
def test_rewritten_snapshots_share_their_rows_with_the_live_model(data, written):
    with opened(data) as engine:
        folders = [path for name, path in snapshot_folders(data).items() if "kept" in name]
        live, each = table_files(data / "rows" / model_key("kept")), map(table_files, folders)
        own = {inode: size for files in each for inode, size in files.items() if inode not in live}
        assert read_all(engine, written) == written
    assert len(folders) == 5 and sum(own.values()) < sum(live.values()) / 4


@pytest.mark.slow
def test_old_files_go_while_the_new_ones_are_written(data, monkeypatch):
    monkeypatch.setattr(splitting, "_PIECE_BYTES", PIECE_BYTES // 4)
    sizes, rename = [sum(table_files(data).values())], splitting.rename_durably

    def measuring(draft, path):
        sizes.append(sum(table_files(data).values()))
        rename(draft, path)

    monkeypatch.setattr(splitting, "rename_durably", measuring)
    with opened(data):
        after = sum(table_files(data).values())
    assert max(sizes) < sizes[0] + after / 2


@pytest.mark.slow
def test_a_dropped_model_leaves_the_disk_despite_old_snapshots_of_another(data, written, started):
    started.append(server := ServerProcess(data))
    server.start()
    with Client(server.address, "kept") as kept, Client(server.address, "retired") as retired:
        for snapshot in retired.snapshots():
            retired.delete_snapshot(snapshot.name)
        for table in "ab":
            retired.drop_table(table)
        row_bytes = sum(len(row) for rows in written["kept/"].values() for row in rows.values())
        wait_until(lambda: sum(table_files(data).values()) < 1.6 * row_bytes)
        assert contents(kept, "a", label="production") == written["kept/v8"]["a"]


@pytest.mark.slow
def test_a_follower_moves_between_rewritten_snapshots_by_their_changed_ids(data, written, started):
    started.append(server := ServerProcess(data))
    mirror, cursor = Mirror(), None
    with Client(server.start().address, "kept") as client:
        for step in (7, 11):
            mirror.history.clear()
            with client.subscribe(snapshot=f"v{step}", cursor=cursor) as subscription:
                mirror.follow(subscription, step)
            cursor = subscription.cursor
    assert (mirror.tables, mirror.seen(events.CopyStarted)) == (written["kept/v11"], [])


@pytest.mark.slow
def test_a_model_keeps_the_files_in_which_others_have_little(data, written, monkeypatch):
    monkeypatch.setattr(migration, "_is_worth_rewriting", lambda _, v, __: v.model == "retired")
    before = table_files(data / "rows")
    with opened(data) as engine:
        assert before.keys() <= table_files(data / "rows" / model_key("kept")).keys()
        assert read_all(engine, written) == written
        catalog = engine.live.catalog
        for table in catalog.model("retired").tables.values():
            assert engine.cold._keys[table.id] == model_key("retired")


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["MANIFEST-*", "*.sst"])
def test_a_damaged_snapshot_does_not_stop_the_migration(data, written, pattern):
    folder = snapshot_folders(data)["kept/v9"]
    for path in list((folder / "rows").glob(pattern)):
        content = path.read_bytes()
        path.unlink()  # others share it
        path.write_bytes(b"?" * 100 + content[100:])
    sound = {name: tables for name, tables in written.items() if name != "kept/v9"}
    with opened(data) as engine:
        assert read_all(engine, sound) == sound
        with pytest.raises(CorruptionError, match="snapshot 'v9' is damaged"):
            read_all(engine, ["kept/v9"])


@pytest.mark.slow
def test_release_0_2_0_refuses_a_migrated_directory(data, released):
    with opened(data):
        pass
    server = ServerProcess(data)
    server.source = released
    assert "has the newer format 3" in server.try_start()
