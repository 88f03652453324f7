"""The system under test: a fleet, two ranks that write rows of known values, and a follower."""

import contextlib
from pathlib import Path

from ps_client import Credentials
from ps_client.connection import Endpoint
from ps_core import wire
from ps_core.errors import NotFoundError
from ps_core.v1 import service_pb2 as rpc
from tests.chaos import model
from tests.chaos.fleet import Fleet


class Cluster(Fleet):
    def __init__(self, folder: Path, cleanup: contextlib.ExitStack):
        super().__init__(folder, cleanup)
        self.run, self.trainers = 0, []
        self.start_run(takeover=False)
        self.start_follower()

    def start_run(self, *, takeover):
        self.run += 1
        self.limit = 0
        ranks = range(model.RANKS)
        self.histories = [model.History(self.run, rank) for rank in ranks]
        self.trainers = [
            self.parent.fork("trainer", self.address, self.run, rank, takeover) for rank in ranks
        ]

    def start_follower(self):
        saved = str(self.folder / "follower.pickle")
        self.follower = self.parent.fork("follower", self.address, saved)

    def statuses(self):
        return [trainer.ask("status") for trainer in self.trainers]

    def train(self, steps, pause=0.01):
        """Let the trainers go on for this many steps, without waiting for them."""
        self.limit = max(trainer.ask("halt") for trainer in self.trainers) + steps
        for trainer in self.trainers:
            trainer.ask("train_to", self.limit, pause)

    def expected(self):
        return {
            (history.rank, *key): version
            for history in self.histories
            for key, version in history.state(self.limit).items()
        }

    def read_shard(self, index, snapshot=None):
        """All that a shard holds, read past its proxy."""
        seen = {}
        with contextlib.closing(Endpoint(self.shards[index].address, Credentials())) as shard:
            for table in ("rows", "halves"):
                request = rpc.ScanRequest(selection={"table": table, "snapshot": snapshot})
                with contextlib.suppress(NotFoundError):
                    while True:
                        answer = shard.call("Scan", request, 60)
                        batch = wire.decode_rows(answer.rows)
                        seen |= model.observe(table, batch.ids, batch.rows)
                        if not answer.HasField("next"):
                            break
                        request.first = answer.next
        return seen

    def read(self, snapshot=None):
        return self.read_shard(0, snapshot) | self.read_shard(1, snapshot)
