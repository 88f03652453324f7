"""Serializing messages that hold rows, with one copy of the values in place of four.

Protobuf reads fields in any order. So it writes the small ones, and we add the large ones to
them, as views that are joined once at the end.
"""

from collections.abc import Iterable
from dataclasses import replace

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


def split(numbers: Iterable[int], data: bytes | memoryview) -> list[memoryview]:
    """Views of a message's leading fields, which come in this order or not at all, and the rest."""
    view, at, parts = memoryview(data), 0, []
    for number in numbers:
        size = 0
        if at < len(data) and data[at] == number << 3 | 2:
            for shift in range(0, 35, 7):
                size |= (data[at := at + 1] & 0x7F) << shift
                if data[at] < 0x80:
                    break
            at += 1
        parts.append(view[at : (at := at + size)])
    return [*parts, view[at:]]


def with_rows(message: Message, batch: RowBatch) -> Parts:
    """`message`, with the batch in its field `rows`. The batch must not change until joined.

    The values come first, where `parse_with_rows` looks for them.
    """
    rest, values = data_pb2.Rows(), np.ascontiguousarray(batch.rows).reshape(-1).view(np.uint8)
    wire.encode_rows(batch, rest, values=False)
    rows = field(rest.VALUES_FIELD_NUMBER, [values.data]) if len(values) else []
    rows.append(rest.SerializeToString())
    return [*field(_rows_number(message), rows), message.SerializeToString()]


def parse_with_rows(data: bytes, message: Message) -> RowBatch:
    """The reverse of `with_rows`: fills `message`, and returns rows that are a view of `data`."""
    rows, others = split([_rows_number(message)], data)
    values, rest = split([data_pb2.Rows.VALUES_FIELD_NUMBER], rows)
    message.ParseFromString(bytes(others))
    batch = wire.decode_rows(data_pb2.Rows.FromString(bytes(rest)), values)
    return batch if batch.rows.flags.aligned else replace(batch, rows=batch.rows.copy())


def _rows_number(message: Message) -> int:
    number: int = message.DESCRIPTOR.fields_by_name["rows"].number
    return number


def serialize(message: Message | bytes) -> bytes:
    """For gRPC, which is handed some messages that are serialized already."""
    return message if isinstance(message, bytes) else message.SerializeToString()
