"""The life of one server process: bind, recover, serve, drain."""

import contextlib
import errno
import gc
import logging
import resource
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ps_core import limits
from ps_core.arrays import reuse_large_blocks
from ps_core.errors import ConflictError
from ps_core.id_map import IdMap
from ps_core.v1 import service_pb2, service_pb2_grpc
from ps_server.engine.committer import Store
from ps_server.engine.directory import DataDirectory
from ps_server.process.settings import Settings, host_port
from ps_server.rpc.guard import Guard
from ps_server.rpc.service import Service
from ps_server.rpc.stats import ShardCollector
from ps_server.shard import Shard

logger = logging.getLogger(__name__)

SERVICE = service_pb2.DESCRIPTOR.services_by_name["TrainingParameterServerService"].full_name
_UNARY_CALLS = 256
_DRAIN_SECONDS = 3


def stop_signal() -> threading.Event:
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    return stop


def _grpc_server(calls: int, connections: int, *guards: Guard) -> grpc.Server:
    return grpc.server(
        ThreadPoolExecutor(calls, "call"),  # threads are made as they are needed
        interceptors=[*guards],
        maximum_concurrent_rpcs=calls,
        options=[
            ("grpc.so_reuseport", 0),  # or a taken port would be shared silently
            ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
            ("grpc.max_allowed_incoming_connections", connections),
            # Find clients that vanished, and let clients do the same to us.
            ("grpc.keepalive_time_ms", 20_000),
            ("grpc.http2.ping_timeout_ms", 20_000),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", 2_000),
        ],
    )


def _taken(host: str, port: int, flag: str) -> ConflictError:
    return ConflictError(
        f"cannot listen on {host_port(host, port)}: the port is in use, or the address is not this "
        f"machine's; stop what has it or choose another {flag}"
    )


def _bind(
    server: grpc.Server, host: str, port: int, flag: str, tls: grpc.ServerCredentials | None = None
) -> int:
    # gRPC is content with some of a name's addresses, and clients of the rest would go elsewhere.
    for family, *_, where in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        try:
            socket.create_server(where, family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise _taken(host, port, flag) from None
    address = host_port(host, port)
    try:
        return server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError:
        raise _taken(host, port, flag) from None


def _tune_process() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # some systems give a hard limit that cannot be had
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    reuse_large_blocks()
    sys.setswitchinterval(0.0005)  # a lookup changes threads several times, and waits at each
    ids, warm = np.zeros(1, np.int64), IdMap()  # load the compiled loops before the first call
    warm.put(ids, ids)
    warm.remove(warm.get(warm.items()[0]))
    gc.freeze()  # or each full collection would walk all the modules while calls wait
    gc.enable()


def serve(settings: Settings) -> None:
    """Return after a clean stop on SIGTERM or SIGINT."""
    stop, host = stop_signal(), settings.host
    guard = Guard(settings.tokens)
    calls = settings.max_writers + settings.max_subscribers + _UNARY_CALLS
    server = _grpc_server(calls, settings.max_connections, guard)
    port = _bind(server, host, settings.port, "--port", settings.tls)
    servers = [server]
    if settings.health_port is not None:
        # Kubernetes' gRPC probes speak no TLS, so they get a port that serves nothing else.
        servers.append(_grpc_server(16, 64))
        _bind(servers[1], host, settings.health_port, "--health-port")
    if settings.metrics_port is not None:
        try:
            prometheus_client.start_http_server(settings.metrics_port, host)
        except OSError:
            raise _taken(host, settings.metrics_port, "--metrics-port") from None

    with contextlib.ExitStack() as cleanup:
        fleet = settings.fleet
        directory = DataDirectory(settings.data_dir, fleet.placement, fleet.index)
        cleanup.callback(directory.close)
        _tune_process()
        guard.shard = shard = Shard(Store(directory, settings.store), fleet, settings.lease_seconds)
        cleanup.callback(shard.close)
        prometheus_client.REGISTRY.register(ShardCollector(shard))

        service = Service(shard, settings.max_writers, settings.max_subscribers)
        service_pb2_grpc.add_TrainingParameterServerServiceServicer_to_server(service, server)  # type: ignore[no-untyped-call]
        checks = health.HealthServicer()
        checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
        listed = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(listed, server)
        for each in servers:
            health_pb2_grpc.add_HealthServicer_to_server(checks, each)
            each.start()
        logger.info("store %s is at log record %d", directory.identity, shard.store.position)
        print(f"listening on {host_port(host, port)}", flush=True)

        stop.wait()
        logger.info("draining")
        checks.enter_graceful_shutdown()
        shard.stop()
        for stopped in [each.stop(_DRAIN_SECONDS) for each in servers]:
            stopped.wait()
