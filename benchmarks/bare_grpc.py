"""A gRPC call that only returns ready bytes: the floor under any lookup of that size."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import grpc

from ps_core.arrays import reuse_large_blocks


def _serve(size: int, pipe: Connection) -> None:
    reuse_large_blocks()
    answer, server = bytes(size), grpc.server(ThreadPoolExecutor(1))
    methods = {"Get": grpc.unary_unary_rpc_method_handler(lambda *_: answer)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    pipe.send(port)
    server.wait_for_termination()


@contextlib.contextmanager
def bare_calls(asked: int, answered: int) -> Iterator[Callable[[int], float]]:
    """Gives a function from a number of calls, of these sizes in bytes, to the seconds of each."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=_serve, args=(answered, theirs))
    server.start()
    try:
        address = f"127.0.0.1:{ours.recv()}"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            get, request = channel.unary_unary("/Bare/Get"), bytes(asked)

            def seconds_a_call(calls: int) -> float:
                started = time.perf_counter()
                for _ in range(calls):
                    assert len(get(request, timeout=60)) == answered
                return (time.perf_counter() - started) / calls

            yield seconds_a_call
    finally:
        server.kill()
        server.join()
