"""Requests built by hand from the proto, as a client in another language would."""

import contextlib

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
