"""What `EmbeddingKVDB` and `SSDEmbeddingBags` share in order to stream."""

from dataclasses import fields
from typing import Any

import numpy as np

from ps_core.arrays import NO_IDS, Ids, distinct
from ps_core.errors import InvalidInputError
from trainer_hooks.options import StreamOptions

_PORTS = ("ps_server_port", "res_server_port")
_MAX_IDS = 1 << 22


class Outbox:
    """Changed ids of one table that a stream has yet to take. Its owner's lock guards it."""

    def __init__(self) -> None:
        self._pieces: list[Ids] = []
        self._count = 0
        self._overflowed = False

    @property
    def nbytes(self) -> int:
        return 8 * self._count

    def add(self, ids: Ids) -> None:
        if not len(ids):
            return
        self._pieces.append(ids)
        self._count += len(ids)
        if self._count > _MAX_IDS or len(self._pieces) > 4096:
            ids = self.take()
            if len(ids) > _MAX_IDS // 2:
                self._overflowed = True
            else:
                self.add(ids)

    def take(self) -> Ids:
        pieces, self._pieces, self._count = self._pieces, [], 0
        return distinct(np.concatenate([NO_IDS, *pieces]))

    def take_overflow(self) -> bool:
        """Whether ids were dropped since the last call, so that the table needs a full send."""
        overflowed, self._overflowed = self._overflowed, False
        return overflowed


def pop_stream_options(options: dict[str, Any]) -> StreamOptions:
    """Take out of `options` those that `attach` knows, and the port in either spelling."""
    options.pop("res_store_shards", None)  # upstream's; the server's placement decides
    mine = {f.name: options.pop(f.name) for f in fields(StreamOptions) if f.name in options}
    ports = {options.pop(name, None) for name in _PORTS} - {None}
    if len(ports) + (mine.get("address") is not None) > 1:
        raise InvalidInputError("give only one of address, ps_server_port and res_server_port")
    if ports:
        mine["address"] = f"127.0.0.1:{ports.pop()}"
    return StreamOptions(**mine)
