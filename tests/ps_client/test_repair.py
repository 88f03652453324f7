"""Sending only the rows in which a server differs from a source."""

import shutil
import threading

import numpy as np
import pytest

from ps_client import Client, IdRange, digests, errors
from ps_client.connection import Endpoint
from ps_core.v1 import service_pb2 as rpc
from tests.support.proxy import Proxy
from tests.support.servers import free_port, wait_until
from tests.support.tables import DictSource, as_dict, contents, random_rows

ROWS = 3000


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setattr(digests, "_ROWS_PER_STRETCH", 700)


def halves(layout):
    """Two ranks' sources, and the table that they make together."""
    ids, rows = np.arange(ROWS) - 100, random_rows(ROWS)
    if layout == "rows":
        sources = [DictSource(id_range=IdRange(modulus=2, remainder=rank)) for rank in range(2)]
        for rank, source in enumerate(sources):
            source.set(ids[rank::2], rows[rank::2])
    else:
        sources = [DictSource(columns=(start, start + 2)) for start in (0, 2)]
        for source in sources:
            source.set(ids, rows[:, slice(*source.columns)])
    return sources, as_dict(ids, rows)


def send(client, sources, **options):
    """Returns how many rows and deletes it took."""
    run = f"run-{len(options)}"
    writers = [client.writer(run, rank=r, world_size=len(sources)) for r in range(len(sources))]
    for writer, source in zip(writers, sources, strict=True):
        writer.track(source, **options)
        writer.advance(1)
    for writer in writers:
        writer.close()
    return sum(writer.stats().rows_sent + writer.stats().rows_deleted for writer in writers)


def diverge(client):
    """Changes 30 rows, adds 3 and deletes 4."""
    with client.writer() as writer:
        writer.put("t", [*range(0, 3000, 100), -(2**63), 5001, 2**63 - 1], random_rows(33, seed=5))
        writer.delete("t", [-100, 1, 1402, 2899])


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("how", [{"repair": True}, {"since": "good"}])
def test_a_repair_sends_just_what_differs(any_client, layout, how, caplog):
    sources, expected = halves(layout)
    send(any_client, sources)
    any_client.create_snapshot("good")
    diverge(any_client)
    assert send(any_client, sources, **how) == 37 * (1 if layout == "rows" else 2)
    assert contents(any_client, "t") == expected
    assert any_client.progress().settled and not any_client.table("t").loading
    assert "comparing digests" not in caplog.text


def test_a_repair_since_a_snapshot_reads_no_other_rows(client):
    sources, _ = halves("rows")
    send(client, sources)
    client.create_snapshot("good")
    diverge(client)
    asked = []
    for source in sources:
        source.read = lambda ids, read=source.read: asked.extend(ids) or read(ids)
    send(client, sources, since="good")
    assert len(asked) == 37


def cursors_of(client):
    request = rpc.ListTablesRequest(model=client.model)
    shards = client._connection.fleet.shards
    return [shard.attempt("ListTables", request, 60).cursor for shard in shards]


def test_a_repair_since_the_cursors_of_a_live_read_reads_no_other_rows(any_client):
    sources, expected = halves("rows")
    send(any_client, sources)
    cursors, asked = cursors_of(any_client), []
    diverge(any_client)
    for source in sources:
        source.read = lambda ids, read=source.read: asked.extend(ids) or read(ids)
    send(any_client, sources, since=cursors)
    assert len(asked) == 37 and contents(any_client, "t") == expected


def test_a_cursor_of_another_history_means_digests(client, caplog):
    sources, expected = halves("rows")
    send(client, sources)
    with Client(client.address, client.model + "-other") as other:
        cursors = cursors_of(other)
    diverge(client)
    assert send(client, sources, since=cursors) == 37
    assert contents(client, "t") == expected and "comparing digests instead" in caplog.text


@pytest.mark.parametrize("how", [{"repair": True}, {"since": "good"}])
def test_small_tables_are_claimed_searched_and_ended_together(client, how, monkeypatch):
    sources = [DictSource(f"t{number}") for number in range(20)]
    with client.writer() as writer:
        for source in sources:
            source.set(range(5), random_rows(5))
            writer.track(source)
        writer.flush()
    client.create_snapshot("good")
    with client.writer() as writer:
        writer.delete("t7", [3])
    attempt, all_asking, asked = Endpoint.attempt, threading.Barrier(len(sources)), []

    def meeting(endpoint, method, *arguments):
        if method in ("Digest", "ListChanges") and len(asked) < len(sources):
            asked.append(method)
            all_asking.wait(60)
        return attempt(endpoint, method, *arguments)

    monkeypatch.setattr(Endpoint, "attempt", meeting)
    with client.writer(paced=True) as writer:
        for source in sources:
            writer.track(source, **how)
        writer.flush()
        assert writer._sender.links[0]._sequence <= 3
    assert writer.stats().rows_sent == 1 and contents(client, "t7") == sources[7].rows


def test_a_snapshot_that_has_gone_means_digests_and_a_warning(client, caplog):
    sources, expected = halves("rows")
    send(client, sources)
    diverge(client)
    assert send(client, sources, since="gone") == 37
    assert contents(client, "t") == expected and "comparing digests instead" in caplog.text


def test_a_repair_of_a_new_table_sends_it_all_and_a_later_one_little(any_client):
    source = DictSource()
    source.set(range(ROWS), random_rows(ROWS))
    with any_client.writer() as writer:
        writer.track(source, repair=True)
        writer.flush()
        source.set([5], random_rows(1, seed=1))
        del source.rows[6]
        writer.resend(source)
    assert contents(any_client, "t") == source.rows
    assert (writer.stats().rows_sent, writer.stats().rows_deleted) == (ROWS + 1, 1)


def test_a_repair_goes_on_after_a_broken_connection(shared_server, client):
    source = DictSource()
    source.set(range(ROWS), random_rows(ROWS))
    send(client, [source])
    diverge(client)
    with Proxy(shared_server.port) as proxy, Client(proxy.address, client.model).writer() as writer:
        ids_from, breaks = source.ids_from, [700, 2100]

        def breaking(first, limit):
            if breaks and first >= breaks[0]:
                breaks.pop(0)
                proxy.cut()
            return ids_from(first, limit)

        source.ids_from = breaking
        writer.track(source, repair=True)
        writer.flush()
    assert not breaks and contents(client, "t") == source.rows


def test_a_cut_waits_for_a_repair(any_client):
    source = DictSource()
    source.set(range(ROWS), random_rows(ROWS))
    send(any_client, [source])
    diverge(any_client)
    with any_client.writer(paced=True) as writer:
        writer.track(source, repair=True)
        assert contents(any_client, "t", snapshot=writer.cut(1).result(60).name) == source.rows


def test_a_cut_does_not_wait_for_a_repair_whose_server_is_away():
    writer = Client(f"127.0.0.1:{free_port()}").writer()
    writer.track(DictSource(), repair=True)
    with pytest.raises(errors.NotReadyError, match=r"still being compared.*cannot reach"):
        writer.cut(1).result(0)
    with pytest.raises(errors.FlushTimeoutError):
        writer.close(0.01)


@pytest.mark.slow
def test_a_shard_that_comes_back_with_older_data_gets_only_what_it_lacks(server, tmp_path):
    source = DictSource()
    source.set(range(ROWS), random_rows(ROWS))
    with Client(server.address) as client, client.writer(paced=True) as writer:
        writer.track(source)
        writer.flush()
        shutil.copytree(server.data_dir, tmp_path / "backup")
        source.set(range(10), random_rows(10, seed=1))
        del source.rows[2000]
        writer.mark(source, [*range(10), 2000])
        writer.advance(1)
        writer.flush()
        # A row is in flight when the shard goes, and is deleted before the repair compares it.
        server.pause()
        source.set([-5], random_rows(1))
        writer.mark(source, [-5])
        writer.advance(2)
        wait_until(lambda: "slow to acknowledge" in writer.stats().waiting_for)
        del source.rows[-5]
        writer.mark(source, [-5])
        server.wipe()
        shutil.copytree(tmp_path / "backup", server.data_dir)
        server.start()
        wait_until(lambda: client.progress().step == 2)
        writer.flush()
        assert contents(client, "t") == source.rows
        assert (writer.stats().rows_sent, writer.stats().rows_deleted) == (ROWS + 21, 3)


def test_marks_that_overflow_before_a_repair_begins_are_not_lost(client):
    source = DictSource()
    source.set(range(ROWS), random_rows(ROWS))
    send(client, [source])
    client.create_snapshot("good")
    with client.writer(paced=True, dirty_limit=10) as writer:
        writer.track(source, since="good")
        source.set(range(50), random_rows(50, seed=1))
        writer.mark(source, range(50))
    assert contents(client, "t") == source.rows and writer.stats().rows_sent == 50
