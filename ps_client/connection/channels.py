"""gRPC's channels to one server: their options, and replacing a channel that has failed."""

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ps_client.credentials import Credentials, channel_credentials
from ps_core import limits
from ps_core.errors import InvalidInputError, PSError, UnavailableError
from ps_core.v1.service_pb2_grpc import TrainingParameterServerServiceStub

SERVICE = "/raw_embedding_streaming.v1.TrainingParameterServerService/"

_CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES + limits.MIB),
    ("grpc.enable_http_proxy", 0),
    # We retry, knowing what is safe. gRPC would keep copies of what a stream has sent.
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Despite its name, how long an attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 5_000),
    # So that a new channel means a new connection, not a share in one that has gone silent.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_RENEWAL_SECONDS = 1.0

_grpc_process: int | None = None


def check_not_forked() -> None:
    global _grpc_process
    _grpc_process = _grpc_process or os.getpid()
    if _grpc_process != os.getpid():
        raise PSError(
            "gRPC does not work in a process forked from one that used it; "
            "start this process with the spawn or forkserver method"
        )


def client_closed() -> PSError:
    return PSError("the client is closed; make a new one")


class Channel:
    """One connection. `library` is the module `grpc` or `grpc.aio`."""

    def __init__(self, library: Any, address: str, credentials: Credentials) -> None:
        options = list(_CHANNEL_OPTIONS)
        if credentials.server_name:
            options.append(("grpc.ssl_target_name_override", credentials.server_name))
        try:
            tls = channel_credentials(credentials)
        except InvalidInputError as error:  # `Client` has read the files, so they are in rotation
            raise UnavailableError(str(error)) from None
        if tls:
            self.grpc = library.secure_channel(address, tls, options)
        else:
            self.grpc = library.insecure_channel(address, options)
        self.stub: Any = TrainingParameterServerServiceStub(self.grpc)  # type: ignore[no-untyped-call]
        # These two send and receive bytes, since protobuf would copy the rows twice.
        self.stub.Lookup = self.grpc.unary_unary(SERVICE + "Lookup")
        self.stub.LookupStream = self.grpc.stream_stream(SERVICE + "LookupStream")
        self.opened_at = time.monotonic()
        self.calls = 0
        self.failed = False


class Channels:
    """The channel that calls to one server borrow. Thread-safe.

    A channel that has failed is replaced, because gRPC would look its name up again only after half
    a minute or more, and the server may have moved.
    """

    def __init__(self, connect: Callable[[], Channel], close: Callable[[Channel], None]) -> None:
        check_not_forked()
        self._connect, self._close = connect, close
        self._lock = threading.Lock()  # guards the rest, and each channel's `calls` and `failed`
        self.current = connect()
        self._replaced: set[Channel] = set()
        """Failed channels that still have calls. The last call to end closes its channel."""
        self.closed = False

    def borrow(self) -> Channel:
        """For one call, or for one lookup on a stream. Give it back afterwards."""
        check_not_forked()
        with self._lock:
            self.check_open()
            old = self.current
            if old.failed and time.monotonic() - old.opened_at >= _RENEWAL_SECONDS:
                self.current = self._connect()
                if old.calls:
                    self._replaced.add(old)
                else:
                    self._close(old)
            self.current.calls += 1
            return self.current

    def give_back(self, channel: Channel, failed: bool) -> None:
        with self._lock:
            channel.calls -= 1
            channel.failed = failed
            if not channel.calls and channel in self._replaced:
                self._replaced.remove(channel)
                self._close(channel)

    def check_open(self) -> None:
        if self.closed:
            raise client_closed()

    def close(self) -> None:
        # gRPC would wait for its own thread to end the open streams. A forked process lacks that
        # thread, and Python stops it before the last `__del__` methods run.
        if _grpc_process != os.getpid() or sys.is_finalizing():
            return
        with self._lock:
            self.closed, channels = True, [self.current, *self._replaced]
        for channel in channels:
            self._close(channel)
