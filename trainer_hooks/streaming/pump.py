"""`Pump`: decides when a rank's dirty rows go to the server.

Three kinds of thread meet here. The training thread marks ids in the parts and moves the clock. The
streaming thread hands those ids to the writer. The writer's threads read the rows and send them.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from ps_client import Client, Writer
from ps_client.exits import at_exit, is_failing
from ps_core.errors import InvalidInputError, PSError
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.options import StreamOptions
from trainer_hooks.base.part import Binding, CachedPart, Part
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.streaming import metrics
from trainer_hooks.streaming.stats import StreamStats

_log = logging.getLogger(__name__)


class Pump:
    """The side of a `Stream` that tables see. It is idle until the first update or `flush`.

    Lock order: `sending`, then `_starting` or the clock.
    """

    def __init__(self, options: StreamOptions) -> None:
        """Every rank of `options.group` must do this."""
        self.options = options
        self.ranks = Ranks(options.group)
        self.run = self.ranks.new_run()
        self.client = self.connect()
        self.writer = self.client.writer(
            self.run,
            rank=self.ranks.rank,
            world_size=self.ranks.size,
            takeover=options.takeover,
            paced=True,
        )
        self.clock = StepClock(counting=options.count_steps)
        self.clock.before_step = self._before_step
        self.clock.after_update = self._after_update
        self._cleanup = ExitStack()
        self.binding = Binding(self.clock, options, self._cleanup, self.resend)
        """What to give a module's `table_parts`, so that its parts can be added here."""
        self._parts: list[Part] = []
        self._slow_parts: list[Part] = []
        self._wake = threading.Event()
        self._unannounced = threading.Event()  # the writer has work that no part will report
        self._woken_at = 0  # the step; the training thread owns it
        self._failure: PSError | None = None
        self.closed = False

        self._starting = threading.Lock()  # guards the two fields below
        self._thread: threading.Thread | None = None
        self._reloaded: set[int] = set()  # parts, by identity, to send in full at the start

        self.sending = threading.RLock()  # guards the two fields below
        self._reported = 0
        self._slow_sent = time.monotonic()

        self._cleanup.callback(metrics.publish(self.stats, options.metrics_port))

    @property
    def started(self) -> bool:
        return self._thread is not None

    @property
    def parts(self) -> list[Part]:
        """What this rank sends."""
        return self._parts + self._slow_parts

    @property
    def error(self) -> PSError | None:
        """The error that has ended streaming for good, if any."""
        return self._failure or self.writer.error

    def connect(self) -> Client:
        options = self.options
        return Client(options.address, options.model_name, credentials=options.credentials)

    def add(self, parts: Iterable[Part], *, slow: bool = False) -> None:
        """Stream these too; if `slow`, only every `dense_interval`, at pauses and at flushes."""
        if self.started or self.closed:
            raise InvalidInputError("tables can join a stream only before its first update")
        (self._slow_parts if slow else self._parts).extend(parts)

    def set_step(self, step: int) -> None:
        self.clock.set_step(step)
        if self.started:
            self._after_update()
        else:
            self._woken_at = self.clock.step

    def updated(self, step: int) -> None:
        """Rows have changed outside any backward pass, and are now those of `step`."""
        with self.clock.changing():  # so that this does not look like a pause
            self.clock.set_step(step)
        self._after_update()

    def resend(self, parts: Iterable[Part]) -> None:
        """Send these parts in full again."""
        wanted = set(map(id, parts))
        with self._starting:
            if not self.started:
                self._reloaded |= wanted
            elif not self.closed and self._failure is None:
                for part in self.parts:
                    if id(part) in wanted:
                        self.writer.resend(part)
                self._unannounced.set()

    def hand_over(self, write: Callable[[Writer], None], step: int) -> None:
        """For rows that no part can read again: `write` puts them, and they go out when due."""
        self._check_open()
        write(self.writer)
        self.clock.set_step(step)
        self._unannounced.set()
        self._after_update()

    def flush(self, timeout: float) -> None:
        self._check_open()
        self._start()
        self._send_all()
        self.writer.flush(timeout)

    def close(self, timeout: float, *, settle: bool = True) -> None:
        if self.closed:
            return
        self.closed = True
        whole = False  # until every change is marked, the server's rows are of mixed steps
        with self.client, self._cleanup:
            try:
                if self._thread is not None:
                    self.clock.settle()
                    self._wake.set()
                    self._thread.join()
                    self._send_all()
                whole = True
            finally:
                self.writer.close(timeout, settle=settle and whole)

    def close_and_log(self) -> None:
        """For when nobody is left to catch an error, or another is on its way up."""
        try:
            self.close(self.options.exit_timeout, settle=not is_failing())
        except PSError as error:
            _log.error("the stream closed with an error: %s", error)

    def stats(self) -> StreamStats:
        writer = self.writer.stats()
        counts = [part.cache_counts() for part in self.parts if isinstance(part, CachedPart)]
        last_error = self._failure or writer.last_error
        return StreamStats(
            model=self.client.model,
            run=self.run,
            rank=self.ranks.rank,
            step=self.clock.step,
            delivered_step=writer.delivered_step,
            run_step=writer.run_step,
            lag_seconds=writer.lag_seconds,
            rows_sent=writer.rows_sent,
            bytes_sent=writer.bytes_sent,
            rows_deleted=writer.rows_deleted,
            rows_refused=writer.rows_refused,
            backlog_rows=writer.backlog_rows,
            backlog_bytes=writer.backlog_bytes,
            full_sends=writer.full_sends,
            errors=writer.errors + (self._failure is not None),
            last_error=str(last_error) if last_error else None,
            connected=writer.connected,
            failed=self.error is not None,
            cache_hits=sum(hits for hits, _ in counts),
            cache_misses=sum(misses for _, misses in counts),
        )

    def _check_open(self) -> None:
        if self.closed:
            raise InvalidInputError("this stream is closed; make a new one")

    def _before_step(self) -> None:
        if self.options.stop_on_error and not self.closed and (error := self.error):
            raise error

    def _after_update(self) -> None:
        if self.closed:
            return
        self._start()
        every, step = self.options.every_steps, self.clock.finished()
        if every and step // every != self._woken_at // every:
            self._woken_at = step
            self._wake.set()

    def _start(self) -> None:
        if self.started:  # spares each step the lock
            return
        with self._starting:
            if self._thread is not None:
                return
            self._reported = max(self.clock.step - 1, 0)
            self._guarded(self._begin_writing)
            thread = threading.Thread(target=self._run, name="ps-stream", daemon=True)
            thread.start()
            self._thread = thread
            # Later than the writer's own, so that it runs first and marks the last rows in time.
            self._cleanup.callback(at_exit(self.close_and_log))

    def _begin_writing(self) -> None:
        for part in self.parts:
            self.writer.track(part, full_send=self.options.full_send or id(part) in self._reloaded)
        self.writer.advance(self._reported)

    def _run(self) -> None:
        activity = step = -1
        while self._failure is None:
            due = self._wake.wait(self.options.interval)
            self._wake.clear()
            if self.closed:
                return
            stalled, step = not due and step == self.clock.step, self.clock.step
            paused, activity = stalled and activity == self.clock.activity, self.clock.activity
            if due or stalled or self.options.every_steps is None:
                self._guarded(self._send_due, paused)

    def _guarded(self, action: Callable[..., None], *arguments: object) -> None:
        """A failure here must not reach training. `flush` and `close` raise it."""
        try:
            action(*arguments)
        except Exception as error:
            _log.exception("streaming has stopped")
            self._failure = PSError(f"streaming has stopped: {error!r}")
            self._failure.__cause__ = error

    def _send_due(self, paused: bool) -> None:
        with self.sending:
            step = self.clock.finished()  # before the ids are taken, which then cover it
            slow = paused or time.monotonic() - self._slow_sent >= self.options.dense_interval
            if self._slow_parts and not paused and self.options.every_steps is None:
                # This step may be the last, and whoever waits for that wants the dense parameters
                # too. It is reported at the next send, a pause or a flush.
                step = max(step - 1, 0)
            self._send(step, slow=slow)

    def _send_all(self) -> None:
        self.clock.settle()
        if self._failure is not None:
            raise self._failure
        with self.sending:
            self._send(self.clock.step, slow=True)

    def _send(self, step: int, *, slow: bool) -> None:
        if self._reported <= self.clock.step:  # or else `set_step` went back
            step = max(step, self._reported)
        changed = step != self._reported or self._unannounced.is_set()
        self._unannounced.clear()
        for part in self.parts if slow else self._parts:
            if len(ids := part.take_dirty()):
                self.writer.mark(part, ids)
                changed = True
        if slow:
            self._slow_sent = time.monotonic()
        if changed:  # an idle stream must leave a flushed model settled
            self.writer.advance(step)
            self._reported = step
