"""A commit: catalog entries and blocks of rows that make one log record, and so are atomic."""

from dataclasses import dataclass, field

import numpy as np

from ps_core.arrays import Array
from ps_server.state.records import Block
from ps_server.v1 import store_pb2

INDEX_BYTES = 48
"""What an id costs in the index of the hot rows, on average. A slice is in two indexes."""


@dataclass
class Commit:
    removed: store_pb2.Entries = field(default_factory=store_pb2.Entries)
    stored: store_pb2.Entries = field(default_factory=store_pb2.Entries)
    blocks: list[Block] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.blocks or self.stored.ListFields() or self.removed.ListFields())

    @property
    def cost(self) -> int:
        """An upper bound on the bytes that the commit takes, both in the log and in memory."""
        rows = sum(
            (block.whole_size * len(block.ids) or block.records.nbytes)
            + INDEX_BYTES * (len(block.ids) * (2 if block.columns else 1) + len(block.deleted))
            for block in self.blocks
        )
        return rows + self.removed.ByteSize() + self.stored.ByteSize() + 64

    def encode(self) -> list[bytes | memoryview]:
        """The payload of its log record, in pieces so that the rows need not be copied."""
        head = store_pb2.Commit(removed=self.removed, stored=self.stored)
        arrays: list[Array] = []
        for block in self.blocks:
            if block.unlogged:
                head.blocks.add(space=block.space, unlogged=True)
                continue
            rows, size = block.records.shape
            entry = head.blocks.add(
                space=block.space, rows=rows, record_size=size, deleted=len(block.deleted)
            )
            if block.columns:
                entry.columns.start, entry.columns.stop = block.columns
                entry.whole_size = block.whole_size
            arrays += (block.ids, block.records, block.deleted)
        encoded = head.SerializeToString()
        views = (np.ascontiguousarray(array).data.cast("B") for array in arrays if array.size)
        return [len(encoded).to_bytes(4, "little") + encoded, *views]

    @staticmethod
    def decode(payload: bytes) -> "Commit":
        """Read a payload that has passed its checksum. The blocks are views of it."""
        offset = 4 + int.from_bytes(payload[:4], "little")
        head = store_pb2.Commit.FromString(payload[4:offset])

        def take(count: int, dtype: type) -> Array:
            nonlocal offset
            array: Array = np.frombuffer(payload, dtype, count, offset)
            offset += array.nbytes
            return array

        blocks = [
            Block(
                block.space,
                take(block.rows, np.int64),
                take(block.rows * block.record_size, np.uint8).reshape(
                    block.rows, block.record_size
                ),
                take(block.deleted, np.int64),
                (block.columns.start, block.columns.stop) if block.whole_size else None,
                block.whole_size,
                block.unlogged,
            )
            for block in head.blocks
        ]
        return Commit(head.removed, head.stored, blocks)
