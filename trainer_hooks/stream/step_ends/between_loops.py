"""`BetweenLoops`: watches a job that runs one `stream.steps` loop for each epoch or phase.

Such a job may work between two loops, as by stepping a scheduler or by an evaluation that moves a
random generator. A snapshot at the end of the first loop lacks that work, and a run that resumes
with the second loop never does it. A run that resumes in a later epoch and passes through the empty
loops before it does the work too often.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from ps_core.errors import ConflictError
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.generators import GENERATORS, get_generators
from trainer_hooks.base.options import Stateful
from trainer_hooks.stream.step_ends.fingerprints import (
    Fingerprints,
    changed,
    digests_of,
    fingerprints_of,
    fingerprints_of_generators,
)
from trainer_hooks.stream.step_ends.parameter_writes import ParameterWrites, Reading
from trainer_hooks.stream.step_ends.periods import Periods
from trainer_hooks.stream.trainer_state import Job

MARKED = "explicit"
"""The note on a state that was saved by a loop which marks its steps."""
IN_LOOP = "inside steps()"
"""The note on a state that was saved in a loop which had steps left."""

_PARAMETERS = "the model's parameters"
_SUSPECTS = "objects that may lack a change"
_BETWEEN = "objects that change between loops"
_INSIDE = "objects that change inside loops"
_SINCE_LOOP = "objects that have changed since the last loop"
_AT_FIRST_LOOP = "digests at the first loop"
_PERIODS = "periods of work between loops"


class BetweenLoops:
    """It belongs to the training thread."""

    def __init__(
        self,
        job: Job,
        model: nn.Module,
        clock: StepClock,
        notes: Mapping[str, Any],
        expect: Callable[[dict[str, int]], None],
    ) -> None:
        """`notes` are those of the state from which the run has resumed, if any.

        `expect` hears that work has followed this step's snapshot, with the digests that a run
        which resumes from that snapshot must find when its loop begins.
        """
        self._job, self._clock, self._expect, self._loaded = job, clock, expect, notes
        self._suspects = set(notes.get(_SUSPECTS, ()))
        self._between, self._inside = set(notes.get(_BETWEEN, ())), set(notes.get(_INSIDE, ()))
        self._at_first_loop: dict[str, int] | None = notes.get(_AT_FIRST_LOOP)
        self._periods = Periods(notes.get(_PERIODS, {}), None if notes.get(IN_LOOP) else clock.step)
        self._before = self._now()  # from the start of the run, or a loop's beginning or end
        self._writes, self._loops = ParameterWrites(model), 0
        self._parameters: Reading | None = self._writes.read_all()  # outside loops
        self._at_save: Fingerprints | None = None  # of a save since a loop's last step
        self._has_begun = self._in_loop = False
        self.generators_after_loop: dict[str, Any] = {}
        self._changed_by_last_empty_loop: set[str] | None = None  # None if no loop was empty

    def loop_is_empty(self, total: int) -> None:
        """A loop has no step left, as when a resumed run passes through its finished epochs."""
        if not self._has_begun:
            self._changed_by_last_empty_loop = self._changed()
            if total == self._clock.step:  # so the program goes on just where it was saved
                self._suspects.clear()

    def loop_begins(self) -> bool:
        """True if work that the job had not shown before has followed this run's last loop."""
        stepped, self._before = self._changed(), self._now()
        is_first, self._has_begun, self._in_loop = not self._has_begun, True, True
        self._at_save = self._parameters = None
        is_new = not (is_first or stepped <= self._between)
        if is_first:
            self._suspects -= stepped  # the program has made up for the change by itself
            self._check_start(stepped)
        else:
            self._between |= stepped
            if stepped:
                self._expect(self._digests(stepped))
        _refuse(self._relevant(self._suspects & self._between))
        _refuse(self._periods.record(self._clock.step, self._of_rates(stepped)))
        if not is_first:
            self._suspects.clear()
        if self._at_first_loop is None:
            self._at_first_loop = digests_of(self._objects(), self._plain_objects())
        return is_new

    def _check_start(self, stepped: set[str]) -> None:
        """`stepped` names what the program has changed between `resume` and its first step."""
        loaded = self._loaded
        expected = loaded.get("expected", {}) if loaded.get(MARKED) else {}
        found = self._digests(expected)
        wrong = {name for name in found if found[name] != expected[name]}
        _refuse(self._relevant(wrong) | (wrong & stepped))
        repeated = stepped & self._between
        if loaded.get(IN_LOOP):  # for which the stream puts the generators back
            # In the first epoch, only a return to its first state shows that an object is rewound.
            first, found = self._at_first_loop or {}, self._digests(stepped)
            rewound = {name for name in found if found[name] == first.get(name)}
            repeated -= GENERATORS.keys()
            _refuse((rewound | repeated) - self._job.settings().keys())  # which a user may change
        if self._changed_by_last_empty_loop is None:
            return
        if loaded.get(IN_LOOP):
            _refuse(repeated)
        else:
            _refuse(self._relevant(self._changed_by_last_empty_loop & repeated))
            _refuse(self._relevant(stepped.intersection(loaded.get(_SINCE_LOOP, ()))))

    def loop_ended(self) -> None:
        self._inside |= self._changed() | {_PARAMETERS}
        self._before, self._in_loop = self._now(), False
        self._parameters, self._loops = self._writes.read_in(self._loops), self._loops + 1
        self.generators_after_loop = get_generators()

    def check_schedulers(self) -> None:
        """After a loop: a scheduler that no loop has ever stepped must be stepped between them."""
        _refuse(self._of_rates(self._suspects - self._inside))

    def check_end(self) -> None:
        """At the close, for a resumed run that has had one loop or none."""
        if self._in_loop or not (self._suspects or self._changed_by_last_empty_loop):
            return
        outside = self._before.keys() - self._inside - GENERATORS.keys()
        if self._has_begun:  # what has followed this loop may have followed the saved one
            _refuse(outside & self._suspects & self._changed())
        else:
            missed = self._suspects - self._changed()
            _refuse(outside & self._between & missed.union(self._changed_by_last_empty_loop or ()))

    def may_have_work(self) -> bool:
        """Whether work may follow the running loop, as for an object that it has left alone."""
        return bool(self._between or self._plain_objects() - self._changed())

    def notes(self, *, at_last_step: bool) -> dict[str, Any]:
        """The trainer's state is being saved. Gives the notes to keep with it."""
        since_loop = set[str]()
        if self._in_loop:
            self._inside |= self._changed() | {_PARAMETERS}
            self._at_save = self._now() if at_last_step else None
        elif self._has_begun:
            since_loop, now = self._changed(), self._now()
            if later := changed(self._at_save or {}, now):  # `resume` then prefers this save
                self._expect(self._digests(later))
            self._at_save = now
        else:
            since_loop = set(self._loaded.get(_SINCE_LOOP, ()))
        found = {
            _SUSPECTS: self._suspects | ({*self._before, _PARAMETERS} if at_last_step else set()),
            _BETWEEN: self._between,
            _INSIDE: self._inside,
            _SINCE_LOOP: since_loop,
        }
        return {note: sorted(names) for note, names in found.items()} | {
            _AT_FIRST_LOOP: self._at_first_loop,
            _PERIODS: self._periods.notes(self._clock.step, self._of_rates(since_loop)),
        }

    # Reading the job

    def _objects(self) -> dict[str, Stateful]:
        """It leaves out modules without parameters, such as metrics, which evaluations change."""
        return self._job.settings() | {
            name: each
            for name, each in self._job.driven_by_loop().items()
            if not isinstance(each, nn.Module) or any(True for _ in each.parameters())
        }

    def _plain_objects(self) -> set[str]:
        return self._objects().keys() - self._job.settings().keys()

    def _relevant(self, names: set[str]) -> set[str]:
        """A generator from which no step has drawn makes no difference."""
        return names - (GENERATORS.keys() - self._inside)

    def _of_rates(self, names: set[str]) -> set[str]:
        return names & self._job.rate_schedulers()

    def _changed(self) -> set[str]:
        written = self._parameters and self._writes.values_changed_since(self._parameters)
        return changed(self._before, self._now()) | ({_PARAMETERS} if written else set())

    def _now(self) -> Fingerprints:
        return fingerprints_of(self._objects()) | fingerprints_of_generators()

    def _digests(self, names: Collection[str]) -> dict[str, int]:
        return digests_of(self._objects() | dict(GENERATORS), names)


def _refuse(names: Collection[str]) -> None:
    if names:
        raise ConflictError(
            f"this job changes {min(names)} outside its stream.steps() loops, so the resumed run "
            "has missed or repeated such a change; move that call into the loop's body. If the "
            "change was missed, make it once before the loop, or roll back to a snapshot from the "
            "middle of a loop. If it was repeated, skip the loops that are finished"
        )
