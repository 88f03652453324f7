import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from ps_client import Client, errors
from tests.support.servers import wait_until
from tests.support.tables import DictSource, contents, put_once, random_rows


def test_any_address_finds_the_whole_fleet(shared_fleet, model_name):
    with Client(shared_fleet[0].address, model_name) as client:
        client.create_table("t", dim=4)
        expected = put_once(client, "t", range(8000), random_rows(8000))
        shares = np.bincount(client.placement().shard_of(range(8000))).tolist()
        assert [shard["tables"][0]["rows_written"] for shard in client.stats()] == shares
    for shard in shared_fleet:
        with Client(shard.address, model_name) as client:
            assert contents(client, "t") == expected


def test_a_dead_shard_holds_up_only_its_own_rows(start_fleet):
    shards, source = start_fleet([1, 2]), DictSource()
    with Client(shards[0].address, timeout=2) as client, client.writer() as writer:
        writer.track(source)
        writer.flush()
        shards[1].kill()
        ids = np.arange(100)
        source.set(ids, random_rows(100))
        writer.mark(source, ids)
        alive = ids[client.placement().shard_of(ids) == 0]
        wait_until(lambda: client.get("t", alive).found.all())
        with pytest.raises(errors.UnavailableError, match=f"shard 1 at {shards[1].address}"):
            client.get("t", ids)
        shards[1].start()
        writer.flush()
        assert contents(Client(shards[1].address), "t") == source.rows
        assert writer.stats().rows_sent == 100


def test_a_shard_refuses_to_start_under_another_placement(start_fleet):
    shard = start_fleet([1, 1])[0]
    shard.kill()
    command = [part.replace("=1,", "=3,") for part in shard.command]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "ps-inspect move" in result.stderr


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_one_command_runs_several_shards_and_takes_them_with_it(tmp_path, ending):
    command = [sys.executable, "-m", "ps_server", "--shards=2", "--port=0"]
    environment = {**os.environ, "PS_SERVER_DATA_DIR": str(tmp_path / "data")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            with Client(process.stdout.readline().split()[-1]) as client:
                client.create_table("t", dim=4)
                expected = put_once(client, "t", range(100), random_rows(100))
                assert len(client.placement()) == 2 and contents(client, "t") == expected
            shards = psutil.Process(process.pid).children()
        finally:
            process.send_signal(ending)
    assert process.returncode == (0 if ending == signal.SIGTERM else -9) and len(shards) == 2
    wait_until(lambda: all(not s.is_running() or s.status() == "zombie" for s in shards))
