"""`Backup`: what one manifest says, and its JSON."""

import json
import re
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

import xxhash
from google.protobuf import json_format
from google.protobuf.message import Message

from ps_client.slices import Slices
from ps_client.snapshots.history import SnapshotInfo
from ps_core import wire
from ps_core.errors import CorruptionError, InvalidInputError
from ps_core.schema import Progress, TableSchema
from ps_core.v1 import data_pb2

FORMAT = 1
FILE_KEY = re.compile(r"parts/([0-9]{10})-[0-9a-f]{16}-[0-9]{6,}\.parquet")
"""The number of the backup that wrote it, that attempt's own name, and a count."""


@dataclass(frozen=True)
class DataFile:
    """One of a backup's parts: a Parquet file of ascending ids, with rows unless `deleted`."""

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
    slices: Slices
    """Its schema, and the column slices whose state its files keep apart."""
    id: int
    """As in `TableInfo`."""
    leftover: bool = False
    files: tuple[DataFile, ...] = ()

    @property
    def schema(self) -> TableSchema:
        return self.slices.schema

    @property
    def layers(self) -> list[tuple[DataFile, ...]]:
        """The parts by the backup that wrote them: a base, and then changes, oldest first."""
        return [tuple(parts) for _, parts in groupby(self.files, lambda part: part.backup)]

    def continues(self, older: "SavedTable") -> bool:
        """Whether the older one's parts hold rows of this very table, in today's form."""

        def traits(table: SavedTable) -> object:
            return table.id, table.slices.state, table.slices.starts, table.schema.raw_ids

        return traits(self) == traits(older)


@dataclass(frozen=True)
class Backup:
    number: int
    model: str
    snapshot: str
    snapshot_time: float
    progress: Progress
    cursor: str | None
    """Of a subscription that has reached the snapshot. Some stored backups have none."""
    tables: dict[str, SavedTable]

    @property
    def files(self) -> list[DataFile]:
        return [part for table in self.tables.values() for part in table.files]

    @property
    def own_files(self) -> list[DataFile]:
        return [part for part in self.files if part.backup == self.number]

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
                    "slices": table.slices.starts,
                    "parts": list(map(asdict, table.files)),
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
    parts = tuple(DataFile(**each) for each in fields["parts"])
    if stray := next((part for part in parts if not FILE_KEY.fullmatch(part.path)), None):
        raise ValueError(f"{stray.path!r} is not the path of a part")
    schema = wire.decode_schema(json_format.ParseDict(fields["schema"], data_pb2.Schema()))
    slices = Slices(schema, tuple(fields["slices"]))
    return SavedTable(slices, int(fields["id"], 16), fields["leftover"], parts)


def _to_json(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def _checksum(fields: dict[str, Any]) -> str:
    """Of the values, so that it outlasts an editor or a tool that lays the text out anew."""
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, sort_keys=True).encode())
