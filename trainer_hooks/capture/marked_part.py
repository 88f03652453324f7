"""`MarkedPart`: a table too large to scan, whose updates say which rows they change.

Other code may write into it all the same, as `torch.distributed.checkpoint.load` does. Two checks
notice that at next to no cost. torch counts the writes to a tensor through any of its views. Writes
through `.data` or NumPy escape that count, but change a sample of rows that no update has marked.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from ps_core.arrays import Ids, Mask, distinct, is_among
from trainer_hooks.capture.row_hashes import RowHashes
from trainer_hooks.capture.tensor_part import TensorPart

_log = logging.getLogger(__name__)

_SAMPLE_BYTES = 256 << 10
_SAMPLE_SECONDS = 0.5
"""Between flushes, the sample is not checked more often than this."""


class MarkedPart(TensorPart):
    """After a write in place it is sent in full.

    If that happens again at another step it may well happen at every one, so from then on the part
    keeps hashes, and sends only the rows that differ.
    """

    _versions: list[tuple[int, int]] | None
    _flushes: int

    def before_full_send(self) -> None:
        self._versions = self._fetch(False).versions()
        with self.device.in_order():
            self._sample = sample = RowHashes(len(self._sampled), self.device.device)
            sample.observe(slice(None), self._fetch(False).select(self._sample_slice))

    def overwritten(self) -> None:
        """Say that any row may change, before it does. Hold the clock."""
        self._versions = None

    def distrust_marks(self) -> None:
        """Updates may come that run no hook, so scan at every flush."""
        self._keep_hashes()

    def start_take(self) -> Callable[[], Ids]:
        flushing, self._flushes = self._flushes != self._clock.flushes, self._clock.flushes
        if written := self._was_written():
            self._recover()
        elif flushing and self._hashes:
            self._scan()
        due = written or flushing or time.monotonic() - self._sampled_at >= _SAMPLE_SECONDS
        check = self._start_check() if due else None
        take = self._dirty.start_take(self._table)

        def finish() -> Ids:
            rows = take()
            marked = is_among(self._sampled, rows)
            self._trained |= marked
            if check and check(marked) and not written:
                self._recover()
                rows = distinct(np.concatenate((rows, self._dirty.start_take(self._table)())))
            if self._hashes and len(rows):
                with self._clock.reading(), self.device.in_order(), self._observing:
                    self._hashes.forget(self.device.upload(rows))
            return rows + self.id_range.first

        return finish

    def _begin_watching(self) -> None:
        size = max(_SAMPLE_BYTES // self.schema.row_bytes, 1)
        stride = max(-(-self._count // size), 1)
        self._sample_slice = slice(0, self._count, stride)
        self._sampled = np.arange(0, self._count, stride)
        self._trained = np.zeros(len(self._sampled), bool)  # marked since the last check
        self._sampled_at = time.monotonic()
        self._flushes = self._clock.flushes
        self._written_at: int | None = None  # the step
        self.before_full_send()

    def _is_as_known(self) -> bool:
        return self._versions == self._fetch(False).versions()

    def _was_written(self) -> bool:
        if self._is_as_known():
            return False
        with self._clock.reading():  # a write that is `accounted_for` may be under way
            written = not self._is_as_known()
            self._versions = self._fetch(False).versions()
        return written

    def _start_check(self) -> Callable[[Mask], bool]:
        """Whether a sampled row has changed with no mark, once it is told of the latest marks."""
        self._sampled_at = time.monotonic()
        with self._clock.reading(), self.device.in_order():
            activity = self._clock.activity
            values = self._fetch(False).select(self._sample_slice)
            changed = self.device.start_download([self._sample.observe(slice(None), values)])

        def finish(marked: Mask) -> bool:
            unexplained = changed()[0] & ~self._trained
            # If training went on meanwhile, these marks may be for changes yet to be seen.
            self._trained = marked & (self._clock.activity != activity)
            return bool(unexplained.any())

        return finish

    def _recover(self) -> None:
        if self._hashes:
            self._scan()
            return
        if self._written_at not in (None, self._clock.step):
            _log.info("%r is written in place again, so its rows are hashed", self.schema.name)
            self._keep_hashes()
        self._written_at = self._clock.step
        self._binding.resend([self])


@contextmanager
def accounted_for(parts: Iterable[object]) -> Iterator[None]:
    """The caller holds the clock, and marks or resends whatever it writes inside.

    Give all the parts that share the tensors. If the block raises, they count as overwritten.
    """
    known = [part for part in parts if isinstance(part, MarkedPart) and part._is_as_known()]
    for part in known:
        part.overwritten()
    yield
    for part in known:
        part._versions = part._fetch(False).versions()
