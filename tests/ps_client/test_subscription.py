"""The Followable promise."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ps_client import Client, errors, events
from ps_core.quantize import encode_rows
from tests.support.servers import wait_until
from tests.support.tables import DictSource, Mirror, as_dict, contents, put_once, random_rows

SHORT_LOG = ("--log-size", "256KiB", "--changes-size", "64KiB")


def churn(client, steps, expected, dim=4):
    """Each step rewrites some rows and deletes others."""
    with client.writer() as writer:
        for step in steps:
            ids = np.random.default_rng(step).integers(0, 3000, 400)
            rows = random_rows(400, dim, seed=step)
            writer.put("t", ids, rows, step)
            writer.delete("t", ids[:40])
            writer.flush()
            expected.update(as_dict(ids, rows))
            for gone in ids[:40].tolist():
                expected.pop(gone, None)
    return expected


def test_a_copy_joins_the_live_tail_with_no_gap_and_no_step_back(any_client):
    any_client.create_table("t", dim=256)
    expected = put_once(any_client, "t", range(12_000), random_rows(12_000, 256), step=0)
    writing = threading.Thread(target=churn, args=(any_client, range(1, 40), expected, 256))
    writing.start()
    with any_client.subscribe() as subscription:
        mirror = Mirror().follow(subscription, 39)
    writing.join()
    assert mirror.tables == {"t": expected}
    newest = np.zeros(12_000, np.int64)
    for event in mirror.seen(events.Changes):
        assert (event.batch.steps >= newest[event.batch.ids]).all()
        newest[event.batch.ids] = event.batch.steps


def test_a_cursor_resumes_without_a_copy_across_a_restart(server):
    with Client(server.address) as client:
        client.create_table("t", dim=4)
        expected = churn(client, [1, 2], {})
        with client.subscribe() as subscription:
            mirror = Mirror().follow(subscription, 2)
        churn(client, [3], expected)
        server.kill()
        server.start()
        with client.subscribe(cursor=subscription.cursor) as resumed:
            mirror.follow(resumed, 3)
            assert server.stop() == 0
            server.start()
            churn(client, [4], expected)
            assert mirror.follow(resumed, 4).tables == {"t": expected}
        assert len(mirror.seen(events.CopyStarted)) == 1 and resumed.errors


def test_a_follower_away_past_the_retention_is_told_and_drops_deleted_rows(start_server):
    with Client(start_server(*SHORT_LOG).address) as client:
        client.create_table("t", dim=4)
        expected = churn(client, [1], {})
        with client.subscribe() as subscription:
            mirror = Mirror().follow(subscription, 1)
        churn(client, range(2, 80), expected)
        with client.subscribe(cursor=subscription.cursor) as resumed:
            assert mirror.follow(resumed, 79).tables == {"t": expected}
        assert mirror.seen(events.Resynced)[-1].reason == "log_trimmed"
        assert client.stats()[0]["gauges"]["log_bytes"] < 2 * 256 * 1024


@pytest.mark.slow
def test_a_follower_that_does_not_read_never_holds_up_a_writer(start_server):
    with Client(start_server("--log-size", "2MiB").address) as client:
        client.create_table("t", dim=512)
        with client.subscribe(name="asleep") as subscription:
            wait_until(lambda: subscription.connected)
            expected = churn(client, range(1, 120), {}, dim=512)
            assert client.stats()[0]["followers"][0]["lag_records"] > 0
            assert Mirror().follow(subscription, 119).tables == {"t": expected}


def test_an_empty_replacement_server_never_empties_a_follower(server):
    with Client(server.address) as client:
        client.create_table("t", dim=4)
        before = churn(client, [1], {})
        with client.subscribe() as subscription:
            mirror = Mirror().follow(subscription, 1)
            server.wipe()
            server.start()
            client.create_table("t", dim=4)
            added = put_once(client, "t", [-1], random_rows(1), step=2)
            assert mirror.follow(subscription, 2).tables == {"t": before | added}
            assert mirror.seen(events.Resynced)[-1].reason == "history_lost"

            source = DictSource()
            source.set(range(50), random_rows(50))
            source.step = 3
            with client.writer() as writer:
                writer.track(source)
                writer.advance(3)
            assert mirror.follow(subscription, 3).tables == {"t": source.rows}


def test_a_replacement_server_is_believed_at_the_next_full_copy(server):
    with Client(server.address) as client:
        client.create_table("t", dim=4)
        churn(client, [1], {})
        with client.subscribe() as subscription:
            mirror = Mirror().follow(subscription, 1)
            server.wipe()
            server.start()
            client.create_table("t", dim=4)
            expected = churn(client, [2], {})
            mirror.follow(subscription, 2)
        churn(client, [3], expected)
        with client.subscribe(cursor=subscription.cursor, copy=True) as again:
            assert mirror.follow(again, 3).tables == {"t": expected}


def test_filters_take_suffixes_and_tables_yet_to_come(any_client):
    for name in ("bags.a", "bags.b"):
        any_client.create_table(name, dim=4)
    with any_client.subscribe(["a", "c"]) as subscription:
        mirror = Mirror().follow(subscription, None)
        any_client.create_table("bags.c", dim=4)
        with any_client.writer() as writer:
            for name in ("bags.a", "bags.b", "bags.c"):
                writer.put(name, range(9), random_rows(9), step=1)
        assert set(mirror.follow(subscription, 1).tables) == {"bags.a", "bags.c"}
        any_client.drop_table("bags.a")
        put_once(any_client, "bags.c", [1], random_rows(1), step=2)
        assert mirror.follow(subscription, 2).tables == {"bags.c": contents(any_client, "c")}


def test_half_a_row_is_never_published(client):
    client.create_table("t", dim=4)
    rows = random_rows(3)
    with client.subscribe() as subscription, client.writer() as writer:
        mirror = Mirror().follow(subscription, None)
        for step, column in ((1, 0), (2, 2)):
            writer.put("t", range(3), rows[:, column : column + 2], step, column=column)
            writer.flush()
            published = mirror.follow(subscription, step).tables["t"]
            assert published == ({} if step == 1 else as_dict(range(3), rows))


def test_twenty_followers_share_one_encoding_of_each_kind(server):
    encodings = ["exact", "float16", "int8", "int4"] * 5
    with Client(server.address) as client:
        client.create_table("t", dim=4)
        subscriptions = [client.subscribe(encoding=encoding) for encoding in encodings]
        mirrors = [Mirror().follow(subscription, None) for subscription in subscriptions]
        with ThreadPoolExecutor(20) as pool:
            caught_up = pool.map(lambda m, s: m.follow(s, 10), mirrors, subscriptions)
            expected = churn(client, range(1, 11), {})
            rows = np.frombuffer(b"".join(expected.values()), np.float32).reshape(-1, 4)
            for mirror, encoding in zip(caught_up, encodings, strict=True):
                assert mirror.tables["t"] == as_dict(expected, encode_rows(rows, encoding))
        counters = client.stats()[0]["counters"]
        assert counters["encodings_shared"] == 4 * counters["encodings_made"]


def test_changes_only_skips_the_rows_of_a_copy(client):
    client.create_table("t", dim=4)
    put_once(client, "t", [1], random_rows(1), step=1)
    with client.subscribe(changes_only=["t"]) as subscription:
        mirror = Mirror().follow(subscription, 1)
        later = put_once(client, "t", [2], random_rows(1), step=2)
        assert mirror.follow(subscription, 2).tables == {"t": later}


def test_a_bad_cursor_is_an_error(client):
    with pytest.raises(errors.InvalidInputError, match="cursor"):
        client.subscribe(cursor="yesterday")
    with client.subscribe(cursor="1.AAAA") as subscription:
        with pytest.raises(errors.InvalidInputError, match="cursor"):
            next(subscription)


@pytest.mark.parametrize("method", ["_start", "_follow"])
def test_a_failure_on_one_of_its_threads_is_raised_to_the_reader(client, monkeypatch, method):
    monkeypatch.setattr(f"ps_client.subscription.Subscription.{method}", lambda *_: 1 / 0)
    with client.subscribe() as subscription:
        with pytest.raises(errors.PSError, match="ZeroDivisionError"):
            subscription.poll(60)
