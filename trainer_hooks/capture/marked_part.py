"""`MarkedPart`: a table too large to scan at every send, whose updates say which rows they change.

Other code may write into it all the same. torch counts writes through any of a tensor's views, as
`torch.distributed.checkpoint.load` makes them, and the next send then scans the table. Writes
through `.data`, NumPy or a kernel escape that count, so each flush and snapshot scans it too.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from ps_core.arrays import Ids
from trainer_hooks.base.device import DeviceMemoryError
from trainer_hooks.capture.tensor_part import TensorPart

_log = logging.getLogger(__name__)


class MarkedPart(TensorPart):
    """Without `check_rows` it keeps no hashes, and is sent in full after a write that torch counts.

    If that happens again at another step it may well happen at every step, so from then on the part
    keeps hashes after all, and sends only the rows that differ.
    """

    _versions: list[tuple[int, int]] | None
    _owes_scan = False

    def before_full_send(self) -> None:
        self._versions = self._fetch(False).versions()
        super().before_full_send()

    def overwritten(self) -> None:
        """Say that any row may change, before it does. Hold the clock."""
        self._versions = None

    def distrust_marks(self) -> None:
        """Updates may come that run no hook, so scan at every flush even without `check_rows`."""
        self._keep_hashes()

    def start_take(self) -> Callable[[], Ids]:
        flushes = self._clock.flushes
        self._owes_scan |= self._was_written()
        if self._hashes and (self._owes_scan or flushes != self._flushes):
            self._scan()
        elif self._owes_scan:
            self._resend()
        self._owes_scan, self._flushes = False, flushes
        take = self._dirty.start_take(self._table)

        def finish() -> Ids:
            rows = take()
            if self._hashes and len(rows):
                # Otherwise reading each row would mark it again, which is correct but slower.
                with suppress(DeviceMemoryError), self.device.in_order(), self._observing:
                    self._hashes.forget(self.device.upload(rows))
            return rows + self.id_range.first

        return finish

    def _begin_watching(self) -> None:
        self._written_at: int | None = None  # the step
        self._versions = self._fetch(False).versions()
        if self._binding.options.check_rows:
            self._keep_hashes()

    def _is_as_known(self) -> bool:
        return self._versions == self._fetch(False).versions()

    def _was_written(self) -> bool:
        if self._is_as_known():
            return False
        with self._clock.reading():  # a write that is `accounted_for` may be under way
            written = not self._is_as_known()
            self._versions = self._fetch(False).versions()
        return written

    def _resend(self) -> None:
        self._binding.resend([self])
        if self._written_at not in (None, self._clock.step):
            _log.info("%r is written in place again, so its rows are hashed", self.schema.name)
            self._keep_hashes()
        self._written_at = self._clock.step


@contextmanager
def accounted_for(parts: Iterable[object]) -> Iterator[None]:
    """Keeps the writes inside the block from counting as writes in place, which need a scan.

    The caller holds the clock, and marks or resends whatever it writes.
    Give all the parts that share the tensors. If the block raises, they count as overwritten.
    """
    known = [part for part in parts if isinstance(part, MarkedPart) and part._is_as_known()]
    for part in known:
        part.overwritten()
    yield
    for part in known:
        part._versions = part._fetch(False).versions()
