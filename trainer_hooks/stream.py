"""`Stream`: decides when a rank's dirty rows go to the server.

Three kinds of thread meet here. The training thread marks ids in the parts and moves the clock. The
streaming thread hands those ids to the writer. The writer's threads read the rows and send them.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import TracebackType
from typing import Self

from ps_client import Client, RowSource, Writer
from ps_client.exits import at_exit, is_failing
from ps_core.errors import ConflictError, InvalidInputError, NotReadyError, PSError
from ps_core.names import check_name
from trainer_hooks import metrics
from trainer_hooks.clock import StepClock
from trainer_hooks.options import StreamOptions
from trainer_hooks.part import Binding, Part
from trainer_hooks.ranks import Ranks
from trainer_hooks.stats import StreamStats
from trainer_hooks.verify import Stretch, Verification

_log = logging.getLogger(__name__)


class Stream:
    """Keeps the server's copy of some tables up to date. `attach` makes one.

    It has no thread and no connection until the first training update or `flush`. Call its
    methods from the training thread, between steps; `stats` may be called from anywhere.
    """

    def __init__(self, options: StreamOptions | None = None) -> None:
        """Every rank of `options.group` must do this."""
        self.options = options = options or StreamOptions()
        self._ranks = Ranks(options.group)
        self.run = self._ranks.new_run()
        self._client = self._connect()
        self._writer = self._client.writer(
            self.run,
            rank=self._ranks.rank,
            world_size=self._ranks.size,
            takeover=options.takeover,
            paced=True,
        )
        self._clock = StepClock(counting=options.count_steps)
        self._clock.before_step = self._before_step
        self._clock.after_update = self._after_update
        self._parts: list[Part] = []
        self._slow_parts: list[Part] = []
        self._reloaded: set[int] = set()  # parts, by identity, to send in full at the start
        self._cleanup = ExitStack()
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._unannounced = threading.Event()  # the writer has work that no part will report
        self._woken_at = 0  # the step; the training thread owns it
        self._failure: PSError | None = None
        self.closed = False

        self._sending = threading.RLock()  # taken before the clock; guards the fields below
        self._reported = 0
        self._slow_sent = time.monotonic()

        self._cleanup.callback(metrics.publish(self.stats, options.metrics_port))

    @property
    def step(self) -> int:
        return self._clock.step

    @property
    def address(self) -> str:
        return self._client.address

    @property
    def model_name(self) -> str:
        return self._client.model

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
        return self._failure or self._writer.error

    def binding(self) -> Binding:
        """What to give a module's `table_parts`, so that its parts can be added here."""
        return Binding(self._clock, self.options, self._cleanup, self.resend)

    def add(self, parts: Iterable[Part], *, slow: bool = False) -> None:
        """Stream these too; if `slow`, only every `dense_interval`, at pauses and at flushes."""
        if self.started or self.closed:
            raise InvalidInputError("tables can join a stream only before its first update")
        (self._slow_parts if slow else self._parts).extend(parts)

    def set_step(self, step: int) -> None:
        """Say which step has just ended, as on resuming. Give the same on every rank."""
        self._clock.set_step(step)
        if self.started:
            self._after_update()
        else:
            self._woken_at = self.step

    def resend(self, parts: Iterable[Part] | None = None) -> None:
        """Send these parts, or all, in full again, after a change that no hook can see."""
        wanted = set(map(id, self.parts if parts is None else parts))
        if not self.started:
            self._reloaded |= wanted
        elif not self.closed:
            for part in self.parts:
                if id(part) in wanted:
                    self._writer.resend(part)
            self._unannounced.set()

    def hand_over(self, write: Callable[[Writer], None], step: int) -> None:
        """For rows that no part can read again: `write` puts them, and they go out when due."""
        self._check_open()
        write(self._writer)
        self._clock.set_step(step)
        self._unannounced.set()
        self._after_update()

    def flush(self, timeout: float | None = None) -> None:
        """Return once the server has acknowledged all of this rank's changes.

        It is no collective, but the server has the whole model only once every rank has called it.
        """
        self._check_open()
        self._start()
        self._send_all()
        self._writer.flush(self.options.timeout if timeout is None else timeout)

    def close(self, timeout: float | None = None) -> None:
        """Flush, unless it never started; give up the tables; remove all hooks. No collective."""
        self._close(self.options.timeout if timeout is None else timeout, settle=True)

    def _close(self, timeout: float, *, settle: bool) -> None:
        if self.closed:
            return
        self.closed = True
        with self._client, self._cleanup:
            try:
                if self._thread is not None:
                    self._clock.settle()
                    self._wake.set()
                    self._thread.join()
                    self._send_all()
            finally:
                self._writer.close(timeout, settle=settle)

    def verify(self, *, repair: bool = False, timeout: float | None = None) -> Verification:
        """Compare this rank's rows with the server's. No collective: call it on each rank.

        A running stream is flushed first. With `repair`, the rows that differ are sent again.
        """
        if repair or (self.started and not self.closed):
            self._flush_until_loaded(timeout)
        found, final = Verification(), Verification()
        with self._connect() as client:  # the stream's own may be closed
            stretches: list[RowSource] = []
            for part, ids in found.compare(client, self.parts):
                if repair:
                    self._writer.mark(part, ids)
                    stretches.append(Stretch(part, int(ids.min()), int(ids.max())))
            if not repair or found.ok:
                return found
            unmatched = [part for part in self.parts if part.schema.name in found.unmatched]
            self.resend(unmatched)
            self._flush_until_loaded(timeout)
            deque(final.compare(client, [*stretches, *unmatched]), maxlen=0)
        final.repaired = found.differing
        return final

    def snapshot(self, name: str, timeout: float | None = None) -> int:
        """Flush, and save the model on the server under `name`. Returns the step.

        A collective: every rank must call it, at the same step.
        """

        def prepare() -> None:
            check_name(name, "snapshot")
            self.flush(timeout)

        def create() -> None:
            if self._ranks.rank == 0:
                self._flush_until_loaded(timeout)
                self._client.create_snapshot(name)

        with self._sending:
            self._ranks.together(prepare)
            steps = self._ranks.gather(self.step)
            if len(set(steps)) > 1:
                raise ConflictError(
                    f"the ranks are at steps {steps}, so snapshot {name!r} was not taken; "
                    "call snapshot() at the same step on all of them"
                )
            self._ranks.together(create)
        return self.step

    def stats(self) -> StreamStats:
        return StreamStats.of(
            self._writer.stats(),
            self.parts,
            model=self.model_name,
            run=self.run,
            rank=self._ranks.rank,
            step=self.step,
            failure=self._failure,
            failed=self.error is not None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._close_and_log()

    def _check_open(self) -> None:
        if self.closed:
            raise InvalidInputError("this stream is closed; make a new one")

    def _connect(self) -> Client:
        options = self.options
        return Client(options.address, options.model_name, credentials=options.credentials)

    def _before_step(self) -> None:
        if self.options.stop_on_error and not self.closed and (error := self.error):
            raise error

    def _after_update(self) -> None:
        if self.closed:
            return
        self._start()
        every, step = self.options.every_steps, self._clock.finished
        if every and step // every != self._woken_at // every:
            self._woken_at = step
            self._wake.set()

    def _start(self) -> None:
        if self.started:
            return
        self._thread = threading.Thread(target=self._run, name="ps-stream", daemon=True)
        self._reported = max(self.step - 1, 0)
        self._guarded(self._begin_writing)
        self._thread.start()
        # Later than the writer's own, so that it runs first and the last rows are marked in time.
        self._cleanup.callback(at_exit(self._close_and_log))

    def _begin_writing(self) -> None:
        for part in self.parts:
            self._writer.track(part, full_send=self.options.full_send or id(part) in self._reloaded)
        self._writer.advance(self._reported)

    def _close_and_log(self) -> None:
        """For when nobody is left to catch an error, or another is on its way up."""
        try:
            self._close(self.options.exit_timeout, settle=not is_failing())
        except PSError as error:
            _log.error("the stream closed with an error: %s", error)

    def _run(self) -> None:
        activity = step = -1
        while self._failure is None:
            due = self._wake.wait(self.options.interval)
            self._wake.clear()
            if self.closed:
                return
            stalled, step = not due and step == self.step, self.step
            paused, activity = stalled and activity == self._clock.activity, self._clock.activity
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
        with self._sending:
            step = self._clock.finished  # before the ids are taken, which then cover it
            slow = paused or time.monotonic() - self._slow_sent >= self.options.dense_interval
            if self._slow_parts and not paused and self.options.every_steps is None:
                # This step may be the last, and whoever waits for that wants the dense parameters
                # too. It is reported at the next send, a pause or a flush.
                step = max(step - 1, 0)
            self._send(step, slow=slow)

    def _send_all(self) -> None:
        self._clock.settle()
        if self._failure is not None:
            raise self._failure
        with self._sending:
            self._send(self.step, slow=True)

    def _send(self, step: int, *, slow: bool) -> None:
        if self._reported <= self.step:  # or else `set_step` went back
            step = max(step, self._reported)
        changed = step != self._reported or self._unannounced.is_set()
        self._unannounced.clear()
        for part in self.parts if slow else self._parts:
            if len(ids := part.take_dirty()):
                self._writer.mark(part, ids)
                changed = True
        if slow:
            self._slow_sent = time.monotonic()
        if changed:  # an idle stream must leave a flushed model settled
            self._writer.advance(step)
            self._reported = step

    def _flush_until_loaded(self, timeout: float | None) -> None:
        """Until every rank's full send ends, the server keeps an earlier run's rows."""
        timeout = self.options.timeout if timeout is None else timeout
        self.flush(timeout)
        deadline = time.monotonic() + timeout
        mine = {part.schema.name for part in self.parts}
        while loading := [t.name for t in self._client.tables() if t.loading and t.name in mine]:
            if time.monotonic() > deadline:
                raise NotReadyError(
                    f"table {loading[0]!r} is still loading after {timeout:g} s; "
                    "check that every rank has trained or flushed"
                )
            time.sleep(0.05)
