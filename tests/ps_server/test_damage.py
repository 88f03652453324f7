"""Damaged files and a full disk: an error, never a wrong row."""

import resource
import subprocess

import numpy as np
import pytest

from ps_client import Client, errors
from tests.support.servers import wait_until
from tests.support.tables import DictSource, as_dict, contents, put_once, random_rows


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x10
    path.write_bytes(data)


def test_a_flipped_byte_in_a_table_file_fails_the_reads_that_need_it(server):
    with Client(server.address) as client:
        client.create_table("t", dim=64)
        put_once(client, "t", range(5000), random_rows(5000, 64))
        client.create_snapshot("forces a write-back")
        server.kill()
        table_file = max(server.data_dir.glob("rows/*/*.sst"), key=lambda p: p.stat().st_size)
        flip(table_file, table_file.stat().st_size // 2)
        server.start()
        for read in (lambda: client.get("t", range(5000)), lambda: contents(client, "t")):
            with pytest.raises(errors.CorruptionError, match="damaged"):
                read()
        assert client.get("t", [0]).found.all()


@pytest.mark.parametrize("offset", [9, 500, -1])
def test_a_flipped_byte_in_the_log_stops_the_start_until_told_and_trainers_resend(server, offset):
    source = DictSource()
    source.set(range(100), random_rows(100))
    with Client(server.address) as client, client.writer() as writer:
        writer.track(source)
        writer.flush()
        server.kill()
        flip(max((server.data_dir / "log").iterdir()), offset)
        result = subprocess.run(server.command, capture_output=True, text=True, timeout=120)
        assert result.returncode == 1 and "--discard-damaged-log" in result.stderr
        server.flags.append("--discard-damaged-log")
        server.start()
        writer.flush()
        assert contents(client, "t") == source.rows


def test_a_disk_that_takes_no_more_refuses_writes_serves_reads_and_recovers(start_server):
    server = start_server("--cache-size", "1MiB")
    with Client(server.address) as client, client.writer() as writer:
        client.create_table("t", dim=64)
        first = random_rows(100, 64)
        writer.put("t", range(100), first)
        writer.flush()
        # A cap on file size makes writes fail part-way, as a full disk does, and needs no mount.
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (40_000, -1))
        rows = random_rows(20_000, 64, seed=1)
        writer.put("t", np.arange(20_000), rows)
        wait_until(lambda: writer.stats().errors)
        with pytest.raises(errors.FlushTimeoutError, match="disk failed or is full"):
            writer.flush(0)
        assert np.array_equal(client.get("t", range(100)).rows, first)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (-1, -1))
        writer.close()
        server.kill()
        server.start()
        assert contents(client, "t") == as_dict(range(20_000), rows)


def test_a_sweep_that_meets_damage_fails_its_own_flush_and_no_other(server):
    with Client(server.address) as client:
        client.create_table("t", dim=4)
        put_once(client, "t", range(50_000), random_rows(50_000))
        client.create_table("well", dim=4)
        put_once(client, "well", [1], random_rows(1))
        client.create_snapshot("forces a write-back")
        server.kill()
        table_file = max(server.data_dir.glob("rows/*/*.sst"), key=lambda p: p.stat().st_size)
        flip(table_file, table_file.stat().st_size // 2)
        server.start()
        with pytest.raises(errors.CorruptionError, match="cannot end the full send"):
            with client.writer() as writer:
                writer.track(DictSource("t"))
                writer.flush()
        with client.writer() as writer:
            writer.track(DictSource("well"))
            writer.flush()
        assert contents(client, "well") == {}
