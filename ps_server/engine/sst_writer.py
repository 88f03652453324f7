"""Builds RocksDB table files from sorted rows on stdin, as a process of its own.

rocksdict takes keys one at a time and holds the GIL while it syncs the file. Inside the server,
that would stall every call. This module imports little, so that it starts in milliseconds.
"""

import io
import os
import struct
import sys
from collections import deque

import rocksdict

FRAME = struct.Struct("<II")
"""A count and a value size, then that many keys and that many values.

With a count of 0, it begins a file, whose path follows and has that size. An empty path is the end.
"""
TOMBSTONE = b"\xff" * 4
"""A value that starts so deletes its key. No record does: it would be the number of its layout."""
KEY_BYTES = 16


def rocksdb_options(cache: rocksdict.Cache | None = None) -> rocksdict.Options:
    table = rocksdict.BlockBasedOptions()
    table.set_bloom_filter(10, False)
    # Indexes and filters grow with the data, so they are paged through the bounded cache.
    table.set_index_type(rocksdict.BlockBasedIndexType.two_level_index_search())
    table.set_partition_filters(True)
    table.set_cache_index_and_filter_blocks(True)
    table.set_pin_top_level_index_and_filter(True)
    if cache:
        table.set_block_cache(cache)
    options = rocksdict.Options(raw_mode=True)
    options.set_block_based_table_factory(table)
    options.set_compression_type(rocksdict.DBCompressionType.none())  # trained floats do not shrink
    return options


def _read(source: io.BufferedReader, size: int) -> bytes:
    data = source.read(size)
    if len(data) < size:
        raise EOFError("the server went away")
    return data


def _write_rows(
    writer: rocksdict.SstFileWriter, source: io.BufferedReader, count: int, size: int
) -> None:
    keys = struct.unpack(f"{KEY_BYTES}s" * count, _read(source, KEY_BYTES * count))
    data = _read(source, size * count)
    values = struct.unpack(f"{size}s" * count, data)
    if 0xFF not in data[3::size]:
        deque(map(writer.__setitem__, keys, values), maxlen=0)
        return
    for key, value in zip(keys, values, strict=True):
        if value.startswith(TOMBSTONE):
            del writer[key]
        else:
            writer[key] = value


def write_tables(source: io.BufferedReader) -> None:
    _, size = FRAME.unpack(_read(source, FRAME.size))
    while size:
        writer = rocksdict.SstFileWriter(rocksdb_options())
        writer.open(os.fsdecode(_read(source, size)))
        while True:
            count, size = FRAME.unpack(_read(source, FRAME.size))
            if not count:
                break
            _write_rows(writer, source, count, size)
        writer.finish()


if __name__ == "__main__":
    os.nice(5)  # lookups come first
    try:
        write_tables(io.BufferedReader(io.FileIO(0)))
    except Exception as error:  # rocksdict raises nothing more specific
        sys.exit(str(error))
