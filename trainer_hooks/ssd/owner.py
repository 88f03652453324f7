"""`DatabaseOwner`: how `EmbeddingKVDB` and `SSDEmbeddingBags` open, flush and close."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Self

from torch import nn

from ps_client import exits
from ps_core.errors import PSError
from trainer_hooks.base.options import StreamOptions
from trainer_hooks.base.part import Binding, Part
from trainer_hooks.stream.stream import Stream
from trainer_hooks.stream.trainer_state import Job

_log = logging.getLogger(__name__)

_EXIT_SECONDS = 20.0


class DatabaseOwner(ABC):
    """Holds a directory until `close` or a normal exit, and may stream what is in it."""

    stream: Stream | None = None
    """With the flag on: for `stats`, `verify` and the like."""
    _cancel_exit: Callable[[], object] | None = None
    _unwatch_signals: Callable[[], None] | None = None

    def flush(self, timeout: float | None = None) -> None:
        """Update the directory and mark it as consistent. With the flag, flush the stream too."""
        self._commit()
        if self.stream is not None:
            self.stream.flush(timeout)

    def close(self, timeout: float | None = None) -> None:
        """Flush and release the directory, even if the server cannot be reached.

        A stream from `attach` must be closed before this.
        """
        if self._cancel_exit is None:
            return
        self._cancel_exit()
        self._cancel_exit = None
        try:
            if self.stream is not None:
                self.stream.close(timeout)
        finally:
            self._release()
            if self._unwatch_signals:
                self._unwatch_signals()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        try:
            if self.stream is not None:
                self.stream.__exit__(*failure)
        finally:
            self.close()

    def _opened(
        self,
        options: StreamOptions | None,
        parts: Callable[[Binding], Iterable[Part]],
        step: int,
    ) -> None:
        """The constructor's last call. With `options`, `parts` stream from `step` on."""
        if options is not None:
            with ExitStack() as undo:
                self.stream = stream = undo.enter_context(Stream(options))
                stream._add(parts(stream._binding))
                stream.set_step(step)
                if options._resumable and isinstance(self, nn.Module):
                    stream._steps.begin(Job(options.stateful), [self], {})
                undo.pop_all()
        self._cancel_exit = exits.at_exit(self._close_at_exit)

    def _watch_signals(self) -> None:
        """Have SIGTERM close the directory too."""
        self._unwatch_signals = self._unwatch_signals or exits.watch_signals(_EXIT_SECONDS)

    def _ends_well(self) -> bool:
        """False if the exit may be in mid-step, so the directory must not count as consistent."""
        return not exits.is_failing()

    def _close_at_exit(self) -> None:
        if self._ends_well():
            try:
                self.close()
            except PSError as error:
                _log.error("closing at exit failed: %s", error)

    @abstractmethod
    def _commit(self) -> None:
        """Write all rows to the directory, and mark it."""

    @abstractmethod
    def _release(self) -> None:
        """Commit, and close the database even if that fails."""
