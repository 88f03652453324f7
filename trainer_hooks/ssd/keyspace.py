"""Fixed-size records by id in one key space of a RocksDB, with an optional index by age."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from rocksdict import Rdict, ReadOptions, WriteBatch

from ps_core import limits
from ps_core.arrays import MAX_ID, MIN_ID, Array, DType, Ids, Mask
from ps_core.batch import RowBatch
from ps_core.errors import CorruptionError
from ps_core.keys import ids_of, row_key, row_keys, split_bytes
from ps_core.schema import TableSchema

NOT_FILED = -1
"""In place of the `seen_step` of a stored record, where there is none."""

_SEEN = [("seen_step", "<i8"), ("seen_time", "<f8")]
SIGHTING = np.dtype([*_SEEN, ("count", "<i8")])
AGE = np.dtype([*_SEEN, ("id", "<i8")])

_AGE_PAGE = 16_384


def row_record(schema: TableSchema) -> DType:
    """How a row is stored: when training last saw it, its values and its optimizer state."""
    state = [(f"state.{f.name}", f.dtype, f.shape(0, schema.dim)[1:]) for f in schema.state]
    return np.dtype([*_SEEN, ("row", schema.dtype, (schema.dim,)), *state])


def to_records(batch: RowBatch, dtype: DType) -> Array:
    """State that the batch lacks is zero."""
    records = np.zeros(len(batch), dtype)
    records["row"] = batch.rows
    for name, values in batch.state.items():
        records[f"state.{name}"] = values
    return records


def to_batch(ids: Ids, records: Array, found: Mask, schema: TableSchema, step: int) -> RowBatch:
    """The rows that were found, with the state that `schema` has, and the others as deleted."""
    return RowBatch(
        ids[found],
        records["row"][found],
        np.full(np.count_nonzero(found), step, np.int64),
        {field.name: records[f"state.{field.name}"][found] for field in schema.state},
        deleted=ids[~found],
    )


def filed_under(records: Array, found: Mask) -> Ids:
    """The step under which the index by age has each record, or `NOT_FILED` if none is stored."""
    return np.where(found, records["seen_step"], NOT_FILED)


def opaque(records: Array) -> Array:
    """A view that NumPy copies whole, where it would copy records field by field."""
    return records.view(f"V{records.itemsize}")


@dataclass
class Edit:
    """One atomic write. It is kept apart from its `WriteBatch`, which a failed write uses up."""

    deleted: list[bytes] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    values: list[bytes] = field(default_factory=list)
    deleted_range: tuple[bytes, bytes] | None = None

    def batch(self) -> WriteBatch:
        batch = WriteBatch(raw_mode=True)
        if self.deleted_range:
            batch.delete_range(*self.deleted_range)
        # The one loop per row, which `map` keeps out of the interpreter.
        deque(map(batch.delete, self.deleted), maxlen=0)
        deque(map(batch.put, self.keys, self.values), maxlen=0)
        return batch


class Keyspace:
    """Any thread may read. One thread at a time writes.

    Writers say under which `seen_step` each record is `filed` now. That keeps the count and the
    index right without reading anything.
    """

    def __init__(
        self,
        db: Rdict,
        write: Callable[[Edit], None],
        space: int,
        dtype: DType,
        count: int | None,
        indexed: bool,
    ) -> None:
        self._db = db
        self._write = write
        self._space = space
        self._index_space = space + 1
        self._oldest_step = 0  # Seeking to it skips the index's tombstones.
        self.dtype = dtype
        self.count = count
        """None after a write that did not say what it replaced."""
        self.indexed = indexed

    @property
    def page_rows(self) -> int:
        return max(1, limits.BATCH_BYTES // self.dtype.itemsize)

    def get(self, ids: Ids) -> tuple[Array, Mask]:
        """A record for each id, of zeros where none was found. Releases the GIL while it reads."""
        records = np.zeros(len(ids), self.dtype)
        if not len(ids):
            return records, np.zeros(0, bool)
        keys: Any = row_keys(self._space, ids)
        try:
            values: Any = self._db.get(keys)
        except Exception as error:  # rocksdict has no error class of its own
            raise CorruptionError(f"cannot read the KV-DB: {error}") from error
        found = np.fromiter(map(bool, values), bool, len(ids))
        opaque(records)[found] = opaque(np.frombuffer(b"".join(filter(None, values)), self.dtype))
        return records, found

    def put(self, ids: Ids, records: Array, filed: Ids | None) -> None:
        """Store all or none. With `filed`, the ids must be distinct."""
        if not len(ids):
            return
        edit = Edit(self._unfile(ids, filed), row_keys(self._space, ids), split_bytes(records))
        self._write(self._file(edit, ids, records) if self.indexed else edit)
        if self.count is not None and filed is not None:
            self.count += int(np.count_nonzero(filed == NOT_FILED))

    def delete(self, ids: Ids, filed: Ids | None) -> None:
        if not len(ids):
            return
        self._write(Edit(self._unfile(ids, filed) + row_keys(self._space, ids)))
        if self.count is not None and filed is not None:
            self.count -= int(np.count_nonzero(filed != NOT_FILED))

    def clear(self) -> None:
        self._drop_spaces(self._space)
        self.count = 0

    def ids_from(self, first: int, limit: int) -> Ids:
        return ids_of(self._page(self._db.keys, self._space, row_key(self._space, first), limit))

    def scan(self) -> Iterator[tuple[Ids, Array]]:
        """All ids with their records, in ascending pages."""
        first = MIN_ID
        while first <= MAX_ID:
            start = row_key(self._space, first)
            page = self._page(self._db.items, self._space, start, self.page_rows)
            if not page:
                return
            keys, values = zip(*page, strict=True)
            ids = ids_of(keys)
            yield ids, np.frombuffer(b"".join(values), self.dtype)
            first = int(ids[-1]) + 1

    def oldest(self) -> Iterator[Array]:
        """Pages of `AGE` entries, from the record that has gone unseen for longest."""
        start = np.array([self._index_space, self._oldest_step], ">u8").tobytes()
        is_first = True
        while page := self._page(self._db.items, self._index_space, start, _AGE_PAGE):
            keys, values = zip(*page, strict=True)
            words = np.frombuffer(b"".join(keys), ">i8").reshape(-1, 3)
            ages = np.empty(len(words), AGE)
            ages["seen_step"], ages["id"] = words[:, 1], words[:, 2]
            ages["seen_time"] = np.frombuffer(b"".join(values), "<f8")
            if is_first:
                self._oldest_step, is_first = int(words[0, 1]), False
            yield ages
            start = keys[-1] + b"\0"

    def keep_track(self, *, indexed: bool) -> None:
        """Make the count known, and build or give up the index. This may read every record."""
        if self.count is None or (indexed and not self.indexed):
            self._drop_spaces(self._index_space)
            count = 0
            for ids, records in self.scan():
                count += len(ids)
                if indexed:
                    self._write(self._file(Edit(), ids, records))
            self.count = count
        self.indexed = indexed

    def _file(self, edit: Edit, ids: Ids, records: Array) -> Edit:
        edit.keys += self._index_keys(ids, records["seen_step"])
        edit.values += split_bytes(records["seen_time"])
        self._oldest_step = min(self._oldest_step, int(records["seen_step"].min()))
        return edit

    def _unfile(self, ids: Ids, filed: Ids | None) -> list[bytes]:
        """The index keys that a change to these ids makes stale."""
        if filed is None:
            self.count, self.indexed = None, False
        elif self.indexed:
            stored = filed != NOT_FILED
            return self._index_keys(ids[stored], filed[stored])
        return []

    def _index_keys(self, ids: Ids, steps: Ids) -> list[bytes]:
        keys = np.empty((len(ids), 3), ">i8")
        keys[:, 0], keys[:, 1], keys[:, 2] = self._index_space, steps, ids
        return split_bytes(keys)

    def _drop_spaces(self, first: int) -> None:
        self._write(Edit(deleted_range=(_start_of(first), _start_of(self._index_space + 1))))

    def _page(self, walk: Callable[..., Any], space: int, start: bytes, limit: int) -> list[Any]:
        options = ReadOptions()
        options.set_iterate_upper_bound(_start_of(space + 1))
        page = list(islice(walk(from_key=start, read_opt=options), limit))
        if len(page) < limit:
            # rocksdict's iterators end at a damaged block as they do at the last key, in silence.
            last = page[-1] if page else start
            cursor = self._db.iter(options)
            cursor.seek(last[0] if isinstance(last, tuple) else last)
            if page and cursor.valid():
                cursor.next()
            try:
                cursor.status()
            except Exception as error:
                raise CorruptionError(f"cannot read the KV-DB: {error}") from error
        return page


def _start_of(space: int) -> bytes:
    return space.to_bytes(8, "big")
