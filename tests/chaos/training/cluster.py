"""The system under test: a fleet, a TorchRec job of two ranks, and an int8 replica."""

import contextlib
import tempfile
from pathlib import Path

from tests.chaos.fleet import Fleet
from tests.chaos.training.reference import Reference
from tests.chaos.training.witness import Witness, table_key
from tests.support.processes import Parent, ask_all

RANKS = 2


class TrainingCluster(Fleet):
    prediction_pause = 0.002
    """Short, so that some prediction falls inside each switch of a label."""

    def __init__(self, kind, folder: Path, cleanup: contextlib.ExitStack):
        self._torch = Parent("tests.chaos.training.actors", folder, cleanup)
        super().__init__(folder, cleanup)
        self.kind, self.ranks = kind, []
        self.witnesses = [Witness(shard.address, cleanup) for shard in self.shards]
        twins = self._start_ranks("twin")
        self.reference = Reference(lambda steps: ask_all(twins, "advance", steps)[0])
        self.replica = self.start_replica()
        self.launch()

    def _start_ranks(self, role, *arguments):
        self._job = tempfile.mkdtemp(prefix=f"{role}-", dir=self.folder)
        return [
            self._torch.fork(role, self.kind, self._job, rank, *arguments, name=f"{role}-{rank}")
            for rank in range(RANKS)
        ]

    def start_replica(self, label=None):
        return self._torch.fork("replica", self.kind, self.address, label, self.prediction_pause)

    def launch(self, *, resume=False, takeover=False):
        """A new run, from step 0 or from a snapshot. All runs take the twin's steps."""
        self.kill_ranks()
        self.ranks = self._start_ranks("rank", self.address, resume, takeover)
        stats = ask_all(self.ranks, "stats")[0]
        self.run, self.step = stats["run"], stats["step"]

    def refusals_to_resume(self):
        """What each rank of a job says that tries to resume, and goes no further."""
        job, ranks = self._job, self._start_ranks("attempt", self.address)
        refusals, self._job = ask_all(ranks, "refusal"), job
        for rank in ranks:
            rank.kill()
        return refusals

    def kill_ranks(self):
        for rank in self.ranks:
            rank.kill()
        self.reference.reach(self.reached if self.ranks else 0)

    @property
    def reached(self):
        """The last step that a rank of the newest run has begun."""
        return max(int(path.read_text() or 0) for path in Path(self._job).glob("reached-*"))

    def train(self, steps, *, flushing=True):
        """Have the ranks go on for this many steps, without waiting for them."""
        self.step += steps
        for rank in self.ranks:
            rank.tell("train_to", self.step, flushing)

    def rows_written(self, tables):
        """Rows and deletes that the shards have stored in these tables since they started."""
        with self.client() as client:
            stats = [table for shard in client.stats() for table in shard["tables"]]
        return sum(t["rows_written"] + t["rows_deleted"] for t in stats if t["name"] in tables)

    def read(self, snapshot=None):
        """The model's rows on the fleet, without the tables of optimizers and `stateful`."""
        known = {table for table, _ in self.reference.keys}
        with self.client() as client:
            return {
                (table_key(table), row_id): row.tobytes()
                for table in client.tables(snapshot=snapshot)
                if table_key(table) in known
                for batch in client.scan(table.name, snapshot=snapshot)
                for row_id, row in zip(batch.ids.tolist(), batch.rows, strict=True)
            }
