"""Changed ids: what a follower gets when the log has moved on, or when it changes snapshots."""

import itertools

import grpc
import numpy as np
import pytest

from ps_client import Client, errors, events
from ps_core.v1 import service_pb2 as rpc
from tests.support.raw import raw_stub
from tests.support.servers import ServerProcess
from tests.support.tables import Mirror, as_dict, contents, put_once, random_rows

DIM = 64
SHORT_LOG = ("--log-size", "256KiB")


@pytest.fixture(scope="module")
def short_log(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short") / "data"
    server = ServerProcess(folder, *SHORT_LOG, "--changes-size", "256KiB")
    yield server.start()
    server.kill()


@pytest.fixture
def client(short_log, model_name):
    with Client(short_log.address, model_name) as client:
        client.create_table("t", dim=DIM)
        yield client


def change(client, expected, steps, among=200, count=100):
    """Each step rewrites and deletes some of the first rows. Returns the ids that it touched."""
    touched = set()
    with client.writer() as writer:
        for step in steps:
            ids = np.random.default_rng(step).choice(among, count, replace=False)
            rows = random_rows(count, DIM, seed=step)
            writer.put("t", ids, rows, step)
            writer.delete("t", ids[:5])
            writer.flush()
            expected.update(as_dict(ids[5:], rows[5:]))
            for gone in ids[:5].tolist():
                expected.pop(gone, None)
            touched.update(ids.tolist())
    return touched


def follow(client, mirror, cursor, step, **options):
    """Returns the new cursor, and each id that came, as often as it came."""
    mirror.history.clear()
    with client.subscribe(cursor=cursor, **options) as subscription:
        mirror.follow(subscription, step)
    batches = [event.batch for event in mirror.seen(events.Changes)]
    return subscription.cursor, sorted(i for b in batches for i in (*b.ids, *b.deleted))


def test_a_late_follower_gets_each_changed_row_and_delete_once_even_after_a_restart(start_server):
    server, mirror = start_server(*SHORT_LOG), Mirror()
    with Client(server.address) as client:
        client.create_table("t", dim=DIM)
        expected = put_once(client, "t", range(1000), random_rows(1000, DIM), step=0)
        change(client, expected, [1], among=1000)  # in the same generation as what comes next
        cursor, _ = follow(client, mirror, None, 1)
        touched = change(client, expected, range(2, 30))
        server.kill()
        server.start()
        _, came = follow(client, mirror, cursor, 29)
    assert came == sorted(touched) and mirror.tables == {"t": expected}
    assert not mirror.seen(events.Resynced | events.CopyStarted)


def test_it_hears_of_tables_that_came_went_grew_or_were_replaced(client):
    for name in ("gone", "replaced", "grown"):
        client.create_table(name, dim=4, num_rows=10)
        put_once(client, name, [1, 2], random_rows(2))
    cursor, _ = follow(client, mirror := Mirror(), None, 1)
    client.drop_table("gone")
    client.drop_table("replaced")
    client.create_table("grown", dim=4, num_rows=20)
    for name in ("new", "replaced"):
        client.create_table(name, dim=4)
        put_once(client, name, [3], random_rows(1))
    change(client, {}, range(2, 20))
    follow(client, mirror, cursor, 19, table_changes=True)
    assert mirror.tables == {t.name: contents(client, t.name) for t in client.tables()}
    assert {event.table.name for event in mirror.seen(events.CopyStarted)} == {"new", "replaced"}
    assert [event.table.num_rows for event in mirror.seen(events.TableChanged)] == [20]


def test_a_busy_model_loses_its_own_history_and_not_an_idle_ones(client, short_log, model_name):
    expected = put_once(client, "t", range(500), random_rows(500, DIM), step=0)
    cursor, _ = follow(client, mirror := Mirror(), None, 0)
    touched = change(client, expected, [1])
    with Client(short_log.address, f"{model_name}-busy") as busy:
        busy.create_table("t", dim=1)
        busy_cursor, _ = follow(busy, busy_mirror := Mirror(), None, None)
        for step in range(4):
            put_once(busy, "t", range(10_000), random_rows(10_000, 1, seed=step), step)
        follow(busy, busy_mirror, busy_cursor, 3)
        assert busy_mirror.seen(events.Resynced)[0].reason == "log_trimmed"
        assert busy_mirror.tables == {"t": contents(busy, "t")}
        assert busy.stats()[0]["gauges"]["changed_ids_bytes"] <= 256 << 10
    assert follow(client, mirror, cursor, 1)[1] == sorted(touched)
    assert mirror.tables == {"t": expected}


@pytest.mark.parametrize("offset", [20, -9])
def test_damaged_changed_ids_give_a_full_copy(client, short_log, offset):
    expected = put_once(client, "t", range(300), random_rows(300, DIM), step=0)
    cursor, _ = follow(client, mirror := Mirror(), None, 0)
    before = set((short_log.data_dir / "changes").iterdir())
    change(client, expected, range(1, 20))
    client.create_snapshot("forces a write-back")
    for path in set((short_log.data_dir / "changes").iterdir()) - before:
        data = bytearray(path.read_bytes())
        data[offset % len(data)] ^= 1
        path.write_bytes(data)
    follow(client, mirror, cursor, 19)
    assert mirror.tables == {"t": expected} and mirror.seen(events.Resynced)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_follower_slower_than_the_log_still_moves_forward_in_whole_steps(start_server):
    """Between two of its events, the writer outruns the whole log."""
    wide, rows = 4096, 1500
    with Client(start_server("--log-size", "4MiB").address) as client, client.writer() as writer:
        client.create_table("t", dim=wide)
        writer.put("t", range(rows), np.zeros((rows, wide), np.float32), 0)
        writer.flush()
        steps, truth = itertools.count(1), {0: np.zeros(rows)}

        def write():
            step = next(steps)
            ids = np.random.default_rng(step).choice(rows, 300, replace=False)
            truth[step] = truth[step - 1].copy()
            truth[step][ids] = step
            writer.put("t", ids, np.full((300, wide), step, np.float32), step)
            writer.flush()

        held, reached = np.full(rows, -1.0), []
        with client.subscribe() as subscription:
            while len(reached) < 2:
                match subscription.poll(60):
                    case events.Changes(batch=batch):
                        assert (batch.rows[:, 0] >= held[batch.ids]).all()
                        held[batch.ids] = batch.rows[:, 0]
                        write()
                    case events.Position(progress, loading=False):
                        assert (held >= truth[progress.step]).all()
                        reached.append(progress.step)
                assert len(truth) < 200
        assert client.stats()[0]["counters"]["full_copies"] == 1


def test_a_switch_between_any_two_snapshots_moves_only_what_changed_between_them(client):
    expected = put_once(client, "t", range(1000), random_rows(1000, DIM), step=0)
    states, touched = [], [set()]
    for step in range(4):
        if step == 2:
            client.create_table("late", dim=4)
        if step:
            touched.append(change(client, expected, [step], among=1000, count=40))
        client.create_snapshot(f"s{step}")
        states.append({"t": dict(expected)} | ({"late": {}} if step >= 2 else {}))
    change(client, expected, [9], among=1000)
    cursor, _ = follow(client, mirror := Mirror(), None, 0, snapshot="s0")
    for old, new in itertools.pairwise([0, 1, 3, 2, 0, 3, 3, 1]):
        cursor, came = follow(client, mirror, cursor, new, snapshot=f"s{new}")
        assert mirror.tables == states[new]
        assert came == sorted(set().union(*touched[min(old, new) + 1 : max(old, new) + 1]))
    follow(client, mirror, cursor, 9)
    assert mirror.tables == {"t": expected, "late": {}}


def test_a_switch_that_was_cut_short_can_turn_back(client):
    expected = put_once(client, "t", range(100), random_rows(100, DIM), step=0)
    client.create_snapshot("old")
    put_once(client, "t", range(50, 150), random_rows(100, DIM, seed=1), step=1)
    client.create_snapshot("new")
    cursor, _ = follow(client, mirror := Mirror(), None, 0, snapshot="old")
    with client.subscribe(cursor=cursor, snapshot="new") as subscription:
        mirror.apply(subscription.poll(60), subscription.placement)
    assert mirror.tables != {"t": expected}
    follow(client, mirror, subscription.cursor, 0, snapshot="old")
    assert mirror.tables == {"t": expected}


def test_the_changes_since_a_snapshot_are_listed_until_the_table_is_replaced(client, short_log):
    put_once(client, "t", range(300), random_rows(300, DIM), step=0)
    client.create_snapshot("s")
    touched = change(client, {}, range(1, 12), count=50)
    request = rpc.ListChangesRequest(
        model=client.model, table="t", snapshot="s", first=10, last=150, modulus=2, remainder=1
    )
    with raw_stub(short_log.address) as stub:
        listed = np.frombuffer(stub.ListChanges(request).ids, np.int64).tolist()
        assert listed == sorted(i for i in touched if 10 <= i <= 150 and i % 2)
        client.rollback("s")
        with pytest.raises(grpc.RpcError, match="compare digests"):
            stub.ListChanges(request)
    with pytest.raises(errors.NotFoundError, match="no snapshot"):
        client.subscribe(snapshot="absent").poll(60)
