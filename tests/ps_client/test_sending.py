"""A writer that is behind, held back, raced or deserted."""

import contextlib
import random
import threading
import time

import numpy as np
import pytest

from ps_client import Client, errors
from ps_client.writer import sender
from tests.support.servers import wait_until
from tests.support.tables import DictSource, contents, random_rows


def abandon(*writers):
    for writer in writers:
        with contextlib.suppress(errors.PSError):
            writer.close(0.01)


def test_a_writer_that_overflows_during_every_full_send_delivers_whole_steps(client):
    source, ids = DictSource(dim=4096), np.arange(200)  # several batches
    writer = client.writer(paced=True, dirty_limit=50)
    read, training = source.read, True

    def train():
        with source.lock:
            source.step += 1
            source.set(ids, np.full((len(ids), 4096), source.step, np.float32))
        writer.mark(source, ids)
        writer.advance(source.step)

    def read_and_fall_behind(wanted):
        batch = read(wanted)
        if training:
            train()
        return batch

    source.read = read_and_fall_behind
    with writer:
        writer.track(source)
        train()
        step = 0
        for _ in range(3):
            wait_until(lambda last=step: (client.progress().step or 0) > last)
            step = client.progress().step
            assert client.get("t", ids, columns=(0, 1)).rows.min() >= step
        training = False
    assert writer.stats().full_sends >= 3


def test_fresh_rows_overtake_a_full_send_and_all_keep_to_the_rate(any_client):
    source, rate = DictSource(dim=16), 4000
    source.set(range(20_000), random_rows(20_000, 16))  # which would take several minutes
    began = time.monotonic()
    writer = any_client.writer(paced=True, max_bytes_per_second=rate)
    writer.track(source)
    writer.advance(0)
    for step in (1, 2):
        sent = writer.stats().rows_sent
        wait_until(lambda before=sent: writer.stats().rows_sent > before + 10)
        fresh = np.full((1, 16), step, np.float32)
        source.set([19_999], fresh)
        writer.mark(source, [19_999])
        writer.advance(step)
        wait_until(lambda row=fresh: (any_client.get("t", [19_999]).rows == row).all())
    assert any_client.table("t").loading
    assert writer.stats().bytes_sent <= rate * (time.monotonic() - began + 0.5)
    wait_until(lambda: "max_bytes_per_second" in writer.stats().waiting_for)
    abandon(writer)


@pytest.mark.parametrize("rate", [0, -1, float("nan"), "1MiB"])
def test_a_rate_must_be_a_positive_number(client, rate):
    with pytest.raises(errors.InvalidInputError, match="max_bytes_per_second"):
        client.writer(max_bytes_per_second=rate)


def test_lag_rises_while_a_source_is_stuck_and_the_log_says_so(client, monkeypatch, caplog):
    monkeypatch.setattr(sender, "_STALL_SECONDS", 0.1)
    source = DictSource()
    with client.writer(paced=True) as writer:
        writer.track(source)
        writer.flush()
        assert (writer.stats().lag_seconds, writer.stats().waiting_for) == (0, None)
        writer.mark(source, [1])
        assert "advance()" in writer.stats().waiting_for
        with source.lock:
            writer.advance(1)
            wait_until(lambda: "behind: rows are being read from their source" in caplog.text)
            assert writer.stats().lag_seconds >= 0.1
        writer.flush()
        assert writer.stats().lag_seconds == 0


@pytest.mark.parametrize("unsent", [False, True])
def test_close_fails_on_a_server_that_has_gone_only_if_rows_are_unsent(
    server, monkeypatch, caplog, unsent
):
    monkeypatch.setattr(sender, "_PARTING_SECONDS", 0.1)
    with Client(server.address) as client:
        client.create_table("t", 4)
        writer = client.writer()
        writer.put("t", [1], random_rows(1), step=1)
        wait_until(lambda: writer.stats().rows_sent)
        server.kill()
        if unsent:
            writer.put("t", [2], random_rows(1), step=1)
            with pytest.raises(errors.FlushTimeoutError, match="1 changed rows"):
                writer.close(0.5)
        else:
            writer.close(None)
            assert "all changes were delivered" in caplog.text


@pytest.mark.slow
def test_a_flush_outlasts_its_timeout_while_rows_are_acknowledged(any_client):
    source = DictSource(dim=16)
    source.set(range(300), random_rows(300, 16))  # for 3 s, in batches of 0.1 s
    with any_client.writer(max_bytes_per_second=8000) as writer:
        writer.flush()
        writer.track(source)
        writer.flush(1.5)
        assert contents(any_client, "t") == source.rows


@pytest.mark.parametrize("method", ["read", "start_read"])
def test_a_read_that_fails_for_a_while_is_repeated(client, method):
    source, failures = DictSource(), [errors.ExhaustedError("no memory")] * 3
    source.set(range(100), random_rows(100))
    read = source.read

    def failing(ids):
        if failures:
            raise failures.pop()
        return read(ids)

    source.read = failing
    if method == "start_read":
        source.start_read = lambda ids: (lambda batch: lambda: batch)(failing(ids))
    with client.writer() as writer:
        writer.track(source)
        writer.flush()
    assert contents(client, "t") == source.rows
    assert writer.stats().last_error == "no memory"


@pytest.mark.parametrize(
    "target", ["sender.Sender._start_links", "link.Link._run", "link.Link._on_ack"]
)
def test_a_failure_on_any_thread_is_raised_by_flush(client, monkeypatch, target):
    monkeypatch.setattr(f"ps_client.writer.{target}", lambda *_: 1 / 0)
    writer = client.writer()
    with pytest.raises(errors.PSError, match="streaming failed: ZeroDivisionError"):
        writer.flush()
    abandon(writer)


def test_a_step_without_rows_counts_as_lag_too(server):
    with Client(server.address) as client:
        writer = client.writer()
        writer.flush()
        server.kill()
        writer.advance(1)
        wait_until(lambda: "cannot reach" in writer.stats().waiting_for)
        assert writer.stats().lag_seconds > 0
        abandon(writer)


@pytest.mark.parametrize("seed", range(4))
def test_of_two_runs_that_race_on_a_fleet_one_wins_and_the_other_waits(
    shared_fleet, model_name, seed
):
    with Client(shared_fleet[0].address, model_name) as client:
        client.create_table("t", 1)
        runs = {run: [client.writer(run, rank=r, world_size=3) for r in range(3)] for run in "ab"}
        writers, start = [*runs["a"], *runs["b"]], threading.Barrier(6)

        def write(writer):
            start.wait()
            writer.put("t", range(50), [[ord(writer.run)]] * 50)
            writer.advance(1)

        threads = [threading.Thread(target=write, args=(writer,)) for writer in writers]
        random.Random(seed).shuffle(threads)
        for thread in threads:
            thread.start()
        wait_until(lambda: client.progress().step == 1)
        winner = client.progress().run
        losers = runs["b" if winner == "a" else "a"]
        wait_until(lambda: all("belongs to run" in str(w.stats().last_error) for w in losers))
        assert (client.get("t", range(50)).rows == ord(winner)).all()
        assert {w["run"] for shard in client.stats() for w in shard["writers"]} == {winner}
        for writer in runs[winner]:
            writer.close()
        for writer in losers:
            writer.close()
        assert (client.get("t", range(50)).rows == ord(losers[0].run)).all()
        assert not any(writer.error for writer in writers)


@pytest.mark.slow
def test_a_first_shard_that_is_away_holds_up_no_claim_on_the_others(start_fleet):
    shards, source = start_fleet([1, 1]), DictSource()
    source.set(range(100), random_rows(100))
    shards[0].kill()
    with Client(shards[1].address) as client, client.writer() as writer:
        writer.track(source)
        writer.advance(1)
        others = client.placement().shard_of(range(100)).sum()
        wait_until(lambda: writer.stats().rows_sent == others)
        shards[0].start()
        writer.flush()
        assert contents(client, "t") == source.rows


def test_reads_that_can_be_started_are_started_together_and_never_sent_stale(client):
    sources, calls = [DictSource(name, dim=4096) for name in "ab"], []
    writer = client.writer(paced=True)

    def starter(source):
        def start_read(ids):
            batch = source.read(ids)
            calls.append("start")

            def finish():
                if "finish" not in calls:  # this row's old value has been read ahead
                    sources[1].set([99], np.ones((1, 4096), np.float32))
                    writer.mark(sources[1], [99])
                    writer.advance(1)
                calls.append("finish")
                return batch

            return finish

        return start_read

    with writer:
        for source in sources:
            source.set(range(100), random_rows(100, 4096))
            source.start_read = starter(source)
            writer.track(source)
        writer.advance(0)
        wait_until(lambda: writer.stats().delivered_step == 1)
    assert calls[:5] == ["start"] * 4 + ["finish"]
    assert [contents(client, name) for name in "ab"] == [source.rows for source in sources]


def test_a_source_that_is_not_tracked_is_refused_by_its_table(client):
    with client.writer() as writer:
        with pytest.raises(errors.InvalidInputError, match=r"table 't'.*track"):
            writer.mark(DictSource(), [1])
        with pytest.raises(errors.InvalidInputError, match=r"table 't'.*track"):
            writer.resend(DictSource())
