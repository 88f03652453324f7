"""Writing and reading the Parquet parts of a table."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from threading import Semaphore

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from ps_client.ahead import map_ahead
from ps_client.backup.arrow import ID, RAW_ID, STATE, STEP, VALUES, to_arrow
from ps_client.backup.manifest import DataFile, SavedTable
from ps_client.backup.stores import Entry, ObjectStore
from ps_client.merge import merge
from ps_core import limits
from ps_core.arrays import BFLOAT16, NO_IDS, Array, DType, Ids
from ps_core.batch import RowBatch
from ps_core.errors import CorruptionError, NotFoundError, UnavailableError

FILE_BYTES = 16 * limits.MIB
"""Small enough to hold, check and send in one piece, so no upload is ever left half done."""
TRANSFERS = 3
"""Parts that are on their way at once."""


def key_prefix(number: int, snapshot_id: str) -> str:
    """The prefix of the keys of the parts that this backup writes for this snapshot."""
    return f"parts/{number:010}-{xxhash.xxh3_64_hexdigest(snapshot_id.encode())}-"


class FileWriter:
    """Stores the parts of one attempt at a backup, in the background.

    The same rows always give the same parts, and each is named by its checksum. So an attempt does
    not send again the parts that an earlier one has `stored`.
    """

    def __init__(self, store: ObjectStore, prefix: str, stored: Mapping[str, Entry]) -> None:
        self._store, self._prefix, self._stored = store, prefix, stored
        self._pool = ThreadPoolExecutor(TRANSFERS, "ps-backup")
        self._room = Semaphore(TRANSFERS)
        self._failure: BaseException | None = None

    def write(self, table: SavedTable, batches: Iterable[RowBatch]) -> list[Future[DataFile]]:
        parts, waiting = [], {False: list[pa.RecordBatch](), True: list[pa.RecordBatch]()}
        row_bytes = {False: table.schema.row_bytes, True: NO_IDS.itemsize}
        most = {deleted: max(FILE_BYTES // size, 1) for deleted, size in row_bytes.items()}
        room = dict(most)
        for batch in batches:
            halves = [(False, to_arrow(batch))] if len(batch) else []
            for deleted, rest in (*halves, (True, pa.record_batch({ID: batch.deleted}))):
                while len(rest):
                    piece, rest = rest[: room[deleted]], rest[room[deleted] :]
                    waiting[deleted].append(piece)
                    room[deleted] -= len(piece)
                    if not room[deleted]:
                        parts.append(self._submit(table, waiting[deleted], deleted))
                        waiting[deleted], room[deleted] = [], most[deleted]
        return parts + [self._submit(table, rest, key) for key, rest in waiting.items() if rest]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _submit(
        self, table: SavedTable, batches: list[pa.RecordBatch], deleted: bool
    ) -> Future[DataFile]:
        self._room.acquire()
        if self._failure:
            raise self._failure
        return self._pool.submit(self._store_part, table, batches, deleted)

    def _store_part(
        self, table: SavedTable, batches: list[pa.RecordBatch], deleted: bool
    ) -> DataFile:
        try:
            # In one chunk, since Parquet's pages would otherwise depend on how the rows arrived.
            arrow = pa.Table.from_batches(batches).combine_chunks()
            batches.clear()
            data, ids = _encode(arrow, table), arrow[ID]
            checksum = xxhash.xxh3_64(data)
            key = f"{self._prefix}{checksum.intdigest():020}.parquet"
            is_there = key in self._stored and self._stored[key].size == len(data)
            if not is_there and not self._store.create(key, data):
                self._store.delete([key])
                raise UnavailableError(f"{self._store.where(key)} was damaged; back up again")
            bounds = ids[0].as_py(), ids[-1].as_py()
            return DataFile(key, len(arrow), len(data), checksum.hexdigest(), deleted, *bounds)
        except BaseException as error:
            self._failure = error
            raise
        finally:
            self._room.release()


def _encode(arrow: pa.Table, table: SavedTable) -> memoryview:
    """Trained floats hardly compress. A bfloat16 is widened, and its two zero bytes do."""
    widened = table.schema.dtype == BFLOAT16 and VALUES in arrow.column_names
    values, sink = f"{VALUES}.list.element", pa.BufferOutputStream()
    encodings = {name: "DELTA_BINARY_PACKED" for name in (ID, STEP) if name in arrow.column_names}
    pq.write_table(
        arrow.cast(pa.schema(map(_required, arrow.schema))),
        sink,
        use_dictionary=False,
        column_encoding=encodings | ({values: "BYTE_STREAM_SPLIT"} if widened else {}),
        compression={values: "snappy"} if widened else "none",
        write_statistics=[ID],
    )
    return memoryview(sink.getvalue()).cast("B")


def _required(field: pa.Field) -> pa.Field:
    """Values that cannot be null are read a fifth faster."""
    if pa.types.is_fixed_size_list(field.type):
        field = field.with_type(pa.list_(_required(field.type.value_field), field.type.list_size))
    return field.with_nullable(False)


def fetch(store: ObjectStore, table: SavedTable, part: DataFile) -> memoryview:
    """A part's bytes. Raises `CorruptionError` if it is missing or fails its checksum."""
    try:
        data = store.read(part.path)
    except NotFoundError:
        flaw = "is missing: it was deleted, or its backup has expired meanwhile"
    else:
        if xxhash.xxh3_64_hexdigest(data) == part.xxh3:
            return data
        flaw = f"is damaged: it has {len(data):,} of {part.bytes:,} bytes"
        flaw = flaw if len(data) != part.bytes else "is damaged: it fails its checksum"
    raise CorruptionError(
        f"the part {store.where(part.path)} of table {table.schema.name!r} {flaw}"
    )


def read_ids(store: ObjectStore, table: SavedTable, part: DataFile) -> Ids:
    file = pq.ParquetFile(pa.BufferReader(fetch(store, table, part)))
    ids: Ids = file.read([ID], use_threads=False)[ID].to_numpy()
    return ids


def read_file(store: ObjectStore, table: SavedTable, part: DataFile) -> list[RowBatch]:
    schema, state = table.schema, table.slices.state
    if part.deleted:
        empty = RowBatch.empty(schema)
        blank = {name: empty.state[field.name] for name, field in state.items()}
        ids = read_ids(store, table, part)
        gone = replace(empty, state=blank, deleted=ids)
        return list(gone.pieces(limits.BATCH_BYTES // ids.itemsize))
    file = pq.ParquetFile(pa.BufferReader(fetch(store, table, part)))
    columns = [ID, STEP, VALUES, *[RAW_ID] * schema.raw_ids, *(STATE + name for name in state)]
    most = max(limits.BATCH_BYTES // schema.row_bytes, 1)
    return [
        RowBatch(
            arrow[ID].to_numpy(),
            _to_numpy(arrow[VALUES], schema.dtype),
            arrow[STEP].to_numpy(),
            {name: _to_numpy(arrow[STATE + name], field.dtype) for name, field in state.items()},
            arrow[RAW_ID].to_numpy() if schema.raw_ids else None,
        )
        for arrow in file.iter_batches(most, columns=columns, use_threads=False)
    ]


def _to_numpy(column: pa.Array, dtype: DType) -> Array:
    is_list = pa.types.is_fixed_size_list(column.type)
    values: Array = (column.flatten() if is_list else column).to_numpy(zero_copy_only=False)
    if dtype == BFLOAT16:
        values = (values.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
    return values.reshape(len(column), -1) if is_list else values


def read_layers(
    store: ObjectStore, table: SavedTable, layers: Sequence[Sequence[DataFile]]
) -> Iterator[RowBatch]:
    """The net effect of the layers, in ascending order of id."""

    def stream(parts: list[DataFile], threads: int) -> Iterator[RowBatch]:
        read = map_ahead(lambda part: read_file(store, table, part), parts, threads)
        return itertools.chain.from_iterable(read)

    # The first is by far the largest, and each part that is read ahead takes memory.
    return merge(
        stream([part for part in layer if part.deleted == deleted], 1 if index else TRANSFERS)
        for index, layer in enumerate(layers)
        for deleted in (False, True)
    )
