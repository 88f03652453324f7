"""Backups on SeaweedFS's S3. Only the `s3` fixture gives a URL, once it leads to loopback."""

import itertools
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from ps_client import Client, TableSchema
from ps_client.backup import files, stores
from ps_client.backup.archive import Archive
from ps_core.errors import NotFoundError
from tests.support.backups import Model, race_two_watchers, start_backup
from tests.support.inspecting import Inspector
from tests.support.ranks import pool_fixture
from tests.support.seaweed import BUCKET, Seaweed
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_same_bits

pytestmark = pytest.mark.slow
two_ranks = pool_fixture(2)


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        server.take_over(monkeypatch)
        try:
            yield server.start()
        finally:
            server.kill()


@pytest.fixture
def s3(seaweed):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}/é 1"


def unaccounted(url):
    """The objects that no backup names."""
    archive = Archive(url)
    named = {part.path for _, backup in archive.newest_first() for part in backup.files}
    return archive.store.entries("parts").keys() - named


def test_a_bucket_takes_a_base_and_changes_and_lets_the_old_expire(client, restored, s3):
    model, inspect = Model(client), Inspector(client)
    assert "holds no whole backup" in inspect.error("backups", s3)
    model.train()
    inspect.text("backup", s3)
    second = model.train(written=7, deleted=3)
    assert inspect.json("backup", s3 + "/")["rows_written"] == 50
    model.train(written=1)
    inspect.text("backup", s3, "--full", "--keep", 2, "--keep-hours", 0)
    listed = inspect.json("backups", s3, "--verify")
    assert [(each["number"], each["damage"]) for each in listed] == [(2, []), (3, [])]
    assert restored(s3) == model.rows and restored(s3, "--snapshot", second) == model.at[second]
    assert not unaccounted(s3)

    store = Archive(s3).store
    assert not store.create("manifests/0000000003.json", memoryview(b"{}"))
    store.delete([(part := Archive(s3).newest().main.files[0]).path])
    assert f"{part.path}' of table" in Inspector(client).error("import", s3, "--replace")


def test_wrong_keys_and_a_wrong_bucket_are_told_apart(client, s3):
    Model(client).train()
    said = Inspector(client, {"AWS_SECRET_ACCESS_KEY": "mistyped"}).error("backup", s3)
    assert "SignatureDoesNotMatch" in said and "mistyped" not in said
    assert "bucket exists" in Inspector(client).error("backup", s3.replace(BUCKET, "absent"))
    assert "secret" not in Inspector(client).error("backup", s3.replace("//", "//key:secret@"))


@pytest.mark.thorough
def test_two_watchers_share_a_bucket(client, restored, s3, tmp_path):
    assert race_two_watchers(client, s3, tmp_path).rows == restored(s3)


@pytest.mark.thorough
def test_a_store_that_is_killed_in_mid_upload_keeps_the_last_backup_whole(
    client, restored, seaweed, s3, monkeypatch
):
    model, inspect = Model(client, [TableSchema("wide", 4096)], rows=600), Inspector(client)
    first = model.train()
    inspect.text("backup", s3)
    model.train(written=500)
    create, calls = stores._Bucket.create, itertools.count()

    def create_until_killed(store, key, data):
        if next(calls) == 1:  # the request then sticks in the socket, and is cut off
            seaweed.pause()
            threading.Timer(1, seaweed.kill).start()
        return create(store, key, data)

    with monkeypatch.context() as patch:
        patch.setattr(stores._Bucket, "create", create_until_killed)
        patch.setattr(files, "FILE_BYTES", 2**21)
        patch.setattr(files, "TRANSFERS", 1)
        said = inspect.error("backup", s3, "--timeout", 3)
    assert "cannot write" in said and "parts/0000000002-" in said

    seaweed.start()
    assert restored(s3) == model.at[first] and unaccounted(s3)
    assert inspect.json("backup", s3)["rows_written"] == 500
    assert restored(s3) == model.rows and not unaccounted(s3)


class CrashError(Exception):
    pass


def train(address=None, steps=40, seed=0, wiped=None, backup=None):
    """Where it began and how it ended. With `wiped`, it crashes soon after that file appears."""
    import torch.distributed as dist

    from tests.support.sharded_job import ShardedJob

    job = ShardedJob("column_wise", seed=seed)
    if address is None:
        for _ in range(steps):
            job.step()
        return 0, job.state()
    with suppress(CrashError), job.resume(address=address, backup=backup) as stream:
        first = stream.step
        for step in range(first, steps):
            if wiped and step in (7, 17):
                stream.flush()
                stream.async_snapshot().result(100)
            if wiped and step == 22:  # which may or may not reach the bucket
                stream.async_snapshot()
            if wiped and step == 24:
                wait_until(wiped.exists, 150)
            if wiped and step == 27:
                raise CrashError
            job.step()
    dist.barrier()
    return first, job.state()


@pytest.mark.torchrec
@pytest.mark.thorough
def test_a_job_whose_three_shards_are_wiped_resumes_on_two_and_ends_like_an_unbroken_one(
    start_fleet, two_ranks, s3, tmp_path
):
    def backed_up_step():
        with suppress(NotFoundError):
            return Archive(s3).newest().main.record.progress.step
        return 0

    old, wiped = start_fleet([1, 1, 1]), tmp_path / "wiped"
    with Client(old[0].address) as client, ThreadPoolExecutor(1) as background:
        watcher = start_backup(tmp_path / "log", client, s3, "--watch")
        try:
            doomed = background.submit(two_ranks.run, train, old[0].address, wiped=wiped)
            wait_until(lambda: doomed.done() or backed_up_step() >= 17, 200)
            for shard in old:
                shard.wipe()
        finally:
            wiped.touch()
            watcher.kill()
            watcher.wait()
        doomed.result()

    with Client(start_fleet([2, 3])[0].address) as client:
        step = Inspector(client).json("import", s3)["progress"]["step"]
        (first, state), _ = two_ranks.run(train, client.address, seed=99)
    assert first == step and step in (17, 22)
    assert_same_bits(state, two_ranks.run(train)[0][1])


@pytest.mark.torchrec
def test_a_column_wise_job_resumes_straight_from_a_backup_like_an_unbroken_one(
    start_fleet, two_ranks, tmp_path
):
    old, new = (start_fleet(capacities)[0].address for capacities in ([1], [2, 3]))
    two_ranks.run(train_and_snapshot, old, 5)
    with Client(old) as client:
        Inspector(client).text("backup", tmp_path / "backup")
    (first, state), _ = two_ranks.run(train, new, 12, seed=99, backup=str(tmp_path / "backup"))
    assert first == 5
    assert_same_bits(state, two_ranks.run(train, steps=12)[0][1])


def train_and_snapshot(address, steps):
    from tests.support.sharded_job import ShardedJob

    job = ShardedJob("column_wise", seed=0)
    with job.resume(address=address) as stream:
        for _ in range(steps):
            job.step()
        stream.async_snapshot().result(100)
