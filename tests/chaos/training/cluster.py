"""The system under test: a fleet, a TorchRec job of two ranks, and an int8 replica."""

import contextlib
import os
import signal
import tempfile
import time
from multiprocessing.connection import Listener
from pathlib import Path

from tests.chaos.fleet import Actor, Fleet
from tests.chaos.training.reference import Reference
from tests.chaos.training.witness import Witness, table_key

RANKS = 2


class Child:
    """A forked process, which answers requests in order."""

    def __init__(self, parent, log_path, *arguments):
        self._parent, self._log_path, self._status, self._unanswered = parent, log_path, None, 0
        with Listener() as listener:
            self._pid = parent.ask("fork", listener.address, str(log_path), *arguments)
            self._connection = listener.accept()

    def tell(self, *request):
        self._connection.send(request)
        self._unanswered += 1

    def wait(self, timeout=180):
        """Gives the last answer. Raises TimeoutError if one takes longer than this."""
        answer = None
        while self._unanswered:
            if not self._connection.poll(timeout):
                raise TimeoutError(f"no answer in {timeout} s: see {self._log_path}")
            try:
                answer = self._connection.recv()
            except (EOFError, ConnectionError):
                raise AssertionError(f"it died: {self._log_path.read_text()[-3000:]}") from None
            self._unanswered -= 1
        return answer

    def ask(self, *request):
        self.tell(*request)
        return self.wait()

    @property
    def exit_status(self):
        if self._status is None:
            self._status = self._parent.ask("exit_status", self._pid)
        return self._status

    def signal(self, number):
        if self._status is None:  # until it is waited for, the id stays its own
            os.kill(self._pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        while self.exit_status is None:
            time.sleep(0.01)
        self._connection.close()


def ask_all(children, *request):
    for child in children:
        child.tell(*request)
    return [child.wait() for child in children]


class TrainingCluster(Fleet):
    def __init__(self, kind, folder: Path, cleanup: contextlib.ExitStack):
        self._parent = Actor(folder / "parent.stderr", "tests.chaos.training.actors")
        cleanup.callback(self._parent.kill)
        super().__init__(folder, cleanup)
        self.kind, self._children, self.ranks = kind, [], []
        cleanup.callback(lambda: [child.kill() for child in self._children])
        self.witnesses = [Witness(shard.address, cleanup) for shard in self.shards]
        twins = self._start_ranks("twin")
        self.reference = Reference(lambda steps: ask_all(twins, "advance", steps)[0])
        self.replica = self.start_replica()
        self.launch()

    def _fork(self, role, name, *arguments):
        self._children = [child for child in self._children if child.exit_status is None]
        log_path = self.folder / f"{name}.stderr"
        self._children.append(Child(self._parent, log_path, role, self.kind, *arguments))
        return self._children[-1]

    def _start_ranks(self, role, *arguments):
        self._job = tempfile.mkdtemp(prefix=f"{role}-", dir=self.folder)
        return [self._fork(role, f"{role}-{n}", self._job, n, *arguments) for n in range(RANKS)]

    def start_replica(self, label=None):
        return self._fork("replica", "replica", self.address, label)

    def launch(self, *, resume=False, takeover=False):
        """A new run, from step 0 or from a snapshot. All runs take the twin's steps."""
        self.kill_ranks()
        self.ranks = self._start_ranks("rank", self.address, resume, takeover)
        stats = ask_all(self.ranks, "stats")[0]
        self.run, self.step = stats["run"], stats["step"]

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
