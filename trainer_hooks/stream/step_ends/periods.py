"""`Periods`: notices that a resumed run has missed work that its loop does at regular intervals.

A run may save just before such work, and end before it can see that the work follows. The work then
leaves a hole. If a scheduler steps after steps 100, 300 and 400, and the job has resumed at step
200, the job has missed a step of that scheduler.
"""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

_CHANGES_KEPT = 3  # which make two intervals: a regular one, and one with the hole
_RESUMES_KEPT = 8


class Periods:
    def __init__(self, notes: Mapping[str, Any], resumed_at: int | None) -> None:
        """`resumed_at` is the step of the loaded state, if that may lack some work of its step."""
        self._changes: dict[str, list[int]] = dict(notes.get("changes", {}))
        resumes = [*notes.get("resumes", ()), *([resumed_at] if resumed_at else [])]
        self._resumes: list[int] = resumes[-_RESUMES_KEPT:]

    def record(self, step: int, names: Iterable[str]) -> set[str]:
        """These objects have changed after this step. Gives all that have missed a change."""
        self._changes |= self._with(step, names)
        return {name for name, steps in self._changes.items() if self._has_hole(steps)}

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._changes.pop(name, None)

    def notes(self, step: int, names: Iterable[str]) -> dict[str, Any]:
        """To keep with a state of this step, in which these objects have changed already."""
        return {"changes": self._changes | self._with(step, names), "resumes": self._resumes}

    def _with(self, step: int, names: Iterable[str]) -> dict[str, list[int]]:
        return {
            name: sorted({*self._changes.get(name, ()), step})[-_CHANGES_KEPT:]
            for name in sorted(names)
        }

    def _has_hole(self, steps: list[int]) -> bool:
        for resumed_at in self._resumes:
            if steps[0] < resumed_at < steps[-1] and resumed_at not in steps:
                filled = sorted([*steps, resumed_at])
                intervals = {later - earlier for earlier, later in pairwise(filled)}
                if len(steps) == _CHANGES_KEPT and len(intervals) == 1:
                    return True
        return False
