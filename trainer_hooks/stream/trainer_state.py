"""What a rank needs besides the model to go on, kept in an ordinary table.

So snapshots, exports and backups carry it like any other. Rank `r` has the ids from `r << 32` on:
a header, and then the bytes of `state_codec`.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from ps_client.sources.source import Source
from ps_core.arrays import MAX_ID, Array, Ids
from ps_core.batch import RowBatch
from ps_core.digest import IdRange
from ps_core.errors import ConflictError, CorruptionError, InvalidInputError
from ps_core.schema import TableSchema
from trainer_hooks.base.options import StreamOptions
from trainer_hooks.base.part import TRAINER_STATE
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.stream import state_codec

_WIDTH = 1024
_RANK_BITS = 32
_FORMAT = 1
_HEADER = struct.Struct("<5Q")  # format, step, world size, length, XXH3 of the contents
_NO_ROWS = np.zeros((0, _WIDTH), np.uint8)


class StatePart:
    """This rank's rows of the table. They stay as they were at the last `capture`."""

    schema = TableSchema(TRAINER_STATE, _WIDTH, np.dtype(np.uint8), kind="optimizer")
    columns = (0, _WIDTH)

    def __init__(self, options: StreamOptions, ranks: Ranks) -> None:
        self._options, self._world_size = options, ranks.size
        first, stop = ranks.rank << _RANK_BITS, ranks.rank + 1 << _RANK_BITS
        # The last rank answers for those that an earlier, larger run had.
        self.id_range = IdRange(first, MAX_ID if ranks.rank == ranks.size - 1 else stop - 1)
        self.of_model: Callable[[], dict[str, Any]] | None = None
        """Gives what the model keeps outside its `state_dict`."""
        self._captured: tuple[int, Array] = (0, _NO_ROWS)
        self._taken = _NO_ROWS

    def encode(self) -> bytes:
        stateful = (self._options.stateful or {}).items()
        state = {stateful_key(name): each.state_dict() for name, each in stateful}
        generators = [torch.get_rng_state()]
        if torch.cuda.is_initialized():
            generators.append(torch.cuda.get_rng_state())
        of_model = self.of_model() if self.of_model else {}
        return state_codec.encode(state | of_model | {"generators": generators})

    def capture(self, step: int) -> None:
        data = self.encode()
        digest = xxhash.xxh3_64_intdigest(data)
        header = _HEADER.pack(_FORMAT, step, self._world_size, len(data), digest)
        padded = header.ljust(_WIDTH, b"\0") + data + bytes(-len(data) % _WIDTH)
        self._captured = step, np.frombuffer(padded, np.uint8).reshape(-1, _WIDTH)

    def forget(self) -> None:
        self._captured = 0, _NO_ROWS

    def take_dirty(self) -> Ids:
        old, new = self._taken, self._captured[1]
        self._taken, both = new, min(len(old), len(new))
        changed = np.ones(0 if new is old else max(len(old), len(new)), bool)
        if len(changed):
            changed[:both] = (old[:both] != new[:both]).any(axis=1)
        return np.flatnonzero(changed) + self.id_range.first

    def ids_from(self, first: int, limit: int) -> Ids:
        ids = np.arange(len(self._captured[1])) + self.id_range.first
        return ids[ids >= first][:limit]

    def read(self, ids: Ids) -> RowBatch:
        (step, rows), at = self._captured, ids - self.id_range.first
        held = (at >= 0) & (at < len(rows))
        return RowBatch(ids[held], rows[at[held]], np.full(held.sum(), step), deleted=ids[~held])

    def write(self, batch: RowBatch) -> None:
        raise InvalidInputError("only resume() loads the trainer's state")


def stateful_key(name: str) -> str:
    return f"stateful[{name!r}]"


@dataclass(frozen=True)
class SavedState:
    """That of all the ranks of a run at one step, in a snapshot or in the live model."""

    source: Source
    world_size: int

    @staticmethod
    def is_kept(source: Source) -> bool:
        return TRAINER_STATE in source.tables and not source.tables[TRAINER_STATE].leftover

    @staticmethod
    def find(source: Source, step: int) -> "SavedState | None":
        """None unless every rank saved its state at just this step."""

        def headers(ranks: int) -> list[tuple[int, ...]]:
            got = source.get(TRAINER_STATE, np.arange(ranks) << _RANK_BITS)
            found = [_HEADER.unpack_from(row.tobytes())[:3] for row in got.rows]
            return found + [(0, 0, 0)] * len(got.deleted)

        ((version, _, world_size),) = headers(1)
        if version > _FORMAT:
            raise ConflictError(
                f"the trainer's state is of format {version}, and this version reads format "
                f"{_FORMAT}; upgrade raw-embedding-streaming"
            )
        if version and set(headers(world_size)) == {(version, step, world_size)}:
            return SavedState(source, world_size)
        return None

    def of_rank(self, rank: int) -> dict[str, Any]:
        first, last = rank << _RANK_BITS, (rank + 1 << _RANK_BITS) - 1
        batches = self.source.rows(TRAINER_STATE, IdRange(first, last))
        stored = b"".join(batch.rows.tobytes() for batch in batches).ljust(_WIDTH, b"\0")
        *_, length, digest = _HEADER.unpack_from(stored)
        data = stored[_WIDTH : _WIDTH + length]
        if xxhash.xxh3_64_intdigest(data) != digest:
            raise CorruptionError(f"the stored state of rank {rank} is damaged or has changed")
        return state_codec.decode(data)
