"""`BetweenLoops`: watches a job that runs one `stream.steps` loop for each epoch or phase.

Such a job may change an object between two loops, as by stepping a scheduler. A snapshot at the end
of the first loop lacks that change, and a run that resumes with the second loop never makes it. A
run that resumes in a later epoch and passes through the empty loops before it makes it too often.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from ps_core.errors import ConflictError
from trainer_hooks.base.clock import StepClock
from trainer_hooks.stream.step_ends.fingerprints import (
    Fingerprints,
    changed,
    digests_of,
    fingerprints_of,
)
from trainer_hooks.stream.step_ends.periods import Periods
from trainer_hooks.stream.trainer_state import Job

MARKED = "explicit"
"""The note on a state that was saved by a loop which marks its steps."""
IN_LOOP = "inside steps()"
"""The note on a state that was saved in a loop which had steps left."""

_SUSPECTS = "objects that may lack a change"
_BETWEEN = "objects that change between loops"
_INSIDE = "objects that change inside loops"
_SINCE_LOOP = "objects that have changed since the last loop"
_PERIODS = "periods of work between loops"


class BetweenLoops:
    """It belongs to the training thread."""

    def __init__(
        self,
        job: Job,
        clock: StepClock,
        notes: Mapping[str, Any],
        expect: Callable[[dict[str, int]], None],
    ) -> None:
        """`notes` are those of the state from which the run has resumed, if any.

        `expect` hears of the objects that have changed between two loops, with the digests that a
        run which resumes from the end of the first loop must find when the second begins.
        """
        self._job, self._clock, self._expect, self._loaded = job, clock, expect, notes
        self._suspects = set(notes.get(_SUSPECTS, ()))
        self._between, self._inside = set(notes.get(_BETWEEN, ())), set(notes.get(_INSIDE, ()))
        self._periods = Periods(notes.get(_PERIODS, {}), None if notes.get(IN_LOOP) else clock.step)
        self._before = self._now()  # from the start of the run, or a loop's beginning or end
        self._has_begun = self._in_loop = False
        self._changed_by_last_empty_loop: set[str] | None = None  # None if no loop was empty

    def loop_is_empty(self, total: int) -> None:
        """A loop has no step left, as when a resumed run passes through its finished epochs."""
        if not self._has_begun:
            self._changed_by_last_empty_loop = self._changed()
            if total == self._clock.step:  # so the program goes on just where it was saved
                self._suspects.clear()

    def loop_begins(self) -> None:
        stepped, self._before = self._changed(), self._now()
        is_first, self._has_begun, self._in_loop = not self._has_begun, True, True
        if is_first:
            self._suspects -= stepped  # the program has made up for the change by itself
            self._check_start(stepped)
        else:
            self._between |= stepped
            self._expect(digests_of(self._job.driven_by_loop(), stepped))
        _refuse(self._suspects & self._between)
        _refuse(self._periods.record(self._clock.step, stepped & self._job.schedulers().keys()))

    def _check_start(self, stepped: set[str]) -> None:
        """`stepped` names what the program has changed between `resume` and its first step."""
        loaded, schedulers = self._loaded, self._job.schedulers().keys()
        expected = loaded.get("expected", {}) if loaded.get(MARKED) else {}
        found = digests_of(self._job.driven_by_loop(), expected)
        _refuse([name for name in found if found[name] != expected[name]])
        if loaded.get(IN_LOOP):  # a scheduler may get new settings, as for a longer run
            _refuse(stepped - (schedulers - self._between))
        if self._changed_by_last_empty_loop is not None:
            _refuse(self._changed_by_last_empty_loop & self._between & schedulers)
            _refuse(stepped.intersection(loaded.get(_SINCE_LOOP, ())))

    def loop_ended(self) -> None:
        self._inside |= self._changed()
        self._before, self._in_loop = self._now(), False

    def check_schedulers(self) -> None:
        """After a loop: a scheduler that no loop has ever stepped must be stepped between them."""
        _refuse(self._suspects & self._job.schedulers().keys() - self._inside)

    def check_end(self) -> None:
        """At the close: what has followed the run's last loop has followed its earlier ones too."""
        if self._has_begun and not self._in_loop and self._suspects:
            _refuse(self._suspects & self._changed())

    def idle(self) -> set[str]:
        """The objects that the running loop has not changed, and that may change after it."""
        return self._before.keys() - self._changed()

    def notes(self, *, at_last_step: bool) -> dict[str, Any]:
        """To keep with the trainer's state."""
        since_loop = set[str]()
        if self._in_loop:
            self._inside |= self._changed()
        elif self._has_begun:
            since_loop = self._changed()
        else:
            since_loop = set(self._loaded.get(_SINCE_LOOP, ()))
        found = {
            _SUSPECTS: self._suspects | (self.idle() if at_last_step else set()),
            _BETWEEN: self._between,
            _INSIDE: self._inside,
            _SINCE_LOOP: since_loop,
        }
        periods = self._periods.notes(self._clock.step, since_loop & self._job.schedulers().keys())
        return {note: sorted(names) for note, names in found.items()} | {_PERIODS: periods}

    def _changed(self) -> set[str]:
        return changed(self._before, self._now())

    def _now(self) -> Fingerprints:
        """It leaves out modules, such as metrics, which an evaluation between loops changes."""
        objects = self._job.driven_by_loop().items()
        return fingerprints_of({n: each for n, each in objects if not isinstance(each, nn.Module)})


def _refuse(names: Collection[str]) -> None:
    if names:
        raise ConflictError(
            f"this job changes {min(names)} outside its stream.steps() loops, so the resumed run "
            "has missed or repeated such a change; move that call into the loop's body, and if "
            "the change was missed, roll back to a snapshot from the middle of a loop"
        )
