"""A server whose name comes to stand for another address, as a pod's does when it restarts."""

import socket
import socketserver
import struct
import threading

import grpc
import pytest

from ps_client import Client
from tests.support.proxy import Proxy
from tests.support.servers import free_port, wait_until
from tests.support.tables import Mirror, as_dict, contents, random_rows

_TYPE_A = b"\0\1"


class NameServer(socketserver.UDPServer):
    """On loopback. It gives one address for every name, or has none."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.answer = "127.0.0.1"
        self.refusals = 0

    def finish_request(self, request, peer):
        query, channel = request
        question = query[12 : query.index(b"\0", 12) + 5]
        address, record = self.answer, b""
        if address and question[-4:-2] == _TYPE_A:
            record = b"\xc0\x0c" + struct.pack(">HHIH", 1, 1, 0, 4) + socket.inet_aton(address)
        self.refusals += not address
        counts = struct.pack(">5H", 0x8180 if address else 0x8183, 1, bool(record), 0, 0)
        channel.sendto(query[:2] + counts + question + record, peer)


@pytest.fixture
def names(monkeypatch):
    """Has gRPC's own resolver ask our name server, and no other."""
    with NameServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        prefix, connect = f"dns://127.0.0.1:{server.server_address[1]}/", grpc.insecure_channel
        monkeypatch.setattr(grpc, "insecure_channel", lambda to, *a: connect(prefix + to, *a))
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "old_address",
    ["refuses", pytest.param("silent", marks=[pytest.mark.slow, pytest.mark.thorough])],
)
def test_readers_writers_and_subscriptions_find_it(shared_server, model_name, names, old_address):
    port, rows = free_port(), random_rows(2)
    with (
        Proxy(shared_server.port, port) as old,
        Proxy(shared_server.port, port, host="127.0.0.2"),
        # Less than the 30 s for which gRPC, left to itself, keeps to the address that it has.
        Client(f"shard.test.:{port}", model_name, timeout=25) as client,
    ):
        client.create_table("t", 4)
        with client.writer() as writer, client.subscribe() as subscription:
            writer.put("t", [0], rows[:1], step=1)
            writer.flush()
            mirror = Mirror().follow(subscription, 1)
            if old_address == "refuses":
                names.answer = None
                old.close()
                wait_until(lambda: names.refusals)
            else:
                old.stall()
            names.answer = "127.0.0.2"
            writer.put("t", [1], rows[1:], step=2)
            assert client.get("t", [0]).found.all()
            writer.flush(25)
            assert mirror.follow(subscription, 2).tables["t"] == as_dict([0, 1], rows)
            assert contents(client, "t") == as_dict([0, 1], rows)
