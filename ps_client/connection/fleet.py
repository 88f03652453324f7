"""`Connection`: finding a model's shards, asking them side by side, and following a move."""

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from ps_client.connection.channels import check_not_forked, client_closed
from ps_client.connection.endpoint import Endpoint
from ps_client.connection.location import Location
from ps_client.connection.waiting import retrying
from ps_client.credentials import Credentials
from ps_core import errors
from ps_core.errors import MovedError, PSError, UnavailableError
from ps_core.placement import Placement

_Result = TypeVar("_Result")
_Item = TypeVar("_Item")

_FORMER_FLEETS = 4
_MOVES_IN_A_ROW = 16
_THREADS = 1024
"""The most threads for one fleet. A thread starts only when all the others are busy."""


def raise_first(outcomes: Sequence[object]) -> None:
    """Raise the first error among the shards' outcomes, but a `MovedError` before any other."""
    failures = [each for each in outcomes if isinstance(each, BaseException)]
    if failures:
        raise next((each for each in failures if isinstance(each, MovedError)), failures[0])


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
        self._pool = ThreadPoolExecutor(_THREADS, "ps-client")
        self._free_threads = threading.Semaphore(_THREADS)

    def each(self, work: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
        """Do the work side by side. All of it has ended before the first error is raised."""
        check_not_forked()  # a child's pool would wait for its parent's threads
        items = list(items)
        if len(items) == 1:
            return [work(items[0])]
        futures = [self._submit(work, item) for item in items]
        raise_first([future.exception() for future in futures])
        return [future.result() for future in futures]

    def _submit(self, work: Callable[[_Item], _Result], item: _Item) -> Future[_Result]:
        """Work never waits for a thread, since calls to a shard that hangs may hold them all."""
        if self._free_threads.acquire(blocking=False):
            try:
                future = self._pool.submit(work, item)
            except RuntimeError:  # pools refuse work once Python is exiting, before a last flush
                self._free_threads.release()
            else:
                future.add_done_callback(lambda _: self._free_threads.release())
                return future
        future = Future[_Result]()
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
        """The address that was given. After a move, `location` has the present address."""
        self.model = model
        self.credentials = credentials
        self.timeout = timeout
        self.fallback = fallback
        self.location = Location(address)
        self._stays = False
        self._lock = threading.Lock()
        self._fleet: FleetEndpoints | None = None
        self._former: deque[FleetEndpoints] = deque()
        """Earlier fleets stay open, since other threads may be in the middle of calls to them."""
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _connection(self) -> "Connection":
        return self

    def clone(self, timeout: float | None = None) -> "Connection":
        """A connection that shares `location`, and may outlive this one. The caller closes it."""
        other = self.at_address(self.address, timeout, stays=self._stays)
        other.location = self.location
        return other

    def at_address(
        self, address: str, timeout: float | None = None, *, stays: bool = False
    ) -> "Connection":
        """A connection with its own `location`. If it `stays`, it does not follow a move."""
        other = Connection(address, self.model, self.credentials, timeout or self.timeout)
        other._stays = stays
        return other

    def discover(self, timeout: float) -> FleetEndpoints:
        """Try once to find the shards. The caller closes the result, which may outlive this."""

        def ask() -> FleetEndpoints:
            address = self.location.address
            on_move = None if self._stays else partial(self.location.note_move, address)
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

    async def following_async(self, work: Callable[[], Awaitable[_Result]]) -> _Result:
        """As `following`, for a coroutine."""
        for _ in range(0 if self._stays else _MOVES_IN_A_ROW):
            try:
                return await work()
            except MovedError:
                continue
        return await work()

    @property
    def known_fleet(self) -> FleetEndpoints | None:
        """`fleet` if it is known already, or None if finding it takes a call."""
        if self._closed:
            raise client_closed()
        known = self._fleet
        return known if known and known.address == self.location.address else None

    @property
    def fleet(self) -> FleetEndpoints:
        known = self._fleet
        if present := self.known_fleet:
            return present
        found = retrying(self.discover, self.timeout)
        with self._lock:
            if self._fleet is known:
                self._former.extend([known] if known else [])
                self._fleet = found
            fleet = self._fleet or found
            if len(self._former) > _FORMER_FLEETS:
                self._former.popleft().close()
        if fleet is not found or self._closed:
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
