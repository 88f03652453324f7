"""`Endpoint`: calls to one server, with gRPC's errors turned into ours."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import grpc

from ps_client.connection.channels import SERVICE, Channel, Channels
from ps_client.connection.waiting import retrying
from ps_client.credentials import Bearer, Credentials
from ps_core import errors, framing, wire
from ps_core.errors import InvalidInputError, MovedError, PSError, UnavailableError
from ps_core.v1 import service_pb2 as rpc

DEFAULT_PORT = 50051
LONG_CALL_SECONDS = 3600.0
"""The deadline of a call that may take as long as a model is large, such as a rollback."""

_BY_STATUS: dict[grpc.StatusCode, type[PSError]] = {
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: UnavailableError,
    grpc.StatusCode.CANCELLED: UnavailableError,
    # Without our trailer, these come from the transport: a connection that broke mid-frame.
    grpc.StatusCode.INTERNAL: UnavailableError,
    grpc.StatusCode.UNKNOWN: UnavailableError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.ExhaustedError,
}

_FROM_PROXIES = (
    grpc.StatusCode.UNIMPLEMENTED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNAUTHENTICATED,
)
"""What gRPC makes of HTTP's 404, 403 and 401. A shard's own refusals carry our trailer."""


def configured_address(address: str | None) -> str | None:
    """The argument, else PS_ADDRESS, else LOCAL_RES_PORT on loopback, else None."""
    port = os.environ.get("LOCAL_RES_PORT")
    return address or os.environ.get("PS_ADDRESS") or (f"127.0.0.1:{port}" if port else None)


def resolve_address(address: str | None) -> str:
    """The configured address, or else the default port on loopback. Raises if it is malformed."""
    address = configured_address(address) or f"127.0.0.1:{DEFAULT_PORT}"
    for seed in str(address).split(","):
        host, _, number = seed.strip().rpartition(":")
        fits = number.isascii() and number.isdigit() and len(number) < 6 and 0 < int(number) < 65536
        if not host or not fits or "/" in host or not host.isprintable():
            raise InvalidInputError(f"the address {seed!r} is not HOST:PORT, like 127.0.0.1:50051")
    return address


class Endpoint:
    """One server, by its address. Thread-safe."""

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        shard: str | None = None,
        on_move: Callable[[str], None] | None = lambda _: None,
    ) -> None:
        """`shard` is "INDEX/COUNT", which any other shard refuses.

        `on_move` is told where a model has gone. With None, calls read what it left here.
        """
        self.address = address
        self._credentials = credentials
        self._shard = shard
        self._on_move = on_move
        self._place: tuple[tuple[str, str], ...] = ((wire.SHARD_KEY, shard),) if shard else ()
        self._place += () if on_move else ((wire.STAY_KEY, "1"),)
        self.bearer = Bearer(credentials, address)
        self.channels = self.channels_of(grpc, lambda channel: channel.grpc.close())

    @property
    def stub(self) -> Any:
        return self.channels.current.stub

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """For one call. The next call's may hold a newer token."""
        return self._place + self.bearer.metadata

    @property
    def name(self) -> str:
        if self._shard in (None, "0/1"):
            return f"ps-server at {self.address}"
        return f"shard {str(self._shard).partition('/')[0]} at {self.address}"

    def channels_of(self, library: Any, close: Callable[[Channel], None]) -> Channels:
        """Channels of the caller's own, from `grpc` or `grpc.aio`. `close` closes one."""
        return Channels(partial(Channel, library, self.address, self._credentials), close)

    def reconnected(self) -> "Endpoint":
        """The same server by a new connection, which the caller must close."""
        return Endpoint(self.address, self._credentials, self._shard, self._on_move)

    def attempt(self, method: str, request: Any, timeout: float) -> Any:
        channel, failed = self.channels.borrow(), False
        try:
            answer = getattr(channel.stub, method)(request, timeout=timeout, metadata=self.metadata)
        except grpc.RpcError as failure:
            error = self.translate(failure)
            failed = isinstance(error, UnavailableError)
            raise error from None
        except ValueError:  # gRPC's word for a channel that another thread has just closed
            self.channels.check_open()
            raise
        finally:
            self.channels.give_back(channel, failed)
        self.bearer.note_accepted()
        return answer

    def describe_fleet(self, timeout: float, model: str = "") -> Any:
        """One attempt, which refuses a server of an older release."""
        answer = self.attempt("DescribeFleet", rpc.DescribeFleetRequest(model=model), timeout)
        if answer.protocol < wire.PROTOCOL:
            raise older_release(self.name)
        return answer

    def call(self, method: str, request: Any, timeout: float, patience: float | None = None) -> Any:
        """Retry for `timeout` while the server is away. An attempt may take `patience`, if set."""
        return retrying(lambda left: self.attempt(method, request, patience or left), timeout)

    @contextlib.contextmanager
    def stream(self, method: str, request: Any) -> Iterator[Iterator[bytes]]:
        """One attempt at a call with many answers. It has no deadline, and ends with the block."""
        channel, failed = self.channels.borrow(), False

        def answers() -> Iterator[bytes]:
            nonlocal failed
            try:
                yield from call
            except grpc.RpcError as failure:
                error = self.translate(failure)
                failed = isinstance(error, UnavailableError)
                raise error from None

        with contextlib.ExitStack() as cleanup:
            cleanup.callback(lambda: self.channels.give_back(channel, failed))
            start = channel.grpc.unary_stream(SERVICE + method, framing.serialize)
            call: Any = start(request, metadata=self.metadata)
            cleanup.callback(call.cancel)
            yield answers()

    def write(self, requests: Iterator[Any]) -> Iterator[rpc.Ack]:
        self.channels.check_open()
        try:
            call = self.channels.current.grpc.stream_stream(
                SERVICE + "Write", framing.serialize, rpc.Ack.FromString
            )
            acks: Iterator[rpc.Ack] = call(requests, metadata=self.metadata)
        except ValueError:  # as in `attempt`
            self.channels.check_open()
            raise UnavailableError(f"the connection to {self.name} was replaced") from None
        return acks

    def translate(self, error: grpc.RpcError) -> PSError:
        given: Any = error.trailing_metadata()
        trailers = dict(iter(given or ()))  # asyncio's metadata is no mapping, though it has keys
        sent = trailers.get(wire.ERROR_KEY)
        kind = (
            getattr(errors, str(sent), PSError) if sent else _BY_STATUS.get(error.code(), PSError)
        )
        details = " ".join(str(error.details()).split())
        if not isinstance(kind, type) or not issubclass(kind, PSError):
            kind = PSError
        if not sent and error.code() in _FROM_PROXIES:  # as while a mesh updates its routes
            return UnavailableError(
                f"cannot reach {self.name} ({error.code().name}: {details}); if that lasts, check "
                "the routes and rules of any proxy between, and upgrade shards before clients"
            )
        if kind is errors.UnauthenticatedError and self.bearer.may_be_in_rotation:
            return UnavailableError(
                f"{self.name} no longer accepts the token in {self._credentials.token_file}; "
                "update that file or the server's tokens"
            )
        if not sent and kind is UnavailableError:
            return self.unreachable(details.rpartition("last error: ")[2])
        if kind is MovedError:
            address = resolve_address(str(trailers.get(wire.MOVED_KEY)))
            if self._on_move:
                self._on_move(address)
            return MovedError(details, address)
        lone = sent and self._shard in (None, "0/1")
        return kind(details if lone else f"{self.name}: {details}")

    def unreachable(self, cause: str) -> UnavailableError:
        return UnavailableError(
            f"cannot reach {self.name} ({cause}); check that it runs there, and that both ends "
            "agree on TLS"
        )

    def close(self) -> None:
        self.channels.close()


def older_release(server: str) -> PSError:
    return PSError(
        f"{server} is of an older release than this client; upgrade every shard first, and then "
        "the clients"
    )
