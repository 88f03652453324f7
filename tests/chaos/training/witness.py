"""Watches one shard through the proto, and keeps its rows at each step that it reports."""

import contextlib
import threading
from collections import deque
from typing import NamedTuple

import grpc

from ps_core import wire
from ps_core.v1 import service_pb2 as rpc
from tests.support.raw import raw_stub
from tests.support.tables import as_dict


def table_key(schema):
    return (schema.state_key or schema.name).removesuffix(".weight")


class Report(NamedTuple):
    run: str
    step: int
    settled: bool
    tables: dict[str, dict[int, bytes]]


class Witness:
    def __init__(self, address, cleanup: contextlib.ExitStack):
        self.reports = deque()
        self._address, self._done = address, threading.Event()
        cleanup.callback(self._done.set)
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self):
        while not self._done.wait(0.1):
            with contextlib.suppress(grpc.RpcError), raw_stub(self._address) as stub:
                self._follow(stub.Subscribe(rpc.SubscribeRequest()))

    def _follow(self, stream):
        keys, tables, last = {}, {}, None
        for event in stream:
            match event.WhichOneof("event"):
                case "copy_started":
                    schema = event.copy_started.table.schema
                    keys[schema.name] = table_key(schema)
                    tables[keys[schema.name]] = {}
                case "changes":
                    for entry in event.changes.entries:
                        rows, batch = tables[keys[entry.table]], wire.decode_rows(entry.rows)
                        rows.update(as_dict(batch.ids, batch.rows))
                        for gone in batch.deleted.tolist():
                            rows.pop(gone, None)
                case "position" if not event.position.loading:
                    at = event.position.progress
                    report = Report(at.run, at.step, at.settled, tables)
                    if at.HasField("step") and report != last:
                        last = report._replace(tables={k: dict(v) for k, v in tables.items()})
                        self.reports.append(last)
