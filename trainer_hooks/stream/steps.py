"""`Steps`: where a stream's steps end, and the saving of the trainer's state that happens there."""

import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any

from torch import nn

from ps_client import SnapshotInfo, Writer
from ps_core.errors import NotReadyError
from ps_core.logs import Throttle
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.generators import GENERATORS, get_generators, set_generators
from trainer_hooks.base.options import StreamOptions
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.stream.preemption import Preemption
from trainer_hooks.stream.schedule import SnapshotSchedule
from trainer_hooks.stream.step_ends.between_loops import IN_LOOP, MARKED, BetweenLoops
from trainer_hooks.stream.step_ends.expectations import Expectations
from trainer_hooks.stream.step_ends.fingerprints import steady_views
from trainer_hooks.stream.step_ends.save_check import Save
from trainer_hooks.stream.step_ends.unmarked_loop import UnmarkedLoop
from trainer_hooks.stream.trainer_state import LOOP, Job, StatePart

_log = logging.getLogger(__name__)

_PASSES_IN_A_STEP = 256
"""The most backward passes that a resumed run's first `end_step` is waited for."""
_RETAKE_SECONDS = 2.0
"""How long training waits for a snapshot that has turned out to lack work, to take it again."""
_AT_LOOP_START = "generators as the loop began"


class Steps:
    """It belongs to the training thread.

    A loop is marked once it has used `steps` or `end_step`. Until then each backward pass is a
    step, and `UnmarkedLoop` finds the moments for snapshots.
    """

    def __init__(
        self,
        options: StreamOptions,
        clock: StepClock,
        ranks: Ranks,
        writer: Writer,
        cleanup: ExitStack,
        *,
        take: Callable[[], "Future[SnapshotInfo]"],
        flush: Callable[[float], None],
        wake: Callable[[], None],
        expectations: Expectations,
    ) -> None:
        self._options, self._clock, self._writer = options, clock, writer
        self._take, self._flush, self._wake, self._expectations = take, flush, wake, expectations
        self.state, self.schedule = StatePart(ranks), SnapshotSchedule(options.snapshot_every)
        self.job: Job | None = None
        self.saves_state = options._resumable
        """A stream that does not mean to resume begins to save state at its first snapshot."""
        self._ranks = ranks
        self._preemption = Preemption(ranks, options.exit_timeout, self._save_now)
        self._unmarked = UnmarkedLoop(options, clock, self._take_with, self._expect)
        self._between_loops: BetweenLoops | None = None
        self._put_off = False  # a scheduled snapshot, from the last step of a `steps` loop
        self._asked_for: str | Future[SnapshotInfo] | None = (
            None  # the last snapshot that the loop took
        )
        self._asked_at = 0  # the step of that snapshot
        self._loaded: Mapping[str, Any] = {}  # the generators and notes, until the first step
        self._overrides: dict[str, Any] = {}  # for the snapshot that is being taken
        self._began_at = 0  # the step from which passes are counted until the loop is marked
        self._in_body = False  # of a `steps` loop
        self._total: int | None = None  # of that loop
        self._save = Save.SNAPSHOT  # what a snapshot counts as: the last is part of the close
        self._owes_snapshot = False
        self._warnings = Throttle(600)
        cleanup.callback(self._close)

    def begin(
        self,
        job: Job,
        modules: Sequence[nn.Module],
        loaded: Mapping[str, Any],
        snapshot: SnapshotInfo | None = None,
    ) -> None:
        """The stream has its model, which is the first of `modules`.

        `loaded` is what `resume` has loaded, if anything, and `snapshot` is where it found that.
        """
        self.job, notes = job, dict(loaded.get(LOOP, {}))
        if notes and (expected := self._expectations.expected_by(snapshot)):
            notes["expected"] = expected
        if self._options._resumable:
            job.steady_views = steady_views(job.driven_by_loop())
            self._between_loops = BetweenLoops(
                job, modules[0], self._clock, notes, self._expect_after_loop
            )
        self._loaded = {name: loaded[name] for name in GENERATORS if name in loaded} | {LOOP: notes}
        self._unmarked.begin(job, modules, self._loaded)

    def began_after_first_batch(self) -> None:
        self._unmarked.began_after_first_batch()

    def count_from(self, step: int) -> None:
        self._began_at, self._in_body, self._loaded, self._put_off = step, False, {}, False
        self.schedule.count_from(step)
        self._unmarked.start_over()

    @property
    def is_inside_step(self) -> bool:
        """Whether a marked loop has begun a step and not ended it."""
        return self._in_body or self._clock.has_open_step

    # Saving the trainer's state

    def capture_for_snapshot(self) -> None:
        """A snapshot that is asked for in the middle of a step holds the model alone."""
        if self._overrides:
            self.capture()
        elif self._unmarked.is_in_mid_step(self._save):
            self.capture()  # so that state which cannot be stored fails the snapshot here too
            self.state.invalidate()
        else:
            self.capture(self._save)

    def capture(self, save: Save | None = None) -> None:
        """Raises if the state cannot be stored and the job has asked to be resumable.

        `save` is the call of the loop's own that the state is for, if there is one.
        """
        try:
            self._capture(save)
        except Exception as error:
            self.state.invalidate()
            if self._options.stateful is not None:
                raise
            if self._warnings.allows("capture"):
                _log.warning("resume() cannot go on from step %d: %s", self._clock.step, error)

    def _capture(self, save: Save | None) -> None:
        assert self.job
        notes = self._unmarked.notes(save)
        if self._between_loops:
            notes |= self._between_loops.notes(at_last_step=self._clock.step == self._total)
        notes[MARKED] = self._clock.marks_steps or self._was(MARKED)
        notes[IN_LOOP] = self._was(IN_LOOP) or (
            self._total is not None and self._clock.step < self._total
        )
        if self._was(_AT_LOOP_START):
            notes[_AT_LOOP_START] = self._loaded[LOOP][_AT_LOOP_START]
        state = self.job.state_dict() | self._overrides
        self.state.capture(self._clock.step, state | {LOOP: notes | state.get(LOOP, {})})

    def _was(self, note: str) -> bool:
        """Whether the state from which this run resumed says so, and no step has followed."""
        return self._clock.step == self._began_at and bool(self._loaded.get(LOOP, {}).get(note))

    def taken(self, future: "Future[SnapshotInfo]") -> None:
        self._owes_snapshot = self._put_off = False
        self.schedule.note(self._clock.step, future)
        if not self._overrides:
            self._asked_for, self._asked_at = future, self._clock.step
        self._unmarked.forget_snapshot()

    def created(self, name: str) -> None:
        """The server has made this snapshot of the last flush."""
        self._asked_for, self._asked_at = name, self._clock.step

    def owe_snapshot(self) -> None:
        """Take a snapshot at the end of this step, whatever the schedule says."""
        self._owes_snapshot = True

    def save_for_flush(self, save: Save, timeout: float) -> None:
        """So that a run can go on from a flush at the end of a step.

        After a signal this saves nothing, because a loader may already have drawn the next batch.
        """
        open_step, job = self._clock.open_step, self.job
        self._save = Save.CLOSE if save is Save.CLOSE else Save.SNAPSHOT
        if self.is_inside_step or open_step.is_unfinished or (job and not job.can_be_saved()):
            self.state.invalidate()
        elif job and not open_step.signalled:
            if save is Save.CLOSE and self._take_last_snapshot(timeout):
                return
            if self._unmarked.is_in_mid_step(save):
                self.state.invalidate()
                return
            self.schedule.take_requested()
            if self._unmarked.owes_snapshot:
                self._take()
            try:
                if self.saves_state:
                    self.capture(save)
            except Exception as error:  # which must not keep the rows from going
                _log.error("resume() cannot go on from step %d: %r", self._clock.step, error)

    def _take_last_snapshot(self, timeout: float) -> bool:
        """Take the snapshot that the schedule still owes, since no later step will.

        True if that has left the trainer's state as a close should.
        """
        owed = self._put_off or self._unmarked.owes_snapshot
        if (owed or self._options.snapshot_every) and self.schedule.unfinished:
            self._writer.flush(timeout, settle=False)  # which waits for as long as rows move
            wait(self.schedule.unfinished, timeout)
        if self._unmarked.snapshot_if_only_drawn():
            return True
        if owed or self.schedule.has_skipped:
            self._take()
        return False

    # Unmarked loops

    def _expect(self, save: Save, digests: dict[str, int]) -> None:
        if save is Save.FLUSH:  # the model is about to move on from it in any case
            self.state.invalidate()
            self._wake()
        elif self._asked_for and digests:
            self._expectations.record(self._asked_for, digests)

    def before_backward(self) -> None:
        self._unmarked.before_backward()

    def after_update(self) -> None:
        open_step = self._clock.open_step
        self._unmarked.after_update()
        if self._clock.marks_steps or not self._unmarked.takes_snapshots:
            return
        if self._loaded.get(LOOP, {}).get(MARKED) and open_step.passes < _PASSES_IN_A_STEP:
            return
        if not open_step.is_between_steps:
            self._complain_if_overdue(
                "no torch optimizer applies the gradients; use stream.steps()"
            )
        elif self.schedule.is_due(self._clock.step):
            self._unmarked.snapshot_at_end_of_gap()

    def _take_with(self, overrides: dict[str, Any]) -> None:
        self._overrides = overrides
        try:
            self._take()
        finally:
            self._overrides = {}

    # Marked loops

    def iterate(self, total: int, end_step: Callable[[], None]) -> Generator[int, None, None]:
        if self._was(IN_LOOP):
            # The unbroken run did nothing here, and this one may have drawn a seed for a loader.
            later = self._loaded[LOOP].get(_AT_LOOP_START) if self._clock.step < total else None
            set_generators(later or self._loaded)
        self._begin_marking()
        if self._clock.has_open_step:  # an earlier loop left it by an error
            self._clock.end_step()
        self._total, first = total, self._clock.step
        if self.job:
            self.job.catch_up()
        try:
            if self._between_loops and first < total:
                self._begin_loop(self._between_loops)
            elif self._between_loops:
                self._between_loops.loop_is_empty(total)
            while (step := self._clock.step) < total:
                self._in_body = True
                yield step
                if self._in_body:  # or else the body has ended the step itself
                    end_step()
            self._preemption.finish_vote()
            self._preemption.act(self._clock.step)
        except GeneratorExit:  # by `break`, which ends a step, or by an error, which a flush sees
            if self._clock.has_open_step and not self._clock.open_step.is_unfinished:
                self._clock.end_step(completed=False)
            raise
        finally:
            if self._between_loops and first < total:
                self._between_loops.loop_ended()
            self._in_body, self._total = False, None
            self._preemption.stop_postponing()
        if self._between_loops and self._clock.step != first:
            self._between_loops.check_schedulers()

    def _begin_loop(self, between_loops: BetweenLoops) -> None:
        """Take the snapshot of the last loop's last step, now that it holds the work in between.

        A resumed run repeats the end of that work, such as making a loader's iterator. So it loads
        the generators as the last loop left them, and gets the later ones when its loop begins.
        """
        found_work, schedule = between_loops.loop_begins(), self.schedule
        if not self._options.snapshot_every:
            return
        if schedule.was_taken_at(self._clock.step) and self._ranks.vote(found_work)():
            wait(schedule.unfinished, _RETAKE_SECONDS)
            self._put_off = not self._ranks.vote(bool(schedule.unfinished))()
        if self._put_off and self._all_can_save():
            notes = {_AT_LOOP_START: get_generators()}
            self._take_with(between_loops.generators_after_loop | {LOOP: notes})

    def _expect_after_loop(self, digests: dict[str, int]) -> None:
        if self._asked_for and self._asked_at == self._clock.step:
            self._expectations.record(self._asked_for, digests)

    def end(self) -> None:
        """End the step on the clock. `save_if_due` comes next."""
        if not self._clock.marks_steps:
            # A snapshot of what passed for a step so far must not stay the newest.
            self._owes_snapshot |= self.schedule.has_run_past(self._began_at)
            self._clock.begin_marking(ended=self._began_at)
            self.schedule.count_from(self._began_at)
        self._begin_marking()
        self._in_body, self._loaded = False, {}
        self._clock.end_step()

    def save_if_due(self) -> None:
        """A collective."""
        self._preemption.poll()
        due = self._owes_snapshot or (self.schedule.is_due(self._clock.step) and not self._waits())
        wanted = due or self._preemption.wants_snapshot or self.schedule.has_requests
        if wanted and self._all_can_save():
            self.schedule.take_requested()
            if due and (self._owes_snapshot or self.schedule.is_due(self._clock.step)):
                self._take()
            self._preemption.act(self._clock.step)

    def _waits(self) -> bool:
        """Whether a due snapshot waits for the next loop, since more work may follow this one.

        A collective, since only some ranks may have a scheduler that is stepped there.
        """
        if self._put_off or not self._between_loops or self._clock.step != self._total:
            return False
        self._put_off = bool(self._ranks.vote(self._between_loops.may_have_work())())
        return self._put_off

    def _all_can_save(self) -> bool:
        """A collective, since only some ranks may have gradients that they cannot read."""
        able = not self._ranks.vote(self.job is not None and not self.job.can_be_saved())()
        if not able:
            self._complain_if_overdue("every step ends with gradients that await an optimizer")
        return able

    def _begin_marking(self) -> None:
        self._clock.begin_marking()
        self._unmarked.stop()
        self._preemption.postpone_sigterm()

    def _save_now(self) -> None:
        timeout = self._options.exit_timeout
        self._flush(timeout)
        # Not whether that snapshot has worked, on which the ranks might disagree.
        if not self.schedule.was_taken_at(self._clock.step):
            wait(filter(None, [self.schedule.newest]), timeout)
            self._take().result(timeout)
        wait(filter(None, [self.schedule.newest]), timeout)

    def _complain_if_overdue(self, why: str) -> None:
        if self.schedule.is_overdue(self._clock.step):
            message = f"snapshot_every has found no place for a snapshot in a long time: {why}"
            if self._options.stop_on_error:
                self.schedule.failure = NotReadyError(message)
            elif self._warnings.allows():
                _log.warning("%s", message)

    def _close(self) -> None:
        self._unmarked.stop()
        self._expectations.join(self._options.exit_timeout)
        self.schedule.decline_requested(NotReadyError("the stream closed before the step ended"))
        self._preemption.stop_postponing()
        if self._between_loops:
            self._between_loops.check_end()
