"""The process: starting, refusing to start, stopping, and what standard tools see of it."""

import json
import os
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client.parser import text_string_to_metric_families

from ps_client import Client
from tests.support.metrics import scrape
from tests.support.servers import free_port, wait_until
from tests.support.tables import contents, put_once, random_rows

SERVICE = "raw_embedding_streaming.v1.TrainingParameterServerService"


def refusal(*flags):
    command = [sys.executable, "-m", "ps_server", "--port=0", *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    return result.stderr


def listing(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_sigterm_drains_and_exits_0_with_streams_open(server):
    with Client(server.address) as client, client.writer() as writer:
        client.create_table("t", dim=4)
        writer.put("t", range(10), random_rows(10))
        writer.flush()
        expected = contents(client, "t")
        subscription = client.subscribe()
        wait_until(lambda: subscription.connected)
        assert server.stop() == 0
        server.start()
        assert contents(client, "t") == expected
    log = server.log_path.read_text()
    assert "Traceback" not in log
    assert "error" not in log.lower()


def test_a_taken_port_or_directory_is_refused(shared_server, tmp_path):
    assert "port is in use" in refusal("--port", shared_server.port, "--data-dir", tmp_path / "new")
    by_name = ("--host=localhost", "--port", shared_server.port)
    assert "port is in use" in refusal(*by_name, "--data-dir", tmp_path / "new")
    assert not (tmp_path / "new").exists()
    assert "in use by another ps-server" in refusal("--data-dir", shared_server.data_dir)


def test_a_taken_metrics_port_is_refused_by_its_flag(shared_server, tmp_path):
    flags = ("--metrics-port", shared_server.port, "--data-dir", tmp_path / "new")
    assert "choose another --metrics-port" in refusal(*flags)


def test_a_foreign_or_unwritable_directory_is_left_alone(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    assert "not made by ps-server" in refusal("--data-dir", tmp_path)
    assert "cannot write" in refusal("--data-dir", tmp_path / "thesis.txt" / "data")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_a_newer_format_is_left_alone(server):
    server.stop()
    marker = server.data_dir / "store.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | {"format": 99}))
    before = listing(server.data_dir)
    assert "newer format 99" in refusal("--data-dir", server.data_dir)
    assert listing(server.data_dir) == before


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--cache-size=lots", "like 512MiB"),
        ("--fleet=a,b", "HOST:PORT"),
        ("--host=0.0.0.0", "--insecure"),
        ("--tls-cert=missing.pem", "both --tls-cert and --tls-key"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_made(tmp_path, flag, cause):
    assert cause in refusal(flag, "--data-dir", tmp_path / "new")
    assert not os.listdir(tmp_path)  # noqa: PTH208


def test_health_and_reflection_are_standard(shared_server):
    with grpc.insecure_channel(shared_server.address) as channel:
        for service in ("", SERVICE):
            request = health_pb2.HealthCheckRequest(service=service)
            status = health_pb2_grpc.HealthStub(channel).Check(request).status
            assert status == health_pb2.HealthCheckResponse.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE in database.get_services()
        assert database.FindFileContainingSymbol(SERVICE).service[0].method


def test_metrics_and_json_logs_keep_names_as_text(start_server):
    port, name = free_port(), 'a"} 1 \\ b'
    server = start_server("--metrics-port", port, "--log-json")
    with Client(server.address, name) as client:
        client.create_table(name, dim=4)
        put_once(client, name, range(10), random_rows(10), step=3)
    families = text_string_to_metric_families(scrape(port))
    samples = {sample.name: sample for family in families for sample in family.samples}
    written = samples["ps_server_rows_written_total"]
    assert (written.labels, written.value) == ({"model": name, "table": name}, 10)
    assert samples["ps_server_step"].value == 3
    messages = [json.loads(line)["message"] for line in server.log_path.read_text().splitlines()]
    assert any(repr(name) in message for message in messages)
