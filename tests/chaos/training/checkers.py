"""The promises as a training job and its replicas meet them, judged against the job's twin."""

import contextlib

from ps_client import errors
from tests.chaos.judge import BrokenPromise, Judge, differences
from tests.support.processes import ask_all


def _differences(seen, expected):
    def short(state):
        return {key: row[:8].hex() + f"..{hash(row) % 997}" for key, row in state.items()}

    return seen != expected and (differences(short(seen), short(expected)) or "rows differ")


class TrainingCheckers(Judge):
    def __init__(self, cluster, impatient_with):
        super().__init__(cluster, impatient_with)
        self._good_snapshots = set()

    def all_is_well(self):
        """After each fault: training goes on, and trainer, twin, fleet and replica agree."""
        cluster = self._cluster
        cluster.train(5)
        self.flush()
        self.whole_snapshots()  # first, since a torn snapshot may leave wrong live rows too
        state = self.on_course("Exact")
        self._require("Exact", _differences(cluster.read(), state))
        self.serves(cluster.replica, state, "Followable")
        self.reported_steps()

    def flush(self):
        self.unblocking()
        for _ in range(2):  # a load ends only once the last rank has flushed
            for failure in ask_all(self._cluster.ranks, "flush"):
                self._require("Exact", failure)

    def unblocking(self, promise="Unblocking"):
        """Whatever has happened to the fleet, the ranks end the steps that they were given."""
        cluster, reached = self._cluster, None
        for rank in cluster.ranks:
            while not rank.answers_within(30):
                if reached == (reached := cluster.reached):
                    raise BrokenPromise(promise, f"training stands still in step {reached}")
        self.passed[promise] += 1

    def on_course(self, promise):
        """The trainer's own state is its twin's, bit for bit. Gives that state."""
        cluster = self._cluster
        state = ask_all(cluster.ranks, "state")[0]
        wrong = _differences(state, cluster.reference.state(cluster.step))
        self._require(promise, wrong and f"the trainer at step {cluster.step}: {wrong}")
        return state

    def comes_to_hold(self, step, promise):
        expected = self._cluster.reference.state(step)

        def objection():
            try:
                return _differences(self._cluster.read(), expected)
            except (errors.NotFoundError, errors.NotReadyError) as error:  # as on a wiped shard
                return str(error)

        self._eventually(promise, objection)

    def reported_steps(self):
        """At a settled step a shard held just that step's rows, and at any other none older."""
        cluster, reference = self._cluster, self._cluster.reference
        reference.reach(cluster.reached)
        keys = reference.keys
        shards = cluster.placement.shard_of([row_id for _, row_id in keys])
        known = {table for table, _ in keys}
        for index, witness in enumerate(cluster.witnesses):
            its_keys = {key for key, shard in zip(keys, shards, strict=True) if shard == index}
            while witness.reports:
                run, step, settled, tables = witness.reports.popleft()
                seen = {(t, i): row for t in known for i, row in tables.get(t, {}).items()}
                is_right = reference.is_at if settled else reference.is_no_older
                wrong = sorted(
                    k for k in its_keys.union(seen) if not is_right(k, seen.get(k), step)
                )
                said = f"shard {index} reported {'settled ' * settled}step {step} of run {run}"
                found = {key: reference.describe(key, seen.get(key)) for key in wrong[:3]}
                self._require("Exact", wrong and f"{said} with {len(wrong)} rows off: {found}")
                self.passed["settled steps"] += settled

    def ends(self, ranks, status=None):
        """A signal ends the process within the bound on its last flush, and not as a success."""

        def objection():
            found = [rank.poll() for rank in ranks]
            wrong = any(not each or status not in (None, each) for each in found)
            return wrong and f"the ranks' exit statuses are {found}"

        self._eventually("Unblocking", objection)

    def serves(self, replica, state, promise):
        """It comes to predict as a model that is freshly quantized from this state."""
        expected = replica.ask("prediction_at", state)
        self._eventually(
            promise,
            lambda: replica.ask("predict") != expected and f"wrong at {replica.ask('stats')}",
        )

    def holds(self, snapshot, step):
        wrong = _differences(self._cluster.read(snapshot), self._cluster.reference.state(step))
        self._require("Resumable", wrong and f"snapshot {snapshot!r} of step {step}: {wrong}")

    def whole_snapshots(self):
        """Each whole snapshot holds its step's rows. Gives the newest run's snapshots' steps."""
        with self._cluster.client() as client:
            whole = [each for each in client.snapshots() if each.complete and each.progress.settled]
        for snapshot in set(whole) - self._good_snapshots:
            with contextlib.suppress(errors.NotFoundError):  # it has just expired
                self.holds(snapshot.name, snapshot.progress.step)
        self._good_snapshots = set(whole)
        return [each.progress.step for each in whole if each.progress.run == self._cluster.run]

    def resumed(self, newest, reached):
        """The job is at its newest whole snapshot, or at one that was in flight as it died."""
        step = self._cluster.step
        wrong = f"it went on from step {step}; it had a snapshot at {newest} and died in {reached}"
        self._require("Resumable", not newest <= step <= reached and wrong)
        self.on_course("Resumable")

    def promotes(self, client):
        """Makes the newest snapshot a release, and gives it."""
        self._eventually("Preserved", lambda: "latest" not in client.labels() and "no snapshot")
        name = client.promote("latest").snapshot
        return next(each for each in client.snapshots() if each.name == name)

    def preserves(self, lineage, last_step, releases):
        """A replaced lineage's last step and its releases are there, with the twin's rows."""
        with self._cluster.client() as client:
            whole = [each for each in client.snapshots() if each.whole and each.lineage == lineage]
        finals = [each for each in whole if each.progress.step == last_step]
        self._require("Preserved", not finals and f"no snapshot has step {last_step}: {whole}")
        for snapshot in (finals[-1], *releases):
            self._require("Preserved", snapshot not in whole and f"{snapshot.name} has gone")
            self.holds(snapshot.name, snapshot.progress.step)

    def goes_on_from(self, step):
        """`latest` is at that step, and a job that is killed and resumed is too."""
        cluster = self._cluster
        cluster.launch(resume=True, takeover=True)
        with cluster.client() as client:
            latest = client.tables(label="latest")[0].progress.step
        wrong = f"latest is at step {latest} and the job at {cluster.step}, not at {step}"
        self._require("Preserved", {latest, cluster.step} != {step} and wrong)
        self.on_course("Preserved")

    def names_lost_shard(self, index):
        """Neither a reader nor `resume` takes it for an empty one."""
        cluster, said = self._cluster, f"shard {index}"
        try:
            outcome = f"{len(cluster.read())} rows"
        except errors.NotReadyError as error:
            outcome = str(error)
        self._require("Preserved", said not in outcome and f"a read gave {outcome}")
        for refusal in cluster.refusals_to_resume():
            named = f"{said} has lost history" in refusal
            self._require("Preserved", not named and f"resume gave {refusal!r}")

    def switches(self, replica, snapshot, state):
        def objection():
            stats = replica.ask("stats")
            return stats["snapshot"] != snapshot and f"it has not gone to {snapshot!r}: {stats}"

        self._eventually("Atomic", objection)
        right = replica.ask("predict") == replica.ask("prediction_at", state)
        self._require("Atomic", not right and f"it says {snapshot!r}, and predicts otherwise")

    def atomic(self, replica, states):
        """Each prediction that it has ever made was that of one of these states."""
        made = replica.ask("predictions")
        whole = {replica.ask("prediction_at", state) for state in states}
        mixed = sum(count for prediction, count in made.items() if prediction not in whole)
        total = sum(made.values())
        self._require("Atomic", mixed and f"{mixed} of {total} predictions saw no one snapshot")
        self.passed["predictions under a label"] += total
