"""`ps-inspect backup` as a process: killed, raced, and watching through outages."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ps_client import Client, Credentials
from ps_client.backup.source import BackupSource
from ps_core.errors import NotFoundError, PSError
from tests.support.backups import (
    SCHEMAS,
    Model,
    files,
    named,
    on_server,
    race_two_watchers,
    reported,
    rows_of,
    start_backup,
)
from tests.support.inspecting import Inspector
from tests.support.servers import free_port, start_all, wait_until

pytestmark = pytest.mark.slow

# For N = 0, 1 and on, backs up to a copy of the folder, and dies before the Nth change there.
_KILLED_AT_EACH_POINT = """
import itertools, os, shutil, signal, sys
import ps_client.backup.writer
from ps_tools.cli import main

for point in itertools.count():
    folder = shutil.copytree(sys.argv[1], f"{sys.argv[1]}-{point}")
    if not (child := os.fork()):
        break
    print(status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=sys.stderr)
    if status != -signal.SIGKILL:
        sys.exit()

def die_in_time(event, arguments, changes=itertools.count()):
    if event in ("os.link", "os.remove") and str(arguments[0]).startswith(folder):
        if next(changes) == point:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die_in_time)
sys.argv[1:2] = ["backup", folder]
main()
"""


def test_a_backup_is_whole_or_absent_wherever_it_is_killed(client, restored, tmp_path):
    model, inspect, folder = Model(client, SCHEMAS[:2]), Inspector(client), tmp_path / "b"
    first = model.train()
    inspect.text("backup", folder)
    model.train(written=9)
    options = ["--keep", "1", "--keep-hours", "0"]
    command = [sys.executable, "-c", _KILLED_AT_EACH_POINT, folder, "--full", *options]
    done = subprocess.run([*command, *inspect.options], capture_output=True, text=True, timeout=300)
    *killed, last = done.stderr.split()
    assert set(killed) == {str(-signal.SIGKILL)} and last == "0", done.stderr
    is_new = []
    for point in range(len(killed)):
        found = restored(left := tmp_path / f"b-{point}")
        assert found in (model.at[first], model.rows)
        is_new.append(found == model.rows)
        inspect.text("backups", left, "--verify")
        inspect.text("backup", left, *options)
        assert restored(left) == model.rows and files(left) == named(left)
    assert is_new == sorted(is_new) and set(is_new) == {False, True}


def test_two_watchers_share_a_folder(client, restored, tmp_path):
    model = race_two_watchers(client, folder := tmp_path / "backups", tmp_path)
    assert restored(folder) == model.rows and files(folder) == named(folder)


def test_a_watcher_with_the_read_role_outlasts_the_store_and_the_shard(
    start_server, restored, tmp_path
):
    (tokens := tmp_path / "tokens").write_text(f"read:{'r' * 32}\nadmin:{'a' * 32}\n")
    server, log, port = start_server("--token-file", tokens), tmp_path / "log", free_port()
    folder, aside = tmp_path / "backups", tmp_path / "aside"

    def metric(name):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as answer:
            families = text_string_to_metric_families(answer.read().decode())
        (value,) = (s.value for f in families for s in f.samples if s.name == f"ps_backup_{name}")
        return value

    def await_backup_of(name):
        wait_until(lambda: [each["snapshot"] for each in reported(log)[-1:]] == [name])

    with (
        Client(server.address, credentials=Credentials(token="a" * 32)) as client,
        ExitStack() as s,
    ):
        options = ["--watch", "--label", "production", "--json", "--metrics-port", port]
        watcher = start_backup(log, client, folder, *options, environment={"PS_TOKEN": "r" * 32})
        s.callback(watcher.wait)
        s.callback(watcher.kill)
        wait_until(lambda: "no label 'production'" in log.read_text())
        assert metric("current_timestamp_seconds") == 0
        model = Model(client, SCHEMAS[:2])
        await_backup_of(client.promote(first := model.train()).snapshot)

        folder.rename(aside)
        folder.touch()
        client.promote(second := model.train(written=3))
        wait_until(lambda: metric("failures_total"))
        behind = metric("current_timestamp_seconds")
        wait_until(lambda: metric("failures_total") > 1)
        assert (metric("current_timestamp_seconds"), metric("step")) == (behind, 1)
        watcher.send_signal(signal.SIGSTOP)
        folder.unlink()
        aside.rename(folder)
        watcher.send_signal(signal.SIGCONT)
        await_backup_of(second)

        server.kill()
        server.start()
        await_backup_of(client.promote(model.train(written=2)).snapshot)
        rows = sum(map(len, model.at[first].values())) + 2 * (3 + 2)
        assert [metric(n) for n in ("backups_total", "step", "rows_written_total")] == [3, 3, rows]
        assert metric("current_timestamp_seconds") > behind
        assert metric("bytes_written_total") == sum(map(os.path.getsize, folder.glob("parts/*")))
    assert restored(folder) == model.rows


def test_one_watcher_covers_every_model_and_passes_a_rollback_on_within_its_interval(
    server, tmp_path
):
    folder, log = str(tmp_path / "backups"), tmp_path / "log"

    def newest(model):
        with suppress(NotFoundError):
            return BackupSource.open(folder, model.client.model).snapshot

    with ExitStack() as stack:
        early, late = (
            Model(stack.enter_context(Client(server.address, name)), SCHEMAS[:1])
            for name in ("early", "late/é")
        )
        early.client.promote(good := early.train())
        bad = early.train(written=3)
        options = ["--watch", "--all-models", "--interval", 3600]
        watcher = start_backup(log, early.client, folder, *options)
        stack.callback(watcher.wait)
        stack.callback(watcher.kill)
        wait_until(lambda: newest(early) == bad)
        name = late.train()
        early.client.rollback(good)
        wait_until(lambda: (newest(early), newest(late)) == (good, name))
        watcher.terminate()
        assert watcher.wait(60) == 0
    assert rows_of(BackupSource.open(folder, "late/é")) == late.rows


def test_a_watcher_refills_wiped_shards_and_then_backs_up_only_changes(start_fleet, tmp_path):
    shards, folder, log = start_fleet([1, 1]), str(tmp_path / "backups"), tmp_path / "log"

    def is_back():
        with suppress(PSError):
            return on_server(client) == model.rows and client.get("half", [1], label="production")

    with Client(shards[0].address, "ads") as client, ExitStack() as stack:
        client.promote((model := Model(client, SCHEMAS[:2])).train())
        model.train(written=3)
        Inspector(client).text("backup", folder, "--all-models")
        for shard in shards:
            shard.wipe()
        start_all(shards)
        watcher = start_backup(
            log, client, folder, "--watch", "--all-models", "--recover", "--json"
        )
        stack.callback(watcher.wait)
        stack.callback(watcher.kill)
        wait_until(lambda: reported(log) and is_back())
        name = model.train(written=2)
        wait_until(lambda: reported(log)[-1]["snapshot"] == name)
    assert reported(log)[-1]["rows_written"] == 2 * 2
    assert rows_of(BackupSource.open(folder)) == model.rows
