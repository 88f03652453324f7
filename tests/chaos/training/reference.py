"""What every row is at every step, in a twin of the job that never streams and never fails."""

import bisect
from collections import defaultdict

_SLICE_BYTES = 16
"""Ranks that share a row each send their own columns, at their own times."""


class Reference:
    def __init__(self, advance):
        """`advance(n)` gives the twin's next n steps, from step 0 on.

        Each is its changes, with None for a deleted row, and the SSD rows that its lookups created.
        """
        self._advance, self._next = advance, 0
        self._steps = defaultdict(lambda: [-1])
        self._values = defaultdict(lambda: [None])
        self._created = defaultdict(dict)

    def reach(self, step):
        for changes, created in self._advance(max(step + 1 - self._next, 0)):
            for key, value in changes.items():
                self._steps[key].append(self._next)
                self._values[key].append(value)
            for key, value in created.items():
                self._created[key][self._next] = value
            self._next += 1

    @property
    def keys(self):
        return list(self._steps)

    def _place(self, key, step):
        return bisect.bisect_right(self._steps[key], step) - 1

    def state(self, step):
        self.reach(step)
        rows = ((key, self._values[key][self._place(key, step)]) for key in self._steps)
        return {key: row for key, row in rows if row is not None}

    def is_at(self, key, row, step):
        return key in self._steps and row == self._values[key][self._place(key, step)]

    def is_no_older(self, key, row, step):
        """Each slice is as it was at this step, or at a later one that the twin has reached."""
        versions = self._values[key][self._place(key, step) :] if key in self._steps else []
        for when, first_values in self._created.get(key, {}).items():
            if when > step:  # within that step, it may have expired and started afresh
                versions += [None, first_values]
        if row is None or row in versions:
            return row in versions
        slices = [slice(at, at + _SLICE_BYTES) for at in range(0, len(row), _SLICE_BYTES)]
        return all(any(was and was[part] == row[part] for was in versions) for part in slices)

    def describe(self, key, row):
        versions = list(zip(self._steps.get(key, ()), self._values.get(key, ()), strict=True))
        alike = [step for step, was in versions if was == row]
        return (
            f"{'as' if row else 'absent, as'} from steps {alike} of {[s for s, _ in versions][-9:]}"
        )

    def changed(self, one, other):
        """The rows that some step between these two has changed."""
        self.reach(max(one, other))
        return [key for key in self._steps if self._place(key, one) != self._place(key, other)]
