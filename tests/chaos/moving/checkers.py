"""The promise Movable, on top of all that is checked of any training job."""

import grpc

from ps_client import errors
from ps_client.backup.source import BackupSource
from ps_core.v1 import service_pb2 as rpc
from tests.chaos.moving.actors import TABLES, digest
from tests.chaos.moving.cluster import LABEL
from tests.chaos.training.checkers import TrainingCheckers
from tests.support.raw import raw_stub


class MovingCheckers(TrainingCheckers):
    def __init__(self, cluster, impatient_with):
        super().__init__(cluster, impatient_with)
        self.release = None
        self._releases = {}
        """By name, the step of each snapshot that has had the label."""

    def all_is_well(self):
        """After each fault, a new release reaches the replica, the reader and the backup."""
        cluster = self._cluster
        cluster.train(20)
        super().all_is_well()
        with cluster.client() as client:
            snapshot = self.promotes(client)
        self.release, self._releases[snapshot.name] = snapshot.name, snapshot.progress.step
        states = [cluster.reference.state(step) for step in self._releases.values()]
        self.switches(
            cluster.label_replica, snapshot.name, cluster.reference.state(snapshot.progress.step)
        )
        self.atomic(cluster.label_replica, states)
        self.reads(may_fail=True)
        self._eventually("Movable", self._backup_lags)

    def _backup_lags(self):
        try:
            saved = BackupSource.open(self._cluster.backup, label=LABEL).snapshot
        except errors.NotFoundError as error:
            return str(error)
        return saved != self.release and f"the backup's release is {saved!r}"

    def reads(self, *, may_fail=False):
        """Each read by label has had the rows of one release. It waits for one more such read."""
        seen, failures = {}, []

        def objection():
            more, failed = self._cluster.reader.ask("take")
            seen.update(more)
            failures.extend(failed)
            return self.release not in {name for name, _ in more} and f"no read: {failures[-1:]}"

        self._eventually("Movable", objection)
        self._require("Movable", not may_fail and failures and f"reads failed: {failures[:3]}")
        for name, found in seen:
            state = self._cluster.reference.state(self._releases[name])
            right = digest(state[t, i] for t, count in TABLES.items() for i in range(count))
            self._require("Movable", found != right and f"a read of {name!r} had other rows")
        self.passed["reads by label"] += sum(seen.values())

    def has_one_home(self):
        """At most one fleet takes writes. The write that is tried changes nothing."""

        def takes_writes(shard):
            with raw_stub(shard.address) as stub:
                try:
                    tables = stub.ListTables(rpc.ListTablesRequest(), timeout=60).tables
                    for table in tables[:1]:
                        stub.CreateTable(rpc.CreateTableRequest(schema=table.schema), timeout=60)
                except grpc.RpcError:
                    return False
            return bool(tables)

        fleets = self._cluster.home, self._cluster.away
        both = all(any(map(takes_writes, shards)) for shards in fleets)
        self._require("Movable", both and "both fleets take writes")

    def has_moved(self, mover):
        """The mover has ended well, and the first fleet's clients now get to the other."""
        cluster = self._cluster
        self._require("Movable", (status := mover.wait(180)) and f"the mover ended with {status}")
        cluster.note_move()
        with cluster.client() as client:
            count = len(client.placement())
        self._require("Movable", count != len(cluster.home) and f"a client finds {count} shards")
        self.has_one_home()

    def has_its_release(self):
        """The label is back, on the snapshot that it had, and that has the twin's rows."""

        def objection():
            try:
                with self._cluster.client() as client:
                    client.tables(label=LABEL)
                    found = client.labels()[LABEL].snapshot
            except (errors.NotFoundError, errors.NotReadyError) as error:
                return str(error)
            return found != self.release and f"the label points at {found!r}"

        self._eventually("Movable", objection)
        self.holds(self.release, self._releases[self.release])

    def goes_on_after_its_release(self):
        """A resumed job has lost nothing that the backup had, and is where its twin was."""
        step, released = self._cluster.step, self._releases[self.release]
        self._require("Movable", step < released and f"it went back to {step}, from {released}")
        self.on_course("Movable")
