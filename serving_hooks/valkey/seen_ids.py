"""`SeenIds`: the ids that a full copy has brought, which may be more than fit in memory."""

import tempfile

import numpy as np

from ps_core.arrays import NO_IDS, Ids, Mask, is_among

_MEMORY_BYTES = 1 << 18


class SeenIds:
    """First `add`, then `holds`. Beyond a small buffer the ids go to a nameless temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115 - see `close`
        self._sorted: Ids | None = None

    def add(self, ids: Ids) -> None:
        self._file.write(ids.tobytes())

    def holds(self, ids: Ids) -> Mask:
        if self._sorted is None:
            self._sorted = self._sort()
        return is_among(ids, self._sorted)

    def close(self) -> None:
        self._sorted = NO_IDS
        self._file.close()

    def _sort(self) -> Ids:
        size = self._file.tell()
        self._file.seek(0)
        if size <= _MEMORY_BYTES:
            return np.sort(np.frombuffer(self._file.read(), np.int64))
        self._file.flush()
        ids = np.asarray(np.memmap(self._file, np.int64, "r+"))
        ids.sort()  # in the page cache, which the kernel can write out
        return ids
