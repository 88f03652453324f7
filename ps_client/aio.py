"""Lookups for asyncio.

```python
async with ps_client.aio.Client("ps-0:50051", "ads") as client:
    found = await client.get_many({"user": user_ids, "item": item_ids}, label="production")
```
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self, TypeVar

from ps_client import client as blocking
from ps_client.client.reads import Reads
from ps_client.connection import Connection
from ps_client.credentials import Credentials
from ps_client.lookup.asynchronous import AsyncTransport
from ps_client.lookup.lookups import Lookups
from ps_client.lookup.results import Lookup, Pooled
from ps_core import names
from ps_core.quantize import Encoding
from ps_core.schema import Columns

__all__ = ["Client"]

_Result = TypeVar("_Result")


class Client:
    """The lookups of `ps_client.Client` as coroutines, with the same results and errors.

    It connects at its first call, follows a model that moves, and retries for `timeout` while a
    shard is away. Any number of tasks of one event loop may share it. Cancelling a task ends its
    lookup and disturbs no other.

    Lookups by id run on the event loop. Those by text key or raw id, and those of some columns or
    of optimizer state, run in up to 256 threads of the client's own.
    """

    def __init__(
        self,
        address: str | None = None,
        model: str | None = None,
        *,
        credentials: Credentials | None = None,
        timeout: float = 30.0,
        fallback: str | None = None,
    ) -> None:
        """The arguments and their defaults from the environment are those of `ps_client.Client`."""
        self._blocking = blocking.Client(
            address, model, credentials=credentials, timeout=timeout, fallback=fallback
        )
        self.address = self._blocking.address
        self.model = self._blocking.model
        self._transport = AsyncTransport()
        self._lookups: dict[Connection, Lookups] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections. Lookups that are still under way raise `PSError`."""
        self._blocking.close()
        await self._transport.close()

    async def get(
        self,
        table: str,
        ids: Any = None,
        *,
        keys: Iterable[str] | None = None,
        columns: Columns | None = None,
        state: bool = False,
        by_raw_id: bool = False,
        snapshot: str | None = None,
        label: str | None = None,
    ) -> Lookup:
        """Look up ids, or text `keys`, in one table. See `ps_client.Client.get`."""
        if ids is None or keys is not None or columns is not None or state or by_raw_id:
            get = partial(self._blocking.get, table, ids, keys=keys, columns=columns, state=state)
            return await self._transport.run(
                partial(get, by_raw_id=by_raw_id, snapshot=snapshot, label=label)
            )
        wanted = {names.check_name(table, "table"): ids}
        return (await self.get_many(wanted, snapshot=snapshot, label=label))[table]

    async def get_many(
        self,
        ids: Mapping[str, Any] | None = None,
        *,
        keys: Mapping[str, Iterable[str]] | None = None,
        encoding: Encoding = "exact",
        snapshot: str | None = None,
        label: str | None = None,
    ) -> dict[str, Lookup]:
        """Look up ids by table, in one call to each shard. See `ps_client.Client.get_many`."""
        if ids is None or keys is not None:
            get = partial(self._blocking.get_many, ids, keys=keys, encoding=encoding)
            return await self._transport.run(partial(get, snapshot=snapshot, label=label))
        return await self._read(
            lambda lookups: lookups.get_many(ids, encoding, snapshot, label), snapshot, label
        )

    async def pool(
        self,
        bags: Mapping[str, Sequence[Any]],
        *,
        mode: Literal["sum", "mean"] = "sum",
        include_last_offset: bool = False,
        encoding: Encoding = "exact",
        snapshot: str | None = None,
        label: str | None = None,
    ) -> Pooled:
        """Have the shards add up bags of rows. See `ps_client.Client.pool`."""
        arguments = bags, mode, include_last_offset, encoding, snapshot, label
        return await self._read(lambda lookups: lookups.pool(*arguments), snapshot, label)

    async def _read(
        self, read: Callable[[Lookups], Awaitable[_Result]], snapshot: str | None, label: str | None
    ) -> _Result:
        """The read follows its model to another fleet. One of a snapshot or label may fail over."""

        def through(client: Reads) -> Awaitable[_Result]:
            if (connection := client._connection) not in self._lookups:
                self._lookups[connection] = Lookups(connection, self._transport)
            return connection.following_async(partial(read, self._lookups[connection]))

        if (failover := self._blocking._failover) and (snapshot or label):
            return await failover.read(through, self._transport.run, snapshot, label)
        return await through(self._blocking)
