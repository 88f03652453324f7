"""A proxy on loopback that delays every byte, as a network between two regions would."""

import asyncio
import multiprocessing
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_CHUNK_BYTES = 1 << 20
_CHUNKS_IN_FLIGHT = 4096


@contextmanager
def delayed(address: str, round_trip_seconds: float) -> Iterator[str]:
    """An address that leads to `address`. The proxy runs in a process of its own."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.get_context("spawn").Process(
            target=_run, args=(listener, address, round_trip_seconds / 2), daemon=True
        )
        process.start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()


def _run(listener: socket.socket, address: str, delay: float) -> None:
    host, _, port = address.rpartition(":")

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        far_reader, far_writer = await asyncio.open_connection(host, int(port), limit=_CHUNK_BYTES)
        await asyncio.gather(_carry(reader, far_writer, delay), _carry(far_reader, writer, delay))

    async def serve() -> None:
        server = await asyncio.start_server(relay, sock=listener, limit=_CHUNK_BYTES)
        await server.serve_forever()

    asyncio.run(serve())


async def _carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay: float) -> None:
    in_flight = asyncio.Queue[tuple[float, bytes]](_CHUNKS_IN_FLIGHT)

    async def take() -> None:
        with suppress(OSError):
            while chunk := await source.read(_CHUNK_BYTES):
                await in_flight.put((time.monotonic() + delay, chunk))
        await in_flight.put((time.monotonic() + delay, b""))

    taking = asyncio.create_task(take())
    with suppress(OSError):
        while True:
            due, chunk = await in_flight.get()
            await asyncio.sleep(due - time.monotonic())
            if not chunk:
                break
            sink.write(chunk)
            await sink.drain()
    taking.cancel()
    sink.close()
