"""Snapshots that ranks take by `Writer.cut`, while their rows go on changing."""

import contextlib
import threading
import time

import numpy as np
import pytest

from ps_client import Client, IdRange, RowBatch, errors
from ps_client.writer import cutter, link
from ps_client.writer.cut_rows import CutRows
from tests.support.proxy import Proxy
from tests.support.servers import ServerProcess, free_port, wait_until
from tests.support.tables import DictSource, as_dict, contents, random_rows


def recording(function, calls):
    return lambda *arguments: calls.append(arguments) or function(*arguments)


class Rank:
    def __init__(self, client, rank=0, ranks=1, dim=4, **options):
        self.source = DictSource(dim=dim, id_range=IdRange(modulus=ranks, remainder=rank))
        self.writer = client.writer("job", rank=rank, world_size=ranks, paced=True, **options)
        self._own = np.arange(rank, 300, ranks)
        self.source.set(self._own, random_rows(len(self._own), dim, seed=rank))
        self.writer.track(self.source)

    def train(self, step, count=40):
        rng, source = np.random.default_rng(step), self.source
        ids, gone = rng.choice(self._own, count), rng.choice(self._own, 5)
        with source.lock:
            source.step = step
            source.set(ids, random_rows(count, source.schema.dim, seed=step))
            for each in gone.tolist():
                source.rows.pop(each, None)
        self.writer.mark(source, np.append(ids, gone))
        self.writer.advance(step)

    def cut(self, *arguments, **options):
        """The future, and what the snapshot must hold."""
        return self.writer.cut(self.source.step, *arguments, **options), dict(self.source.rows)


@pytest.fixture
def ranks():
    made = []

    def make(client, count=1, **options):
        made.extend(Rank(client, rank, count, **options) for rank in range(count))
        return made[-count:]

    yield make
    for rank in made:
        with contextlib.suppress(errors.PSError):
            rank.writer.close(0.01)


def test_ranks_that_cut_at_different_times_and_train_on_get_one_exact_step(any_client, ranks):
    fast, slow = ranks(any_client, 2)
    for cut_at in (3, 13):  # the first comes during the first full send, or before it
        futures, expected = [], {}
        for rank in (fast, slow):
            for step in range(cut_at - 2, cut_at + 8):
                rank.train(step)
                if step == cut_at:
                    future, rows = rank.cut()
                    futures.append(future)
                    expected |= rows
        first, second = (future.result(60) for future in futures)
        assert first == second == any_client.snapshots()[-1]
        assert first.whole and first.expires and first.progress.step == cut_at
        assert contents(any_client, "t", snapshot=first.name) == expected
    for rank in (fast, slow):
        rank.writer.close()
    assert contents(any_client, "t") == fast.source.rows | slow.source.rows
    assert (fast.writer.stats().snapshots, fast.writer.stats().snapshot_failures) == (2, 0)


@pytest.mark.parametrize("sending", ["a round", "a full send"])
def test_rows_that_a_link_was_about_to_read_are_taken_as_of_the_cut(client, ranks, sending):
    (rank,) = ranks(client, dim=4096)
    read, caught, released = rank.source.read, threading.Event(), threading.Event()
    reads = []

    def late_read(ids):
        if threading.current_thread() is not threading.main_thread():
            reads.append(ids)
            if len(reads) == 2:
                caught.set()
                released.wait(60)
        return read(ids)

    if sending == "a round":
        rank.writer.flush()
        rank.source.read = late_read
        rank.train(1, count=600)
    else:
        rank.source.read = late_read
        rank.writer.advance(0)
    assert caught.wait(60)
    future, expected = rank.cut("exact")
    rank.train(2, count=2000)
    released.set()
    assert not future.result(60).expires
    assert contents(client, "t", snapshot="exact") == expected
    rank.writer.close()
    assert contents(client, "t") == rank.source.rows


def test_rows_that_are_put_fall_on_their_side_of_the_cut(any_client):
    any_client.create_table("t", 1)
    with any_client.writer() as writer:
        writer.put("t", range(20), [[1]] * 20, step=1)
        future = writer.cut(1, "first")
        writer.put("t", range(30), [[2]] * 30, step=2)
    assert future.done() and future.result().whole
    ones = as_dict(range(20), np.ones((20, 1), np.float32))
    assert contents(any_client, "t", snapshot="first") == ones
    assert (any_client.get("t", range(30)).rows == 2).all()


@pytest.mark.slow
def test_a_cut_waits_out_a_restart_and_a_second_fails_meanwhile(server, ranks):
    with Client(server.address) as client:
        (rank,) = ranks(client)
        rank.writer.flush()
        server.kill()
        rank.train(1)
        future, expected = rank.cut()
        rank.train(2)
        with pytest.raises(
            errors.NotReadyError, match=r"step 2 failed.*step 1 is still in progress"
        ):
            rank.cut()[0].result(0)
        server.start()
        assert contents(client, "t", snapshot=future.result(60).name) == expected
        rank.writer.close()
        assert contents(client, "t") == rank.source.rows
        assert rank.writer.stats().snapshot_failures == 1


def test_a_marker_whose_acknowledgement_is_lost_still_gives_its_snapshot(
    shared_server, client, ranks
):
    with Proxy(shared_server.port) as proxy, Client(proxy.address, client.model) as proxied:
        (rank,) = ranks(proxied)
        rank.train(1)
        rank.writer.flush()
        proxy.drop_replies()
        future, expected = rank.cut()
        rank.train(2)
        (taken,) = wait_until(client.snapshots)
        proxy.cut()
        assert future.result(60) == taken
        assert contents(client, "t", snapshot=taken.name) == expected


def test_a_rank_that_cannot_spill_fails_the_cut_for_all_and_streaming_goes_on(
    any_client, ranks, tmp_path
):
    both = ranks(any_client, 2, cut_limit=200, spill_dir=tmp_path / "missing")
    for rank in both:
        rank.train(1)
        rank.writer.flush()
    both[1].writer.mark(both[1].source, range(1, 300, 2))
    for future, _ in [rank.cut() for rank in both]:
        with pytest.raises(errors.PSError, match=r"cannot spill to .*missing.*set spill_dir"):
            future.result(60)
    for rank in both:
        rank.train(2)
        rank.writer.flush()
    assert contents(any_client, "t") == both[0].source.rows | both[1].source.rows
    assert all(future.result(60).whole for future, _ in [rank.cut() for rank in both])


def test_a_rank_that_skips_the_cut_fails_it(client, ranks):
    cutter, skipper = ranks(client, 2)
    for rank in (cutter, skipper):
        rank.train(1)
        rank.writer.flush()
    future, _ = cutter.cut()
    skipper.train(2)
    with pytest.raises(errors.NotReadyError, match="rank 1"):
        future.result(60)
    assert client.snapshots() == []


def test_a_rank_that_skips_every_cut_gives_an_error_that_waiting_does_not_mend(client, ranks):
    (cutter, skipper), failures = ranks(client, 2), []
    for step in (1, 3, 5):
        cutter.train(step)
        future, _ = cutter.cut()
        skipper.train(step + 1)
        skipper.writer.flush()
        failures.append(future.exception(60))
    assert [each.transient for each in failures] == [True, True, False]
    assert "rank 1 went on" in str(failures[-1]) and "every rank must ask" in str(failures[-1])


@pytest.mark.parametrize("unsent", ["changed rows", "a full send"])
def test_a_cut_spills_what_is_past_its_limit(any_client, ranks, monkeypatch, tmp_path, unsent):
    monkeypatch.setattr(cutter, "_READ_BYTES", 1000)
    spills = []
    monkeypatch.setattr(CutRows, "_spill", recording(CutRows._spill, spills))
    (rank,) = ranks(any_client, cut_limit=2000, spill_dir=tmp_path)
    if unsent == "changed rows":
        rank.writer.flush()
    with rank.source.lock:  # so that no link reads a row first
        rank.train(1, count=600)
        future, expected = rank.cut()
    rank.train(2, count=600)
    assert contents(any_client, "t", snapshot=future.result(60).name) == expected
    assert len(spills) > 2 and not list(tmp_path.iterdir())


def test_spilled_rows_keep_their_state_raw_ids_and_deletes(tmp_path):
    state = {"sum": np.arange(3, dtype=np.float32)}
    rows, ids = random_rows(3, dtype="float16"), np.array([-5, 0, 9])
    batch = RowBatch(ids, rows, ids + 5, state, ids * 7, np.array([4]), column=8)
    copy = CutRows(0, tmp_path)
    copy.add("lane", batch)
    ((_, found),) = copy
    np.testing.assert_equal(vars(found), vars(batch))


@pytest.mark.slow
def test_a_shard_waits_past_its_limit_for_a_rank_that_is_still_copying(
    tmp_path, started, ranks, monkeypatch
):
    launch = "from ps_server.snapshots import cuts; cuts.SILENCE_SECONDS = 3; import runpy; "
    launch += "runpy.run_module('ps_server', run_name='__main__')"
    started.append(server := ServerProcess(tmp_path / "data", launcher=("-c", launch)))
    monkeypatch.setattr(cutter, "_READ_BYTES", 1)
    with Client(server.start().address) as client:
        early, late = ranks(client, 2)
        for rank in (early, late):
            rank.writer.flush()
        late.writer.mark(late.source, range(1, 100, 2))
        late.source.read = lambda ids, read=late.source.read: time.sleep(0.1) or read(ids)
        futures = [early.cut()[0], late.cut()[0]]
        assert all(future.result(60).whole for future in futures)


def test_a_failure_on_the_cuts_thread_ends_the_future(client, ranks, monkeypatch):
    monkeypatch.setattr(cutter.Cutter, "_await_shards", lambda *_: 1 / 0)
    with pytest.raises(errors.PSError, match="ZeroDivisionError"):
        ranks(client)[0].cut()[0].result(60)


def test_a_long_outage_or_a_close_ends_the_future(ranks, monkeypatch):
    client = Client(f"127.0.0.1:{free_port()}")
    (rank,) = ranks(client)
    future, _ = rank.cut()
    with pytest.raises(errors.FlushTimeoutError):
        rank.writer.close(0.01)
    with pytest.raises(errors.PSError, match="writer closed"):
        future.result(60)
    monkeypatch.setattr(cutter, "_OUTAGE_SECONDS", 0.1)
    with pytest.raises(errors.UnavailableError, match="the server is away"):
        ranks(client)[0].cut()[0].result(60)


def test_a_source_that_raises_fails_the_cut_and_loses_nothing(client, ranks):
    (rank,) = ranks(client)
    rank.writer.flush()
    rank.source.set([1], random_rows(1, seed=9))
    rank.writer.mark(rank.source, [1])
    rank.source.read = lambda ids: 1 / 0
    with pytest.raises(errors.PSError, match="ZeroDivisionError"):
        rank.cut()[0].result(0)
    del rank.source.read
    rank.writer.close()
    assert contents(client, "t") == rank.source.rows


def test_a_model_with_nan_gives_no_snapshot(any_client, ranks):
    (rank,) = ranks(any_client)
    rank.writer.flush()
    rank.source.set([7], np.full((1, 4), np.nan, np.float32))
    rank.writer.mark(rank.source, [7])
    with pytest.raises(errors.NonFiniteError, match="table 't', ids 7") as caught:
        rank.cut()[0].result(60)
    assert caught.value.ids == {"t": [7]}
    assert not any(snapshot.whole for snapshot in any_client.snapshots())


def test_keep_deletes_only_old_snapshots_without_a_name_a_label_or_a_reader(any_client, ranks):
    (rank,) = ranks(any_client)
    taken = {}
    with contextlib.ExitStack() as reading:
        for step in range(1, 8):
            rank.train(step)
            taken[step] = rank.cut("mine" if step == 1 else None, keep=2)[0].result(60).name
            if step == 2:
                any_client.promote("latest")
            elif step == 3:
                subscription = reading.enter_context(any_client.subscribe(label="latest"))
                wait_until(lambda reader=subscription: (reader.poll(), reader.connected)[1])
        assert [each.name for each in any_client.snapshots()] == [taken[s] for s in (1, 2, 3, 6, 7)]


@pytest.mark.slow
def test_a_writer_that_the_shard_holds_back_does_not_take_it_for_dead(client, ranks, monkeypatch):
    monkeypatch.setattr(link, "_SILENCE_SECONDS", 5.0)
    early, late = ranks(client, 2)
    for rank in (early, late):
        rank.writer.flush()
    future, _ = early.cut()
    call, past_the_limit = early.writer._sender.links[0].call, time.monotonic() + 5
    wait_until(lambda: call.heard_at > past_the_limit or call.error)
    assert "is slowing this writer" in early.writer.stats().waiting_for
    late.cut()
    assert future.result(60).whole and not early.writer.stats().errors
