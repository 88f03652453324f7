"""The proto as a client in another language meets it."""

import grpc
import numpy as np
import pytest

from ps_client import Client, errors
from ps_core import limits
from ps_core.v1 import data_pb2
from ps_core.v1 import service_pb2 as rpc
from tests.support.raw import raw_change, raw_stub, set_rows
from tests.support.servers import wait_until
from tests.support.tables import contents

Code = grpc.StatusCode


def failure(call, *arguments):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments)
    return caught.value.code(), caught.value.details()


def test_unary_calls_need_no_writer(stub, client):
    client.create_table("t", dim=2)
    hello = {"model": client.model}
    set_rows(stub, hello, 0, raw_change("t", [1, 2, 1], [[1, 1], [2, 2], [3, 3]]))
    stub.DeleteEmbeddings(rpc.DeleteEmbeddingsRequest(hello=hello, table="t", ids=[2]))
    assert contents(client, "t") == {1: np.float32([3, 3]).tobytes()}
    assert client.stats()[0]["writers"] == []


@pytest.mark.parametrize(
    ("bad", "code", "cause"),
    [
        (raw_change("t", [1], [[1]]), Code.INVALID_ARGUMENT, "width 2, not 1"),
        (raw_change("t", [1], [[1]], column=2), Code.INVALID_ARGUMENT, "do not fit"),
        (raw_change("t", [1], [[1, 1]], dtype="DATA_TYPE_INT32"), Code.INVALID_ARGUMENT, "int32"),
        (raw_change("t", [1], [[1, 1]], dtype=99), Code.INVALID_ARGUMENT, "DataType"),
        (raw_change("t", [1, 2], [[1, 1]]), Code.INVALID_ARGUMENT, "take 16 bytes, but 8"),
        (raw_change("t", [1], [[1, 1]], steps=b"123"), Code.INVALID_ARGUMENT, "packed int64"),
        (raw_change("t", [1], [[1, 1]], steps=b"\xff" * 8), Code.INVALID_ARGUMENT, "below 0"),
        (raw_change("t", [1], [[1, 1]], raw_ids=bytes(8)), Code.INVALID_ARGUMENT, "raw_ids=True"),
        (raw_change("t", [10], [[1, 1]]), Code.INVALID_ARGUMENT, "id 10 is outside"),
        (raw_change("", [1], [[1, 1]]), Code.INVALID_ARGUMENT, "non-empty"),
        (raw_change("u", [1], [[1, 1]]), Code.NOT_FOUND, "did you mean 't'"),
    ],
)
def test_a_bad_change_stores_nothing_of_its_batch(stub, client, bad, code, cause):
    client.create_table("t", dim=2, num_rows=10)
    good = raw_change("t", [0], [[1, 1]])
    status, message = failure(set_rows, stub, {"model": client.model}, 0, good, bad)
    assert status == code and cause in message
    assert contents(client, "t") == {} and client.stats()[0]["writers"] == []
    set_rows(stub, {"model": client.model}, 0, good)
    assert list(contents(client, "t")) == [0]


@pytest.mark.parametrize(
    "schema",
    [
        {"name": "a\nb"},
        {"name": "x" * (limits.NAME_BYTES + 1)},
        {"dim": 0},
        {"dim": limits.DIM + 1},
        {"num_rows": -1},
        {"dtype": "DATA_TYPE_INT8"},
        {"shape": {"sizes": [2**62, 2**62]}},
    ],
)
def test_a_bad_schema_is_refused(stub, client, schema):
    schema = {"name": "t", "dim": 2, "dtype": data_pb2.DATA_TYPE_FLOAT32} | schema
    request = rpc.CreateTableRequest(model=client.model, schema=schema)
    assert failure(stub.CreateTable, request)[0] == Code.INVALID_ARGUMENT
    assert client.tables() == []


def test_the_server_refuses_non_finite_rows_itself(stub, client):
    client.create_table("t", dim=1)
    ack = set_rows(stub, {"model": client.model}, 0, raw_change("t", [1, 2], [[np.nan], [2]]))
    assert np.frombuffer(ack.refusals[0].ids, np.int64).tolist() == [1]
    assert list(contents(client, "t")) == [2]


def test_a_stream_begins_with_a_hello_and_writes_only_what_it_claimed(stub, client):
    client.create_table("t", dim=1)
    batch = rpc.WriteRequest(batch={"sequence": 1, "changes": [raw_change("t", [1], [[1]])]})
    hello = rpc.WriteRequest(hello={"model": client.model, "run": "r", "writer": client.model})
    hello.hello.protocol = 2
    assert "begins with a Hello" in failure(list, stub.Write(iter([batch])))[1]
    assert "not claimed" in failure(list, stub.Write(iter([hello, batch])))[1]


def test_a_writer_of_protocol_1_is_told_to_upgrade(stub, client):
    hello = rpc.WriteRequest(hello={"model": client.model, "run": "r", "writer": client.model})
    assert "upgrade the client" in failure(list, stub.Write(iter([hello])))[1]


def test_a_shard_refuses_rows_that_are_not_its_own(shared_fleet, model_name):
    with Client(shared_fleet[0].address, model_name) as client:
        client.create_table("t", dim=1)
        ids = np.arange(50)
        with raw_stub(shared_fleet[0].address) as stub:
            change = raw_change("t", ids, np.ones((50, 1)))
            read = rpc.GetEmbeddingsRequest(
                selection={"model": model_name, "table": "t"}, ids=ids.tobytes()
            )
            for status, message in (
                failure(set_rows, stub, {"model": model_name}, 0, change),
                failure(stub.GetEmbeddings, read),
            ):
                assert status == Code.FAILED_PRECONDITION and "belongs to shard" in message
        assert contents(client, "t") == {}


def test_calls_past_the_limits_are_refused(stub, client):
    client.create_table("wide", dim=limits.DIM)

    def get(size):
        selection = {"model": client.model, "table": "wide"}
        return failure(
            stub.GetEmbeddings, rpc.GetEmbeddingsRequest(selection=selection, ids=bytes(size))
        )

    assert "one call can get" in get(8 * 1000)[1]
    assert "split the call" in get(8 * (limits.IDS_PER_CALL + 1))[1]
    assert get(limits.MESSAGE_BYTES + 8)[0] == Code.RESOURCE_EXHAUSTED
    slices = raw_change("wide", range(1000), np.ones((1000, 1)), column=0)
    assert "split it" in failure(set_rows, stub, {"model": client.model}, 0, slices)[1]
    with client.writer() as writer:
        writer.put("wide", range(300), np.ones((300, 1), np.float32), column=0)
    assert not client.get("wide", range(1000)).found.any()


def test_streams_past_their_limits_wait_while_reads_go_on(start_server):
    server = start_server("--max-subscribers=1", "--max-writers=1")
    with Client(server.address) as client, client.writer() as late:
        first = client.subscribe()
        wait_until(lambda: first.connected)
        second = client.subscribe()
        with client.writer() as early:
            early.flush()
            late.advance(1)
            wait_until(lambda: second.errors and late.stats().errors)
            with pytest.raises(errors.FlushTimeoutError, match="--max-writers"):
                late.flush(0)
            assert client.tables() == [] and not second.connected
        first.close()
        wait_until(lambda: second.connected)
