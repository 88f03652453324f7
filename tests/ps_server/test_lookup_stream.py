"""LookupStream, as a client in another language would use it."""

import queue

import grpc
import numpy as np
import pytest

from ps_client import Client, Credentials, TableSchema
from ps_core import limits
from ps_core.v1 import service_pb2 as rpc
from tests.support.calls import launcher_with
from tests.support.raw import raw_stub
from tests.support.servers import ServerProcess

ADMIN, LIMITED = "a" * 32, "l" * 32


class RawStream:
    def __init__(self, stub, token=ADMIN):
        self._requests = queue.SimpleQueue()
        metadata = [("authorization", f"Bearer {token}")]
        self.call = stub.LookupStream(iter(self._requests.get, None), 120, metadata)
        self.call.add_done_callback(lambda _: self._requests.put(None))

    def ask(self, model, count=1):
        ids = np.ones(count, np.int64).tobytes()
        self._requests.put(rpc.LookupRequest(model=model, tables=["t"], counts=[count], ids=ids))
        return np.frombuffer(next(self.call).values, np.float32)[count - 1]

    def refusal(self, *arguments):
        with pytest.raises(grpc.RpcError) as refusal:
            self.ask(*arguments)
        return refusal.value


def fill(client, dim=1):
    with client.writer() as writer:
        writer.declare(TableSchema("t", dim))
        writer.put("t", [1], np.full((1, dim), 7, np.float32))


@pytest.fixture
def start_with(tmp_path, started):
    """Starts a server with a table, after a statement that changes one of its constants."""

    def start(statement):
        started.append(
            server := ServerProcess(tmp_path / "data", launcher=launcher_with(statement))
        )
        with Client(server.start().address) as client:
            fill(client)
        return server

    return start


def test_a_later_request_cannot_turn_to_a_model_that_the_token_lacks(start_server, tmp_path):
    (tmp_path / "tokens").write_text(f"admin:{ADMIN}\nread(ads):{LIMITED}")
    server = start_server("--token-file", tmp_path / "tokens")
    for model in ("ads", "feed", "default"):
        with Client(server.address, model, credentials=Credentials(token=ADMIN)) as client:
            fill(client)
    with raw_stub(server.address) as stub:
        for other in ("feed", ""):
            stream = RawStream(stub, LIMITED)
            assert stream.ask("ads") == 7
            assert stream.refusal(other).code() == grpc.StatusCode.PERMISSION_DENIED


@pytest.mark.slow
def test_an_idle_stream_gives_up_its_seat(start_with):
    server = start_with("guard._LOOKUP_STREAMS, lookup_stream.IDLE_SECONDS = 1, 0.1")
    with raw_stub(server.address) as stub:
        for _ in range(2):
            stream = RawStream(stub)
            assert stream.ask("") == 7
            assert list(stream.call) == [] and stream.call.code() == grpc.StatusCode.OK


@pytest.mark.slow
def test_a_client_is_answered_while_all_seats_are_taken(start_with):
    server = start_with("guard._LOOKUP_STREAMS, lookup_stream.IDLE_SECONDS = 1, 600")
    with Client(server.address) as client, raw_stub(server.address) as stub:
        seated = RawStream(stub)
        assert seated.ask("") == 7
        assert RawStream(stub).refusal("").code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert [client.get("t", [1]).rows.item() for _ in range(3)] == [7] * 3
        assert seated.ask("") == 7


def test_a_large_request_is_refused(client, shared_server):
    fill(client)
    with raw_stub(shared_server.address) as stub:
        refusal = RawStream(stub).refusal(client.model, limits.UNANNOUNCED_BYTES // 8)
        assert "send it as a Lookup call" in refusal.details()


def test_an_answer_gives_its_memory_back_while_its_stream_stays_open(client, shared_server):
    fill(client, dim=1024)
    with raw_stub(shared_server.address) as stub:
        stream = RawStream(stub)
        for _ in range(60):  # which together are several times the budget
            assert stream.ask(client.model, 1000) == 7


@pytest.mark.slow
def test_a_server_that_stops_ends_its_idle_streams_in_good_order(server):
    with Client(server.address) as client, raw_stub(server.address) as stub:
        fill(client)
        stream = RawStream(stub)
        assert stream.ask("") == 7
        assert server.stop() == 0
        assert list(stream.call) == [] and stream.call.code() == grpc.StatusCode.OK
    assert "Traceback" not in server.log_path.read_text()
