"""Two shards, each on a disk of its own and behind a proxy."""

import contextlib
import json
import select
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np

from ps_client import Client
from tests.chaos.disks import Disk
from tests.support.proxy import Proxy
from tests.support.servers import ServerProcess, free_port, importing_from, start_all

LOG_BYTES = 256 << 10
UNSYNCED, SYNCED = 0, 1
FLAGS = {UNSYNCED: (), SYNCED: ("--sync",)}
_ROOT = Path(__file__).parents[2]
_SMALL = ("--cache-size=256KiB", f"--log-size={LOG_BYTES}", "--lease-seconds=3")


class Actor:
    """A process that answers each JSON line with one."""

    def __init__(self, log_path, module, *arguments):
        with log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=importing_from(_ROOT),
                text=True,
            )

    def ask(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], 180)[0], f"no answer to {request}"
        return json.loads(self.process.stdout.readline())

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Fleet:
    def __init__(self, folder: Path, cleanup: contextlib.ExitStack):
        self.folder = folder
        self.disks = [Disk(folder / f"disk-{index}", cleanup) for index in FLAGS]
        ports = [free_port() for _ in FLAGS]
        self.proxies = [cleanup.enter_context(Proxy(port)) for port in ports]
        fleet = ",".join(f"{p.address}={n}" for n, p in enumerate(self.proxies, 1))
        self.address = ",".join(proxy.address for proxy in self.proxies)
        self.shards = []
        for index, (disk, port) in enumerate(zip(self.disks, ports, strict=True)):
            flags = (*_SMALL, *FLAGS[index], "--fleet", fleet, "--shard", index)
            launcher = ("-m", "tests.chaos.actors", "shard")
            shard = ServerProcess(disk.path / "data", *flags, port=port, launcher=launcher)
            shard.source, shard.log_path = _ROOT, folder / f"shard-{index}.stderr"
            self.shards.append(shard)
            cleanup.callback(shard.kill)
        start_all(self.shards)
        with self.client() as client:
            self.placement = client.placement()

    def client(self, timeout=60, model=None):
        return Client(self.address, model, timeout=timeout)

    def cut_power(self, index):
        self.shards[index].kill()
        self.disks[index].cut_power()
        if (boot := self.shards[index].data_dir / "unsynced").exists():
            boot.write_text(str(uuid.uuid4()))  # the machine would come back with a new boot id

    def overrun_logs(self):
        """Write to another model until each shard has dropped all that its log held."""
        with self.client(model="filler") as client, client.writer(takeover=True) as writer:
            client.create_table("wide", 1024)
            for step in range(8 * LOG_BYTES // (24 * 4096)):
                ids = range(24 * step, 24 * (step + 1))
                writer.put("wide", ids, np.ones((24, 1024), np.float32), step)
                writer.flush()
        with self.client(model="filler") as client:
            client.drop_table("wide")
