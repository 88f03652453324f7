"""A training cluster with a second fleet of three shards, a backup watcher, and label readers."""

import contextlib
from pathlib import Path

from tests.chaos.fleet import SMALL, Shard
from tests.chaos.training.cluster import TrainingCluster
from tests.support.processes import Parent, ask_all
from tests.support.servers import free_port, start_all

LABEL = "production"


class MovingCluster(TrainingCluster):
    """Every client keeps the address of the first fleet, wherever the model is."""

    prediction_pause = 0.02
    """This replica runs through every fault, and must leave the processors to the others."""

    def __init__(self, folder: Path, cleanup: contextlib.ExitStack):
        self._tools = Parent("tests.chaos.moving.actors", folder, cleanup)
        super().__init__("fused", folder, cleanup)
        ports = [free_port() for _ in range(3)]
        fleet = ",".join(f"127.0.0.1:{port}" for port in ports)
        second = [
            Shard(
                self.parent,
                folder / f"second-{index}.stderr",
                folder / f"second-{index}" / "data",
                *(*SMALL, "--fleet", fleet, "--shard", index),
                port=port,
            )
            for index, port in enumerate(ports)
        ]
        self.home, self.away = self.shards, start_all(second)
        self.backup = str(folder / "backup")
        self.start_watcher()
        self.label_replica = self.start_replica(LABEL)
        self.reader = self._tools.fork("reader", self.address, LABEL)

    def _inspect(self, stage, *arguments):
        return self._tools.fork("inspect", stage, *arguments, name=arguments[0])

    def start_watcher(self):
        options = ("--watch", "--recover", "--address", self.address)
        self.watcher = self._inspect(None, "backup", self.backup, *options)

    def start_mover(self, stage=None):
        """From `home` to `away`. It is killed at `stage`, if it comes there."""
        where = ("--address", self.home[0].address, "--to", self.away[0].address)
        return self._inspect(stage, "move", "--yes", "--timeout", "60", *where)

    def note_move(self):
        self.home, self.away = self.away, self.home

    def start_resuming(self):
        """Unlike `launch`, it does not wait for the job, which may itself wait for others."""
        self.ranks = self._start_ranks("rank", self.address, True, True, self.backup)

    def await_job(self):
        stats = ask_all(self.ranks, "stats")[0]
        self.run, self.step = stats["run"], stats["step"]
