"""A checker for each promise. Each judges what was observed against the plain model."""

from ps_core.errors import NotReadyError
from tests.chaos.judge import BrokenPromise, Judge, differences


class Checkers(Judge):
    def all_is_well(self):
        """After each fault: training goes on, and reaches the fleet and the follower."""
        cluster = self._cluster
        cluster.train(5)
        self.exact()
        self.followable(cluster.expected(), f"run-{cluster.run}")

    def exact(self, expected=None, snapshot=None):
        """After every rank's flush, the fleet holds the model's rows and no others."""
        cluster = self._cluster
        if expected is None:
            self.flush()
        self._require("Exact", differences(cluster.read(snapshot), expected or cluster.expected()))

    def flush(self):
        cluster = self._cluster
        self.unblocking()
        for trainer in cluster.trainers:
            self._require("Exact", trainer.ask("flush", 120))

    def durable(self, index, delivered):
        """Each row of a shard is as it was at some step since the last that was acknowledged."""
        cluster = self._cluster
        try:
            seen, wrong = cluster.read_shard(index), []
        except NotReadyError as error:  # the shard itself says that it has lost history
            raise BrokenPromise("Durable", str(error)) from None
        for history, first in zip(cluster.histories, delivered, strict=True):
            allowed = history.versions(first, cluster.limit)
            shards = cluster.placement.shard_of([row_id for _, row_id in allowed])
            for (key, versions), shard in zip(allowed.items(), shards, strict=True):
                if shard == index and (found := seen.get((history.rank, *key))) not in versions:
                    wrong.append(f"{key} is {found}, not one of {versions}")
        self._require("Durable", wrong[:3])

    def snapshots(self, expected):
        """The fleet has these snapshots with these rows, and no part of any other."""
        with self._cluster.client() as client:
            found = {snapshot.name: snapshot.complete for snapshot in client.snapshots()}
        self._require("Durable", found != dict.fromkeys(expected, True) and f"it has {found}")
        for name, rows in expected.items():
            self._require("Durable", differences(self._cluster.read(name), rows))

    def ordered(self, before):
        """With training at rest, nothing that arrives late changes a row."""
        self._require("Ordered", differences(self._cluster.read(), before))

    def fenced(self, old_trainers, expected):
        """An old run trains on and flushes. It is refused, and no row is its."""
        for trainer in old_trainers:
            trainer.ask("train_to", 10**6, 0.01)
            outcome = trainer.ask("flush", 120)
            self._require("Fenced", not str(outcome).startswith("FencedError") and f"got {outcome}")
        self._require("Fenced", differences(self._cluster.read(), expected))

    def one_winner(self, race):
        """Of two runs that race, one comes to write every row, and stays the only one that can."""
        winners = []

        def objection():
            step, met = race.step()
            if all("fenced" in outcomes for outcomes in met.values()):
                self._require("Fenced", f"both runs were fenced: {met}")
            writing = [run for run, outcomes in met.items() if "written" in outcomes]
            if len(writing) != 1 or met[writing[0]] != {"written"}:
                return f"the ranks of each run were {met}"
            if (stored := race.stored()) != {(writing[0], step)}:
                return f"run {writing[0]} won step {step}, but the rows are of {stored}"
            winners.append(writing[0])
            return winners[-2:] != writing * 2 and "no run has won twice running"

        self._eventually("Fenced", objection)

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

        def objection():
            try:
                return differences(self._cluster.read(), expected)
            except NotReadyError as error:  # a shard that has lost history is not refilled yet
                return str(error)

        self._eventually("Self-healing", objection)

    def followable(self, expected, run):
        """The follower has never seen a row torn or go back, and ends with the model's rows."""
        follower = self._cluster.follower

        def objection():
            status = follower.ask("status")
            if status["progress"].get("run") != run or not status["progress"]["settled"]:
                return f"it is at {status['progress']}, not at the end of {run}"
            return differences(follower.ask("rows"), expected)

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

    def untouched(self, before, after):
        """A start that is refused leaves the evidence as it was."""
        changed = [str(path) for path in {*before, *after} if before.get(path) != after.get(path)]
        self._require("Durable", changed and f"a refused start changed {changed}")

    def one_of(self, seen, *states):
        """A crash in a rollback leaves a shard's old state or its new one."""
        self._require("Durable", seen not in states and "a rollback was left half done")
