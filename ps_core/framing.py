"""Serializing messages that hold rows, with one copy of the values in place of four.

Protobuf reads fields in any order. So it writes the small ones, and we add the large ones after
them, as views that are joined once at the end.
"""

import numpy as np
from google.protobuf.message import Message

from ps_core import wire
from ps_core.batch import RowBatch
from ps_core.v1 import data_pb2

Parts = list[bytes | memoryview]
"""A serialized message, in flat pieces."""


def field(number: int, parts: Parts) -> Parts:
    """The field of this number, below 16, holding these bytes or this message."""
    head, size = bytearray([number << 3 | 2]), sum(map(len, parts))
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    head.append(size)
    return [bytes(head), *parts]


def split_first(number: int, data: bytes) -> tuple[memoryview, memoryview]:
    """Views of a message's leading field, if it has this number, and of all the rest."""
    view, at, size = memoryview(data), 0, 0
    if data[:1] == bytes([number << 3 | 2]):
        for at, byte in enumerate(data[1:11], 2):
            size |= (byte & 0x7F) << 7 * (at - 2)
            if byte < 0x80:
                break
    return view[at : at + size], view[at + size :]


def with_rows(message: Message, batch: RowBatch) -> Parts:
    """`message`, with the batch in its field `rows`. The batch must not change until joined."""
    rest = data_pb2.Rows()
    wire.encode_rows(batch, rest, values=False)
    rows: Parts = [rest.SerializeToString()]
    if batch.rows.size:
        values = np.ascontiguousarray(batch.rows).reshape(-1).view(np.uint8).data
        rows += field(rest.VALUES_FIELD_NUMBER, [values])
    number = message.DESCRIPTOR.fields_by_name["rows"].number
    return [message.SerializeToString(), *field(number, rows)]


def serialize(message: Message | bytes) -> bytes:
    """For gRPC, which is handed some messages that are serialized already."""
    return message if isinstance(message, bytes) else message.SerializeToString()
