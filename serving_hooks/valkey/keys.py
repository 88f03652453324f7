"""Where things are in Valkey. This is a stored format: docs/valkey.md describes it for readers."""

import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import numpy as np

from ps_core.arrays import Array, Ids
from ps_core.batch import RowBatch
from ps_core.errors import ConflictError, InvalidInputError
from ps_core.names import check_name
from ps_core.quantize import Encoding, check_encoding
from ps_core.schema import TableSchema

FORMAT = 1
PARTITIONS = 251
"""A prime, so that ids with a common stride still spread."""
_MAX_PARTITIONS = 16_384


@dataclass(frozen=True)
class KeyScheme:
    """A table is one hash for each partition. The keys of a partition share a cluster slot."""

    namespace: str
    model: str
    encoding: Encoding = "exact"
    partitions: int = PARTITIONS

    def __post_init__(self) -> None:
        check_name(self.namespace, "namespace")
        check_encoding(self.encoding)
        if not 1 <= self.partitions <= _MAX_PARTITIONS:
            raise InvalidInputError(
                f"partitions must be from 1 to {_MAX_PARTITIONS}, not {self.partitions}"
            )

    def partition_of(self, ids: Ids) -> Ids:
        return (ids.view(np.uint64) % np.uint64(self.partitions)).view(np.int64)

    def key(self, partition: int, name: str) -> str:
        # The first braces choose the slot, so those in a name cannot.
        return f"ps:{{{partition}}}:{quote(self.namespace, safe='')}:{name}"

    def describe(self) -> str:
        fixed = {"model": self.model, "encoding": self.encoding, "partitions": self.partitions}
        return json.dumps({"format": FORMAT, **fixed})

    def check_stored(self, stored: bytes) -> None:
        try:
            found = json.loads(stored)
            newer = found["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise ConflictError(
                f"namespace {self.namespace!r} has a layout that ps-valkey did not write; "
                "give another --namespace"
            ) from None
        if newer:
            raise ConflictError(
                f"namespace {self.namespace!r} has format {found['format']}, and this ps-valkey "
                f"knows only {FORMAT}; upgrade it"
            )
        if found != json.loads(self.describe()):
            raise ConflictError(
                f"namespace {self.namespace!r} was written with --model {found['model']!r} "
                f"--encoding {found['encoding']} --partitions {found['partitions']}; "
                "give those, or another --namespace"
            )

    def describe_table(self, schema: TableSchema) -> str:
        description: dict[str, Any] = {
            "kind": schema.kind,
            "dim": schema.dim,
            "dtype": str(schema.dtype),
            "encoding": self.encoding if schema.kind == "embedding" else "exact",
            "num_rows": schema.num_rows,
            "shape": schema.shape,
            "raw_ids": schema.raw_ids,
        }
        return json.dumps(description)


def rows_name(table: str) -> str:
    return f"rows:{table}"


def values_of(batch: RowBatch) -> Array:
    """Each row's bytes, and then its raw id if the table has those."""
    values: Array = np.ascontiguousarray(batch.rows).view(np.uint8)
    if batch.raw_ids is not None:
        values = np.hstack((values, batch.raw_ids.reshape(-1, 1).copy().view(np.uint8)))
    return values
