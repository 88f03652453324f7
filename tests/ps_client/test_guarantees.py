"""The promises of docs/guarantees.md, between a `Writer` and a real server."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from ps_client import Client, IdRange, TableSchema, errors
from ps_client.compare import differing_ids
from tests.support.proxy import Proxy
from tests.support.raw import raw_change, raw_stub, set_rows
from tests.support.servers import ServerProcess, free_port, wait_until
from tests.support.tables import DictSource, as_dict, contents, put_once, random_rows

SMALL_CACHE = ("--cache-size", "256KiB")


def train(writer, source, step, count=200):
    rng = np.random.default_rng(step)
    ids, gone = rng.integers(-500, 500, count), rng.integers(-500, 500, 20)
    with source.lock:
        source.step = step
        source.set(ids, random_rows(count, seed=step))
        for each in gone.tolist():
            source.rows.pop(each, None)
    writer.mark(source, np.append(ids, gone))
    writer.advance(step)


def test_exact_across_kills_in_mid_training(start_server):
    server, source = start_server(*SMALL_CACHE), DictSource()
    source.set(range(10_000, 12_000), random_rows(2000))  # never trained
    with Client(server.address) as client, client.writer() as writer:
        writer.track(source)
        for step in range(1, 91):
            train(writer, source, step)
            if step % 30 == 10:
                wait_until(lambda: writer.stats().connected)
                server.kill()
            elif step % 30 == 20:
                server.start()
        writer.flush()
        assert contents(client, "t") == source.rows
        assert (client.progress().step, client.progress().settled) == (90, True)


def test_exact_a_full_send_removes_what_it_left_out_but_only_once_all_ranks_have_sent(any_client):
    any_client.create_table("t", dim=4)
    old = put_once(any_client, "t", range(100), random_rows(100))
    sources = [DictSource(id_range=IdRange(modulus=2, remainder=rank)) for rank in range(2)]
    writers = [any_client.writer("job", rank=rank, world_size=2) for rank in range(2)]
    for rank, (writer, source) in enumerate(zip(writers, sources, strict=True)):
        source.set(range(rank, 20, 2), random_rows(10, seed=rank + 1))
        writer.track(source)
    writers[0].flush()
    assert any_client.table("t").loading and any_client.progress().step is None
    assert contents(any_client, "t") == old | sources[0].rows
    with pytest.raises(errors.NotReadyError, match="loading"):
        any_client.create_snapshot("half")
    writers[1].flush()
    assert not any_client.table("t").loading
    assert contents(any_client, "t") == sources[0].rows | sources[1].rows

    del sources[1].rows[1]  # one rank's second full send leaves the other's rows alone
    writers[1].resend(sources[1])
    for writer in writers:
        writer.close()
    assert contents(any_client, "t") == sources[0].rows | sources[1].rows


@pytest.mark.parametrize("flags", [(), SMALL_CACHE, ("--sync",)])
def test_durable_acknowledged_rows_survive_kill(start_server, flags):
    server, expected = start_server(*flags), {}
    with Client(server.address) as client:
        client.create_table("t", dim=16)
        with client.writer() as writer:
            for step in range(30):
                ids, rows = np.arange(500) * (step + 1), random_rows(500, 16, seed=step)
                writer.put("t", ids, rows, step)
                writer.delete("t", ids[::7])
                writer.flush()
                expected |= as_dict(ids, rows)
                for gone in ids[::7]:
                    del expected[gone]
        server.kill()
        server.start()
        assert contents(client, "t") == expected
        got = client.get("t", list(expected))
        assert as_dict(got.ids, got.rows) == expected
        assert (client.stats()[0]["gauges"]["rocksdb_bytes"] > 0) == (flags == SMALL_CACHE)


def test_durable_a_batch_that_the_crash_tore_is_absent_whole(server):
    with Client(server.address) as client, raw_stub(server.address) as stub:
        for name in "ab":
            client.create_table(name, dim=1)
        hello = {"run": "r", "writer": "w"}
        for value in (1, 2):
            set_rows(stub, hello, value, *(raw_change(name, [0], [[value]]) for name in "ab"))
        server.kill()
        segment = max((server.data_dir / "log").iterdir())
        segment.write_bytes(segment.read_bytes()[:-3])
        server.start()
        assert [client.get(name, [0]).rows.item() for name in "ab"] == [1, 1]


def test_ordered_a_repeated_or_late_batch_changes_nothing_even_after_a_restart(server):
    with Client(server.address) as client, raw_stub(server.address) as stub:
        client.create_table("t", dim=1)
        hello = {"run": "r", "writer": "w"}
        set_rows(stub, hello, 1, raw_change("t", [0], [[1]]))
        set_rows(stub, hello, 3, raw_change("t", [0], [[3]]))
        server.kill()
        server.start()
        with raw_stub(server.address) as stub:
            wait_until(lambda: client.tables())
            for late in (1, 2, 3):
                assert set_rows(stub, hello, late, raw_change("t", [0], [[-late]])).sequence == 3
        assert client.get("t", [0]).rows.item() == 3


def test_ordered_when_acknowledgements_are_lost(shared_server, client):
    client.create_table("t", dim=1)
    with Proxy(shared_server.port) as proxy, Client(proxy.address, client.model).writer() as writer:
        writer.put("t", [0], [[1]])
        writer.flush()
        proxy.drop_replies()
        writer.put("t", [0], [[2]])
        wait_until(lambda: client.get("t", [0]).rows.item() == 2)
        writer.put("t", [1], [[3]])
        proxy.cut()
    assert client.get("t", [0, 1]).rows[:, 0].tolist() == [2, 3]
    assert client.stats()[0]["tables"][0]["rows_written"] == 3


def test_fenced_for_good_whatever_its_step(start_fleet):
    shards = start_fleet([1, 1])
    with Client(shards[0].address) as client:
        client.create_table("t", dim=4)
        old = client.writer("old")
        old.put("t", range(20), random_rows(20), step=1000)
        old.flush()
        expected = put_once(client, "t", range(20), random_rows(20, seed=1), 5, takeover=True)
        shards[1].kill()
        shards[1].start()
        with pytest.raises(errors.FencedError, match="took over table 't'"), old:
            old.put("t", range(20), random_rows(20, seed=2), step=1001)
        with pytest.raises(errors.FencedError):
            put_once(client, "t", [0], random_rows(1), run="old", takeover=True)
        assert contents(client, "t") == expected


def test_fenced_the_later_run_wins_a_shard_that_has_forgotten_both(server):
    sources = [DictSource(), DictSource()]
    with Proxy(server.port) as slow, Proxy(server.port) as slower:
        writers = [Client(p.address).writer(takeover=True) for p in (slow, slower)]
        for seed, (writer, source, proxy) in enumerate(
            zip(writers, sources, (slow, slower), strict=True)
        ):
            source.set(range(seed, 9), random_rows(9 - seed, seed=seed))
            writer.track(source)
            writer.flush()
            proxy.stall()
        server.wipe()
        server.start()
        slow.cut()
        slow.resume()  # the old run never learnt that it was fenced, and comes back first
        wait_until(lambda: Client(server.address).tables())
        slower.cut()
        slower.resume()
        writers[1].close()
        with pytest.raises(errors.FencedError):
            writers[0].close()
    assert contents(Client(server.address), "t") == sources[1].rows


def test_a_second_run_waits_for_the_lease(client):
    client.create_table("t", dim=1)
    with client.writer() as second:
        with client.writer("first") as first:
            first.put("t", [0], [[1]])
            first.flush()
            second.put("t", [0], [[2]])
            wait_until(lambda: second.stats().errors)
            with pytest.raises(errors.FlushTimeoutError, match=r"run 'first'.*PS_TAKEOVER=1"):
                second.flush(0.1)
            assert client.get("t", [0]).rows.item() == 1
    assert client.get("t", [0]).rows.item() == 2


def test_a_silent_run_loses_its_lease(start_server):
    server = start_server("--lease-seconds", "0.5")
    with Client(server.address) as client, raw_stub(server.address) as stub:
        client.create_table("t", dim=1)
        set_rows(stub, {"run": "crashed", "writer": "w"}, 1, raw_change("t", [0], [[1]]))
        put_once(client, "t", [0], np.full((1, 1), 2, np.float32))
        assert client.get("t", [0]).rows.item() == 2


def test_a_writer_with_nothing_to_send_claims_no_table(client):
    with client.writer() as writer:
        writer.track(DictSource(), full_send=False)  # so that closing has nothing to deliver
    assert client.tables() == [] and client.stats()[0]["writers"] == []


def test_unblocking_rows_spill_to_disk_and_arrive_once_each(tmp_path, start_fleet):
    shards, expected = start_fleet([1, 3]), {}
    for shard in shards:
        shard.kill()
    spill = tmp_path / "spill"
    spill.mkdir()
    with Client(shards[0].address) as client:
        with client.writer(memory_limit=1 << 17, spill_dir=spill) as writer:
            writer.declare(TableSchema("t", 16))
            for step in range(60):
                ids = np.random.default_rng(step).integers(0, 5000, 300)
                rows = random_rows(300, 16, seed=step)
                writer.put("t", ids, rows, step)
                writer.delete("t", ids[:9])
                expected |= as_dict(ids, rows)
                expected = {i: row for i, row in expected.items() if i not in set(ids[:9].tolist())}
                assert writer.stats().backlog_bytes <= 1 << 17
            assert writer.stats().spilled_bytes > 0
            for shard in shards:
                shard.start()
        assert contents(client, "t") == expected
        assert writer.stats().rows_sent == len(expected) and not list(spill.iterdir())


def test_unblocking_a_full_backlog_refuses_the_call_whole(server):
    with Client(server.address) as client:
        client.create_table("t", dim=64)
        server.kill()
        expected = {}
        with client.writer(memory_limit=1 << 17, spill_limit=0) as writer:
            with pytest.raises(errors.BacklogFullError, match="refused whole"):
                for step in range(100):
                    ids, rows = range(step * 50, step * 50 + 50), random_rows(50, 64, seed=step)
                    writer.put("t", ids, rows, step)
                    expected |= as_dict(ids, rows)
            server.start()
        assert expected and contents(client, "t") == expected


def test_unblocking_too_many_dirty_ids_become_a_full_send(server):
    source = DictSource()
    with Client(server.address) as client, client.writer(dirty_limit=300) as writer:
        writer.track(source)
        train(writer, source, 1)
        writer.flush()
        server.pause()
        for step in range(2, 300):
            train(writer, source, step)
        server.kill()
        server.start()
        writer.flush()
        assert writer.stats().full_sends > 1 and contents(client, "t") == source.rows


@pytest.mark.parametrize("loss", ["new disk", "old backup"])
def test_self_healing_even_when_idle(server, tmp_path, loss):
    source = DictSource()
    with Client(server.address) as client, client.writer() as writer:
        writer.track(source)
        for step in (1, 2):
            train(writer, source, step)
            writer.flush()
            if step == 1:
                shutil.copytree(server.data_dir, tmp_path / "backup")
        server.wipe()
        if loss == "old backup":
            shutil.copytree(tmp_path / "backup", server.data_dir)
        server.start()
        wait_until(lambda: client.progress().step == 2 and not client.table("t").loading)
        assert contents(client, "t") == source.rows and client.progress().settled


def test_loud_a_writer_that_cannot_resend_says_so(server):
    with Client(server.address) as client:
        client.create_table("t", dim=4)
        writer = client.writer()
        writer.put("t", [1], random_rows(1))
        writer.flush()
        server.wipe()
        server.start()
        for call in (writer.flush, writer.close):
            with pytest.raises(errors.DataLostError, match="'t'"):
                call()
        assert writer.stats().errors


def test_loud_a_deadline_reports_what_is_unsent(caplog):
    address = f"127.0.0.1:{free_port()}"
    writer = Client(address).writer()
    writer.declare(TableSchema("t", 4))
    writer.put("t", range(7), random_rows(7))
    wait_until(lambda: writer.stats().errors)
    with pytest.raises(errors.FlushTimeoutError, match=f"7 changed rows.*{address}"):
        writer.close(0.1)
    assert "cannot reach" in caplog.text


def test_loud_a_dropped_table_and_a_broken_source_stop_their_writers(client):
    source = DictSource()
    writer = client.writer()
    writer.track(source)
    writer.flush()
    client.drop_table("t")
    train(writer, source, 1)
    with pytest.raises(errors.NotFoundError, match="dropped"):
        writer.close()

    source.read = lambda ids: 1 / 0
    with pytest.raises(errors.PSError, match="ZeroDivisionError"), client.writer() as writer:
        writer.track(source)
        writer.flush()


def test_non_finite_rows_are_refused_until_finite_ones_come(any_client):
    any_client.create_table("t", dim=1)
    any_client.create_table("anything", dim=1, allow_non_finite=True)
    with any_client.writer(paced=True) as writer:
        writer.put("t", [1, 2], [[1], [2]])
        writer.put("t", [1, 2, 3], [[np.nan], [5], [np.inf]])
        writer.put("anything", [1], [[np.inf]])
        for _ in range(2):
            with pytest.raises(errors.NonFiniteError, match="table 't', ids 1, 3") as caught:
                writer.flush()
        assert caught.value.ids == {"t": [1, 3]} and not any_client.progress().settled
        assert contents(any_client, "t") == as_dict([1, 2], np.float32([[1], [5]]))
        writer.put("t", [1], [[7]])
        writer.delete("t", [3])
    assert sum(t["rows_refused"] for s in any_client.stats() for t in s["tables"]) == 2
    assert np.isinf(any_client.get("anything", [1]).rows).all()


def test_the_last_good_value_outlives_a_full_send(client):
    client.create_table("t", dim=4)
    good = put_once(client, "t", [1, 2], random_rows(2))
    source = DictSource()
    source.set([1], np.full((1, 4), np.nan, np.float32))
    with pytest.raises(errors.NonFiniteError), client.writer() as writer:
        writer.track(source)
        writer.flush()
    assert contents(client, "t") == {1: good[1]}


def test_progress_is_that_of_the_slowest_rank(any_client):
    any_client.create_table("t", dim=4)
    with (
        any_client.writer("job", rank=0, world_size=2) as busy,
        any_client.writer("job", rank=1, world_size=2) as idle,
    ):
        busy.put("t", [1], random_rows(1), step=8)
        busy.flush()
        assert any_client.progress().step is None
        idle.advance(5)
        idle.flush()
        assert (any_client.progress().step, any_client.progress().settled) == (5, False)
        idle.advance(8)
        idle.flush()
        assert any_client.progress().settled and idle.stats().run_step == 8
        busy.put("t", [1], random_rows(1))
        wait_until(lambda: not any_client.progress().settled)


def test_digests_find_just_the_rows_that_differ(any_client):
    source = DictSource()
    source.set(np.arange(-40_000, 40_000) * 3, random_rows(80_000))
    with any_client.writer() as writer:
        writer.track(source)
        writer.flush()
    assert list(differing_ids(any_client, source)) == []
    source.set([-3, 1, 2**63 - 1], random_rows(3, seed=1))
    del source.rows[-120_000], source.rows[119_997]
    found = np.concatenate(list(differing_ids(any_client, source)))
    assert sorted(found) == [-120_000, -3, 1, 119_997, 2**63 - 1]


def test_rows_go_out_when_the_process_exits_and_leave_no_spilled_files(tmp_path, started):
    started.append(server := ServerProcess(tmp_path / "data"))
    script = (
        "import sys, ps_client as ps\n"
        "client = ps.Client(sys.argv[1])\n"
        "writer = client.writer(paced=True, memory_limit=1 << 17, spill_dir=sys.argv[2])\n"
        "writer.declare(ps.TableSchema('t', 1))\n"
        "writer.flush()\n"  # or the round that begins on connecting might take the rows
        "for at in range(0, 20_000, 1000):\n"
        "    writer.put('t', range(at, at + 1000), [[2.5]] * 1000)\n"
        "assert writer.stats().spilled_bytes\n"
    )
    server.start()
    command = [sys.executable, "-c", script, server.address, tmp_path]
    subprocess.run(command, check=True, timeout=120)
    assert not list(tmp_path.glob("ps-spill-*"))
    with Client(server.address) as client:
        assert (client.get("t", range(20_000)).rows == 2.5).all()
        assert not client.stats()[0]["writers"]


def test_loud_a_source_that_fails_once_never_lets_a_flush_pass(client):
    source = DictSource()

    def fail(ids):
        del source.read
        raise OSError("for a moment")

    with pytest.raises(errors.PSError, match="for a moment"), client.writer() as writer:
        writer.track(source, full_send=False)
        source.read = fail
        train(writer, source, 1)


def test_a_full_send_forgets_non_finite_rows_that_have_gone(client):
    source = DictSource()
    source.set([1], np.full((1, 4), np.nan, np.float32))
    with client.writer() as writer:
        writer.track(source)
        with pytest.raises(errors.NonFiniteError):
            writer.flush(float("inf"))
        source.rows.clear()
        writer.resend(source)
    assert client.progress().settled


def test_rows_put_before_an_exception_arrive_but_do_not_settle_the_run(client):
    client.create_table("t", dim=4)
    with pytest.raises(KeyError), client.writer() as writer:
        writer.put("t", [1], random_rows(1))
        raise KeyError
    assert list(contents(client, "t")) == [1] and not client.progress().settled
