"""A first full send goes to table files without the log, and no crash loses any of it."""

import threading

import pytest

from ps_client import Client, events
from ps_client.writer import batcher
from tests.support.proxy import Proxy
from tests.support.servers import wait_until
from tests.support.tables import DictSource, Mirror, contents, random_rows

DIM, ROWS, MIDWAY = 1024, 4000, 3000
BYTES = ROWS * DIM * 4


class HaltingSource(DictSource):
    """Its full send stands still, once, at the first read from `MIDWAY` on."""

    def __init__(self):
        super().__init__(dim=DIM)
        self.set(range(ROWS), random_rows(ROWS, DIM))
        self.halted, self.may_go_on = threading.Event(), threading.Event()
        self.lowest_read_since = ROWS

    def read(self, ids):
        if self.halted.is_set():
            self.lowest_read_since = min(self.lowest_read_since, ids[0])
        elif ids[0] >= MIDWAY:
            self.halted.set()
            assert self.may_go_on.wait(120)
        return super().read(ids)

    def send_half(self, writer):
        writer.track(self)
        writer.advance(0)
        assert self.halted.wait(60)
        wait_until(lambda: writer.stats().rows_sent >= MIDWAY)


@pytest.fixture(autouse=True)
def skipping_the_log_at_once(monkeypatch):
    monkeypatch.setattr(batcher, "LOGGED_BYTES", 0)


@pytest.fixture
def source():
    source = HaltingSource()
    yield source
    source.may_go_on.set()


def logged_bytes(client):
    return client.stats()[0]["counters"]["log_written_bytes"]


def test_a_flushed_send_is_not_in_the_log_and_survives_a_kill(server, source):
    source.may_go_on.set()
    with Client(server.address) as client:
        with client.writer() as writer:
            writer.track(source)
            writer.flush()
            assert logged_bytes(client) < BYTES / 100
        server.kill()
        server.start()
        assert contents(client, "t") == source.rows


def test_after_a_kill_the_rows_that_had_reached_no_file_go_again(start_server, source):
    server = start_server("--cache-size=1MiB")  # so that each batch is written back alone
    with Client(server.address) as client, client.writer() as writer:
        source.send_half(writer)
        server.kill()
        server.start()
        assert 0 < len(contents(client, "t")) < MIDWAY
        source.may_go_on.set()
        writer.flush()
        assert 0 < source.lowest_read_since < MIDWAY
        assert contents(client, "t") == source.rows


def test_a_row_that_was_sent_and_is_deleted_while_the_send_goes_back_is_removed(server, source):
    with Proxy(server.port) as proxy, Client(proxy.address) as client, client.writer() as writer:
        source.send_half(writer)
        proxy.cut()
        wait_until(lambda: writer._sender.links[0].call.error)
        del source.rows[2500]
        writer.mark(source, [2500])
        source.may_go_on.set()
        writer.flush()
        assert source.lowest_read_since == 0
        assert contents(client, "t") == source.rows


def test_a_snapshot_in_the_middle_of_the_send_is_exact_though_the_shard_is_killed(server, source):
    with Client(server.address) as client, client.writer() as writer:
        source.send_half(writer)
        server.kill()
        writer.advance(1)
        snapshot = writer.cut(1)
        source.may_go_on.set()
        server.start()
        assert contents(client, "t", snapshot=snapshot.result(60).name) == source.rows


def test_a_follower_gives_up_rows_that_the_shard_has_lost_for_good(server, source):
    mirror = Mirror()

    def follow(cursor, until):
        with client.subscribe(cursor=cursor) as subscription:
            while not until():
                mirror.apply(subscription.poll(60), subscription.placement)
            return subscription.cursor

    with Client(server.address) as client:
        client.create_table("t", DIM)
        cursor = follow(None, lambda: mirror.seen(events.Position))
        wait_until(lambda: not client.stats()[0]["followers"])
        first = client.writer()
        source.send_half(first)
        cursor = follow(cursor, lambda: len(mirror.tables["t"]) > 2)
        server.kill()
        source.may_go_on.set()
        with pytest.raises(TimeoutError):
            first.close(0.1)
        server.start()

        successor = DictSource(dim=DIM)
        successor.set([1, 2], random_rows(2, DIM, seed=1))
        with client.writer(takeover=True) as second:
            second.track(successor)
            second.advance(7)
        with client.subscribe(cursor=cursor) as subscription:
            assert mirror.follow(subscription, 7).tables["t"] == successor.rows


def test_a_send_is_logged_while_its_model_is_followed(client, source):
    source.may_go_on.set()
    with client.subscribe() as subscription, client.writer() as writer:
        before, mirror = logged_bytes(client), Mirror()
        mirror.apply(subscription.poll(60), subscription.placement)
        writer.track(source)
        writer.advance(1)
        assert mirror.follow(subscription, 1).tables["t"] == source.rows
        assert logged_bytes(client) - before > BYTES
