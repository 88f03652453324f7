"""Scans over open streams: many tables at once, and what happens when a stream breaks."""

import numpy as np
import pytest

from ps_client import Client, errors
from ps_client.sources.fleet import FleetSource
from ps_client.sources.source import Read
from ps_core.digest import IdRange
from tests.support.proxy import Proxy
from tests.support.tables import put_once, random_rows

WIDE = 4096
"""So that a page has few rows."""


def fill(client, table, count, dim=4):
    client.create_table(table, dim)
    rows = random_rows(count, dim, seed=count)
    put_once(client, table, np.arange(count), rows)
    return rows


def rest_of(first, batches):
    batches = [first, *batches]
    return np.concatenate([b.ids for b in batches]), np.concatenate([b.rows for b in batches])


def test_each_of_many_reads_gets_its_own_rows(any_client):
    any_client.create_table("empty", 4)
    wide, small = fill(any_client, "wide", 900, WIDE), fill(any_client, "small", 30)
    reads = [
        Read("wide"),
        Read("empty"),
        Read("small", IdRange(10, 19), (1, 3)),
        Read("small", IdRange(modulus=3, remainder=1)),
    ]
    got = [[] for _ in reads]
    for position, batch in FleetSource.of(any_client).read_all(reads):
        got[position] += batch.rows.tolist()
    assert got == [wide.tolist(), [], small[10:20, 1:3].tolist(), small[1::3].tolist()]


def test_a_scan_goes_on_where_its_connection_was_cut(client, shared_server):
    rows = fill(client, "t", 4000, WIDE)
    with Proxy(shared_server.port) as proxy, Client(proxy.address, client.model) as far:
        first = next(batches := far.scan("t"))
        proxy.cut()
        ids, got = rest_of(first, batches)
    assert ids.tolist() == list(range(4000)) and np.array_equal(got, rows)


def test_a_scan_gives_up_on_a_shard_that_sends_nothing(client, shared_server):
    fill(client, "t", 10)
    with Proxy(shared_server.port) as proxy, Client(proxy.address, client.model, timeout=2) as far:
        far.tables()
        proxy.stall()
        with pytest.raises(errors.UnavailableError, match="sent no rows within 2 s"):
            list(far.scan("t"))


def test_a_scan_that_is_dropped_gives_its_seat_back(start_server):
    with Client(start_server("--max-subscribers", "1").address) as client:
        fill(client, "t", 4000, WIDE)
        for _ in range(3):
            assert next(client.scan("t")).ids[0] == 0
