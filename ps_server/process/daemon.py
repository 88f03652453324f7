"""The life of one server process: bind, recover, serve, drain."""

import asyncio
import contextlib
import errno
import gc
import itertools
import logging
import os
import resource
import signal
import socket
import sys
import threading

import grpc
import numpy as np
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ps_core import limits
from ps_core.arrays import reuse_large_blocks
from ps_core.errors import ConflictError
from ps_core.id_map import IdMap
from ps_core.metrics import serve_metrics
from ps_core.v1 import service_pb2, service_pb2_grpc
from ps_server.engine.directory import DataDirectory
from ps_server.engine.engine import Engine
from ps_server.process.settings import Settings, host_port
from ps_server.rpc.guard import CALLS, Guard
from ps_server.rpc.lookups import load_loops
from ps_server.rpc.service import Service
from ps_server.rpc.stats import ShardCollector
from ps_server.rpc.witnesses import ask_peers
from ps_server.shard import Shard

logger = logging.getLogger(__name__)

SERVICE = service_pb2.DESCRIPTOR.services_by_name["TrainingParameterServerService"].full_name
STOP_SECONDS = 25
"""After a signal. Kubernetes kills at 30."""
_DRAIN_SECONDS = 2
_COLLECT_SECONDS = 0.1
_TURNS_PER_FULL_COLLECTION = 600


def _grpc_server(connections: int, guard: Guard) -> grpc.aio.Server:
    return grpc.aio.server(
        interceptors=[guard],
        options=[
            ("grpc.so_reuseport", 0),  # or a taken port would be shared silently
            ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
            ("grpc.max_allowed_incoming_connections", connections),
            # A launch's calls all come at once, and gRPC would cancel them past a thousand.
            ("grpc.server.max_pending_requests", 4 * CALLS),
            ("grpc.server.max_pending_requests_hard_limit", 4 * CALLS),
            # A window that grew with the bandwidth would let in megabytes that nobody asked for.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", limits.UNANNOUNCED_BYTES),
            ("grpc.http2.max_frame_size", 4 * limits.MIB),
            ("grpc.max_concurrent_streams", CALLS),
            # Find clients that vanished, and let clients do the same to us.
            ("grpc.keepalive_time_ms", 20_000),
            ("grpc.http2.ping_timeout_ms", 20_000),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", 2_000),
        ],
    )


def _port_taken_error(host: str, port: int, flag: str) -> ConflictError:
    return ConflictError(
        f"cannot listen on {host_port(host, port)}: the port is in use, or the address is not this "
        f"machine's; stop what has it or choose another {flag}"
    )


def _bind(
    server: grpc.aio.Server,
    host: str,
    port: int,
    flag: str,
    tls: grpc.ServerCredentials | None = None,
) -> int:
    # gRPC is content with some of a name's addresses, and clients of the rest would go elsewhere.
    for family, *_, where in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        try:
            socket.create_server(where, family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise _port_taken_error(host, port, flag) from None
    address = host_port(host, port)
    try:
        return server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        raise _port_taken_error(host, port, flag) from None


def _tune_process() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # some systems give a hard limit that cannot be had
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    reuse_large_blocks()
    sys.setswitchinterval(0.0005)  # a lookup changes threads several times, and waits at each
    ids, warm = np.zeros(1, np.int64), IdMap()  # load the compiled loops before the first call
    warm.put(ids, ids)
    warm.put(many := np.arange(64), many)
    warm.remove(warm.get(warm.items()[0]))
    load_loops()
    gc.freeze()  # or each full collection would walk all the modules while calls wait


async def _collect_garbage() -> None:
    """Collect on a timer. By counting allocations, Python would let the young objects of a thousand
    streams pile up, and then stop every call while it walks them."""
    for turn in itertools.count(1):
        await asyncio.sleep(_COLLECT_SECONDS)
        gc.collect(1 if turn % _TURNS_PER_FULL_COLLECTION else 2)


def serve(settings: Settings) -> None:
    """Return after a clean stop on SIGTERM or SIGINT."""
    asyncio.run(_serve(settings))


def _stop_signal() -> asyncio.Event:
    """The loop hears of a signal whichever thread the system hands it to.

    Whatever then hangs, the process ends: the next start recovers as it would from a kill.
    """
    stop = asyncio.Event()

    def give_up() -> None:
        logger.error("not stopped after %d s; exiting as things stand", STOP_SECONDS)
        os._exit(1)

    def on_signal() -> None:
        timer = threading.Timer(STOP_SECONDS, give_up)
        timer.daemon = True
        timer.start()
        stop.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    return stop


async def _reload_secrets(settings: Settings) -> None:
    hangup = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
    await settings.secrets.watch(hangup)


async def _recover(settings: Settings, directory: DataDirectory, stop: asyncio.Event) -> Engine:
    def recover() -> Engine:
        _tune_process()
        return Engine(directory, settings.engine)

    recovery = asyncio.ensure_future(asyncio.to_thread(recover))
    stopped = asyncio.ensure_future(stop.wait())
    await asyncio.wait([recovery, stopped], return_when=asyncio.FIRST_COMPLETED)
    stopped.cancel()
    if not recovery.done():
        logger.info("stopped during recovery, which the next start begins again")
        os._exit(0)
    return recovery.result()


async def _serve(settings: Settings) -> None:
    stop, host, membership = _stop_signal(), settings.host, settings.membership
    reloading = asyncio.create_task(_reload_secrets(settings))
    guard = Guard(settings.secrets, settings.max_writers, settings.max_subscribers)
    server = _grpc_server(settings.max_connections, guard)
    port = _bind(server, host, settings.port, "--port", settings.secrets.server_credentials())
    servers, guards = [server], [guard]
    if settings.health_port is not None:
        # Kubernetes' gRPC probes speak no TLS, so they get a port that serves nothing else.
        guards.append(Guard(settings.secrets, 0, 0))
        servers.append(_grpc_server(64, guards[1]))
        _bind(servers[1], host, settings.health_port, "--health-port")
    if settings.metrics_port is not None:
        serve_metrics(host, settings.metrics_port)

    directory = DataDirectory(settings.data_dir, membership.placement, membership.index)
    with contextlib.closing(directory):
        engine = await _recover(settings, directory, stop)
        collecting = asyncio.create_task(_collect_garbage())
        shard = Shard(engine, membership, settings.lease_seconds)
        prometheus_client.REGISTRY.register(ShardCollector(shard))
        service_pb2_grpc.add_TrainingParameterServerServiceServicer_to_server(
            Service(shard), server
        )  # type: ignore[no-untyped-call]
        checks = health.aio.HealthServicer()
        await checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        listed = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(listed, server)
        for each, its_guard in zip(servers, guards, strict=True):
            its_guard.shard = shard
            health_pb2_grpc.add_HealthServicer_to_server(checks, each)
            await each.start()
        asking = asyncio.create_task(ask_peers(shard, settings.secrets))
        logger.info("store %s is at log record %d", directory.identity, engine.log.head)
        print(f"listening on {host_port(host, port)}", flush=True)

        await stop.wait()
        logger.info("draining")
        await checks.enter_graceful_shutdown()
        asking.cancel()
        shard.peers_asked.set()
        shard.stop()
        await asyncio.gather(*(each.stop(_DRAIN_SECONDS) for each in servers))
        await asyncio.to_thread(shard.close)
        collecting.cancel()
        reloading.cancel()
