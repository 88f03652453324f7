"""Real ps-server processes on loopback, for tests and benchmarks."""

import contextlib
import functools
import itertools
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

_BLOCK = 500
_LAUNCHER = ("-m", "ps_server")
_ports = itertools.count()
_held = []


@functools.cache
def _own_block():
    """The start of some ports that no other test process uses, while this one holds the last."""
    for start in range(10_000, 30_000, _BLOCK + 1):
        with contextlib.suppress(OSError):
            _held.append(socket.create_server(("127.0.0.1", start + _BLOCK)))
            return start
    raise AssertionError("too many test processes")


def free_port():
    """A free port below the ephemeral range, so no client takes it while its server is down."""
    while True:
        port = _own_block() + next(_ports) % _BLOCK
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port


def wait_until(predicate, timeout=60):
    """Return the predicate's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {predicate}"
        time.sleep(0.02)
    return value


def importing_from(source):
    """The environment of a Python process that takes the project from this checkout, if any."""
    first = {"PYTHONPATH": str(source), "PYTHONSAFEPATH": "1"} if source else {}
    return os.environ | first


class ServerProcess:
    """It keeps its port and data directory across restarts. Its stderr goes to `log_path`.

    Set `source` to a checkout, and the next start runs the code there.
    """

    parent = None
    """Gives the process from which to fork servers, which saves each a second of imports."""

    def __init__(self, data_dir, *flags, port=None, launcher=_LAUNCHER):
        self.data_dir = Path(data_dir)
        self.log_path = self.data_dir.with_name(self.data_dir.name + ".stderr")
        self.flags = [str(flag) for flag in flags]
        self.port = port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.launcher = launcher
        self.source = None
        self.process = None
        self._log_start = 0

    @property
    def command(self):
        own = ["--port", str(self.port), "--data-dir", str(self.data_dir)]
        return [sys.executable, *self.launcher, *own, *self.flags]

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def launch(self, *extra_flags):
        assert not self.running
        self.log_path.touch()
        self._log_start = self.log_path.stat().st_size
        self.process = self._spawn(extra_flags)

    def _spawn(self, extra_flags):
        if self.parent and not self.source and self.command[:3] == [sys.executable, *_LAUNCHER]:
            setting = (str(Path.cwd()), dict(os.environ))
            flags = map(str, (*self.command[3:], *extra_flags))
            return self.parent().fork("server", *setting, *flags, log_path=self.log_path)
        with self.log_path.open("ab") as log:
            return subprocess.Popen(
                [*self.command, *extra_flags],
                stdout=subprocess.PIPE,
                stderr=log,
                env=importing_from(self.source),
            )

    def _refusal(self):
        with self.process.stdout as stdout:
            assert select.select([stdout], [], [], 120)[0], "the server did not start"
            line = stdout.readline().decode()
        if line == f"listening on {self.address}\n":
            return None
        status = self.process.wait(60)
        return f"status {status}: {self.log_path.read_bytes()[self._log_start :].decode()[-2000:]}"

    def wait_ready(self):
        refusal = self._refusal()
        assert not refusal, refusal
        return self

    def start(self):
        self.launch()
        return self.wait_ready()

    def try_start(self, *extra_flags):
        """Start, with these flags for this once. If it exits instead, returns what it said."""
        self.launch(*extra_flags)
        return self._refusal()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process.stdout.close()

    def stop(self):
        """SIGTERM. Returns the exit status."""
        self.process.terminate()
        return self.process.wait(60)

    def wipe(self):
        """Kill it and delete its data, as if the disk were replaced."""
        self.kill()
        shutil.rmtree(self.data_dir)

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


def make_fleet(folder, capacities, *flags):
    """Shards that know each other, not yet started."""
    ports = [free_port() for _ in capacities]
    fleet = ",".join(f"127.0.0.1:{p}={c}" for p, c in zip(ports, capacities, strict=True))
    return [
        ServerProcess(folder / f"shard-{port}", "--fleet", fleet, "--shard", i, *flags, port=port)
        for i, port in enumerate(ports)
    ]


def start_all(servers):
    for server in servers:
        server.launch()
    return [server.wait_ready() for server in servers]
