"""`Stream`: keeps the server's copy of a rank's tables up to date."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import TracebackType
from typing import Self

from ps_client import Client, RowSource, Writer, exits
from ps_core.errors import ConflictError, InvalidInputError, NotReadyError, PSError
from ps_core.names import check_name
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.options import StreamOptions, is_seconds
from trainer_hooks.base.part import Binding, Part, before_full_send
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.streaming import metrics
from trainer_hooks.streaming.loop import SendLoop
from trainer_hooks.streaming.rivals import claim_alone
from trainer_hooks.streaming.stats import StreamStats, collect_stats
from trainer_hooks.streaming.verify import Stretch, Verification, compare

_log = logging.getLogger(__name__)


class Stream:
    """Keeps the server's copy of some tables up to date. `attach` makes one.

    It has no thread and no connection until the first training update or `flush`. Call its
    methods from the training thread, between steps; `stats` may be called from anywhere.
    """

    def __init__(self, options: StreamOptions) -> None:
        """Every rank of `options.group` must do this."""
        self._options = options
        self._ranks = Ranks(options.group)
        self._client = self._connect()
        self._writer = self._client.writer(
            self._ranks.new_run(),
            rank=self._ranks.rank,
            world_size=self._ranks.size,
            takeover=options.takeover,
            paced=True,
            **options._writer_bounds(),
        )
        self._clock = StepClock(counting=options.count_steps)
        self._clock.before_step = self._before_step
        self._clock.after_update = self._after_update
        self._loop = SendLoop(self._writer, self._clock, options)
        self._cleanup = ExitStack()
        self._binding = Binding(self._clock, options, self._cleanup, self._loop.resend)
        self._started = self._closed = self._watches_signals = False
        self._woken_at = 0  # the step
        self._process = os.getpid()
        self._cleanup.callback(metrics.publish(self.stats, options.metrics_port))

    @property
    def options(self) -> StreamOptions:
        return self._options

    @property
    def address(self) -> str:
        return self._client.address

    @property
    def model_name(self) -> str:
        return self._client.model

    @property
    def run(self) -> str:
        return self._writer.run

    @property
    def step(self) -> int:
        return self._clock.step

    @property
    def started(self) -> bool:
        return self._started

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def error(self) -> PSError | None:
        """The error that has ended streaming for good, if any."""
        return self._loop.failure or self._writer.error

    def set_step(self, step: int) -> None:
        """Say which step has just ended, as on resuming. Give the same on every rank."""
        self._clock.set_step(step)
        if self._started:
            self._after_update()
        else:
            self._woken_at = self.step

    def resend(self) -> None:
        """Send all of this rank's rows again, after a change that no hook can see."""
        self._loop.resend(self._parts)

    def flush(self, timeout: float | None = None) -> None:
        """Return once the server has acknowledged all of this rank's changes.

        It is no collective, but the server has the whole model only once every rank has called it.
        """
        timeout = self._limit(timeout)
        self._check_open()
        self._start()
        whole = not self._clock.open_step.is_cut_short(exiting=False)
        self._send_all(timeout, whole=whole)
        self._writer.flush(timeout, settle=whole)

    def close(self, timeout: float | None = None) -> None:
        """Flush, unless it never started; give up the tables; remove all hooks. No collective."""
        whole = not self._clock.open_step.is_cut_short(exiting=False)
        self._close(self._limit(timeout), whole=whole)

    def verify(self, *, repair: bool = False, timeout: float | None = None) -> Verification:
        """Compare this rank's rows with the server's. No collective: call it on each rank.

        A running stream is flushed first. With `repair`, the rows that differ are sent again.
        """
        if repair or (self.started and not self.closed):
            self._flush_until_loaded(timeout)
        found, final = Verification(), Verification()
        with self._connect() as client:  # the stream's own may be closed
            stretches: list[RowSource] = []
            for part, ids in compare(found, client, self._parts):
                if repair:
                    self._writer.mark(part, ids)
                    stretches.append(Stretch(part, int(ids.min()), int(ids.max())))
            if not repair or found.ok:
                return found
            unmatched = [part for part in self._parts if part.schema.name in found.unmatched]
            self._loop.resend(unmatched)
            self._flush_until_loaded(timeout)
            deque(compare(final, client, [*stretches, *unmatched]), maxlen=0)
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
        return collect_stats(self.model_name, self._ranks.rank, self.step, self._loop, self._writer)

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

    # For this package's kinds of table

    @property
    def _parts(self) -> list[Part]:
        """What this rank sends."""
        return self._loop.parts

    def _add(self, tables: Iterable[Part], dense: Iterable[Part] = ()) -> None:
        """Stream these too. They were made with `_binding`."""
        if self._started or self._closed:
            raise InvalidInputError("tables can join a stream only before its first update")
        self._loop.tables.extend(tables)
        self._loop.dense.extend(dense)

    def _updated(self, step: int) -> None:
        """Rows have changed outside any backward pass, and are now those of `step`."""
        with self._clock.changing():  # so that this does not look like a pause
            self._clock.set_step(step)
        self._clock.open_step.set_by_caller()
        self._after_update()

    def _hand_over(self, write: Callable[[Writer], None], step: int) -> None:
        """For rows that no part can read again: `write` puts them, and they go out when due."""
        self._check_open()
        write(self._writer)
        self._loop.handed_over()
        self._updated(step)

    # What the clock calls

    def _before_step(self) -> None:
        if self._options.stop_on_error and not self._closed and (error := self.error):
            raise error

    def _after_update(self) -> None:
        if self._closed:
            return
        self._start()
        if every := self._options.every_steps:
            step = self._clock.finished()
            if step // every != self._woken_at // every:
                self._loop.wake()
                self._woken_at = step

    # Beginning and ending

    def _connect(self) -> Client:
        options = self._options
        return Client(options.address, options.model_name, credentials=options.credentials)

    def _start(self) -> None:
        if not self._started:
            self._loop.start(self._begin_writing)
            self._started = True
        # As late as this, so that a framework finds SIGTERM as it expects and may take it first.
        if not self._watches_signals and (undo := exits.watch_signals(self._options.exit_timeout)):
            self._watches_signals = True
            self._cleanup.callback(undo)

    def _begin_writing(self, reloaded: set[int], step: int) -> None:
        """On the streaming thread."""
        self._started = True
        try:
            if self._options.group is None and self._parts:
                claim_alone(self._client, self._parts[0].schema.name, self._cleanup)
            for part in self._parts:
                if full_send := self._options.full_send or id(part) in reloaded:
                    before_full_send(part)
                self._writer.track(part, full_send=full_send)
            self._writer.advance(step)
        finally:
            # Later than the writer's own, so that it runs first and marks the last rows in time.
            self._cleanup.callback(exits.at_exit(self._close_and_log))

    def _send_all(self, timeout: float, *, whole: bool) -> None:
        self._clock.settle()
        if whole:
            self._clock.open_step.declare_ended()
        else:
            _log.warning(
                "training stopped in mid-step or by an error, so the last rows of model %r are "
                "sent but not marked as settled; restore a snapshot, or flush between steps",
                self.model_name,
            )
        self._loop.send_all(self.step if whole else self._clock.finished(paused=True), timeout)

    def _close(self, timeout: float, *, whole: bool) -> None:
        if self._closed or os.getpid() != self._process:
            return
        self._closed = True
        marked = False  # until every change is, the server's rows are of mixed steps
        with self._client, self._cleanup:
            try:
                if self._started:
                    self._send_all(timeout, whole=whole)
                marked = True
            finally:
                self._loop.stop()
                self._writer.close(timeout, settle=whole and marked)

    def _close_and_log(self) -> None:
        """For when nobody is left to catch an error, or another is on its way up."""
        whole = not (exits.is_failing() or self._clock.open_step.is_cut_short(exiting=True))
        try:
            self._close(self._options.exit_timeout, whole=whole)
        except PSError as error:
            _log.error("the stream closed with an error: %s", error)

    def _check_open(self) -> None:
        if self._closed:
            raise InvalidInputError("this stream is closed; make a new one")
        if os.getpid() != self._process:
            raise PSError("a stream cannot be used in a forked process; attach there")

    def _limit(self, timeout: float | None) -> float:
        if timeout is None:
            return self.options.timeout
        if not is_seconds(timeout):
            raise InvalidInputError(f"timeout must be 0 or more seconds, not {timeout!r}")
        return timeout

    def _flush_until_loaded(self, timeout: float | None) -> None:
        """Until every rank's full send ends, the server keeps an earlier run's rows."""
        timeout = self._limit(timeout)
        self.flush(timeout)
        deadline = time.monotonic() + timeout
        mine = {part.schema.name for part in self._parts}
        client = self._client
        while loading := [t.name for t in client.tables() if t.loading and t.name in mine]:
            if time.monotonic() > deadline:
                raise NotReadyError(
                    f"table {loading[0]!r} is still loading after {timeout:g} s; "
                    "check that every rank has trained or flushed"
                )
            time.sleep(0.05)
