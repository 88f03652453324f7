"""gRPC servers that only return ready bytes: the floor under a lookup or a stream of that size."""

import asyncio
import contextlib
import functools
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import grpc

from benchmarks.processes import spawned
from ps_core.arrays import reuse_large_blocks

STREAM = "/Bare/Stream"
"""Takes a JSON list of sizes, and sends a message of each."""

_STREAMS = 64
_ready_bytes = functools.cache(bytes)


def _listen(server: Any, **methods: grpc.RpcMethodHandler) -> int:
    reuse_large_blocks()
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", methods)])
    return server.add_insecure_port("127.0.0.1:0")


def _serve(pipe: Connection, threads: int, **methods: grpc.RpcMethodHandler) -> None:
    server = grpc.server(ThreadPoolExecutor(threads))
    port = _listen(server, **methods)
    server.start()
    pipe.send(port)
    server.wait_for_termination()


def _answer(size: int, pipe: Connection) -> None:
    answer = bytes(size)
    _serve(pipe, 1, Get=grpc.unary_unary_rpc_method_handler(lambda *_: answer))


def stream_from_threads(pipe: Connection) -> None:
    def stream(request: bytes, _: object) -> Iterator[bytes]:
        return map(_ready_bytes, json.loads(request))

    _serve(pipe, _STREAMS, Stream=grpc.unary_stream_rpc_method_handler(stream))


def stream_from_asyncio(pipe: Connection) -> None:
    async def stream(request: bytes, _: object) -> AsyncIterator[bytes]:
        for size in json.loads(request):
            yield _ready_bytes(size)

    async def serve() -> None:
        server = grpc.aio.server()
        port = _listen(server, Stream=grpc.unary_stream_rpc_method_handler(stream))
        await server.start()
        pipe.send(port)
        await server.wait_for_termination()

    asyncio.run(serve())


@contextlib.contextmanager
def bare_server(serve: Callable[[Connection], None]) -> Iterator[tuple[str, int]]:
    """Gives its address and its process id."""
    with spawned(serve) as (pipe, pid):
        yield f"127.0.0.1:{pipe.recv()}", pid


@contextlib.contextmanager
def bare_calls(asked: int, answered: int) -> Iterator[Callable[[int], float]]:
    """Gives a function from a number of calls, of these sizes in bytes, to the seconds of each."""
    with (
        bare_server(functools.partial(_answer, answered)) as (address, _),
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        get, request = channel.unary_unary("/Bare/Get"), bytes(asked)

        def seconds_a_call(calls: int) -> float:
            started = time.perf_counter()
            for _ in range(calls):
                assert len(get(request, timeout=60)) == answered
            return (time.perf_counter() - started) / calls

        yield seconds_a_call
