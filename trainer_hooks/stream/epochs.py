"""`Epochs`: watches a job that runs one `stream.steps` loop for each epoch.

Such a job may change an object between two loops, as by stepping a scheduler. A snapshot at the end
of the first loop lacks that change, and a run that resumes with the second loop never makes it.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ps_core.errors import ConflictError
from trainer_hooks.stream.marks import Mark, changed, marks_of
from trainer_hooks.stream.trainer_state import Job

_SUSPECTS = "objects that may lack a change"
_KNOWN = "objects that change between loops"


class Epochs:
    """It belongs to the training thread."""

    def __init__(self, job: Job, notes: Mapping[str, Any]) -> None:
        """`notes` are those of the state from which the run has resumed, if any."""
        self._job = job
        self._suspects = set(notes.get(_SUSPECTS, ()))
        self._known = set(notes.get(_KNOWN, ()))
        self._marks = self._now()  # from the start of the run, or a loop's beginning or end
        self._has_begun = False

    def loop_begins(self) -> None:
        """Call this only for a loop that has steps to make."""
        now = self._now()
        stepped, self._marks = changed(self._marks, now), now
        if self._has_begun:
            self._known |= stepped
        else:  # the program has made up for the change by itself
            self._suspects -= stepped
        self._has_begun = True
        if skipped := self._suspects & self._known:
            raise ConflictError(
                f"this job changes {min(skipped)} between two stream.steps() loops, and has "
                "resumed from the end of one, so it may have missed such a change; move that call "
                "into the loop's body, at its last step"
            )

    def loop_ended(self) -> None:
        self._marks = self._now()

    def idle(self) -> set[str]:
        """The objects that the running loop has not changed, and that may change after it."""
        now = self._now()
        return now.keys() - changed(self._marks, now)

    def notes(self, *, at_last_step: bool) -> dict[str, Any]:
        """To keep with the trainer's state."""
        suspects = self._suspects | (self.idle() if at_last_step else set())
        return {_SUSPECTS: sorted(suspects), _KNOWN: sorted(self._known)}

    def _now(self) -> dict[str, Mark]:
        """It leaves out modules, such as metrics, which an evaluation between loops changes."""
        objects = self._job.driven_by_loop().items()
        return marks_of({name: each for name, each in objects if not isinstance(each, nn.Module)})
