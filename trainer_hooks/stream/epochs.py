"""`Epochs`: watches a job that runs one `stream.steps` loop for each epoch.

Such a job may change an object between two loops, as by stepping a scheduler. A snapshot at the end
of the first loop lacks that change, and a run that resumes with the second loop never makes it. A
run that resumes in a later epoch and passes through the empty loops before it makes it too often.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from ps_core.errors import ConflictError
from trainer_hooks.stream.marks import Mark, changed, digests_of, marks_of
from trainer_hooks.stream.trainer_state import Job

_SUSPECTS = "objects that may lack a change"
_BETWEEN = "objects that change between loops"
_INSIDE = "objects that change inside loops"


class Epochs:
    """It belongs to the training thread."""

    def __init__(
        self, job: Job, notes: Mapping[str, Any], doubt: Callable[[dict[str, int]], None]
    ) -> None:
        """`notes` are those of the state from which the run has resumed, if any.

        `doubt` hears of the objects that have changed between two loops, with the digests that a
        run which resumes from the end of the first loop must find when the second begins.
        """
        self._job, self._doubt = job, doubt
        self._suspects = set(notes.get(_SUSPECTS, ()))
        self._between, self._inside = set(notes.get(_BETWEEN, ())), set(notes.get(_INSIDE, ()))
        self._expected = dict(notes.get("expected", {})) if notes.get("explicit") else {}
        self._resumed_in_loop = bool(notes.get("inside steps()"))
        self._marks = self._now()  # from the start of the run, or a loop's beginning or end
        self._has_begun = False

    def loop_begins(self) -> None:
        """Call this only for a loop that has steps to make."""
        now, objects = self._now(), self._job.driven_by_loop()
        stepped, self._marks = changed(self._marks, now), now
        if self._has_begun:
            self._between |= stepped
            self._doubt(digests_of(objects, stepped))
        else:
            self._has_begun = True
            self._suspects -= stepped  # the program has made up for the change by itself
            found = digests_of(objects, self._expected)
            _refuse([name for name in found if found[name] != self._expected[name]])
            if self._resumed_in_loop:
                _refuse(stepped & self._between & self._job.schedulers().keys())
        _refuse(self._suspects & self._between)

    def loop_ended(self) -> None:
        now = self._now()
        self._inside |= changed(self._marks, now)
        self._marks = now

    def check_schedulers(self) -> None:
        """After a loop: a scheduler that no loop has ever stepped must be stepped between them."""
        _refuse(self._suspects & self._job.schedulers().keys() - self._inside)

    def idle(self) -> set[str]:
        """The objects that the running loop has not changed, and that may change after it."""
        now = self._now()
        return now.keys() - changed(self._marks, now)

    def notes(self, *, in_loop: bool, at_last_step: bool) -> dict[str, Any]:
        """To keep with the trainer's state."""
        if in_loop:
            self._inside |= changed(self._marks, self._now())
        suspects = self._suspects | (self.idle() if at_last_step else set())
        found = {_SUSPECTS: suspects, _BETWEEN: self._between, _INSIDE: self._inside}
        return {note: sorted(names) for note, names in found.items()}

    def _now(self) -> dict[str, Mark]:
        """It leaves out modules, such as metrics, which an evaluation between loops changes."""
        objects = self._job.driven_by_loop().items()
        return marks_of({name: each for name, each in objects if not isinstance(each, nn.Module)})


def _refuse(names: Collection[str]) -> None:
    if names:
        raise ConflictError(
            f"this job changes {min(names)} outside its stream.steps() loops, so the resumed run "
            "has missed or repeated such a change; move that call into the loop's body, at its "
            "last step, and roll back to a snapshot from the middle of a loop"
        )
