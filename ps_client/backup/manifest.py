"""`Backup`: what one manifest says, and its JSON."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

import xxhash
from google.protobuf import json_format
from google.protobuf.message import Message

from ps_client.snapshots.operations import SnapshotInfo
from ps_core import wire
from ps_core.batch import RowBatch
from ps_core.errors import CorruptionError, InvalidInputError
from ps_core.schema import Columns, Progress, StateField, TableSchema
from ps_core.v1 import data_pb2

FORMAT = 1
PART_KEY = re.compile(r"parts/([0-9]{10})-[0-9a-f]{16}-[0-9]{6,}\.parquet")
"""The number of the backup that wrote it, that attempt's own name, and a count."""


@dataclass(frozen=True)
class Part:
    """A Parquet file of ascending ids: with their rows or, if they were `deleted`, alone."""

    path: str
    rows: int
    bytes: int
    xxh3: str
    deleted: bool

    @property
    def backup(self) -> int:
        return int(self.path.removeprefix("parts/")[:10])


@dataclass(frozen=True)
class SavedTable:
    schema: TableSchema
    id: int
    """As in `TableInfo`."""
    leftover: bool = False
    slices: tuple[int, ...] = ()
    """If it has per-row state for each column slice: where the second and later ones begin."""
    parts: tuple[Part, ...] = ()

    @property
    def layers(self) -> list[tuple[Part, ...]]:
        """The parts by the backup that wrote them: a base, and then changes, oldest first."""
        return [tuple(parts) for _, parts in groupby(self.parts, lambda part: part.backup)]

    @property
    def columns(self) -> list[Columns]:
        return list(pairwise((0, *self.slices, self.schema.dim)))

    @cached_property
    def state(self) -> dict[str, StateField]:
        """The state that its parts hold, by its name there."""
        return {
            self.state_name(field, start): field
            for field in self.schema.state
            for start, _ in self.columns
        }

    def state_name(self, field: StateField, column: int) -> str:
        """A server would give the mean of a row's slices, from which training cannot go on."""
        return f"{field.name}:{column}" if field.per_row and self.slices else field.name

    def in_slices(self, batch: RowBatch) -> Iterator[RowBatch]:
        """Rows as the parts hold them, in the form in which a writer takes them."""
        for start, stop in self.columns:
            state = {
                field.name: values if field.per_row else values[:, start:stop]
                for field in self.schema.state
                for values in [batch.state[self.state_name(field, start)]]
            }
            yield replace(batch, rows=batch.rows[:, start:stop], state=state, column=start)

    def continues(self, older: "SavedTable") -> bool:
        """Whether the older one's parts hold rows of this very table, in today's form."""

        def traits(table: SavedTable) -> object:
            return table.id, table.state, table.slices, table.schema.raw_ids

        return traits(self) == traits(older)


@dataclass(frozen=True)
class Backup:
    number: int
    model: str
    snapshot: str
    snapshot_time: float
    progress: Progress
    cursor: str | None
    """Of a subscription that has reached the snapshot. A server of release 0.1.0 gives none."""
    tables: dict[str, SavedTable]

    @property
    def parts(self) -> list[Part]:
        return [part for table in self.tables.values() for part in table.parts]

    @property
    def own_parts(self) -> list[Part]:
        return [part for part in self.parts if part.backup == self.number]

    def is_of(self, snapshot: SnapshotInfo) -> bool:
        """A name may be used again, once its snapshot is deleted."""
        return (self.snapshot, self.snapshot_time) == (snapshot.name, snapshot.time)

    def encode(self) -> bytes:
        fields = {
            "format": FORMAT,
            **vars(self),
            "progress": _to_json(wire.encode_progress(self.progress)),
            "tables": [
                {
                    "name": name,
                    "schema": _to_json(wire.encode_schema(table.schema)),
                    "id": f"{table.id:016x}",
                    "leftover": table.leftover,
                    "slices": table.slices,
                    "parts": list(map(asdict, table.parts)),
                }
                for name, table in self.tables.items()
            ],
        }
        return json.dumps({**fields, "xxh3": _checksum(fields)}).encode() + b"\n"

    @staticmethod
    def decode(data: bytes, where: str) -> "Backup":
        try:
            fields = json.loads(data)
            if fields.pop("xxh3") != _checksum(fields):
                raise ValueError("it fails its checksum")
            if (version := fields.pop("format")) <= FORMAT:
                progress = json_format.ParseDict(fields.pop("progress"), data_pb2.Progress())
                tables = {each["name"]: _table(each) for each in fields.pop("tables")}
                return Backup(**fields, progress=wire.decode_progress(progress), tables=tables)
        except (
            AttributeError,
            LookupError,
            RecursionError,
            TypeError,
            ValueError,
            json_format.ParseError,
        ) as error:
            raise CorruptionError(f"the manifest {where} is damaged ({error})") from None
        raise InvalidInputError(
            f"{where} has the newer format {version}, and this version reads up to {FORMAT}; "
            "upgrade raw-embedding-streaming"
        )


def _table(fields: dict[str, Any]) -> SavedTable:
    parts = tuple(Part(**each) for each in fields["parts"])
    if stray := next((part for part in parts if not PART_KEY.fullmatch(part.path)), None):
        raise ValueError(f"{stray.path!r} is not the path of a part")
    schema = wire.decode_schema(json_format.ParseDict(fields["schema"], data_pb2.Schema()))
    slices = tuple(fields["slices"])
    return SavedTable(schema, int(fields["id"], 16), fields["leftover"], slices, parts)


def _to_json(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _checksum(fields: dict[str, Any]) -> str:
    """Of the values, so that it outlasts an editor or a tool that lays the text out anew."""
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())
