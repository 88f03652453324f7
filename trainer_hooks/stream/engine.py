"""`Engine`: the parts of a stream, and how they start, flush and stop together."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from ps_client import Client, SnapshotInfo, Writer, exits
from ps_client.writer.controls import TrainerControls
from ps_core.errors import InvalidInputError, NotReadyError, PSError
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.options import StreamOptions, is_seconds
from trainer_hooks.base.part import Binding, Part
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.stream import metrics
from trainer_hooks.stream.loop import SendLoop
from trainer_hooks.stream.origin import Origin
from trainer_hooks.stream.rivals import claim_alone
from trainer_hooks.stream.stats import StreamStats, collect_stats
from trainer_hooks.stream.step_ends.expectations import Expectations
from trainer_hooks.stream.step_ends.save_check import Save
from trainer_hooks.stream.steps import Steps
from trainer_hooks.stream.verify import await_loads

_log = logging.getLogger(__name__)


class Engine:
    """All of a `Stream` but its public methods. It belongs to the training thread."""

    _any_started = False  # in this process

    def __init__(
        self, options: StreamOptions, origin: Origin | None = None, *, whole_model: bool = False
    ) -> None:
        """Every rank of `options.group` must do this."""
        self._options, self._origin = options, origin or Origin()
        self._ranks = Ranks(options.group)
        self._client = self._connect()
        self._writer = self._client.writer(
            self._ranks.new_run(self._origin.run_prefix),
            rank=self._ranks.rank,
            world_size=self._ranks.size,
            takeover=options.takeover,
            paced=True,
            whole_model=whole_model,
            **options._writer_bounds(),
        )
        self._clock = StepClock(counting=options.count_steps)
        self._clock.before_step = self._before_step
        self._clock.after_update = self._after_update
        self._controls = TrainerControls(self._writer)
        self._controls.settle_only_if(self._clock.rests_at)
        self._loop = SendLoop(self._writer, self._clock, options)
        self._cleanup = ExitStack()
        self._binding = Binding(self._clock, options, self._cleanup, self._loop.resend)
        self._started = self._closed = self._watches_signals = False
        self._woken_at = 0  # the step
        self._process = os.getpid()
        self._cleanup.callback(metrics.publish(self._stats, options.metrics_port))
        self._steps = Steps(
            options,
            self._clock,
            self._ranks,
            self._writer,
            self._cleanup,
            take=self._take,
            flush=self._flush,
            wake=self._loop.wake,
            expectations=Expectations(self._ranks.rank, self._client.tag),
        )
        self._state = self._steps.state
        if self._steps.saves_state:
            self._loop.tables.append(self._state)
        self._jump_to(self._origin.step)

    def _stats(self) -> StreamStats:
        model, rank = self._client.model, self._ranks.rank
        return collect_stats(model, rank, self._clock.step, self._loop, self._writer)

    @property
    def _error(self) -> PSError | None:
        loop = self._loop
        return loop.failure or self._writer.error or (loop.obstacle and loop.mismatch())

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

    def _announce_origin(self) -> None:
        message = self._origin.message(full_send=self._options.full_send)
        self._controls.set_origin(message, self._options.keep_snapshots)

    def _rewind(self, snapshot: SnapshotInfo) -> None:
        """The running model has been restored from one of its own snapshots."""
        self._origin = replace(
            self._origin, continues=True, base=snapshot, preserve=False, keeps_edits=False
        )
        self._announce_origin()

    def _jump_to(self, step: int) -> None:
        """The model is another step's now, as after a load."""
        earlier = self._clock.step
        self._clock.set_step(step)
        if step < earlier:
            self._state.invalidate()  # or it would pass for that of the same step trained anew
        self._steps.count_from(step)
        self._woken_at = step
        if self._started and self._options.every_steps:
            self._loop.wake()

    def _take(
        self, name: str | None = None, tags: Mapping[str, Any] | None = None
    ) -> "Future[SnapshotInfo]":
        """Take a snapshot of this very moment."""
        self._start()
        try:
            if self._clock.open_step.is_unfinished:
                raise NotReadyError(
                    "it was asked for in mid-step; take it after the last optimizer.step(), and "
                    "zero any gradients that no step will apply"
                )
            if not self._steps.saves_state and self._steps.job:
                self._loop.add_late(self._state)
                self._steps.saves_state = True
            if self._steps.saves_state:
                self._steps.capture_for_snapshot()
            self._clock.begin_flush()
            self._loop.send_all(self._clock.step, self._options.timeout, for_cut=True)
        except Exception as error:  # the other ranks must hear of it, and training must not
            failure = error if isinstance(error, PSError) else PSError(repr(error))
            future = self._controls.decline_cut(self._clock.step, name, failure)
        else:
            future = self._writer.cut(self._clock.step, name, self._options.keep_snapshots, tags)
        self._steps.taken(future)
        return future

    def _snapshot_patiently(self) -> None:
        """A collective, which waits out a full send of any size as long as that moves."""
        self._ranks.patiently(lambda: self._flush(None))
        self._ranks.patiently(lambda: self._flush_until_loaded(None))
        self._ranks.patiently(lambda: self._take().result())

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
        self._raise_if_unable_to_save()
        self._steps.before_backward()

    def _raise_if_unable_to_save(self) -> None:
        stops = self._options.stop_on_error and not self._closed
        if stops and (error := self._error or self._steps.schedule.failure):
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
        self._steps.after_update()

    # Beginning and ending

    def _connect(self) -> Client:
        options = self._options
        return Client(options.address, options.model_name, credentials=options.credentials)

    def _start(self) -> None:
        if not self._started:
            self._loop.start(self._begin_writing)
            self._started = True
        # As late as this, so that a framework finds SIGTERM as it expects and may take it first.
        self._watch_signals()

    def _watch_signals(self) -> None:
        if not self._watches_signals:
            self._cleanup.callback(exits.watch_signals(self._options.exit_timeout))
            self._watches_signals = True

    def _begin_writing(self, reloaded: set[int], step: int) -> None:
        """On the streaming thread."""
        self._started = Engine._any_started = True
        try:
            names = [part.schema.name for part in self._parts if part is not self._state]
            if self._options.group is None and names:
                claim_alone(self._client, names[0], self._cleanup)
            look = partial(self._origin.look_ahead, self._client, self._writer.run, set(names))
            self._controls.before_claims(look)
            self._announce_origin()
            for part in self._parts:
                full_send = self._options.full_send or part is self._state
                self._origin.begin(
                    self._writer, part, full_send=full_send, reloaded=id(part) in reloaded
                )
            self._writer.advance(step)
        finally:
            # Later than the writer's own, so that it runs first and marks the last rows in time.
            self._cleanup.callback(exits.at_exit(self._close_and_log))

    def _flush(self, timeout: float | None, save: Save = Save.FLUSH) -> None:
        timeout = self._limit(timeout)
        self._check_open()
        self._start()
        whole = not self._clock.open_step.is_interrupted(exiting=False)
        self._send_all(timeout, save, whole=whole)
        self._writer.flush(timeout, settle=whole)

    def _send_all(self, timeout: float, save: Save, *, whole: bool) -> None:
        self._clock.begin_flush()
        if whole:
            self._steps.save_for_flush(save, timeout)
            self._clock.open_step.flushed()
        else:
            _log.warning(
                "training stopped in mid-step or by an error, so the last rows of model %r are "
                "sent but not marked as settled; restore a snapshot, or flush between steps",
                self._client.model,
            )
        self._loop.send_all(
            self._clock.step if whole else self._clock.finished(paused=True), timeout
        )

    def _close(self, timeout: float, *, whole: bool) -> None:
        if self._closed or os.getpid() != self._process:
            return
        self._closed = True
        marked = False  # until every change is, the server's rows are of mixed steps
        with self._client, self._cleanup:
            try:
                if self._started:
                    self._send_all(timeout, Save.CLOSE, whole=whole)
                marked = True
            finally:
                self._loop.stop()
                self._writer.close(timeout, settle=whole and marked)

    def _close_and_log(self) -> None:
        """For when nobody is left to catch an error, or another is on its way up."""
        whole = not (exits.is_failing() or self._clock.open_step.is_interrupted(exiting=True))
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
            return self._options.timeout
        if not is_seconds(timeout):
            raise InvalidInputError(f"timeout must be 0 or more seconds, not {timeout!r}")
        return timeout

    def _flush_until_loaded(self, timeout: float | None, save: Save = Save.FLUSH) -> None:
        """Until every rank's full send ends, the server keeps an earlier run's rows."""
        timeout = self._limit(timeout)
        self._flush(timeout, save)
        await_loads(
            self._client, self._writer.run, {part.schema.name for part in self._parts}, timeout
        )
