"""`SendLoop`: the streaming thread, which decides when a rank's dirty ids go to the writer.

Training marks ids in the parts and moves the clock. This thread alone takes those ids and hands
them to the writer, whose threads read the rows and send them. Even a flush has it do that, since no
signal handler runs here: ids that are taken always arrive.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from queue import Empty, SimpleQueue

from ps_client import Writer
from ps_core.backoff import backoff
from ps_core.errors import FlushTimeoutError, PSError
from ps_core.limits import MIB
from ps_core.logs import Throttle
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.device import DeviceMemoryError
from trainer_hooks.base.options import StreamOptions
from trainer_hooks.base.part import Part, before_full_send, take_all

_log = logging.getLogger(__name__)

_DENSE_BYTES_PER_SECOND = 16 * MIB
_DENSE_CPU_SHARE = 0.1
_RETRY_SECONDS = 0.5
STALL_SECONDS = 10.0


class SendLoop:
    """Its fields are the thread's own, and any other may read them."""

    def __init__(self, writer: Writer, clock: StepClock, options: StreamOptions) -> None:
        self._writer, self._clock, self._options = writer, clock, options
        self.tables: list[Part] = []
        self.dense: list[Part] = []
        """These cost a search and change all over, so large ones are sent less often."""
        self.failure: PSError | None = None
        self.checks: list[Callable[[], None]] = []
        """Each raises while the parts no longer stand for the model."""
        self.obstacle: PSError | None = None
        """What kept the last send from reporting its step, and may pass."""
        self.stalls = 0
        self._warnings = Throttle()
        self._ended = False
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._running = threading.Lock()  # taken for good: an interrupted `start` may come twice
        self._stopped = threading.Event()
        self._threads: list[threading.Thread] = []
        self._to_resend: set[int] = set()  # parts, by identity; any thread adds to it
        self._handed_over = False
        self._reported = 0
        self._dense_due = 0.0
        self._owes_dense = False
        self._due_since: float | None = None
        self._busy_since: float | None = None

    @property
    def parts(self) -> list[Part]:
        return self.tables + self.dense

    # For other threads

    def start(self, begin: Callable[[set[int], int], None]) -> None:
        """`begin` starts the writer, given the parts that need a full send and the first step."""

        def first_job() -> None:
            reloaded = self._to_resend.copy()
            self._to_resend -= reloaded
            begin(reloaded, self._reported)

        def run() -> None:
            if self._running.acquire(blocking=False):
                try:
                    watcher = _spawn(partial(self._guarded, self._watch), "ps-stalls")
                    self._threads = [threading.current_thread(), watcher]
                    self._reported = max(step - 1, 0)
                    self._guarded(first_job)
                    self._run()
                except Exception as error:
                    self._fail(error)
                finally:
                    self._ended = True

        step = self._clock.step
        _spawn(run, "ps-stream")
        self.call(lambda: None, math.inf)

    def stop(self) -> None:
        self._stopped.set()
        self._jobs.put(lambda: None)
        if self._busy_since is None:  # or else it is stuck, and ends when it can
            for thread in self._threads:
                thread.join()

    def wake(self) -> None:
        if self._jobs.empty():
            self._jobs.put(lambda: self._guarded(lambda: self._send_due(paused=False)))

    def resend(self, parts: Iterable[Part]) -> None:
        self._to_resend.update(map(id, list(parts)))

    def handed_over(self) -> None:
        """The writer has been given rows that no part will report."""
        self._handed_over = True

    def add_late(self, part: Part) -> None:
        """A part that is empty so far. An earlier run's rows may stay beside its own."""

        def job() -> None:
            if part not in self.tables:
                self._writer.track(part, full_send=False)
                self.tables.append(part)

        self.call(job, math.inf)

    def send_all(self, step: int, timeout: float, *, for_cut: bool = False) -> None:
        """Return once the writer has every change, and `step`, or else leave that to the cut."""

        def job() -> None:
            if self.failure is not None:
                raise self.failure
            self._send(step, dense=True, for_cut=for_cut)
            if self.obstacle is not None:
                raise copy(self.obstacle)

        deadline = time.monotonic() + timeout
        for pause in backoff():
            try:
                self.call(job, timeout)
                break
            except DeviceMemoryError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(pause)

    def mismatch(self) -> PSError | None:
        """Why the parts do not stand for the model now, if they do not."""
        try:
            for check in self.checks:
                check()
        except PSError as error:
            return error
        return None

    def call(self, job: Callable[[], None], timeout: float) -> None:
        """Run `job` on the thread. Only a hold on the clock makes it time out, not its own work."""
        outcome: SimpleQueue[Exception | None] = SimpleQueue()

        def run() -> None:
            try:
                job()
            except Exception as error:
                outcome.put(error)
            else:
                outcome.put(None)

        began = time.monotonic()
        self._jobs.put(run)
        while True:
            try:
                error = outcome.get(timeout=0.1)
            except Empty:
                if self._ended and outcome.empty():
                    raise self.failure or PSError("the stream has been closed") from None
                hold = self._clock.turnstile.oldest_hold()
                if hold and time.monotonic() > max(began, hold.since) + timeout:
                    raise FlushTimeoutError(
                        f"after {timeout:g} s, the last changes are unsent: {hold.what} on another "
                        "thread has not ended; flush from the training thread, between steps"
                    ) from None
                continue
            if error is not None:
                raise error
            return

    @property
    def lag_seconds(self) -> float:
        """How long changes have been due, and not yet handed to the writer with their step."""
        since = self._due_since
        return 0.0 if since is None else time.monotonic() - since

    def waiting_for(self) -> str | None:
        """What keeps the changes that are due from the writer."""
        if error := self.failure or self.obstacle:
            return str(error)
        now, hold, busy = time.monotonic(), self._clock.turnstile.oldest_hold(), self._busy_since
        if hold and now > hold.since + 1:
            return f"{hold.what} has kept the tables from being read for {now - hold.since:.0f} s"
        if busy is not None and now > busy + 1:
            return f"the search for changed rows has run for {now - busy:.0f} s"
        return "the dense tensors' next turn, as their cost allows" if self._owes_dense else None

    # The thread's own

    def _run(self) -> None:
        options, clock = self._options, self._clock
        step, activity, tick = -1, -1, time.monotonic() + options.interval
        while not self._stopped.is_set():
            owed = self._dense_due if self._owes_dense and self.failure is None else math.inf
            try:
                job = self._jobs.get(timeout=max(min(tick, owed) - time.monotonic(), 0))
            except Empty:
                due, paused = time.monotonic() >= owed or options.every_steps is None, False
                if time.monotonic() >= tick:
                    tick = time.monotonic() + options.interval
                    due |= step == clock.step
                    paused = (step, activity) == (clock.step, clock.activity)
                    step, activity = clock.step, clock.activity
                if due:
                    self._guarded(partial(self._send_due, paused=paused))
            else:
                job()

    def _guarded(self, action: Callable[[], None]) -> None:
        """A failure here must not reach training. `flush` and `close` raise it."""
        if self.failure is not None:
            return
        try:
            action()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        _log.error("streaming has stopped", exc_info=error)
        failure = PSError(f"streaming has stopped: {error!r}")
        failure.__cause__ = error
        self.failure, self._due_since = failure, self._due_since or time.monotonic()

    def _send_due(self, *, paused: bool) -> None:
        step = self._clock.finished(paused=paused)  # before the ids are taken, which then cover it
        if time.monotonic() >= self._dense_due:
            self._send(step, dense=True)
        else:  # the tables' rows go, but no step is reported without its dense tensors
            self._owes_dense = step != self._reported or self.obstacle is not None
            self._send(min(step, self._reported), dense=False)

    def _send(self, step: int, *, dense: bool, for_cut: bool = False) -> None:
        """With an `obstacle`, it sends the rows that it can, and reports no new step."""
        self._busy_since = time.monotonic()
        self._due_since = self._due_since or self._busy_since
        changed, self._handed_over = self._handed_over, False
        obstacle = self.mismatch()
        try:
            for part in self._wanted_in_full():
                before_full_send(part)
            changed |= self._mark(self.tables) > 0
            if dense and not obstacle:
                changed |= self._mark_dense()
        except DeviceMemoryError as error:
            obstacle, changed = copy(error), True  # without the frames that hold GPU memory
        finally:
            self._busy_since = None
            changed |= self._resend()
        self._note(obstacle)
        if obstacle:
            step, for_cut = min(step, self._reported), False
        if self._reported <= self._clock.step:  # or else `set_step` went back
            step = max(step, self._reported)
        if for_cut:  # which reads the rows itself. Should it fail, the next send is for them.
            self._handed_over, self._reported = True, step
        elif changed or step != self._reported:  # an idle stream leaves a flushed model settled
            self._writer.advance(step)
            self._reported = step
        if not self._owes_dense and self._writer.error is None:
            self._due_since = None

    def _note(self, obstacle: PSError | None) -> None:
        self.obstacle = obstacle
        if obstacle:
            self._owes_dense, self._dense_due = True, time.monotonic() + _RETRY_SECONDS
            if self._warnings.allows(type(obstacle).__name__):
                self.stalls += 1
                _log.warning("no further step is reported for now: %s", obstacle)

    def _mark(self, parts: list[Part]) -> int:
        """Gives the bytes that this makes due."""
        size = 0
        try:
            for part, ids in take_all(parts):
                self._writer.mark(part, ids)
                size += len(ids) * part.schema.row_bytes
        except DeviceMemoryError:  # the parts keep the marks that they could not hand over
            raise
        except Exception:
            self.resend(parts)  # ids may have been taken and not marked
            raise
        return size

    def _mark_dense(self) -> bool:
        began, worked = time.monotonic(), time.thread_time()
        size = self._mark(self.dense)
        rate = min(_DENSE_BYTES_PER_SECOND, (self._options.max_bytes_per_second or math.inf) / 2)
        cost = max(size / rate, (time.thread_time() - worked) / _DENSE_CPU_SHARE)
        self._dense_due = began + min(cost, self._options.dense_interval) * bool(self.dense)
        self._owes_dense = False
        return size > 0

    def _wanted_in_full(self) -> list[Part]:
        wanted = self._to_resend.copy()
        return [part for part in self.parts if id(part) in wanted] if wanted else []

    def _resend(self) -> bool:
        for part in (parts := self._wanted_in_full()):
            self._to_resend.discard(id(part))
            self._writer.resend(part)
        return bool(parts)

    def _watch(self) -> None:
        """On a thread of its own, since training and streaming may both be stuck."""
        while not self._stopped.wait(STALL_SECONDS / 4):
            now, hold = time.monotonic(), self._clock.turnstile.oldest_hold()
            stuck = min(hold.since if hold else now, self._busy_since or now) < now - STALL_SECONDS
            if stuck and self._warnings.allows():
                self.stalls += 1
                _log.warning("streaming has stalled: %s", self.waiting_for())


def _spawn(target: Callable[[], None], name: str) -> threading.Thread:
    thread = threading.Thread(target=target, name=name, daemon=True)
    thread.start()
    return thread
