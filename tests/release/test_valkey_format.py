"""The Valkey layout, against what `ps-valkey` 0.2.0 wrote from the sample server of format 1.

The sample has every hash of two namespaces, with the rows in hexadecimal. Never make it anew.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ps_client import Client
from tests.support.servers import ServerProcess, wait_until
from tests.support.tables import put_once
from tests.support.valkey import FollowerProcess, Node, Reader

pytestmark = pytest.mark.slow  # they need Valkey

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAMPLE = {
    key: {
        field.encode(): bytes.fromhex(value) if ":rows:" in key else value.encode()
        for field, value in fields.items()
    }
    for key, fields in json.loads((FIXTURES / "valkey1" / "hashes.json").read_text()).items()
}


@pytest.fixture
def client(tmp_path, started):
    folder = shutil.copytree(FIXTURES / "format1" / "server", tmp_path / "data")
    started.append(server := ServerProcess(folder))
    with Client(server.start().address, "sample") as client:
        yield client


@pytest.fixture
def node(tmp_path, started):
    started.append(node := Node(tmp_path))
    return node


@pytest.fixture
def follow(tmp_path, started, client, node):
    def follow(encoding):
        flags = ["--address", client.address, "--model", "sample", "--url", node.url]
        flags += ["--partitions", 3, "--encoding", encoding, "--namespace", f"{encoding} é"]
        started.append(follower := FollowerProcess(tmp_path / f"{encoding}.log", *flags))
        return follower, Reader(node.client, f"{encoding} é")

    return follow


def public(hashes):
    """Less what is private to `ps-valkey`, and the status, which has the time."""
    return {
        key: {field: value for field, value in fields.items() if field != b"status"}
        for key, fields in hashes.items()
        if not key.endswith(":state")
    }


def test_a_new_namespace_gets_the_bytes_that_the_release_wrote(node, follow):
    for _, reader in [follow("exact"), follow("int8")]:
        wait_until(lambda reader=reader: reader.meta("status").get("ready"))
    written = {key.decode(): node.client.hgetall(key) for key in node.client.scan_iter()}
    assert public(written) == public(SAMPLE)


def test_a_namespace_that_the_release_wrote_goes_on_from_its_saved_cursor(client, node, follow):
    for key, fields in SAMPLE.items():
        node.client.hset(key, mapping=fields)
    row, before = np.float32([[1, 2, 3, 4]]), Reader(node.client, "exact é").rows("plain")
    put_once(client, "plain", [7], row)
    follower, reader = follow("exact")
    wait_until(lambda: "caught up" in follower.output)
    assert len(before) == 4 and reader.rows("plain") == before | {7: row.tobytes()}
    assert "resuming from the saved cursor" in follower.output
