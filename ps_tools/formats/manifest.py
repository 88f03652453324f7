"""What an exported file says about its tables, as JSON in its metadata. See docs/formats.md.

Other tools carry metadata along when they change a file, so it is a claim, and the contents decide.
"""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from google.protobuf import json_format

from ps_core import wire
from ps_core.arrays import MAX_ID, Ids
from ps_core.errors import InvalidInputError
from ps_core.schema import Progress, TableSchema
from ps_core.v1 import data_pb2

logger = logging.getLogger(__name__)

KEY = "raw_embedding_streaming"
FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    schemas: list[TableSchema] = field(default_factory=list)
    progress: Progress = field(default_factory=Progress)
    checksums: dict[str, str] = field(default_factory=dict)
    """Each tensor's checksum, since the safetensors format has no checksums of its own."""
    key_column: str | None = None
    """For Parquet, the column of the rows' text keys."""

    def encode(self) -> str:
        messages = (wire.encode_progress(self.progress), *map(wire.encode_schema, self.schemas))
        progress, *tables = (
            json_format.MessageToDict(each, preserving_proto_field_name=True) for each in messages
        )
        fields = {"progress": progress, "tables": tables, "checksums": self.checksums}
        keys = {"key_column": self.key_column} if self.key_column else {}
        return json.dumps({"format": FORMAT, **fields, **keys})

    @staticmethod
    def decode(text: str | bytes, path: Path) -> "Manifest":
        try:
            fields = json.loads(text)
            if fields["format"] <= FORMAT:
                progress = json_format.ParseDict(fields["progress"], data_pb2.Progress())
                schemas = [json_format.ParseDict(t, data_pb2.Schema()) for t in fields["tables"]]
                if not 0 <= progress.step <= MAX_ID:
                    raise ValueError("its step is negative")
                return Manifest(
                    [wire.decode_schema(schema) for schema in schemas],
                    wire.decode_progress(progress),
                    dict(fields["checksums"]),
                    str(fields.get("key_column", "")) or None,
                )
        except (ValueError, KeyError, TypeError, RecursionError, json_format.ParseError) as error:
            raise InvalidInputError(
                f"the metadata {KEY!r} of {str(path)!r} is damaged ({error}); export it again, "
                "or save it without that metadata"
            ) from None
        raise InvalidInputError(
            f"{str(path)!r} has the newer format {fields['format']}, and this ps-inspect reads up "
            f"to {FORMAT}; upgrade it"
        )


def with_room_for(schema: TableSchema, batches: Iterable[Ids], count: int) -> TableSchema:
    """Fit `num_rows` to these `count` ids: raise it if they are dense, and otherwise lift it."""
    if schema.num_rows is None:
        return schema
    # Seen as unsigned, negative ids are huge.
    highest = max((int(ids.view("u8").max()) for ids in batches if len(ids)), default=-1)
    if highest < schema.num_rows:
        return schema
    return replace(schema, num_rows=highest + 1 if highest < count else None, shape=None)


def warn_if_changed(claimed: TableSchema, found: TableSchema) -> None:
    def traits(schema: TableSchema) -> dict[str, object]:
        return {
            "width": schema.dim,
            "type": schema.dtype,
            "bound": schema.num_rows,
            "optimizer state": [field.name for field in schema.state],
            "raw ids": schema.raw_ids,
        }

    was, now = traits(claimed), traits(found)
    changes = [f"{key} {now[key]}, not {was[key]}" for key in was if was[key] != now[key]]
    if changes:
        logger.warning("table %r differs from its export: %s", found.name, "; ".join(changes))
