"""Reaching a fleet: addresses, channels, retries, and gRPC's errors turned into ours."""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, Self, TypeVar

import grpc

from ps_client.credentials import Bearer, Credentials, channel_credentials
from ps_client.whereabouts import Whereabouts
from ps_core import errors, framing, limits, wire
from ps_core.backoff import backoff
from ps_core.errors import InvalidInputError, MovedError, PSError, UnavailableError
from ps_core.placement import Placement
from ps_core.v1 import service_pb2 as rpc
from ps_core.v1.service_pb2_grpc import TrainingParameterServerServiceStub

_Result = TypeVar("_Result")
_Item = TypeVar("_Item")

DEFAULT_PORT = 50051

_SERVICE = "/raw_embedding_streaming.v1.TrainingParameterServerService/"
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

_RENEWAL_SECONDS = 1.0
_FORMER_FLEETS = 4
_MOVES_IN_A_ROW = 16

_grpc_process: int | None = None


def resolve_address(address: str | None) -> str:
    """The argument, else PS_ADDRESS, else LOCAL_RES_PORT on loopback, else the default port."""
    port = os.environ.get("LOCAL_RES_PORT") or DEFAULT_PORT
    address = address or os.environ.get("PS_ADDRESS") or f"127.0.0.1:{port}"
    for seed in str(address).split(","):
        host, _, number = seed.strip().rpartition(":")
        fits = number.isascii() and number.isdigit() and len(number) < 6 and 0 < int(number) < 65536
        if not host or not fits or "/" in host or not host.isprintable():
            raise InvalidInputError(f"the address {seed!r} is not HOST:PORT, like 127.0.0.1:50051")
    return address


def wait_limit(timeout: float | None) -> float | None:
    """As `threading` takes it, which is without infinity."""
    return None if timeout is None or timeout > threading.TIMEOUT_MAX else timeout


def _check_not_forked() -> None:
    global _grpc_process
    _grpc_process = _grpc_process or os.getpid()
    if _grpc_process != os.getpid():
        raise PSError(
            "gRPC does not work in a process forked from one that used it; "
            "start this process with the spawn or forkserver method"
        )


class _Channel:
    def __init__(self, address: str, credentials: Credentials) -> None:
        options = list(_CHANNEL_OPTIONS)
        if credentials.server_name:
            options.append(("grpc.ssl_target_name_override", credentials.server_name))
        try:
            tls = channel_credentials(credentials)
        except InvalidInputError as error:  # `Client` has read the files, so they are in rotation
            raise UnavailableError(str(error)) from None
        if tls:
            self.grpc = grpc.secure_channel(address, tls, options)
        else:
            self.grpc = grpc.insecure_channel(address, options)
        self.stub: Any = TrainingParameterServerServiceStub(self.grpc)  # type: ignore[no-untyped-call]
        # Its answer comes as bytes, since protobuf would copy the rows twice.
        self.stub.Lookup = self.grpc.unary_unary(_SERVICE + "Lookup", framing.serialize)
        self.opened_at = time.monotonic()
        self.calls = 0
        self.failed = False


class Endpoint:
    """One server, by its address. Thread-safe.

    A channel that has failed is replaced, because gRPC would look its name up again only after half
    a minute or more, and the server may have moved.
    """

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        shard: str | None = None,
        on_move: Callable[[str], None] | None = lambda _: None,
    ) -> None:
        """`shard` is "INDEX/COUNT", which any other shard refuses.

        `on_move` is told where a model has gone. With None, calls read what is left of it here.
        """
        _check_not_forked()
        self.address = address
        self._credentials = credentials
        self._shard = shard
        self._on_move = on_move
        self._place: tuple[tuple[str, str], ...] = ((wire.SHARD_KEY, shard),) if shard else ()
        self._place += () if on_move else ((wire.STAY_KEY, "1"),)
        self._bearer = Bearer(credentials, address)
        self._lock = threading.Lock()  # guards the rest, and each channel's `calls` and `failed`
        self._channel = _Channel(address, credentials)
        self._replaced: set[_Channel] = set()
        """Each is closed by its last call."""
        self._closed = False

    @property
    def stub(self) -> Any:
        return self._channel.stub

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """For one call. The next call's may hold a newer token."""
        return self._place + self._bearer.metadata

    @property
    def name(self) -> str:
        if self._shard in (None, "0/1"):
            return f"ps-server at {self.address}"
        return f"shard {str(self._shard).partition('/')[0]} at {self.address}"

    def reconnected(self) -> "Endpoint":
        """The same server by a new connection, which the caller must close."""
        return Endpoint(self.address, self._credentials, self._shard, self._on_move)

    def attempt(self, method: str, request: Any, timeout: float) -> Any:
        _check_not_forked()
        channel, failed = self._borrow(), False
        try:
            answer = getattr(channel.stub, method)(request, timeout=timeout, metadata=self.metadata)
        except grpc.RpcError as failure:
            error = self.translate(failure)
            failed = isinstance(error, UnavailableError)
            raise error from None
        except ValueError:  # gRPC's word for a channel that another thread has just closed
            self._check_open()
            raise
        finally:
            self._give_back(channel, failed)
        self._bearer.note_accepted()
        return answer

    def describe_fleet(self, timeout: float, model: str = "") -> Any:
        """One attempt, which refuses a server of an older release."""
        answer = self.attempt("DescribeFleet", rpc.DescribeFleetRequest(model=model), timeout)
        if answer.protocol < wire.PROTOCOL:
            raise older_release(self.name)
        return answer

    def _borrow(self) -> _Channel:
        with self._lock:
            self._check_open()
            old = self._channel
            if old.failed and time.monotonic() - old.opened_at >= _RENEWAL_SECONDS:
                self._channel = _Channel(self.address, self._credentials)
                if old.calls:
                    self._replaced.add(old)
                else:
                    old.grpc.close()
            self._channel.calls += 1
            return self._channel

    def _give_back(self, channel: _Channel, failed: bool) -> None:
        with self._lock:
            channel.calls -= 1
            channel.failed = failed
            if not channel.calls and channel in self._replaced:
                self._replaced.remove(channel)
                channel.grpc.close()

    def _check_open(self) -> None:
        if self._closed:
            raise PSError("the client is closed; make a new one")

    def call(self, method: str, request: Any, timeout: float, patience: float | None = None) -> Any:
        """Retry while the server is away, for `timeout`. `patience` is for a long call."""
        return retrying(lambda left: self.attempt(method, request, patience or left), timeout)

    @contextlib.contextmanager
    def stream(self, method: str, request: Any) -> Iterator[Iterator[bytes]]:
        """One attempt at a call with many answers. It has no deadline, and ends with the block."""
        _check_not_forked()
        channel, failed = self._borrow(), False

        def answers() -> Iterator[bytes]:
            nonlocal failed
            try:
                yield from call
            except grpc.RpcError as failure:
                error = self.translate(failure)
                failed = isinstance(error, UnavailableError)
                raise error from None

        with contextlib.ExitStack() as cleanup:
            cleanup.callback(lambda: self._give_back(channel, failed))
            start = channel.grpc.unary_stream(_SERVICE + method, framing.serialize)
            call: Any = start(request, metadata=self.metadata)
            cleanup.callback(call.cancel)
            yield answers()

    def write(self, requests: Iterator[Any]) -> Iterator[rpc.Ack]:
        with self._lock:
            self._check_open()
            call = self._channel.grpc.stream_stream(
                _SERVICE + "Write", framing.serialize, rpc.Ack.FromString
            )
            acks: Iterator[rpc.Ack] = call(requests, metadata=self.metadata)
        return acks

    def translate(self, error: grpc.RpcError) -> PSError:
        trailers: Any = error.trailing_metadata()
        sent = dict(trailers or ()).get(wire.ERROR_KEY)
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
        if kind is errors.UnauthenticatedError and self._bearer.may_be_in_rotation:
            return UnavailableError(
                f"{self.name} no longer accepts the token in {self._credentials.token_file}; "
                "update that file or the server's tokens"
            )
        if not sent and kind is UnavailableError:
            return kind(
                f"cannot reach {self.name} ({details.rpartition('last error: ')[2]}); "
                "check that it runs there, and that both ends agree on TLS"
            )
        if kind is MovedError:
            address = resolve_address(str(dict(trailers).get(wire.MOVED_KEY)))
            if self._on_move:
                self._on_move(address)
            return MovedError(details, address)
        lone = sent and self._shard in (None, "0/1")
        return kind(details if lone else f"{self.name}: {details}")

    def close(self) -> None:
        if _grpc_process != os.getpid():
            return
        with self._lock:
            self._closed, channels = True, [self._channel, *self._replaced]
        for channel in channels:
            channel.grpc.close()


def older_release(server: str) -> PSError:
    return PSError(
        f"{server} is of an older release than this client; upgrade every shard first, and then "
        "the clients"
    )


def retrying(attempt: Callable[[float], _Result], timeout: float) -> _Result:
    """Call `attempt` with the time left, until the server is there or the time is up."""
    deadline, pauses = time.monotonic() + timeout, backoff()
    while True:
        try:
            return attempt(max(deadline - time.monotonic(), 0.1))
        except UnavailableError:
            pause = next(pauses)
            if time.monotonic() + pause >= deadline:
                raise
            time.sleep(pause)


class FleetEndpoints:
    """The shards that one answer to DescribeFleet named. Thread-safe."""

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        timeout: float,
        model: str = "",
        on_move: Callable[[str], None] | None = lambda _: None,
    ) -> None:
        """Ask each of the comma-separated addresses in turn, once. Raises if `model` has moved."""
        self.address = address
        seeds = [seed.strip() for seed in address.split(",")]
        for left, seed in enumerate(seeds, 1 - len(seeds)):
            endpoint = Endpoint(seed, credentials, None, on_move)
            try:
                answer = endpoint.describe_fleet(timeout / len(seeds), model if on_move else "")
                break
            except UnavailableError:
                if not left:
                    raise
            finally:
                endpoint.close()
        count = len(answer.shards)
        self.placement = Placement(tuple(shard.buckets for shard in answer.shards))
        self.highest_epoch: int = answer.highest_epoch
        self.shards = [
            Endpoint(shard.address or seed, credentials, f"{index}/{count}", on_move)
            for index, shard in enumerate(answer.shards)
        ]
        self._pool = ThreadPoolExecutor(min(4 * count, 64), "ps-client")

    def each(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Do the work side by side. All of it has ended before the first error is raised."""
        _check_not_forked()  # a child's pool would wait for its parent's threads
        items = list(items)
        if len(items) == 1:
            return [work(items[0])]
        futures = [self._submit(work, item) for item in items]
        for error in [future.exception() for future in futures]:
            if isinstance(error, MovedError):  # which makes the other shards' failures moot
                raise error
        return [future.result() for future in futures]

    def _submit(self, work: Callable[[_Item], _Result], item: _Item) -> Future[_Result]:
        with contextlib.suppress(RuntimeError):
            return self._pool.submit(work, item)
        future = Future[_Result]()  # pools refuse work once Python is exiting, before a last flush
        try:
            future.set_result(work(item))
        except Exception as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        self._pool.shutdown(wait=False)
        for shard in self.shards:
            shard.close()


class Connection:
    """What a `Client` knows of its server. The fleet is looked up at the first call.

    It is looked up again when a shard has said that the model has moved. The call that hears so
    raises `MovedError`, unless it is made through `following`.
    """

    def __init__(
        self,
        address: str,
        model: str,
        credentials: Credentials,
        timeout: float,
        fallback: str | None = None,
    ) -> None:
        self.address = address
        """As it was given. `whereabouts` has the present one."""
        self.model = model
        self.credentials = credentials
        self.timeout = timeout
        self.fallback = fallback
        self.whereabouts = Whereabouts(address)
        self._stays = False
        self._lock = threading.Lock()
        self._fleet: FleetEndpoints | None = None
        self._former: deque[FleetEndpoints] = deque()
        """They stay open, since other threads may be in the middle of calls to them."""
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _connection(self) -> "Connection":
        return self

    def another(self, timeout: float | None = None) -> "Connection":
        """One like this, which the caller must close, and which may outlive this one."""
        other = self.apart(self.address, timeout, stays=self._stays)
        other.whereabouts = self.whereabouts
        return other

    def apart(
        self, address: str, timeout: float | None = None, *, stays: bool = False
    ) -> "Connection":
        """One that follows the model by itself or, if it `stays`, keeps to that fleet."""
        other = Connection(address, self.model, self.credentials, timeout or self.timeout)
        other._stays = stays
        return other

    def discover(self, timeout: float) -> FleetEndpoints:
        """One attempt at a fleet of the caller's own, to outlive this connection if need be."""

        def ask() -> FleetEndpoints:
            address = self.whereabouts.address
            on_move = None if self._stays else partial(self.whereabouts.note_move, address)
            return FleetEndpoints(address, self.credentials, timeout, self.model, on_move)

        return self.following(ask)

    def following(self, work: Callable[[], _Result]) -> _Result:
        """Do the work, and do it over if the model moves to another fleet meanwhile."""
        for _ in range(0 if self._stays else _MOVES_IN_A_ROW):
            try:
                return work()
            except MovedError:
                continue
        return work()

    @property
    def fleet(self) -> FleetEndpoints:
        if self._closed:
            raise PSError("the client is closed; make a new one")
        known = self._fleet
        if known is not None and known.address == self.whereabouts.address:
            return known
        found = retrying(self.discover, self.timeout)
        with self._lock:
            if self._fleet is known:
                self._former.extend([known] if known else [])
                self._fleet = found
            fleet = self._fleet or found
            if len(self._former) > _FORMER_FLEETS:
                self._former.popleft().close()
        if fleet is not found:
            found.close()
        return fleet

    def ask_all(self, method: str, request: Any, patience: float | None = None) -> list[Any]:
        def ask() -> list[Any]:
            fleet = self.fleet
            return fleet.each(
                lambda shard: shard.call(method, request, self.timeout, patience), fleet.shards
            )

        return self.following(ask)

    def ask_any(self, method: str, request: Any, timeout: float) -> Any:
        """The answer of the first shard that can be reached."""

        def attempt(left: float) -> Any:
            *others, last = self.fleet.shards
            for shard in others:
                try:
                    return shard.attempt(method, request, max(left / len(others) / 2, 0.1))
                except UnavailableError:
                    continue
            return last.attempt(method, request, left)

        return self.following(lambda: retrying(attempt, timeout))

    def remove_from_all(self, method: str, request: Any) -> None:
        """Delete something wherever it is, which may be on only some shards after a failure.

        If the first shard refuses, no other is asked.
        """

        def remove(shard: Endpoint) -> PSError | None:
            try:
                shard.call(method, request, self.timeout)
            except errors.NotFoundError as error:
                return error
            return None

        first, *others = self.fleet.shards
        missing = [remove(first), *self.fleet.each(remove, others)]
        if all(missing) and missing[0]:
            raise missing[0]

    def close(self) -> None:
        self._closed = True
        for fleet in filter(None, (self._fleet, *self._former)):
            fleet.close()


class HasConnection(Protocol):
    """A `Client`, for the modules that it is built from."""

    @property
    def _connection(self) -> Connection: ...
