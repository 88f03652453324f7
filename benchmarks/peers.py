"""The other ends of a shard, each in a process of its own so that it never holds our GIL."""

import contextlib
import multiprocessing
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.managers import BaseManager
from typing import Any

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ps_core.arrays import reuse_large_blocks
from ps_core.v1 import service_pb2 as rpc

SUBSCRIBE = "/raw_embedding_streaming.v1.TrainingParameterServerService/Subscribe"
OWN_CONNECTION = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
]
_POSITION_BYTES = 512
"""Larger messages hold rows, and are counted without being parsed."""


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


class Followers:
    """Streams that are read as fast as they come, each on its own connection."""

    def __init__(self) -> None:
        reuse_large_blocks()
        self._heard = threading.Condition()
        self._channels: list[grpc.Channel] = []
        self._threads: list[threading.Thread] = []
        self._steps: list[int | None] = []
        self._sizes: list[list[int]] = []

    def subscribe(self, address: str, request: bytes, count: int) -> None:
        self._steps, self._sizes = [None] * count, [[] for _ in range(count)]
        self._channels = _connect(address, count)
        self._threads = [
            threading.Thread(target=self._follow, args=(number, request), daemon=True)
            for number in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def _follow(self, number: int, request: bytes) -> None:
        with contextlib.suppress(grpc.RpcError):  # if it is not `leave`, `reach` times out
            for message in self._channels[number].unary_stream(SUBSCRIBE)(request):
                event = rpc.Event.FromString(message if len(message) < _POSITION_BYTES else b"")
                with self._heard:
                    self._sizes[number].append(len(message))
                    if event.HasField("position") and not event.position.loading:
                        self._steps[number] = event.position.progress.step
                        self._heard.notify()

    def reach(self, step: int) -> list[list[int]]:
        """Wait until all are at this step. Gives each one's message sizes since the last call."""
        with self._heard:
            assert self._heard.wait_for(lambda: set(self._steps) == {step}, 120), self._steps
            sizes, self._sizes = self._sizes, [[] for _ in self._sizes]
        return sizes

    def leave(self) -> None:
        for channel in self._channels:
            channel.close()
        for thread in self._threads:
            thread.join()

    def connect(self, address: str, count: int) -> None:
        self._channels, self._threads = _connect(address, count), []

    def drain(self, method: str, request: bytes) -> int:
        """Read a stream to its end on each connection at once. Gives the bytes."""

        def read(channel: grpc.Channel) -> int:
            return sum(map(len, channel.unary_stream(method)(request, timeout=120)))

        with ThreadPoolExecutor(len(self._channels)) as pool:
            return sum(pool.map(read, self._channels))


def _connect(address: str, count: int) -> list[grpc.Channel]:
    options = [*OWN_CONNECTION, ("SingleThreadedUnaryStream", 1)]
    return [grpc.insecure_channel(address, options) for _ in range(count)]


class HealthProbe:
    """Checks a server's health, on the port that does the work, 20 times a second."""

    def start(self, address: str) -> None:
        self._done, self._pool = threading.Event(), ThreadPoolExecutor(1)
        self._channel = grpc.insecure_channel(address, OWN_CONNECTION)
        self._stub = health_pb2_grpc.HealthStub(self._channel)
        self._check()  # which connects
        self._slowest = self._pool.submit(self._probe)

    def _check(self) -> float:
        started = time.perf_counter()
        answer = self._stub.Check(health_pb2.HealthCheckRequest(), timeout=120)
        assert answer.status == answer.SERVING
        return time.perf_counter() - started

    def _probe(self) -> float:
        slowest = self._check()
        while not self._done.wait(0.05):
            slowest = max(slowest, self._check())
        return slowest

    def stop(self) -> float:
        """Gives the seconds of the slowest check."""
        self._done.set()
        with self._channel, self._pool:
            return self._slowest.result()


class _Host(BaseManager):
    pass


_Host.register(Followers.__name__, Followers)
_Host.register(HealthProbe.__name__, HealthProbe)


@contextlib.contextmanager
def in_own_process(kind: type) -> Iterator[Any]:
    with _Host(ctx=multiprocessing.get_context("spawn")) as host:
        yield getattr(host, kind.__name__)()
