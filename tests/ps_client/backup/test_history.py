"""What a backup keeps of a model's history, whatever becomes of the shards."""

import random
import shutil
from pathlib import Path

import pytest

from ps_client import Client, errors
from ps_client.backup import files as backup_files
from ps_client.backup import stores
from ps_client.backup.archive import Archive, Retention, models_at
from ps_client.backup.source import BackupSource
from ps_client.backup.writer import Job, back_up
from ps_client.snapshots.history import history_of
from ps_core.digest import IdRange
from tests.support.backups import SCHEMAS, Model, files, named, row_of, rows_of
from tests.support.inspecting import Inspector
from tests.support.released import run_python

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[2] / "fixtures"
LEAN = ("--keep", 1, "--keep-hours", 0)


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "backup")


@pytest.fixture
def model(client):
    return Model(client, SCHEMAS[:2], rows=40)


@pytest.fixture
def doomed(server):
    """A model on a server of its own."""
    with Client(server.address) as client:
        yield Model(client, SCHEMAS[:1], rows=40)


def save(model, url, *options):
    return Inspector(model.client).json("backup", url, *options)


def held(url):
    return list(Archive(url).newest().history.snapshots)


def wipe(server):
    server.wipe()
    server.start()


def test_it_holds_latest_and_each_labelled_snapshot_as_the_fleet_lists_them(any_client, url):
    model = Model(any_client, SCHEMAS[:2], rows=40)
    any_client.promote(released := model.train(), message="canary passed")
    any_client.promote(canary := model.train(written=3, deleted=1), "canary")
    any_client.tag(canary, {"auc": 0.81})
    model.train(written=2)
    latest = model.train(written=2)
    save(model, url)
    backup, fleet = Archive(url).newest().history, history_of(any_client)
    assert list(backup.snapshots) == [released, canary, latest]
    assert [each.parent for each in backup.snapshots.values()] == [None, released, canary]
    for name, ours in backup.snapshots.items():
        theirs = fleet.snapshots[name]
        assert (ours, ours.tags, ours.lineage) == (theirs, theirs.tags, theirs.lineage)
        assert backup.order(ours) == fleet.order(theirs)
    assert backup.promotions == fleet.promotions
    for label, name in {"production": released, "canary": canary, None: latest}.items():
        assert rows_of(BackupSource.open(url, label=label)) == model.at[name]


def test_a_labelled_snapshot_costs_only_its_changes(model, url):
    model.client.promote(first := model.train())
    model.train(written=3)
    assert save(model, url)["rows_written"] == sum(map(len, model.at[first].values())) + 2 * 3


def test_a_tag_and_a_promotion_reach_the_backup_without_a_row(model, url):
    name = model.train()
    save(model, url)
    model.client.tag(name, {"auc": 0.8})
    model.client.promote(name)
    done = save(model, url)
    assert (done["written"], done["rows_written"]) == (True, 0)
    assert BackupSource.open(url, label="production").info.tags == {"auc": 0.8}
    shown = Inspector(model.client).text("backups", url)
    assert "latest, production" in shown and "auc=0.8" in shown


def test_a_removed_label_is_removed_from_the_backup(model, url):
    model.client.promote(model.train())
    save(model, url)
    model.client.remove_label("production")
    save(model, url)
    with pytest.raises(errors.NotFoundError, match="no snapshot of the label 'production'"):
        BackupSource.open(url, label="production")


def test_a_rollback_reaches_the_backup_without_a_row(model, url):
    model.client.promote(good := model.train())
    bad = model.train(written=5)
    save(model, url)
    model.client.rollback(good)
    assert save(model, url)["rows_written"] == 0
    source = BackupSource.open(url)
    assert rows_of(source) == model.at[good] and source.at(bad).info.abandoned


def test_a_rollback_is_stored_before_the_rows_of_its_target(model, url):
    model.client.promote(good := model.train())
    model.train(written=5)
    save(model, url, "--label", "latest")
    model.client.rollback(good)

    def fail(*_):
        raise errors.UnavailableError("the shards are gone")

    job = Job(model.client, Archive(url))
    with job.lease, pytest.raises(errors.UnavailableError):
        back_up(job, fail)
    with pytest.raises(errors.NotFoundError, match="before it could follow a rollback"):
        BackupSource.open(url)


def test_a_rollback_counts_though_the_abandoned_snapshot_is_gone_from_the_shards(model, url):
    model.client.promote(good := model.train())
    bad = model.train(written=5)
    save(model, url)
    model.client.rollback(good)
    model.client.delete_snapshot(bad)
    assert save(model, url)["snapshot"] == good


def test_deleting_the_newest_snapshot_leaves_it_the_newest_in_the_backup(model, url):
    model.client.promote(model.train())
    newest = model.train(written=5)
    save(model, url)
    model.client.delete_snapshot(newest)
    assert save(model, url, *LEAN)["snapshot"] == newest


def test_a_labels_last_three_releases_stay_and_other_snapshots_expire(model, url):
    names = []
    for step in range(6):
        names.append(model.train(written=3 if step else None))
        if step < 4:
            model.client.promote(names[-1])
        save(model, url, *LEAN)
    assert held(url) == [*names[1:4], names[5]] and files(Path(url)) == named(Path(url))
    assert rows_of(BackupSource.open(url, snapshot=names[1])) == model.at[names[1]]


@pytest.mark.parametrize("seed", range(3))
def test_after_any_history_a_backup_agrees_with_the_fleet(client, url, seed):
    draw, model = random.Random(seed), Model(client, SCHEMAS[1:2], rows=20)
    model.train()
    for _ in range(40):
        fleet = history_of(client)
        name, label = draw.choice(list(fleet.snapshots)), draw.choice(["production", "canary"])
        match draw.choice(["train", "train", "promote", "rollback", "delete", "save", "save"]):
            case "train":
                model.train(written=2, deleted=1)
            case "promote":
                client.promote(name, label)
            case "rollback":
                client.rollback(name)
                model.rows = {table: dict(rows) for table, rows in model.at[name].items()}
            case "delete" if not fleet.labels_on(name):
                client.delete_snapshot(name)
            case "save":
                save(model, url, "--keep", 2, "--keep-hours", 0)
                source = BackupSource.open(url)
                backup = source.backup.history
                for each in fleet.labels.values():
                    assert backup.labels[each.name].snapshot == each.snapshot
                for each in backup.snapshots.values():
                    assert each.abandoned == fleet.snapshots.get(each.name, each).abandoned
                    assert rows_of(source.at(each.name)) == model.at[each.name]
                assert source.info == fleet.newest()


def test_changes_lead_from_any_snapshot_to_any_other(model, url):
    names = []
    for change in ((None, 0), (4, 3), (4, 3)):
        names.append(model.train(*change))
        save(model, url)
    newest = BackupSource.open(url)
    for start in names:
        for end in names:
            rows, sent = dict(model.at[start]["half"]), 0
            for batch in newest.at(end).changes("half", newest.at(start).cursor):
                rows |= {int(id_): row_of(batch, at) for at, id_ in enumerate(batch.ids)}
                rows = {id_: row for id_, row in rows.items() if id_ not in batch.deleted}
                sent += len(batch) + len(batch.deleted)
            assert rows == model.at[end]["half"] and sent <= 14


def test_a_range_of_rows_fetches_only_its_parts(model, url, monkeypatch):
    monkeypatch.setattr(backup_files, "FILE_BYTES", 10 * SCHEMAS[1].row_bytes)
    model.train()
    save(model, url)
    source, fetched, read = BackupSource.open(url), [], stores._Folder.read
    monkeypatch.setattr(stores._Folder, "read", lambda s, key: fetched.append(key) or read(s, key))
    ids = [id_ for batch in source.rows("half", IdRange(15, 24)) for id_ in batch.ids]
    assert ids == list(range(15, 25)) and source.count("half", IdRange(15, 24)) == 10
    assert len(fetched) == 2


def test_wiped_shards_leave_the_backup_as_it_is(doomed, server, url):
    doomed.client.promote(doomed.train())
    save(doomed, url)
    before = files(Path(url))
    wipe(server)
    assert "`ps-inspect recover` refills" in Inspector(doomed.client).error("backup", url, *LEAN)
    assert files(Path(url)) == before


def test_a_fresh_job_on_wiped_shards_expires_neither_the_model_nor_its_label(doomed, server, url):
    doomed.client.promote(released := doomed.train())
    last = doomed.train(written=3)
    save(doomed, url, *LEAN)
    wipe(server)
    fresh = Model(doomed.client, SCHEMAS[:1], rows=10)
    for _ in range(4):
        newest = fresh.train()
        save(fresh, url, *LEAN)
    assert held(url) == [released, last, newest]
    assert rows_of(BackupSource.open(url, snapshot=last)) == doomed.at[last]
    assert rows_of(BackupSource.open(url, label="production")) == doomed.at[released]
    assert rows_of(BackupSource.open(url)) == fresh.rows

    Inspector(doomed.client).text("backups", url, "--forget", last)
    save(fresh, url, *LEAN)
    assert held(url) == [released, newest] and files(Path(url)) == named(Path(url))


def test_a_name_that_is_used_again_does_not_move_a_label(doomed, server, url):
    doomed.train()
    doomed.client.promote(doomed.client.create_snapshot("v1").name)
    save(doomed, url)
    wipe(server)
    (fresh := Model(doomed.client, SCHEMAS[:1], rows=10)).train()
    fresh.client.create_snapshot("v1")
    save(fresh, url)
    assert rows_of(BackupSource.open(url, label="production")) == doomed.rows
    assert rows_of(BackupSource.open(url, snapshot="v1")) == fresh.rows


def test_a_disk_from_before_a_rollback_does_not_undo_it(doomed, server, url, tmp_path):
    doomed.client.promote(good := doomed.train())
    doomed.train(written=3)
    save(doomed, url)
    server.stop()
    shutil.copytree(server.data_dir, tmp_path / "copy")
    server.start()
    doomed.client.rollback(good)
    save(doomed, url)
    server.wipe()
    (tmp_path / "copy").rename(server.data_dir)
    server.start()
    assert "stays as it is" in Inspector(doomed.client).error("backup", url)
    assert BackupSource.open(url).snapshot == good


def test_a_lost_shard_leaves_the_backup_as_it_is(start_fleet, url):
    shards = start_fleet([1, 1])
    with Client(shards[0].address) as client:
        name = (model := Model(client, SCHEMAS[:1])).train()
        save(model, url)
        wipe(shards[1])
        Inspector(client).run("backup", url, *LEAN)
    assert rows_of(BackupSource.open(url)) == model.at[name]


def test_a_retired_model_keeps_its_backup_which_says_so(model, url):
    model.train()
    save(model, url)
    Inspector(model.client).text("retire", "--yes")
    assert save(model, url, *LEAN)["retired"] and not save(model, url)["written"]
    assert rows_of(BackupSource.open(url)) == model.rows


def test_a_failed_backup_is_finished_before_a_newer_snapshot_is_begun(model, url, monkeypatch):
    monkeypatch.setattr(backup_files, "FILE_BYTES", 400)
    model.train()
    job, sent = Job(model.client, Archive(url), retention=Retention(1, 0)), []
    create = stores._Folder.create

    def create_until_full(store, key, data):
        if len(sent) >= 4 and model.step == 1:
            raise errors.UnavailableError("the disk is full")
        sent.append(key)
        return create(store, key, data)

    monkeypatch.setattr(stores._Folder, "create", create_until_full)
    with job.lease:
        with pytest.raises(errors.UnavailableError):
            back_up(job, lambda *_: lambda _: None)
        model.train(written=2)
        back_up(job, lambda *_: lambda _: None)
    assert set(sent[:4]) <= {part.path for part in Archive(url).newest().files}
    assert len(sent) == len(set(sent)) and rows_of(BackupSource.open(url)) == model.rows


def test_one_url_holds_many_models_whatever_their_names(server, restored, url):
    models = {}
    for rows, name in enumerate(["first", "..", "../../é?#%2F", "A", "a"], 1):
        with Client(server.address, name) as client:
            (models.setdefault(name, Model(client, SCHEMAS[1:2], rows))).train()
            if name == "first":  # which is then at the URL itself
                Inspector(client).text("backup", url)
    with Client(server.address) as client:
        Inspector(client).text("backup", url, "--all-models")
    assert models_at(url) == sorted(models) and len(list(Path(url).glob("models/*"))) == 4
    assert {path.name for path in Path(url).iterdir()} == {"index", "manifests", "models", "parts"}
    for name, model in models.items():
        assert rows_of(BackupSource.open(url, name)) == model.rows
    assert restored(Archive.of_model(url, "..").url) == models[".."].rows


def test_a_backup_of_format_1_from_other_shards_is_kept(model, url):
    shutil.copytree(FIXTURES / "backup1", url)
    old = BackupSource.open(url)
    with Client(model.client.address, old.model) as client:
        (ours := Model(client, SCHEMAS[:1])).train()
        rows = rows_of(old)
        save(ours, url, *LEAN)
        Inspector(client).text("retire", "--yes")
    assert rows_of(BackupSource.open(url, snapshot=old.snapshot)) == rows
    assert rows_of(BackupSource.open(url)) == ours.rows


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_backup_of_the_last_release_is_built_on(model, url, released, is_gone):
    model.train()
    model.client.create_snapshot("early")
    old = model.train(written=3)
    command = ["-c", "from ps_client.inspect import main; main()", "backup", url]
    run_python(released, *command, *Inspector(model.client).options, cwd=released)
    if is_gone:
        model.client.delete_snapshot(old)
    new = model.train(written=2)
    assert save(model, url)["rows_written"] == 2 * 2
    source = BackupSource.open(url)
    assert (source.snapshot, source.info.parent, rows_of(source)) == (new, old, model.rows)
    assert rows_of(source.at(old)) == model.at[old]
