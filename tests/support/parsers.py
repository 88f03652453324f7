"""Our own parsers, each as a function of bytes with good inputs, for Hypothesis and atheris."""

import contextlib
import io
import tempfile
import zlib
from dataclasses import replace

import numpy as np
import xxhash
from google.protobuf.message import DecodeError

from ps_client.subscription import split_cursor
from ps_core import wire
from ps_core.batch import RowBatch
from ps_core.errors import PSError
from ps_core.schema import StateField, TableSchema
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine import log
from ps_server.feed.cursors import Cursor
from ps_server.state.commit import Commit
from ps_server.state.records import Block, Layout
from ps_server.v1 import store_pb2
from trainer_hooks.criteo import read_clicks

_FIELDS = (StateField("a"), StateField("b", per_row=True))
_SCHEMA = TableSchema("t", 2, num_rows=2**40, state=_FIELDS, raw_ids=True)
_LAYOUT = store_pb2.Layout(
    boundaries=[0, 1, 2], state=map(wire.encode_field, _FIELDS), raw_ids=True
)


def _batch(data):
    """A request, as far as the records that the server would store."""
    with contextlib.suppress(DecodeError):
        request = rpc.WriteRequest.FromString(data)
        for claim in request.hello.claims:
            schema = wire.decode_schema(claim.schema)
            assert wire.decode_schema(wire.encode_schema(schema)) == schema
        for change in request.batch.changes:
            batch, layout = wire.decode_rows(change.rows), Layout(0, _SCHEMA.dtype, _LAYOUT)
            batch.check(_SCHEMA)
            if len(batch):
                layout.fill(records := layout.blank(len(batch)), batch, 1)
                stored = layout.to_batch(batch.ids, records, batch.columns)
                assert stored.rows.tobytes() == batch.rows.tobytes()


def _good_batches():
    ids, rows = np.arange(2), np.ones((2, 2), np.float32)
    plain, request = RowBatch(ids, rows, ids), rpc.WriteRequest()
    for batch in (plain, replace(plain, state={"a": rows, "b": rows[0]}, raw_ids=ids, deleted=ids)):
        wire.encode_rows(batch, request.batch.changes.add().rows)
    schemas = (_SCHEMA, TableSchema.for_tensor("b", (2, 3, 4), "int8", kind="buffer"))
    hello = rpc.WriteRequest(hello={"claims": [{"schema": wire.encode_schema(s)} for s in schemas]})
    return [request.SerializeToString(), hello.SerializeToString()]


def _cursor(data):
    with contextlib.suppress(PSError):
        split_cursor(data.decode(errors="replace"))
    signed = data + zlib.crc32(data).to_bytes(4, "little")  # which no fuzzer would find
    assert Cursor.decode(signed).encode() == signed


def _good_cursors():
    return [
        *(Cursor(True, False, 5, 6, 7, since).encode()[:-4] for since in (4, 6)),
        b"1.AAAA.BB-_",
    ]


def _good_records():
    commit = Commit(blocks=[Block(2, np.arange(2), np.ones((2, 20), np.uint8), np.arange(1))])
    commit.stored.writers.add(id="w", sequence=3)
    payload = b"".join(commit.encode())
    return [log._header(1, len(payload), xxhash.xxh3_64_intdigest(payload), 0) + payload]


def _log(data):
    """Whatever is accepted must be the very record that was written."""
    with contextlib.suppress(log.TornError):
        assert Commit.decode(log.read_record(io.BytesIO(data), 1, 0)).blocks
        assert data.startswith(_good_records()[0])


def _criteo(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        for clicks in read_clicks(file.name, 4):
            assert clicks.ids.shape == (26, len(clicks)) and set(clicks.labels) <= {0, 1}


def _good_lines():
    cells = ["1", "260.0", "", *["-3"] * 11, "", *["68FD1e64"] * 25]
    header = ["Label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
    return [
        "\t".join(cells).encode(),
        f"Clicks\r\n{';'.join(header)}\r\n{';'.join(cells)}".encode(),
    ]


PARSERS = {
    "batch": (_batch, _good_batches),
    "cursor": (_cursor, _good_cursors),
    "log": (_log, _good_records),
    "criteo": (_criteo, _good_lines),
}


def feed(name, data):
    """Whether the parser took the input. If not, it said why with one of our errors."""
    try:
        PARSERS[name][0](data)
    except PSError as error:
        assert str(error)
        return False
    return True
