"""No caller uses up the server, or holds up the others."""

import asyncio
import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import grpc
import numpy as np
import psutil
import pytest

from ps_client import Client, Credentials, errors
from ps_core import limits
from ps_core.v1 import service_pb2 as rpc
from ps_server.rpc.bounds import Budget
from tests.support.raw import raw_change, raw_stub
from tests.support.servers import wait_until
from tests.support.tables import contents, put_once, random_rows

SERVICE = "/raw_embedding_streaming.v1.TrainingParameterServerService"
TOKEN = "t" * 16


def peak_mib(server):
    with open(f"/proc/{server.process.pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) >> 10 for line in status if line.startswith("VmHWM"))


@contextlib.contextmanager
def silent_calls(address, method, count, metadata=()):
    never = threading.Event()
    with grpc.insecure_channel(address) as channel:
        call = channel.stream_unary(f"{SERVICE}/{method}")
        yield [call.future(iter(never.wait, True), metadata=metadata) for _ in range(count)]
        never.set()


def test_calls_that_never_send_a_request_take_no_thread_and_lose_their_turn(start_server, tmp_path):
    (tmp_path / "tokens").write_text(f"admin:{TOKEN}")
    server = start_server("--token-file", tmp_path / "tokens")
    with Client(server.address, credentials=Credentials(token=TOKEN)) as client:
        client.create_table("t", dim=4)
        client.get("t", [1])
        threads = psutil.Process(server.process.pid).num_threads()
        with silent_calls(server.address, "GetEmbeddings", 20) as calls:
            assert {call.code() for call in calls} == {grpc.StatusCode.UNAUTHENTICATED}
        with silent_calls(
            server.address, "Scan", 70, [("authorization", f"Bearer {TOKEN}")]
        ) as calls:
            assert "did not arrive in time" in calls[0].details()
            assert not client.get("t", [1]).found.any()
            assert psutil.Process(server.process.pid).num_threads() < threads + 10
        assert client.stats()[0]["counters"]["errors"] > 20
    log = server.log_path.read_text()
    assert "refused GetEmbeddings" in log and "refused Scan" in log


def test_what_is_no_request_is_refused_by_name(server):
    with grpc.insecure_channel(server.address) as channel:
        for method in ("Write", "Subscribe", "GetEmbeddings"):
            with pytest.raises(grpc.RpcError, match=f"no request for {method}"):
                next(channel.stream_stream(f"{SERVICE}/{method}")(iter([b"\xff\xff"]), timeout=60))
    assert server.stop() == 0
    assert "Traceback" not in server.log_path.read_text()


def test_sigterm_to_any_thread_ends_the_server(server):
    os.kill(psutil.Process(server.process.pid).threads()[-1].id, signal.SIGTERM)
    assert server.process.wait(60) == 0
    assert "Traceback" not in server.log_path.read_text()


def test_a_request_must_keep_to_the_size_that_was_announced(join):
    writer = join()
    writer.send(next_bytes=1 << 20)
    assert writer.write(raw_change("t", range(1000), np.ones((1000, 1)))).sequence == 1
    writer.send(next_bytes=100)
    with pytest.raises(grpc.RpcError, match="100 bytes was announced"):
        writer.write(raw_change("t", range(1000), np.ones((1000, 1))))


def test_a_large_request_must_be_announced(join):
    with pytest.raises(grpc.RpcError, match="send `next_bytes`"):
        join().write(raw_change("t", range(20_000), np.ones((20_000, 1))))


def test_a_writer_that_must_wait_for_room_is_told_and_goes_on_when_there_is(start_server, join):
    with ThreadPoolExecutor() as pool, raw_stub(start_server().address) as stub:
        writers = {}
        for name in ("first", "second"):  # Their streams have no order, so either may get the room.
            writer = join(name, tables=[name], to=stub)
            writer.send(next_bytes=limits.MESSAGE_BYTES)
            writers[pool.submit(next, writer.call)] = writer
        notice = next(as_completed(writers, 60))
        patient, (hog,) = writers.pop(notice), writers.values()
        assert "other writers" in notice.result().waiting
        patient.begin(step=1)
        hog.leave()
        assert patient.ack().progress.step == 1


def test_a_budget_serves_in_order_and_forgets_those_who_give_up():
    async def scenario():
        budget, granted = Budget(3 * limits.MIB), []

        async def take(name, size):
            await budget.take(size * limits.MIB)
            granted.append(name)

        sizes = {"first": 2, "impatient": 2, "huge": 9, "last": 1}
        tasks = {name: asyncio.create_task(take(name, size)) for name, size in sizes.items()}
        await asyncio.sleep(0)
        tasks["impatient"].cancel()
        assert await budget.take(100) == 0
        for size, name in ((2, "huge"), (3, "last")):
            budget.give(size * limits.MIB)
            await tasks[name]
        return granted, budget.used

    assert asyncio.run(scenario()) == (["first", "huge", "last"], limits.MIB)


@pytest.mark.slow
@pytest.mark.thorough
def test_many_large_requests_and_answers_at_once_stay_within_the_documented_memory(start_server):
    server = start_server("--cache-size", "64MiB")
    with Client(server.address) as client:
        client.create_table("t", dim=limits.DIM)
    change = raw_change("t", range(120), np.ones((120, limits.DIM)))
    write = rpc.SetEmbeddingsRequest(batch={"changes": [change]}).SerializeToString()
    read = rpc.GetEmbeddingsRequest(selection={"table": "t"}, ids=bytes(8 * 120))

    def call(request):
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        method = "SetEmbeddings" if request is write else "GetEmbeddings"
        with grpc.insecure_channel(server.address, options) as channel:
            return len(channel.unary_unary(f"{SERVICE}/{method}")(request, timeout=200))

    with ThreadPoolExecutor(48) as pool:
        assert all(pool.map(call, [write] * 16 + [read.SerializeToString()] * 32))
    assert peak_mib(server) < 64 + 1024


@pytest.mark.parametrize("spread", [1, 0x9E3779B97F4A7C15], ids=["dense", "hashed"])
def test_a_scan_finds_the_few_rows_among_many_deleted_ones(client, spread):
    ids = np.sort((np.arange(60_000, dtype=np.uint64) * np.uint64(spread)).view(np.int64))
    client.create_table("t", dim=1)
    rows = put_once(client, "t", ids, random_rows(len(ids), 1))
    client.create_snapshot("writes the rows back")
    kept = ids[[20_000, 20_001, 45_000]]
    with client.writer() as writer:
        writer.delete("t", np.setdiff1d(ids, kept))
    client.create_snapshot("and the deletes")
    assert contents(client, "t", snapshot="and the deletes") == {i: rows[i] for i in kept.tolist()}


def test_the_disk_of_a_dropped_table_comes_back_even_if_the_server_is_killed_first(server):
    def megabytes():
        return sum(path.stat().st_size for path in server.data_dir.glob("rows/*/*.sst")) >> 20

    with Client(server.address) as client:
        for name in ("dropped", "kept"):
            client.create_table(name, dim=1024)
        put_once(client, "dropped", range(3000), random_rows(3000, 1024))
        kept = put_once(client, "kept", range(10), random_rows(10, 1024))
        client.create_snapshot("writes the rows back")
        client.delete_snapshot("writes the rows back")
        assert megabytes() >= 11
        client.drop_table("dropped")
        server.kill()
        server.start()
        wait_until(lambda: client.stats()[0]["gauges"]["rocksdb_bytes"] < 1 << 20)
        assert contents(client, "kept") == kept
        with pytest.raises(errors.NotFoundError):
            client.get("dropped", [1])
        server.stop()
    assert megabytes() == 0
