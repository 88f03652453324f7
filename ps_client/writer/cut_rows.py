"""`CutRows`: the rows that a cut has copied, in memory up to a bound and then on the local disk."""

import contextlib
import os
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ps_client.writer.tables import Lane
from ps_core import framing
from ps_core.batch import RowBatch
from ps_core.errors import BacklogFullError
from ps_core.v1 import service_pb2 as rpc


class CutRows:
    """The cut's caller adds all the rows, and then every link reads them, with no lock.

    Each id comes once, so unlike a backlog this needs no database. The file has no name, and goes
    with the last reference to this object, or with the process.
    """

    def __init__(self, memory_limit: int = 0, folder: str | Path | None = None) -> None:
        self._room, self._folder = memory_limit, folder
        self._pieces: list[tuple[Lane, RowBatch | range]] = []
        """A range says which bytes of the file hold the batch."""
        self._file: IO[bytes] | None = None
        self.count = 0
        """How many rows and deletes it holds."""
        self.spilled = 0
        """How many bytes are on the disk."""

    def add(self, lane: Lane, batch: RowBatch) -> None:
        self._room -= batch.nbytes
        self._pieces.append((lane, batch if self._room >= 0 else self._spill(batch)))
        self.count += len(batch) + len(batch.deleted)

    def __iter__(self) -> Iterator[tuple[Lane, RowBatch]]:
        for lane, piece in self._pieces:
            if isinstance(piece, range):
                assert self._file
                data = os.pread(self._file.fileno(), len(piece), piece.start)
                piece = framing.parse_with_rows(data, rpc.Change())
            yield lane, piece

    def _spill(self, batch: RowBatch) -> range:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="ps-cut-", dir=self._folder)  # noqa: SIM115
                weakref.finalize(self, _discard, self._file).atexit = False  # exit sends them
            self._file.writelines(framing.with_rows(rpc.Change(), batch))
            self._file.flush()
        except OSError as error:
            raise BacklogFullError(
                f"its unsent rows cannot spill to {self._folder or tempfile.gettempdir()} "
                f"({error}); free some space there, or set spill_dir"
            ) from None
        start, self.spilled = self.spilled, self._file.tell()
        return range(start, self.spilled)


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # closing repeats a write for which the disk had no room
        file.close()
