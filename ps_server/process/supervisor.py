"""`ps-server --shards N`: a fleet of equal shards on one host, a process each."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time

from ps_core.errors import ConflictError, InvalidInputError
from ps_server.process.daemon import STOP_SECONDS
from ps_server.process.settings import Settings, host_port

SUPERVISED = "PS_SERVER_SUPERVISED"


def stop_with_supervisor() -> None:
    """In a shard: drain when the supervisor's end of our stdin closes, even by `kill -9`."""

    def watch() -> None:
        while os.read(0, 1):
            pass
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="supervisor", daemon=True).start()


def _ports(host: str, first: int, count: int) -> list[int]:
    """Ports that are free just now, so that no shard touches its data when another must fail."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.ExitStack() as held:
        try:
            wanted = [(host, first + index if first else 0) for index in range(count)]
            sockets = [held.enter_context(socket.create_server(a, family=family)) for a in wanted]
        except (OSError, OverflowError) as error:
            raise ConflictError(
                f"cannot listen on {count} ports from {host_port(host, first)} ({error}); "
                "choose another --port"
            ) from None
        return [each.getsockname()[1] for each in sockets]


def supervise(settings: Settings, count: int, advertise: str | None) -> int:
    """Run the shards with our own arguments. If one ends, all do, for whoever restarts us."""
    names = [f"shard-{index}" for index in range(count)]
    if settings.data_dir.is_dir():
        present = {entry.name for entry in settings.data_dir.iterdir()} - {"lost+found"}
        if present and present != set(names):
            raise InvalidInputError(
                f"the data directory {str(settings.data_dir)!r} is not empty and was not made with "
                f"--shards {count}; start it as before, or choose an empty one"
            )
    ports = _ports(settings.host, settings.port, count)
    for name in names:
        (settings.data_dir / name).mkdir(parents=True, exist_ok=True)
    host = advertise or (socket.getfqdn() if settings.host in ("0.0.0.0", "::") else settings.host)
    fleet = ",".join(host_port(host, port) for port in ports)
    # Not an Event, whose lock the handler could find held by the very thread that it interrupts.
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    shards: list[subprocess.Popen[bytes]] = []
    hangups: list[int] = []
    try:
        for index, port in enumerate(ports):
            own = {
                "--shards": 1,
                "--fleet": fleet,
                "--shard": index,
                "--port": port,
                "--data-dir": settings.data_dir / names[index],
                "--cache-size": max(settings.engine.cache_bytes // count, 1 << 20),
                "--metrics-port": settings.metrics_port and settings.metrics_port + index,
                "--health-port": settings.health_port and settings.health_port + index,
            }
            flags = [f"{flag}={value}" for flag, value in own.items() if value is not None]
            shards.append(
                subprocess.Popen(
                    [sys.executable, "-m", "ps_server", *sys.argv[1:], *flags],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env={**os.environ, SUPERVISED: "1"},
                )
            )
        # Not before: the shards inherit that SIGHUP is ignored, until they can handle it.
        signal.signal(signal.SIGHUP, lambda number, _: hangups.append(number))
        starting = [shard.stdout for shard in shards if shard.stdout]
        # Any thread may be handed a signal, so this one never waits for long.
        while not signals and all(shard.poll() is None for shard in shards):
            if hangups:
                hangups.clear()
                for shard in shards:
                    shard.send_signal(signal.SIGHUP)
            for output in select.select(starting, [], [], 0.2)[0]:
                if output.readline():
                    starting.remove(output)
                    if not starting:
                        print(f"listening on {host_port(settings.host, ports[0])}", flush=True)
    finally:
        statuses = _stop(shards)
    return 0 if signals and not any(statuses) else 1


def _stop(shards: list[subprocess.Popen[bytes]]) -> list[int]:
    deadline = time.monotonic() + STOP_SECONDS + 1
    for shard in shards:
        shard.terminate()
    for shard in shards:
        try:
            shard.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            shard.kill()
    return [shard.wait() for shard in shards]
