"""`Epochs`: watches the schedulers of a job that runs one `stream.steps` loop for each epoch.

Such a job may step a scheduler between two loops. A snapshot at the end of the first loop lacks
that step, and a resumed run that begins with the second loop never makes it.
"""

from collections.abc import Mapping
from typing import Any

from ps_core.errors import ConflictError
from trainer_hooks.stream.marks import Mark, changed, marks_of
from trainer_hooks.stream.trainer_state import Job

_NOTE = "schedulers that may lack a step"


class Epochs:
    """It belongs to the training thread."""

    def __init__(self, job: Job, notes: Mapping[str, Any]) -> None:
        """`notes` are those of the state from which the run has resumed, if any."""
        self._job = job
        self._suspects = set(notes.get(_NOTE, ()))
        self._marks = self._now()  # from the start of the run, or a loop's beginning or end
        self._has_begun = False

    def loop_begins(self) -> None:
        """Call this only for a loop that has steps to make."""
        now = self._now()
        stepped, self._marks = changed(self._marks, now), now
        if not self._has_begun:  # the program has made up for the step by itself
            self._suspects -= stepped
        self._has_begun = True
        if skipped := self._suspects & stepped:
            raise ConflictError(
                f"this job steps {min(skipped)} between two stream.steps() loops, and has resumed "
                "from the end of one, so it may have missed such a step; move that call into the "
                "loop's body, at its last step"
            )

    def loop_ended(self) -> None:
        self._marks = self._now()

    def idle(self) -> set[str]:
        """The schedulers that the running loop has not stepped, and that may follow it."""
        now = self._now()
        return now.keys() - changed(self._marks, now)

    def notes(self, *, at_last_step: bool) -> dict[str, Any]:
        """To keep with the trainer's state."""
        return {_NOTE: sorted(self._suspects | (self.idle() if at_last_step else set()))}

    def _now(self) -> dict[str, Mark]:
        return marks_of(self._job.schedulers())
