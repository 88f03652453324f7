"""`Stage`: the writes of a switch, which wait in memory up to a bound and then on disk."""

import pickle
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

from ps_core.errors import InvalidInputError
from serving_hooks.follower.destination import Write


class Stage:
    """Only the follower's thread uses it. Its file has no name, so a crash leaves nothing."""

    def __init__(self, memory_limit: int, directory: str | Path | None) -> None:
        if not isinstance(memory_limit, int) or memory_limit < 0:
            raise InvalidInputError(f"memory_limit must be a number of bytes, not {memory_limit!r}")
        if directory is not None and not Path(directory).is_dir():
            raise InvalidInputError(f"spill_dir {str(directory)!r} is not a folder; create it")
        self.nbytes = 0
        self._memory_limit, self._directory = memory_limit, directory
        self._file: IO[bytes] | None = None
        self._writes: list[Callable[[], None]] = []
        self._afterwards: list[Callable[[], None]] = []

    def add(self, write: Write, *, afterwards: bool = False) -> None:
        """Raises `OSError` if the disk is full, after which the stage must be closed."""
        self.nbytes += sum(array.nbytes for array in write.arrays)
        waiting = self._afterwards if afterwards else self._writes
        if self.nbytes <= self._memory_limit:
            # A view would keep all of the message that it came in.
            owned = (array if array.flags.owndata else array.copy() for array in write.arrays)
            waiting.append(partial(write.apply, *owned))
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115 - see `close`
        waiting.append(partial(_read_back, write.apply, self._file, self._file.tell()))
        pickle.dump(write.arrays, self._file, protocol=5)  # which does not copy their bytes first
        self._file.flush()  # a full disk must show here, and not in the middle of `apply`

    def apply(self) -> None:
        for write in self._writes:
            write()

    def apply_afterwards(self) -> None:
        for write in self._afterwards:
            write()

    def close(self) -> None:
        self.nbytes = 0
        self._writes.clear()
        self._afterwards.clear()
        if self._file is not None:
            self._file.raw.close()  # type: ignore[attr-defined]  # without another flush
            self._file = None


def _read_back(apply: Callable[..., None], file: IO[bytes], start: int) -> None:
    file.seek(start)
    apply(*pickle.load(file))  # only this process can have written it
