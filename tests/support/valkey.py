"""Valkey, Redis or Kvrocks on loopback, `ps-valkey` as a process, and a reader of its layout."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.deployments import tool
from tests.support.servers import free_port, wait_until


class Node:
    """`program` is valkey-server, redis-server or kvrocks."""

    def __init__(self, directory, *flags, password=None, program="valkey-server"):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._directory = Path(directory) / str(self.port)
        self._directory.mkdir(parents=True)
        self._command = [tool(program), "--bind", "127.0.0.1", "--port", str(self.port), *flags]
        if program == "kvrocks":
            self._command += ["--dir", self._directory, "--log-dir", "stdout"]
        else:
            self._command += ["--save", ""]
        if password:
            self._command += ["--requirepass", password]
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, protocol=2, retry=Retry(NoBackoff(), 0)
        )
        self.start()

    def start(self, *, empty=True):
        if empty:
            (self._directory / "dump.rdb").unlink(missing_ok=True)
            shutil.rmtree(self._directory / "db", ignore_errors=True)
        with (self._directory / "log").open("a") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self._directory, stdout=log, stderr=log
            )
        wait_until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @property
    def role(self):
        return self.client.info("replication")["role"]

    def cluster(self, *words):
        return self.client.execute_command("CLUSTER", *words)

    def _answers(self):
        assert self.process.poll() is None, (self._directory / "log").read_text()
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False


class Cluster:
    """Three primaries, each with a replica. `pairs` has each primary with its replica."""

    def __init__(self, directory):
        self.nodes = []
        try:
            self._build(directory)
        except BaseException:
            self.close()
            raise

    def _build(self, directory):
        flags = ["--cluster-enabled", "yes", "--cluster-node-timeout", "1500", "--hz", "50"]
        flags += ["--repl-diskless-sync-delay", "0", "--cluster-replica-validity-factor", "0"]
        buses = []
        for _ in range(6):
            buses.append(free_port())
            self.nodes.append(Node(directory, *flags, "--cluster-port", str(buses[-1])))
        self.pairs = list(zip(self.nodes[:3], self.nodes[3:], strict=True))
        for index, slots in enumerate([(0, 5460), (5461, 10922), (10923, 16383)]):
            self.nodes[index].cluster("ADDSLOTSRANGE", *slots)
            self.nodes[index].cluster("SET-CONFIG-EPOCH", index + 1)
        for index, node in enumerate(self.nodes):
            for other, bus in zip(self.nodes[:index], buses, strict=False):
                node.cluster("MEET", "127.0.0.1", other.port, bus)
        self._wait_for_all(lambda seen: seen.count(b"\n") == 6 and b"handshake" not in seen)
        for primary, replica in self.pairs:
            replica.cluster("REPLICATE", primary.cluster("MYID"))
        self._wait_for_all(lambda seen: seen.count(b"slave") == 3)
        for _, replica in self.pairs:
            wait_until(lambda r=replica: r.client.info("replication")["master_link_status"] == "up")
        wait_until(lambda: all(b"cluster_state:ok" in n.cluster("INFO") for n in self.nodes))
        self.url = self.nodes[0].url
        self.client = self.connect()

    def connect(self):
        return redis.RedisCluster.from_url(self.url, protocol=2)

    def _wait_for_all(self, agrees):
        wait_until(lambda: all(agrees(node.cluster("NODES")) for node in self.nodes))

    def close(self):
        for node in self.nodes:
            node.kill()


class FollowerProcess:
    """`ps-valkey`, in an interpreter in which torch cannot be imported."""

    _CODE = "import sys; sys.modules['torch'] = None; from serving_hooks.valkey import main; main()"

    def __init__(self, log, *flags, env=None):
        self._log = Path(log)
        self._command = [sys.executable, "-c", self._CODE, *map(str, flags)]
        self._env = os.environ | (env or {})
        self.start()

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, env=self._env)

    @property
    def output(self):
        return self._log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)


class Reader:
    """Knows only what docs/valkey.md says."""

    def __init__(self, client, namespace):
        self._client = client
        self._namespace = quote(namespace, safe="")

    def key(self, partition, name):
        return f"ps:{{{partition}}}:{self._namespace}:{name}"

    def meta(self, field):
        return json.loads(self._client.hget(self.key(0, "meta"), field) or "{}")

    def tables(self):
        stored = self._client.hgetall(self.key(0, "tables"))
        return {name.decode(): json.loads(value) for name, value in stored.items()}

    def rows(self, table):
        """The bytes of every row, by id."""
        partitions = self.meta("layout").get("partitions", 0)
        pipeline = self._client.pipeline(transaction=False)
        for partition in range(partitions):
            pipeline.hgetall(self.key(partition, f"rows:{table}"))
        rows = {}
        for partition, stored in enumerate(pipeline.execute()):
            assert all(int(field) % 2**64 % partitions == partition for field in stored)
            rows |= {int(field): value for field, value in stored.items()}
        return rows
