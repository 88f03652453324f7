"""`Backup`: what one manifest says, and its JSON."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import xxhash
from google.protobuf import json_format
from google.protobuf.message import Message

from ps_client.slices import Slices
from ps_client.snapshots.history import FIRST_LINEAGE, History, SnapshotInfo
from ps_core import wire
from ps_core.arrays import MAX_ID, MIN_ID
from ps_core.errors import CorruptionError, InvalidInputError
from ps_core.schema import TableSchema
from ps_core.v1 import data_pb2
from ps_core.v1 import service_pb2 as rpc

FORMAT = 2
FILE_KEY = re.compile(r"parts/([0-9]{10})-[0-9a-f]{16}-[0-9]{6,}\.parquet")
"""The number of the backup that wrote it, a hash of its snapshot's id, and its checksum."""
UNKNOWN_ID = "format-1-"
"""Begins the id that stands in for a snapshot's own, which format 1 did not record."""


@dataclass(frozen=True)
class DataFile:
    """One of a backup's parts: a Parquet file of ascending ids, with rows unless `deleted`."""

    path: str
    rows: int
    bytes: int
    xxh3: str
    deleted: bool
    first: int = MIN_ID
    last: int = MAX_ID
    """Bounds of its ids. Format 1 did not record them."""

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
class SavedSnapshot:
    record: rpc.Snapshot
    """As a lone server would list it. Its parent is its nearest ancestor in the same backup."""
    cursor: str | None
    """Of a subscription that has reached the snapshot. Some stored backups have none."""
    tables: dict[str, SavedTable]
    final: bool = False
    """It was the newest when the shards lost its history, so it never expires."""

    @property
    def id(self) -> str:
        return self.record.token

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def files(self) -> list[DataFile]:
        return [part for table in self.tables.values() for part in table.files]


@dataclass(frozen=True)
class Backup:
    """Some snapshots of a model, with its history and labels as they were at one moment."""

    number: int
    model: str
    snapshots: tuple[SavedSnapshot, ...]
    """Oldest first."""
    labels: tuple[rpc.Label, ...]
    head: rpc.Head
    main: SavedSnapshot
    """The one of `snapshots` that is read when none is named. It is `latest` unless `chosen`."""
    chosen: bool = False
    """The backup was taken of one label or one snapshot only."""
    retired: bool = False
    """The model was removed from its shards on purpose."""

    @property
    def listing(self) -> rpc.ListSnapshotsResponse:
        """What a lone server would answer that had just these snapshots."""
        records = [each.record for each in self.snapshots]
        return rpc.ListSnapshotsResponse(snapshots=records, labels=self.labels, head=self.head)

    @cached_property
    def history(self) -> History:
        return History(self.model, [self.listing])

    @property
    def files(self) -> list[DataFile]:
        return list(dict.fromkeys(part for each in self.snapshots for part in each.files))

    @property
    def own_files(self) -> list[DataFile]:
        return [part for part in self.files if part.backup == self.number]

    def saved(self, name: str) -> SavedSnapshot:
        self.history.find(name)
        return next(each for each in self.snapshots if each.name == name)

    def info(self, saved: SavedSnapshot) -> SnapshotInfo:
        return self.history.snapshots[saved.name]

    def encode(self) -> bytes:
        fields = {
            "format": FORMAT,
            "number": self.number,
            "model": self.model,
            **_encode_snapshot(self.main),
            "others": [_encode_snapshot(s) for s in self.snapshots if s.id != self.main.id],
            "labels": list(map(_to_json, self.labels)),
            "head": _to_json(self.head),
            "chosen": self.chosen,
            "retired": self.retired,
        }
        return json.dumps({**fields, "xxh3": _checksum(fields)}, sort_keys=True).encode() + b"\n"

    @staticmethod
    def decode(data: bytes, where: str) -> "Backup":
        try:
            fields = json.loads(data)
            if fields.pop("xxh3") != _checksum(fields):
                raise ValueError("it fails its checksum")
            if (version := fields["format"]) <= FORMAT:
                return _backup(_from_format_1(fields) if version == 1 else fields)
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


def oldest_first(snapshots: Iterable[SavedSnapshot]) -> tuple[SavedSnapshot, ...]:
    return tuple(sorted(snapshots, key=lambda each: (each.record.order, each.name)))


def _encode_snapshot(saved: SavedSnapshot) -> dict[str, Any]:
    record = _to_json(saved.record)
    return {
        "snapshot": record.pop("name"),
        "snapshot_time": record.pop("time", 0.0),
        "progress": record.pop("progress", {}),
        "record": record,
        "cursor": saved.cursor,
        "final": saved.final,
        "tables": [
            {
                "name": name,
                "schema": _to_json(wire.encode_schema(table.schema)),
                "id": f"{table.id:016x}",
                "leftover": table.leftover,
                "slices": table.slices.starts,
                "parts": list(map(asdict, table.files)),
            }
            for name, table in saved.tables.items()
        ],
    }


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Such a backup has one snapshot and no history. Its name and time tell it from others."""
    token = UNKNOWN_ID + _checksum({key: fields[key] for key in ("snapshot", "snapshot_time")})
    place = {"lineage": FIRST_LINEAGE, "order": 1}
    record = {"model": fields["model"], "token": token, "tables": len(fields["tables"]), **place}
    absent = {"others": [], "labels": [], "final": False, "chosen": False, "retired": False}
    return {**fields, **absent, "record": record, "head": {"snapshot": token, **place}}


def _backup(fields: dict[str, Any]) -> Backup:
    main = _snapshot(fields)
    return Backup(
        fields["number"],
        fields["model"],
        oldest_first([main, *map(_snapshot, fields["others"])]),
        tuple(json_format.ParseDict(each, rpc.Label()) for each in fields["labels"]),
        json_format.ParseDict(fields["head"], rpc.Head()),
        main,
        fields["chosen"],
        fields["retired"],
    )


def _snapshot(fields: dict[str, Any]) -> SavedSnapshot:
    about = {"name": fields["snapshot"], "time": fields["snapshot_time"], **fields["record"]}
    record = json_format.ParseDict({**about, "progress": fields["progress"]}, rpc.Snapshot())
    tables = {each["name"]: _table(each) for each in fields["tables"]}
    return SavedSnapshot(record, fields["cursor"], tables, fields["final"])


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
