"""A distant writer sends its large batches side by side, each over a call of its own."""

import itertools
import os

import grpc
import numpy as np
import pytest

from ps_client import Client, Credentials
from ps_client.writer import call
from ps_core.v1 import service_pb2 as rpc
from tests.support.proxy import Proxy
from tests.support.raw import RawWriter, raw_change, raw_stub
from tests.support.tables import DictSource, as_dict, contents, random_rows

ROWS, DIM = 3000, 1024


@pytest.fixture
def side_calls(monkeypatch):
    """Makes loopback count as distant, and collects the status of each side call."""
    statuses, on_end = [], call.WriteCall._on_side_call_end
    monkeypatch.setattr(call, "_FAR_SECONDS", 0)
    monkeypatch.setattr(
        call.WriteCall,
        "_on_side_call_end",
        lambda self, ended: (statuses.append(ended.code()), on_end(self, ended)),
    )
    return statuses


@pytest.fixture
def source():
    source = DictSource(dim=DIM)
    source.set(range(ROWS), random_rows(ROWS, DIM))
    return source


def test_a_snapshot_behind_side_calls_has_all_their_rows(any_client, source, side_calls):
    with any_client.writer(paced=True) as writer:
        writer.track(source)
        snapshot = writer.cut(1).result(60)
    assert contents(any_client, "t", snapshot=snapshot.name) == source.rows
    assert side_calls.count(grpc.StatusCode.OK) >= 2 and writer.stats().errors == 0


def test_batches_on_side_calls_outlive_a_broken_connection(
    shared_server, client, source, side_calls
):
    read, reads = source.read, itertools.count()
    with Proxy(shared_server.port) as proxy, Client(proxy.address, client.model).writer() as writer:
        source.read = lambda ids: (next(reads) == 6 and proxy.cut(), read(ids))[1]
        writer.track(source)
        writer.flush()
    assert contents(client, "t") == source.rows
    assert side_calls and writer.stats().errors


def test_a_writer_does_without_side_calls_on_a_shard_that_has_no_room_for_them(
    start_server, tmp_path, source, side_calls
):
    (tmp_path / "tokens").write_text(f"write(mine):{'t' * 16}\nread:{'r' * 16}")
    server = start_server("--max-writers", 1, "--token-file", tmp_path / "tokens")
    with Client(server.address, "mine", credentials=Credentials(token="t" * 16)) as client:
        with client.writer() as writer:
            writer.track(source)
            writer.flush()
        assert contents(client, "t") == source.rows
    assert grpc.StatusCode.RESOURCE_EXHAUSTED in side_calls


@pytest.fixture
def raw(shared_server, model_name):
    with raw_stub(shared_server.address) as stub:
        writer = RawWriter(stub, model_name)
        yield stub, writer
        writer.leave()


def announce(writer, request):
    ticket = os.urandom(16)
    writer.send(next_bytes=request.ByteSize(), ticket=ticket)
    return rpc.WriteRequest(ticket=ticket), request


def large_batch(sequence, **fields):
    change = raw_change("t", range(20_000), np.full((20_000, 1), sequence))
    return rpc.WriteRequest(batch={"sequence": sequence, "changes": [change], **fields})


def test_batches_are_stored_in_the_order_of_their_announcements(raw, client):
    stub, writer = raw
    announced = [announce(writer, large_batch(sequence)) for sequence in (1, 2, 3)]
    for requests in reversed(announced):  # each is taken in while the earlier ones are missing
        assert list(stub.Write(iter(requests), timeout=60)) == []
    assert [writer.ack().sequence for _ in announced] == [1, 2, 3]
    assert contents(client, "t") == as_dict(range(20_000), np.full((20_000, 1), 3, np.float32))


@pytest.mark.parametrize(
    "request_",
    [large_batch(1, cut={"step": 1}), rpc.WriteRequest(hello={"model": "other", "protocol": 2})],
    ids=["marker", "hello"],
)
def test_a_side_call_carries_only_plain_batches(raw, request_):
    stub, writer = raw
    list(stub.Write(iter(announce(writer, request_)), timeout=60))
    with pytest.raises(grpc.RpcError, match="not by a side call"):
        writer.ack()


def test_a_side_call_that_ends_early_fails_the_stream(raw):
    stub, writer = raw
    list(stub.Write(iter(announce(writer, large_batch(1))[:1]), timeout=60))
    with pytest.raises(grpc.RpcError, match="ended without its batch"):
        writer.ack()
