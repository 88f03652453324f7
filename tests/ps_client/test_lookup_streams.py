"""Lookups over open streams. Each test holds for the blocking client and for asyncio's."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import ps_client
from ps_client import Client, Credentials, TableSchema, errors
from ps_client.lookup import transport
from ps_client.lookup.transport import StreamPool
from tests.support.calls import record_calls
from tests.support.inspecting import Inspector
from tests.support.proxy import Proxy
from tests.support.servers import wait_until

IDS = np.arange(60)
ROWS = np.arange(120, dtype=np.float32).reshape(60, 2)
OLD, NEW = "o" * 32, "n" * 32


def fill(client):
    with client.writer() as writer:
        writer.declare(TableSchema("t", 2))
        writer.put("t", IDS, ROWS, step=1)


def is_right(reader, ids=IDS, **options):
    return np.array_equal(reader.get("t", ids, **options).rows, ROWS[ids])


class OnLoop:
    """An `aio.Client` whose event loop runs in a thread, behind methods that block."""

    def __init__(self, *arguments, **options):
        self._client = ps_client.aio.Client(*arguments, **options)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __getattr__(self, name):
        def call(*arguments, **options):
            coroutine = getattr(self._client, name)(*arguments, **options)
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)

        return call

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


@pytest.fixture(params=[Client, OnLoop], ids=["blocking", "asyncio"])
def connect(request):
    with ExitStack() as readers:
        yield lambda *a, **options: readers.enter_context(request.param(*a, **options))


@pytest.fixture
def opened(monkeypatch):
    """Every stream that a client opens."""
    streams, open_ = [], StreamPool._open

    def opening(*arguments):
        stream = open_(*arguments)
        streams.extend([stream] if stream else [])
        return stream

    monkeypatch.setattr(StreamPool, "_open", opening)
    return streams


@pytest.fixture
def reader(connect, client):
    fill(client)
    return connect(client.address, client.model)


def test_lookups_in_turn_share_one_stream(reader, opened):
    assert all(is_right(reader, IDS[n:]) for n in range(20))
    assert len(opened) == 1


def test_a_request_too_large_for_a_stream_is_answered(reader):
    assert is_right(reader) and is_right(reader, np.tile(IDS, 300))


def test_a_refused_lookup_does_not_break_its_neighbours(reader):
    def read(n):
        if n % 3:
            return is_right(reader, IDS[n % 60 :])
        with pytest.raises(errors.NotFoundError, match=f"absent{n}'"):
            reader.get(f"absent{n}", [1])
        return True

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(read, range(120)))


def test_lookups_beyond_the_bound_on_streams_do_not_wait_for_one(
    connect, client, shared_server, opened, monkeypatch
):
    fill(client)
    monkeypatch.setattr(transport, "STREAMS_PER_SHARD", 2)
    refusals, take = [], StreamPool.take
    monkeypatch.setattr(StreamPool, "take", lambda *a: take(*a) or refusals.append(a))
    with Proxy(shared_server.port) as proxy, ThreadPoolExecutor(6) as threads:
        reader = connect(proxy.address, client.model)
        assert is_right(reader)
        proxy.stall()
        reads = [threads.submit(is_right, reader) for _ in range(6)]
        wait_until(lambda: len(refusals) == 4)
        proxy.resume()
        assert all(read.result() for read in reads) and len(opened) == 2


def test_a_lookup_outlasts_a_connection_that_breaks_under_it(
    connect, client, shared_server, monkeypatch
):
    fill(client)
    with Proxy(shared_server.port) as proxy, ThreadPoolExecutor(1) as threads:
        reader = connect(proxy.address, client.model)
        assert is_right(reader)
        calls = record_calls(monkeypatch)
        proxy.drop_replies()
        read = threads.submit(is_right, reader)
        wait_until(lambda: calls)
        proxy.cut()
        assert read.result()


def test_an_answer_that_came_too_late_is_not_given_to_the_next_lookup(
    connect, client, shared_server
):
    fill(client)
    with Proxy(shared_server.port) as proxy:
        reader = connect(proxy.address, client.model, timeout=1)
        assert is_right(reader)
        proxy.stall()
        with pytest.raises(errors.UnavailableError, match=f"{proxy.address}.*Deadline"):
            reader.get("t", IDS[:5])
        proxy.resume()
        assert is_right(reader, IDS[5:10])


@pytest.mark.parametrize("options", [{}, {"state": True}], ids=["rows", "state"])
def test_a_hung_shard_holds_up_only_the_lookups_that_need_it(
    connect, shared_fleet, model_name, options
):
    with Client(shared_fleet[0].address, model_name) as client:
        fill(client)
        elsewhere = IDS[client.placement().shard_of(IDS) != 0]
    reader = connect(client.address, model_name, timeout=60)
    assert is_right(reader, **options)
    begun = threading.Barrier(41)

    def read():
        begun.wait()
        return is_right(reader, **options)

    with ThreadPoolExecutor(40) as threads:
        shared_fleet[0].pause()
        try:
            held = [threads.submit(read) for _ in range(40)]
            begun.wait()
            assert all(is_right(reader, elsewhere, **options) for _ in range(30))
            assert not any(each.done() for each in held)
        finally:
            shared_fleet[0].resume()
        assert all(each.result() for each in held)


def test_a_timeout_at_one_shard_spares_the_streams_to_the_others(
    connect, shared_fleet, model_name, opened
):
    with Client(shared_fleet[0].address, model_name) as client:
        fill(client)
    reader = connect(client.address, model_name, timeout=1)
    assert is_right(reader)
    shared_fleet[0].pause()
    try:
        with pytest.raises(errors.UnavailableError, match=f"shard 0 at {client.address}"):
            reader.get("t", IDS)
    finally:
        shared_fleet[0].resume()
    assert {each.shard.address for each in opened if each.call.done()} == {client.address}


def test_closing_ends_the_lookups_under_way(connect, client, shared_server, monkeypatch):
    fill(client)
    with Proxy(shared_server.port) as proxy, ThreadPoolExecutor(1) as threads:
        reader = connect(proxy.address, client.model, timeout=600)
        assert is_right(reader)
        calls = record_calls(monkeypatch)
        proxy.stall()
        read = threads.submit(is_right, reader)
        wait_until(lambda: calls)
        reader.close()
        with pytest.raises(errors.PSError, match="the client is closed"):
            read.result(60)


def test_closing_ends_the_threads_of_the_streams(client):
    fill(client)
    before = set(threading.enumerate())
    with Client(client.address, client.model) as reader:
        assert is_right(reader)
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_an_open_stream_follows_its_model_to_another_fleet(reader, client, shared_fleet):
    assert is_right(reader)
    Inspector(client).text("move", "--to", shared_fleet[0].address, "--yes")
    with client.writer() as writer:
        writer.put("t", IDS, -ROWS, step=2)
    assert np.array_equal(reader.get("t", IDS).rows, -ROWS)


def test_a_read_by_label_goes_to_the_fallback(connect, client, shared_server, shared_fleet):
    fill(client)
    client.promote(client.create_snapshot("good").name)
    Inspector(client).text("mirror", "--to", shared_fleet[0].address)
    with Proxy(shared_server.port) as proxy:
        reader = connect(proxy.address, client.model, fallback=shared_fleet[0].address)
        assert is_right(reader, label="production")
        proxy.stall()
        assert is_right(reader, label="production")


@pytest.mark.slow
def test_lookups_go_on_after_a_restart(connect, server, opened):
    with Client(server.address) as client:
        fill(client)
    reader = connect(server.address)
    assert is_right(reader)
    assert server.stop() == 0
    server.start()
    assert is_right(reader)
    wait_until(lambda: is_right(reader) and not opened[-1].call.done())


@pytest.mark.slow
def test_a_token_that_is_withdrawn_stops_working_on_an_open_stream(connect, start_server, tmp_path):
    (tokens := tmp_path / "tokens").write_text(f"admin:{NEW}\nread:{OLD}")
    server = start_server("--token-file", tokens)
    with Client(server.address, credentials=Credentials(token=NEW)) as client:
        fill(client)
    reader = connect(server.address, credentials=Credentials(token=OLD))
    assert is_right(reader)
    tokens.write_text(f"admin:{NEW}")
    with pytest.raises(errors.UnauthenticatedError):
        wait_until(lambda: not is_right(reader))


def test_a_new_token_in_the_clients_file_gets_a_new_stream(connect, client, opened, tmp_path):
    fill(client)
    (token := tmp_path / "token").write_text(OLD)
    reader = connect(client.address, client.model, credentials=Credentials(token_file=token))
    assert is_right(reader)
    token.write_text(NEW)
    wait_until(lambda: is_right(reader) and len(opened) == 2)
    assert dict(opened[1].metadata)["authorization"] == f"Bearer {NEW}" and opened[0].call.done()


_PROGRAM = """
import asyncio, atexit, os, sys
import ps_client

class Late:
    def __del__(self):
        print(self.client.get("t", [3]).rows.tolist())
        self.client.close()

client = ps_client.Client(*sys.argv[1:])
read = lambda id_: print(client.get("t", [id_]).rows.tolist(), flush=True)
read(0)
if not (child := os.fork()):
    try:
        read(0)
    except ps_client.errors.PSError as error:
        print("forked" in str(error))
    client.close()
    sys.exit()
print(os.waitpid(child, 0)[1])
read(1)
asyncio.run(ps_client.aio.Client(*sys.argv[1:]).get("t", [0]))
atexit.register(read, 2)
late = Late()
late.client = client
"""


def test_a_program_with_open_streams_forks_and_exits(client):
    fill(client)
    command = [sys.executable, "-c", _PROGRAM, client.address, client.model]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    first, *rows = (str([row]) for row in ROWS[:4].tolist())
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [first, "True", "0", *rows]
