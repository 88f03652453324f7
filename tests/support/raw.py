"""Requests built by hand from the proto, as a client in another language would."""

import contextlib
import queue

import grpc
import numpy as np

from ps_core.v1 import data_pb2, service_pb2_grpc
from ps_core.v1 import service_pb2 as rpc


@contextlib.contextmanager
def raw_stub(address):
    with grpc.insecure_channel(address) as channel:
        yield service_pb2_grpc.TrainingParameterServerServiceStub(channel)


def raw_change(table, ids, values, **overrides):
    values = np.asarray(values, np.float32)
    rows = {
        "dtype": data_pb2.DATA_TYPE_FLOAT32,
        "width": values.shape[1],
        "ids": np.asarray(ids, np.int64).tobytes(),
        "values": values.tobytes(),
    }
    return rpc.Change(table=table, rows={**rows, **overrides})


def set_rows(stub, hello, sequence, *changes):
    batch = rpc.Batch(sequence=sequence, changes=changes)
    return stub.SetEmbeddings(rpc.SetEmbeddingsRequest(hello=hello, batch=batch), timeout=60)


class RawWriter:
    """One Write stream, a request at a time, that has claimed the table "t" of one column."""

    def __init__(self, stub, model, run="run", rank=0, tables=("t",), claim=(), **hello):
        self._requests = queue.SimpleQueue()
        self.call = stub.Write(iter(self._requests.get, None), timeout=120)
        self.sequence = 0
        self.notices = []
        schemas = ({"name": name, "dim": 1, "dtype": 1} for name in tables)
        claims = [{"schema": schema, **dict(claim)} for schema in schemas]
        hello.setdefault("writer", f"{model}-{run}-{rank}")
        self.hello = rpc.Hello(model=model, run=run, rank=rank, claims=claims, protocol=2, **hello)
        self.send(hello=self.hello)
        self.greeting = self.ack()

    def send(self, **request):
        self._requests.put(rpc.WriteRequest(**request))

    def ack(self):
        while (ack := next(self.call)).waiting:
            self.notices.append(ack.waiting)
        return ack

    def begin(self, *changes, **batch):
        self.sequence += 1
        self.send(batch={"sequence": self.sequence, "changes": changes, **batch})

    def write(self, *changes, **batch):
        self.begin(*changes, **batch)
        return self.ack()

    def mark(self, step, *changes, **cut):
        self.begin(*changes, step=step, flushed=True, cut={"step": step, **cut})

    def leave(self):
        self._requests.put(None)
        self.call.cancel()
