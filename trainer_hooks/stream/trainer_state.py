"""What a rank needs besides the model to go on, kept in an ordinary table.

So snapshots, exports and backups carry it like any other.
"""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from ps_core.arrays import MAX_ID, NO_IDS, Array, Ids
from ps_core.batch import RowBatch
from ps_core.digest import IdRange
from ps_core.errors import InvalidInputError
from ps_core.schema import TableSchema
from trainer_hooks.base.generators import GENERATORS
from trainer_hooks.base.options import Stateful
from trainer_hooks.base.part import TRAINER_STATE
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.stream import state_codec, state_rows
from trainer_hooks.stream.state_rows import FIRST_LARGE_ROW, RANK_BITS, WIDTH, Header, rows_for

BUFFERS = "the model's buffers"
LOOP = "loop"
"""The key of what a stream has learnt about the loop that drives it. It names no object."""

_COMPARED_ROWS = 4096


def stateful_key(name: str) -> str:
    return f"stateful[{name!r}]"


class Job:
    """The objects that a checkpoint would hold besides the tables.

    These are all that a module which streams by itself knows of. `JobState` adds a model's.
    """

    def __init__(self, stateful: Mapping[str, Stateful] | None) -> None:
        self._stateful = {stateful_key(name): each for name, each in (stateful or {}).items()}
        self.steady_views: dict[str, Stateful] = {}
        """To be watched in place of objects whose state changes by itself, as a timer's does."""

    def objects(self) -> dict[str, Stateful]:
        """By the names under which they are stored, which error messages show too."""
        return self._stateful | dict(GENERATORS)

    def driven_by_loop(self) -> dict[str, Stateful]:
        """Those of `objects` that the loop advances by calls of its own, such as schedulers."""
        return self._stateful | self.steady_views

    def settings(self) -> dict[str, Stateful]:
        """What a loop may set by hand: each optimizer's settings, and which parameters train."""
        return {}

    def schedulers(self) -> dict[str, Stateful]:
        """Those of `driven_by_loop` that have a method `step`, or stand for an object that has."""
        return {
            name: each
            for name, each in self.driven_by_loop().items()
            if callable(getattr(getattr(each, "scheduler", each), "step", None))
        }

    def rate_schedulers(self) -> set[str]:
        """The names of the `schedulers` that belong to an optimizer, unlike an early stopper."""
        schedulers = self.schedulers().items()
        return {
            n for n, each in schedulers if hasattr(getattr(each, "scheduler", each), "optimizer")
        }

    def state_dict(self) -> dict[str, Any]:
        """The state of each of `objects`, and whatever else `resume` must know."""
        return {name: each.state_dict() for name, each in self.objects().items()}

    def can_be_saved(self) -> bool:
        """False while gradients await an optimizer in a place from which they cannot be read."""
        return True

    def catch_up(self) -> None:
        """Load the objects that the program has built since `resume`."""


class StatePart:
    """This rank's rows of the table. They stay as they were at the last `capture`."""

    schema = TableSchema(TRAINER_STATE, WIDTH, np.dtype(np.uint8), kind="optimizer")
    columns = (0, WIDTH)

    def __init__(self, ranks: Ranks) -> None:
        self._world_size = ranks.size
        first, stop = ranks.rank << RANK_BITS, ranks.rank + 1 << RANK_BITS
        # The last rank answers for those that an earlier, larger run had.
        self.id_range = IdRange(first, MAX_ID if ranks.rank == ranks.size - 1 else stop - 1)
        self._lock = threading.Lock()  # guards the rest
        self._runs: dict[int, Array] = {}  # of consecutive rows, by the id of the first
        self._dirty: dict[int, Array] = {}  # a flag for each row that the run there has ever had
        self._step = 0

    def capture(self, step: int, state: Mapping[str, Any]) -> None:
        small, large = state_codec.encode(state)
        if rows_for(len(small)) >= FIRST_LARGE_ROW:
            raise InvalidInputError("a rank's trainer state has 4 GiB outside of large arrays")
        checksum = state_rows.checksum([small, *large])
        header = Header(state_rows.FORMAT, step, self._world_size, len(small), checksum)
        wanted = {1: small} | dict(zip(state_rows.first_rows(map(len, large)), large, strict=True))
        with self._lock:
            self._step = step
            self._put(0, Header().as_bytes())  # which stays if a Ctrl-C stops the rest
            for first in (self._runs.keys() | wanted.keys()) - {0}:
                self._put(first, wanted.get(first, np.zeros(0, np.uint8)))
            self._put(0, header.as_bytes())

    def invalidate(self) -> None:
        """The model has moved on from the captured state. Its rows stay, to be compared with."""
        with self._lock:
            if self._runs:
                self._put(0, Header().as_bytes())

    def _put(self, first: int, data: Array) -> None:
        old, count = self._runs.get(first, np.zeros((0, WIDTH), np.uint8)), rows_for(len(data))
        dirty = self._dirty.get(first, np.zeros(0, bool))
        self._dirty[first] = dirty = np.pad(dirty, (0, max(count - len(dirty), 0)))
        dirty[min(count, len(old)) : max(count, len(old))] = True
        rows = (
            old
            if count == len(old)
            else np.pad(old[:count], ((0, max(count - len(old), 0)), (0, 0)))
        )
        self._runs[first] = rows
        for at in range(0, count, _COMPARED_ROWS):
            piece = data[at * WIDTH : (at + _COMPARED_ROWS) * WIDTH]
            new = (
                np.pad(piece, (0, -len(piece) % WIDTH)) if len(piece) % WIDTH else piece
            ).reshape(-1, WIDTH)
            held = rows[at : at + len(new)]
            changed = np.flatnonzero((held.view(np.uint64) != new.view(np.uint64)).any(axis=1))
            dirty[at + changed], held[changed] = True, new[changed]

    def before_full_send(self) -> None:
        """The writer is about to send every row, or to compare each with the server's."""
        self.take_dirty()

    def take_dirty(self) -> Ids:
        with self._lock:
            found = [np.flatnonzero(flags) + first for first, flags in self._dirty.items()]
            self._dirty = {first: np.zeros(len(rows), bool) for first, rows in self._runs.items()}
        return np.unique(np.concatenate([NO_IDS, *found])) + self.id_range.first

    def ids_from(self, first: int, limit: int) -> Ids:
        found, lowest = [NO_IDS], max(first - self.id_range.first, 0)
        with self._lock:
            for start, rows in sorted(self._runs.items()):
                wanted = range(max(start, lowest), start + len(rows))[:limit]
                if wanted:
                    found.append(np.arange(wanted.start, wanted.stop))
                    limit -= len(wanted)
        return np.concatenate(found) + self.id_range.first

    def read(self, ids: Ids) -> RowBatch:
        at, held = ids - self.id_range.first, np.zeros(len(ids), bool)
        values = np.empty((len(ids), WIDTH), np.uint8)
        with self._lock:
            for start, rows in self._runs.items():
                inside = (at >= start) & (at < start + len(rows))
                values[inside] = rows[at[inside] - start]
                held |= inside
            steps = np.full(held.sum(), self._step)
        return RowBatch(ids[held], values[held], steps, deleted=ids[~held])

    def write(self, batch: RowBatch) -> None:
        raise InvalidInputError("only resume() loads the trainer's state")
