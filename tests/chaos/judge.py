"""What all checkers share: counting the checks that pass, and waiting for those that take time."""

import time
from collections import Counter


class BrokenPromise(AssertionError):
    def __init__(self, promise, evidence):
        super().__init__(promise, evidence)  # both, so that it can cross between processes
        self.promise = promise


def differences(seen, expected):
    keys = sorted(key for key in {*seen, *expected} if seen.get(key) != expected.get(key))
    shown = [f"{key} is {seen.get(key)}, not {expected.get(key)}" for key in keys[:3]]
    return keys and f"{len(keys)} rows differ: {shown}"


class Judge:
    def __init__(self, cluster, impatient_with):
        """`impatient_with` is a promise that is meant to break, and so not worth waiting for."""
        self._cluster = cluster
        self._impatient_with = impatient_with
        self.passed = Counter()

    def _require(self, promise, objection):
        if objection:
            raise BrokenPromise(promise, objection)
        self.passed[promise] += 1

    def proportional(self, what, moved, changed):
        """It moved the rows that changed, and few others."""
        self._require(
            "Proportional", moved > 1.2 * changed and f"{what} moved {moved} rows for {changed}"
        )

    def _eventually(self, promise, find_objection):
        deadline = time.monotonic() + (3 if promise == self._impatient_with else 90)
        while (objection := find_objection()) and time.monotonic() < deadline:
            time.sleep(0.03)
        self._require(promise, objection)
