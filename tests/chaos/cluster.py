"""The system under test: two shards behind proxies, two trainer ranks and a follower."""

import contextlib
import json
import select
import subprocess
import sys
from pathlib import Path

from ps_client import Client, Credentials
from ps_client.connection import Endpoint
from ps_core import wire
from ps_core.errors import NotFoundError
from ps_core.v1 import service_pb2 as rpc
from tests.chaos import model
from tests.support.proxy import Proxy
from tests.support.servers import ServerProcess, free_port, start_all

_ACTORS = ("-m", "tests.chaos.actors")
_SMALL = ("--cache-size=256KiB", "--log-size=256KiB", "--lease-seconds=1")


class Actor:
    def __init__(self, folder, *arguments):
        with (folder / f"{arguments[0]}.stderr").open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, *_ACTORS, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def ask(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], 180)[0], f"no answer to {request}"
        return json.loads(self.process.stdout.readline())

    def kill(self):
        self.process.kill()
        self.process.communicate()


@contextlib.contextmanager
def _small_disk(path):
    """Yields whether `path` could be made a file system of its own, which takes root."""
    path.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", path]
    mounted = not subprocess.run(command, capture_output=True).returncode
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", path], check=True)


class Cluster:
    def __init__(self, folder: Path, cleanup: contextlib.ExitStack):
        self.folder = folder
        disks = [folder / f"disk-{index}" for index in range(2)]
        mounted = [cleanup.enter_context(_small_disk(disk)) for disk in disks]
        self.has_small_disks = all(mounted)
        ports = [free_port() for _ in disks]
        self.proxies = [cleanup.enter_context(Proxy(port)) for port in ports]
        fleet = ",".join(f"{p.address}={n}" for n, p in enumerate(self.proxies, 1))
        self.address = ",".join(proxy.address for proxy in self.proxies)
        self.shards = []
        for index, (disk, port) in enumerate(zip(disks, ports, strict=True)):
            flags = (*_SMALL, "--fleet", fleet, "--shard", index)
            shard = ServerProcess(disk / "data", *flags, port=port, launcher=(*_ACTORS, "shard"))
            shard.log_path = folder / f"shard-{index}.stderr"
            self.shards.append(shard)
            cleanup.callback(shard.kill)
        self.run, self.trainers, self._actors = 0, [], []
        cleanup.callback(lambda: [actor.kill() for actor in self._actors])
        start_all(self.shards)
        self.start_run(takeover=False)
        self.start_follower()
        with self.client() as client:
            self.placement = client.placement()

    def client(self, timeout=60):
        return Client(self.address, timeout=timeout)

    def _start(self, *arguments):
        self._actors = [actor for actor in self._actors if actor.process.poll() is None]
        self._actors.append(Actor(self.folder, *arguments))
        return self._actors[-1]

    def start_run(self, *, takeover):
        self.run += 1
        self.limit = 0
        ranks = range(model.RANKS)
        self.histories = [model.History(self.run, rank) for rank in ranks]
        self.trainers = [self._start("trainer", self.address, self.run, r, takeover) for r in ranks]

    def start_follower(self):
        self.follower = self._start("follower", self.address, self.folder / "follower.json")

    def statuses(self):
        return [trainer.ask("status") for trainer in self.trainers]

    def train(self, steps):
        """Let the trainers go on for this many steps, without waiting for them."""
        self.limit = max(status["step"] for status in self.statuses()) + steps
        for trainer in self.trainers:
            trainer.ask("train_to", self.limit)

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
                    while request:
                        answer = shard.call("Scan", request, 60)
                        batch = wire.decode_rows(answer.rows)
                        seen |= model.observe(table, batch.ids, batch.rows)
                        request.first = answer.next
                        request = request if answer.HasField("next") else None
        return seen

    def read(self, snapshot=None):
        return self.read_shard(0, snapshot) | self.read_shard(1, snapshot)
