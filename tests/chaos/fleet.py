"""Two shards, each on a disk of its own and behind a proxy."""

import contextlib
import uuid
from pathlib import Path

import numpy as np

from ps_client import Client
from tests.chaos.disks import Disk
from tests.support.processes import Parent
from tests.support.proxy import Proxy
from tests.support.servers import ServerProcess, free_port, start_all

LOG_BYTES = 256 << 10
UNSYNCED, SYNCED = 0, 1
FLAGS = {UNSYNCED: (), SYNCED: ("--sync",)}
SMALL = ("--cache-size=256KiB", f"--log-size={LOG_BYTES}", "--lease-seconds=3")


class Shard(ServerProcess):
    """Forked, and with the crash points of `sabotage`."""

    def __init__(self, parent, log_path, *arguments, port):
        super().__init__(*arguments, port=port)
        self._parent, self.log_path = parent, log_path

    def _spawn(self, extra_flags):
        flags = (f"--port={self.port}", *self.flags, *extra_flags)
        return self._parent.fork("shard", str(self.data_dir), *flags, log_path=self.log_path)


class Fleet:
    def __init__(self, folder: Path, cleanup: contextlib.ExitStack):
        self.folder = folder
        self.disks = [Disk(folder / f"disk-{index}", cleanup) for index in FLAGS]
        self.parent = Parent("tests.chaos.actors", folder, cleanup)
        ports = [free_port() for _ in FLAGS]
        self.proxies = [cleanup.enter_context(Proxy(port)) for port in ports]
        fleet = ",".join(f"{p.address}={n}" for n, p in enumerate(self.proxies, 1))
        self.address = ",".join(proxy.address for proxy in self.proxies)
        self.shards = []
        for index, (disk, port) in enumerate(zip(self.disks, ports, strict=True)):
            flags = (*SMALL, *FLAGS[index], "--fleet", fleet, "--shard", index)
            log_path = folder / f"shard-{index}.stderr"
            self.shards.append(Shard(self.parent, log_path, disk.path / "data", *flags, port=port))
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
