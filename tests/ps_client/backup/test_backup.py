"""`ps-inspect backup`, `backups` and `import`, with a folder."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pytest

from ps_client import Client, RowBatch, TableSchema
from ps_client.backup import files as backup_files
from ps_client.backup import layers, manifest
from ps_client.backup import writer as backup_writer
from ps_client.backup.archive import Archive, Retention
from ps_client.backup.source import BackupSource
from tests.support.backups import SCHEMAS, Model, files, named, on_server, rows_of
from tests.support.inspecting import ADAGRAD, Inspector
from tests.support.servers import wait_until

ROOT = Path(__file__).parents[3]
SAMPLE = ROOT / "tests" / "fixtures" / "backup1"
NOW = ("--keep-hours", 0)


def queried(folder, table, snapshot):
    """By the query in the docs."""
    page = (ROOT / "docs" / "backup.md").read_text()
    (query,) = re.findall(r"^```sql\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    for old, new in {"/backups/dlrm": folder, "ebc.user": table, "step-2000-a1": snapshot}.items():
        assert f"'{old}'" in query
        query = query.replace(f"'{old}'", f"'{new}'")
    offline = {"autoinstall_known_extensions": False}
    with duckdb.connect(config=offline) as database:
        return dict(database.execute(query).fetchall())


def test_each_backup_writes_what_changed_and_restores_its_snapshot(
    any_client, fresh, restored, tmp_path, monkeypatch
):
    monkeypatch.setattr(backup_files, "FILE_BYTES", 4000)
    model, inspect = Model(any_client), Inspector(any_client)
    first = model.train()
    base = inspect.json("backup", tmp_path)
    assert base["rows_written"] == sum(map(len, model.rows.values()))
    assert inspect.json("backup", tmp_path) == {**base, "written": False}

    second = model.train(written=7, deleted=3)
    assert "wrote 50 rows" in inspect.text("backup", tmp_path.as_uri())
    assert restored(tmp_path, "--snapshot", first) == model.at[first]
    report = Inspector(target := fresh()).json("import", tmp_path.as_uri())
    assert on_server(target) == model.rows
    assert (report["snapshot"], report["rows"]) == (second, sum(map(len, model.rows.values())))
    assert not any(table["repeated"] for table in report["tables"])
    assert {table.schema for table in target.tables()} == set(SCHEMAS)
    assert (target.progress().step, target.progress().settled) == (2, True)

    for snapshot in (first, second):
        for schema in SCHEMAS[:3]:
            assert queried(tmp_path, schema.name, snapshot) == {
                id_: np.frombuffer(row, schema.dtype).astype(float).tolist()
                for id_, (row, *_) in model.at[snapshot][schema.name].items()
            }


@pytest.mark.slow
def test_it_stays_proportional_when_the_last_snapshot_is_gone_or_the_label_goes_back(
    server, restored, tmp_path
):
    folder = tmp_path / "backups"
    with Client(server.address) as client:
        model, inspect = Model(client, SCHEMAS[:1]), Inspector(client)
        first = model.train()
        inspect.text("backup", folder)
        client.delete_snapshot(first)
        server.kill()
        server.start()
        client.promote(older := model.train(written=5, deleted=1))
        model.train(written=4)
        assert 6 <= inspect.json("backup", folder, "--label", "latest")["rows_written"] <= 10
        assert restored(folder) == model.rows
        assert inspect.json("backup", folder, "--label", "production")["rows_written"] <= 6
        assert restored(folder) == model.at[older]


@pytest.mark.slow
def test_past_the_changed_ids_it_says_so_and_writes_all_rows(start_server, restored, tmp_path):
    with Client(start_server("--changes-size", "64KiB").address) as client:
        model, inspect = Model(client, SCHEMAS[:1], rows=6000), Inspector(client)
        model.train(written=10)
        inspect.text("backup", folder := tmp_path / "backups")
        model.train(deleted=2)  # whose ids take more than that
        assert "--changes-size" in inspect.run("backup", folder).stderr
    assert restored(folder) == model.rows


def test_layers_are_folded_and_retention_leaves_only_what_is_named(
    client, restored, tmp_path, monkeypatch
):
    monkeypatch.setattr(layers, "MAX_LAYERS", 3)
    model, inspect, depths = Model(client, SCHEMAS[2:3]), Inspector(client), []
    for written in (None, 20, 5, 5, 200, 5):
        model.train(written, deleted=4)
        inspect.text("backup", tmp_path, "--keep", 2, *NOW * (model.step > 3))
        assert len(Archive(str(tmp_path)).numbers()) == (model.step if model.step <= 3 else 2)
        assert restored(tmp_path) == model.rows and files(tmp_path) == named(tmp_path)
        depths.append(len(Archive(str(tmp_path)).newest().main.tables["brain"].layers))
    assert depths == [1, 2, 3, 3, 3, 1]


def test_tables_may_come_go_grow_or_be_left_over(client, restored, tmp_path):
    model, inspect = Model(client, SCHEMAS[:4]), Inspector(client)
    model.train()
    inspect.text("backup", tmp_path)
    for name in ("ebc.user", "mask"):
        client.drop_table(name)
        del model.rows[name]
    model.schemas = [SCHEMAS[0], replace(SCHEMAS[1], num_rows=300), replace(SCHEMAS[2], state=())]
    client.create_table("empty", 2)
    model.train(written=3)
    assert inspect.json("backup", tmp_path)["rows_written"] == 3 + 3 + len(model.rows["brain"])
    assert restored(tmp_path) == on_server(client)

    with client.writer(whole_model=True, takeover=True) as writer:
        writer.put("half", [1], np.ones((1, 3), np.float16), step=9)
    client.create_snapshot("new run")
    assert inspect.json("backup", tmp_path)["rows_written"] == 1
    assert restored(tmp_path).keys() == {"half", "empty"}
    assert restored(tmp_path, "user") == {"ebc.user": model.rows["ebc.user"]}


def test_per_row_state_is_kept_for_each_column_slice(any_client, fresh, tmp_path):
    schema, random = TableSchema("t", 6, state=ADAGRAD), np.random.default_rng(0)
    wanted = {(0, 2): {}, (2, 6): {}}
    for step, ids in enumerate((np.arange(40), np.array([3, 99])), 1):
        with any_client.writer() as writer:
            writer.declare(schema)
            for (start, stop), rows in wanted.items():
                values, sums = random.random((2, len(ids), stop - start), np.float32)
                state = {"sum": sums, "momentum": random.random(len(ids), np.float32)}
                steps = np.full(len(ids), step)
                writer.put_many([("t", RowBatch(ids, values, steps, state, column=start))])
                columns = (each.tolist() for each in (values, *state.values()))
                rows.update(zip(ids.tolist(), zip(*columns, strict=True), strict=True))
        any_client.create_snapshot(f"s{step}")
        assert Inspector(any_client).json("backup", tmp_path)["rows_written"] == len(ids)
    target = fresh()
    assert Inspector(target).json("import", tmp_path)["rows"] == 41
    for columns, rows in wanted.items():
        got = target.get("t", list(rows), columns=columns, state=True)
        arrays = (each.tolist() for each in (got.rows, got.state["sum"], got.state["momentum"]))
        assert list(zip(*arrays, strict=True)) == list(rows.values())


def test_damage_is_named_before_a_row_is_sent_and_the_next_backup_does_without(
    client, fresh, restored, tmp_path
):
    model, inspect = Model(client, SCHEMAS[:2]), Inspector(client)
    first = model.train()
    inspect.text("backup", tmp_path)
    model.train(written=5)
    inspect.text("backup", tmp_path)
    part = tmp_path / Archive(str(tmp_path)).newest().main.files[-1].path
    newest, into = tmp_path / "manifests/0000000002.json", Inspector(target := fresh())
    sound = {path: path.read_bytes() for path in (part, newest)}
    for path, data, cause in (
        (part, sound[part][:40] + b"\xaa" + sound[part][41:], "of table 'half' is damaged: it fai"),
        (newest, sound[newest].replace(b'"step": "2"', b'"step": "3"'), "fails its checksum"),
        (newest, b"", "is damaged"),
        (part, sound[part][:-1], "is damaged: it has"),
    ):
        path.write_bytes(data)
        assert cause in (said := into.error("import", tmp_path)) and path.name in said
        listed = inspect.run("backups", tmp_path, "--verify")
        assert listed.exit_code == 1 and path.name in listed.stderr
        assert [line.split()[-1] for line in listed.stdout.splitlines()[2:4]] == [
            "sound",
            "damaged",
        ]
        path.write_bytes(sound[path])
    assert target.tables() == []

    part.unlink()
    assert "is missing" in into.error("import", tmp_path)
    assert inspect.json("backup", tmp_path)["rows_written"] == 5  # on the first one's parts
    assert restored(tmp_path) == model.rows
    (tmp_path / "manifests/0000000003.json").write_text("{")
    assert restored(tmp_path, "--snapshot", first) == model.at[first]
    inspect.text("backup", tmp_path, "--keep", 1, *NOW)
    assert restored(tmp_path) == model.rows and files(tmp_path) == named(tmp_path)


@pytest.mark.parametrize("rivals", [1, 2])
def test_a_backup_that_others_overtake_does_no_harm(client, restored, tmp_path, rivals):
    """With two, the number that it aims for has expired, and is free again."""
    model = Model(client, SCHEMAS[:2])
    job = backup_writer.Job(client, Archive(str(tmp_path)), retention=Retention(1, 0))
    model.train()
    Inspector(client).text("backup", tmp_path)
    model.train(written=3)

    def overtake(_rows):
        while model.step < 2 + rivals:
            model.train(written=3)
            Inspector(client).text("backup", tmp_path, "--full", "--keep", 1, *NOW)

    with job.lease:
        outcome = backup_writer.back_up(job, lambda *_: overtake)
    backup = outcome.backup
    assert (backup.number, backup.main.record.progress.step) == (1 + rivals, 2 + rivals)
    assert not outcome.commits
    assert restored(tmp_path) == model.rows and files(tmp_path) == named(tmp_path)


def test_the_snapshot_does_not_expire_while_it_is_backed_up(client, restored, tmp_path):
    model = Model(client, SCHEMAS[:2])
    first = model.train()

    def meter(*_):  # before any row is read, which would keep it too
        model.train(written=1)
        assert first in [snapshot.name for snapshot in client.snapshots()]
        return lambda _: None

    backup_writer.back_up(backup_writer.Job(client, Archive(str(tmp_path))), meter)
    assert restored(tmp_path) == model.at[first]
    wait_until(lambda: not client.stats()[0]["followers"])


def test_mistakes_are_refused_by_their_cause(client, tmp_path, monkeypatch):
    inspect, folder = Inspector(client), tmp_path / "new folder é #1"
    assert "take one" in inspect.error("backup", folder) and not folder.exists()
    assert "holds no whole backup" in inspect.error("backups", folder)
    Model(client, SCHEMAS[:1]).train()
    inspect.text("backup", folder.as_uri())
    (plain := tmp_path / "plain").touch()
    for arguments, cause in {
        ("backup", ""): "is empty",
        ("backup", "ftp://127.0.0.1/x"): "ftp:// is not supported",
        ("backup", "file://folder/x"): "file:///FULL/PATH",
        ("backup", plain): "Not a directory",
        ("backup", folder, "--label", "nope"): "no label 'nope'",
        ("backup", folder, "--snapshot", "nope"): "no snapshot 'nope'",
        ("backup", folder, "--snapshot", "s", "--watch"): "leave one out",
        ("backup", folder, "--metrics-port", 9): "for --watch",
        ("backup", folder, "--recover"): "for --watch",
        ("import", folder): "--replace",
        ("import", folder, "--snapshot", "nope"): "no backup of snapshot 'nope'; it has 'step-1",
        ("import", folder, "--dtype", "float16"): "--dtype is not for backup",
        ("import", folder / "parts"): "is a piece of a backup",
    }.items():
        assert cause in inspect.error(*arguments), arguments
    monkeypatch.setattr(manifest, "FORMAT", 0)
    for command in ("backup", "import"):
        assert "newer format 2" in inspect.error(command, folder)
    shutil.rmtree(folder / "manifests")
    assert "holds no whole backup" in inspect.error("import", folder)


def test_the_sample_of_format_1_restores_whole(restored):
    """It was made by this sequence, whose rows `Model` can work out without a server."""
    model = Model(None, rows=20)
    for change in ((None, 0), (4, 2)):
        model.change(*change)
    assert restored(SAMPLE) == model.rows


def test_the_sample_of_format_2_opens_with_its_history():
    """It has three such steps, and was rolled back to the second."""
    source = BackupSource.open(str(SAMPLE.with_name("backup2")), "ads/é")
    model, history = Model(None, rows=20), source.backup.history
    for change, name in zip(((None, 0), (4, 2), (3, 1)), history.snapshots, strict=True):
        model.change(*change)
        assert rows_of(source.at(name)) == model.rows
    first, second, third = history.snapshots.values()
    assert (source.info, third.abandoned, third.parent) == (second, True, second.name)
    (promotion,) = history.labels["production"].history
    assert (promotion.snapshot, promotion.message, first.tags) == (first.name, "ok", {"auc": 0.8})
