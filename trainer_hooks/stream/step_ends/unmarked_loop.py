"""`UnmarkedLoop`: all that a stream does for a loop until that loop marks a step."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from ps_core.logs import Throttle
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.generators import GENERATORS
from trainer_hooks.base.options import StreamOptions
from trainer_hooks.stream.step_ends.gap_snapshots import GapSnapshots
from trainer_hooks.stream.step_ends.save_check import Save, SaveCheck
from trainer_hooks.stream.trainer_state import LOOP, Job, stateful_key

_log = logging.getLogger(__name__)

_METHODS_THAT_FOLLOW_A_STEP = ("step", "update", "update_parameters")


class UnmarkedLoop:
    """It belongs to the training thread, and does nothing before `begin` or after `stop`."""

    def __init__(
        self,
        options: StreamOptions,
        clock: StepClock,
        take: Callable[[dict[str, Any]], object],
        expect: Callable[[Save, dict[str, int]], None],
    ) -> None:
        """`take` is for `GapSnapshots`, and `expect` for `SaveCheck`."""
        self._options, self._clock, self._take, self._expect = options, clock, take, expect
        self._check: SaveCheck | None = None  # for a job that means to resume
        self._snapshots: GapSnapshots | None = None  # for a job that has scheduled snapshots
        self._warnings = Throttle(600)

    def begin(self, job: Job, modules: Sequence[nn.Module], loaded: Mapping[str, Any]) -> None:
        """The first of `modules` is the model, and `loaded` is what `resume` has loaded."""
        self.stop()  # a module may have streamed by itself until now
        notes = loaded.get(LOOP, {})
        if self._options._resumable:
            self._check = SaveCheck(job, modules[0], self._clock, notes, self._expect)
        if self._options.snapshot_every or notes.get("checks"):
            self._snapshots = GapSnapshots(job, modules, self._clock.open_step, self._take)
            self._snapshots.begin(loaded)

    def began_after_first_batch(self) -> None:
        """The stream cannot see which objects are drawn from, so it goes by their methods."""
        if self._snapshots:
            drawn = [
                stateful_key(name)
                for name, each in (self._options.stateful or {}).items()
                if not any(hasattr(each, method) for method in _METHODS_THAT_FOLLOW_A_STEP)
            ]
            self._snapshots.assume_drawn([*drawn, *GENERATORS])

    def start_over(self) -> None:
        """The model is another step's now, so what the loop has shown so far no longer counts."""
        if self._check:
            self._check = self._check.renewed()
        self.forget_snapshot()

    def stop(self) -> None:
        for each in (self._check, self._snapshots):
            if each:
                each.stop()
        self._check = self._snapshots = None

    # What training calls

    def before_backward(self) -> None:
        for each in (self._check, self._snapshots):
            if each:
                each.before_backward()

    def after_update(self) -> None:
        if self._check and self._clock.open_step.is_between_steps:
            self._check.after_optimizer()

    # Scheduled snapshots

    @property
    def takes_snapshots(self) -> bool:
        return self._snapshots is not None

    @property
    def owes_snapshot(self) -> bool:
        return self._snapshots is not None and self._snapshots.owes_snapshot

    def snapshot_at_end_of_gap(self) -> None:
        assert self._snapshots
        self._snapshots.after_optimizer()

    def snapshot_if_only_drawn(self) -> bool:
        """Take the owed snapshot if only a draw has followed its step. True if that is so.

        The snapshot holds the loader as it was before that draw.
        """
        if self._snapshots and self.owes_snapshot and self._check and self._check.has_only_drawn():
            self._snapshots.end_gap()
            return True
        return False

    def forget_snapshot(self) -> None:
        if self._snapshots:
            self._snapshots.forget_snapshot()

    # The loop's own saves

    def is_in_mid_step(self, save: Save) -> bool:
        """Whether this save comes before a step's end or after the next draw. It warns if so."""
        names = self._check.out_of_step(save) if self._check else ()
        if names and self._warnings.allows(save):
            _log.warning(
                "resume() will not go on from this %s of step %d, since %s may not be as a step's "
                "end leaves it; call it when the step has ended, or use stream.steps()",
                save,
                self._clock.step,
                min(names),
            )
        return bool(names)

    def notes(self, save: Save | None) -> dict[str, Any]:
        """To keep with the trainer's state. `save` is the loop's own call, if there is one."""
        notes = self._snapshots.notes() if self._snapshots else {}
        if self._check:
            notes |= self._check.notes() | (self._check.saved(save) if save else {})
        return notes
