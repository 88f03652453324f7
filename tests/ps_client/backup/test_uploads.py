"""Uploads to SeaweedFS's S3 through a proxy that fails as real object stores do."""

import http.client
import itertools
import socket
import struct
import threading
import time
import uuid
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ps_client.backup import files
from ps_client.backup.archive import Archive
from ps_client.backup.stores import open_store
from ps_core.errors import UnavailableError
from tests.support.backups import Model
from tests.support.inspecting import Inspector
from tests.support.seaweed import BUCKET, Seaweed

pytestmark = pytest.mark.slow

KEY, DATA = "parts/one", memoryview(bytes(range(256)) * 400)
ERRORS = {
    "timeout": (400, "RequestTimeout"),
    "conflict": (409, "ConditionalRequestConflict"),
    "busy": (503, "SlowDown"),
    "malformed": (400, "InvalidArgument"),
}
PASSING = ["reset", "stall", "timeout", "conflict", "busy", "stored, then reset"]


class FaultyHandler(BaseHTTPRequestHandler):
    """Asks `server.choose(method, path)` for each request's fault, and forwards it if none."""

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.choose(self.command, self.path)
        self.server.faults += [fault] if fault else []
        if fault in ERRORS:
            status, code = ERRORS[fault]
            text = f"<Error><Code>{code}</Code></Error>".encode()
            self.answer(status, [("Content-Length", len(text))], text)
        elif fault == "stall":
            self.rfile.read()  # until the client gives up
        elif fault is None:
            self.answer(*self.forward(body))
        else:
            if fault == "stored, then reset":
                self.forward(body)
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    do_GET = do_PUT = do_POST = do_DELETE = serve

    def forward(self, body):
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request(self.command, self.path, body, dict(self.headers))
        with upstream.getresponse() as answer:
            headers = [pair for pair in answer.getheaders() if pair[0] != "Transfer-Encoding"]
            return answer.status, headers, answer.read()

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    try:
        server.start().store().put("warm", DATA)  # the first large object waits for new volumes
        yield server
    finally:
        server.kill()


@pytest.fixture
def proxy(seaweed, monkeypatch):
    """Its `url` is a new folder of the bucket, reached through the proxy."""
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultyHandler) as server:
        server.upstream = seaweed.settings["endpoint"].removeprefix("http://")
        server.choose, server.faults = lambda *_: None, []
        seaweed.take_over(monkeypatch)
        monkeypatch.setenv("AWS_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_TIMEOUT", "2s")
        server.url = f"s3://{BUCKET}/{uuid.uuid4().hex}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def on_puts(faults):
    faults = iter(faults)
    return lambda method, _: next(faults, None) if method == "PUT" else None


@pytest.mark.parametrize("fault", PASSING)
def test_an_upload_survives_a_passing_fault(proxy, fault):
    proxy.choose, store = on_puts([fault]), open_store(proxy.url, 60)
    assert store.create(KEY, DATA)
    assert store.read(KEY) == DATA and proxy.faults == [fault]


def test_an_upload_outlasts_503s_for_as_long_as_its_patience(proxy):
    patience = 3  # which stands for the default of a minute
    ends = time.monotonic() + patience
    proxy.choose = lambda *_: "busy" if time.monotonic() < ends else None
    store = open_store(proxy.url, patience)
    assert store.create(KEY, DATA) and store.read(KEY) == DATA and proxy.faults


def test_a_lasting_conflict_never_passes_for_a_stored_object(proxy):
    proxy.choose, store = on_puts(itertools.repeat("conflict")), open_store(proxy.url, 0.3)
    with pytest.raises(UnavailableError, match="cannot write"):
        store.create(KEY, DATA)
    assert store.entries("parts") == {}


@pytest.mark.parametrize("fault", [None, "conflict", "stored, then reset"])
def test_a_key_that_holds_other_bytes_is_taken(proxy, fault):
    store = open_store(proxy.url, 60)
    store.create(KEY, DATA)
    proxy.choose = on_puts([fault])
    assert not store.create(KEY, memoryview(bytes(len(DATA)))) and store.read(KEY) == DATA


def test_a_request_that_can_never_succeed_is_not_repeated(proxy):
    proxy.choose = on_puts(itertools.repeat("malformed"))
    with pytest.raises(UnavailableError, match="InvalidArgument"):
        open_store(proxy.url, 60).create(KEY, DATA)
    assert proxy.faults == ["malformed"]


def test_a_backup_that_failed_goes_on_from_the_parts_that_it_has(
    proxy, client, restored, monkeypatch
):
    puts = []

    def choose(method, path, *, most):
        if method == "PUT":
            if len(puts) >= most:
                return "malformed"
            puts.append(path)
        return None

    monkeypatch.setattr(files, "FILE_BYTES", 2000)
    (model := Model(client)).train()
    proxy.choose = partial(choose, most=7)
    assert "InvalidArgument" in Inspector(client).error("backup", proxy.url)
    proxy.choose = partial(choose, most=1000)
    Inspector(client).text("backup", proxy.url)
    assert len(puts) == len(Archive(proxy.url).newest().files) + 1 > 10
    assert restored(proxy.url) == model.rows


def test_a_backup_is_whole_though_each_of_its_uploads_meets_faults(proxy, client, restored):
    attempts = {}

    def choose(method, path):
        faults = ["conflict", "timeout", "stored, then reset"] if method == "PUT" else ["busy"]
        return next(attempts.setdefault((method, path), iter(faults)), None)

    (model := Model(client)).train()
    proxy.choose = choose
    Inspector(client).text("backup", proxy.url)
    assert any(method == "PUT" and "/manifests/" in path for method, path in attempts)
    assert restored(proxy.url) == model.rows
