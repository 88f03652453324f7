"""A checker for each promise. Each judges what was observed against the plain model."""

import time
from collections import Counter

from tests.chaos.actors import read_rows


class BrokenPromise(AssertionError):
    def __init__(self, promise, evidence):
        super().__init__(promise, evidence)  # both, so that it can cross between processes
        self.promise = promise


def _differences(seen, expected):
    keys = sorted(key for key in {*seen, *expected} if seen.get(key) != expected.get(key))
    shown = [f"{key} is {seen.get(key)}, not {expected.get(key)}" for key in keys[:3]]
    return keys and f"{len(keys)} rows differ: {shown}"


class Checkers:
    def __init__(self, cluster, impatient_with):
        """`impatient_with` is a promise that is meant to break, and so not worth waiting for."""
        self._cluster = cluster
        self._impatient_with = impatient_with
        self.passed = Counter()

    def _require(self, promise, objection):
        if objection:
            raise BrokenPromise(promise, objection)
        self.passed[promise] += 1

    def _eventually(self, promise, find_objection):
        deadline = time.monotonic() + (3 if promise == self._impatient_with else 120)
        while (objection := find_objection()) and time.monotonic() < deadline:
            time.sleep(0.03)
        self._require(promise, objection)

    def exact(self, expected=None, snapshot=None):
        """After every rank's flush, the fleet holds the model's rows and no others."""
        cluster = self._cluster
        if expected is None:
            self.flush()
        self._require("Exact", _differences(cluster.read(snapshot), expected or cluster.expected()))

    def flush(self):
        cluster = self._cluster
        self.unblocking()
        for trainer in cluster.trainers:
            self._require("Exact", trainer.ask("flush", 120))

    def durable(self, index, delivered):
        """Each row of a shard is as it was at some step since the last that was acknowledged."""
        cluster = self._cluster
        seen, wrong = cluster.read_shard(index), []
        for history, first in zip(cluster.histories, delivered, strict=True):
            allowed = history.versions(first, cluster.limit)
            shards = cluster.placement.shard_of([row_id for _, row_id in allowed])
            for (key, versions), shard in zip(allowed.items(), shards, strict=True):
                if shard == index and (found := seen.get((history.rank, *key))) not in versions:
                    wrong.append(f"{key} is {found}, not one of {versions}")
        self._require("Durable", wrong[:3])

    def ordered(self, before):
        """With training at rest, nothing that arrives late changes a row."""
        self._require("Ordered", _differences(self._cluster.read(), before))

    def fenced(self, old_trainers, expected):
        """An old run trains on and flushes. It is refused, and no row is its."""
        for trainer in old_trainers:
            trainer.ask("train_to", 10**6)
            outcome = trainer.ask("flush", 120)
            self._require("Fenced", not str(outcome).startswith("FencedError") and f"got {outcome}")
        self._require("Fenced", _differences(self._cluster.read(), expected))

    def unblocking(self):
        """Whatever has happened, the trainers reach their limit, with a bounded backlog."""

        def objection():
            return [
                status
                for status in self._cluster.statuses()
                if status["step"] < self._cluster.limit or status["backlog_bytes"] > 16 << 20
            ]

        self._eventually("Unblocking", objection)

    def self_healing(self):
        """With no flush and no training, the fleet comes to hold the model's rows."""
        expected = self._cluster.expected()
        self._eventually("Self-healing", lambda: _differences(self._cluster.read(), expected))

    def followable(self, expected, run):
        """The follower has never seen a row torn or go back, and ends with the model's rows."""
        follower = self._cluster.follower

        def objection():
            status = follower.ask("status")
            if status["progress"].get("run") != run or not status["progress"]["settled"]:
                return f"it is at {status['progress']}, not at the end of {run}"
            return _differences(read_rows(follower.ask("rows")), expected)

        self._eventually("Followable", objection)
        self._require("Followable", follower.ask("status")["backwards"])

    def loud(self, errors_before, words=""):
        """Each trainer has counted the failure, and says what it was."""

        def objection():
            return [
                status
                for status, before in zip(self._cluster.statuses(), errors_before, strict=True)
                if status["errors"] <= before or words not in status["last_error"]
            ]

        self._eventually("Loud", objection)

    def refusal(self, said, words):
        self._require("Loud", not any(word in said for word in words) and f"it said {said!r}")

    def one_of(self, seen, *states):
        """A crash in a rollback leaves a shard's old state or its new one."""
        self._require("Durable", seen not in states and "a rollback was left half done")
