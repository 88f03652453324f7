"""Turns blocks of records into table files, by piping them to `sst_writer` processes."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ps_core import keys
from ps_server.engine import sst_writer
from ps_server.engine.cold import POSITION_KEY
from ps_server.engine.errors import storage_error
from ps_server.state.records import Block
from ps_server.v1 import store_pb2 as pb

Frame = tuple[bytes, bytes | memoryview, bytes | memoryview]
"""A head, keys and values, as `sst_writer` reads them."""
_BUILDERS = 2
"""One builds a file while the other waits for the disk to sync its last."""


def position_frame(position: int) -> Frame:
    """The entry that says which write-back a RocksDB has. Its key is below that of any row."""
    value = pb.Checkpoint(position=position).SerializeToString()
    return sst_writer.FRAME.pack(1, len(value)), POSITION_KEY, value


def row_frames(blocks: Iterable[Block]) -> Iterator[Frame]:
    for block in blocks:
        ids, records = block.ids, block.records
        if len(block.deleted):
            ids = np.concatenate((ids, block.deleted))
            order = np.argsort(ids)
            tombstones = np.full((len(block.deleted), records.shape[1]), 0xFF, np.uint8)
            ids, records = ids[order], np.concatenate((records, tombstones))[order]
        if len(ids):
            head = sst_writer.FRAME.pack(*records.shape)
            yield head, keys.key_array(block.space, ids).data, records.data


def build_tables(files: Mapping[Path, Iterable[Frame]]) -> None:
    """Write and sync these files. Each needs at least one frame, and its frames in key order."""
    waiting = iter(list(files.items()))  # from which each builder takes its next file
    with ThreadPoolExecutor(_BUILDERS, "table-builder") as pool:
        list(pool.map(_run_builder, [waiting] * min(len(files), _BUILDERS)))


def _run_builder(files: Iterator[tuple[Path, Iterable[Frame]]]) -> None:
    # In a process group of its own, so that a Ctrl-C meant for the server lets it finish. Not in
    # a session: Linux shares the CPU evenly between those, whatever their processes' niceness.
    with subprocess.Popen(
        [sys.executable, "-P", sst_writer.__file__],
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        process_group=0,
        pipesize=1 << 20,
    ) as builder:
        assert builder.stdin
        with contextlib.suppress(BrokenPipeError):  # its exit status tells more
            for path, frames in files:
                name = os.fsencode(path)
                builder.stdin.write(sst_writer.FRAME.pack(0, len(name)) + name)
                for frame in frames:
                    builder.stdin.writelines(frame)
            builder.stdin.write(sst_writer.FRAME.pack(0, 0))
        _, complaint = builder.communicate()
    if builder.returncode:
        raise storage_error(complaint.decode().strip() or f"exit status {builder.returncode}")
