"""Which tensors an export has, whatever its format, and how a source's rows fill them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Protocol

from ps_client.sources.source import Read, Source
from ps_core.arrays import Array
from ps_core.errors import InvalidInputError
from ps_tools.formats.manifest import Manifest
from ps_tools.formats.tensors.layout import (
    IDS,
    METADATA,
    RAW_IDS,
    STATE,
    STEPS,
    VALUES,
    Tensor,
    key_of,
    tensors_of,
)


class Sink(Protocol):
    def write(self, values: Array) -> None:
        """Take a tensor's next elements. The zeros that pad a table's last row are left out."""


class Plan:
    """An export's tensors. Without `--state`, they are those of a plain `state_dict`."""

    def __init__(self, source: Source, advance: Callable[[int], None]) -> None:
        self._source, self._advance = source, advance
        everything, tables = source.with_state, source.tables.values()
        schemas = [t.schema if everything else replace(t.schema, raw_ids=False) for t in tables]
        self.about = Manifest(schemas, source.progress)
        self.tensors: dict[str, Tensor] = {}
        self._suffixes: dict[str, list[str]] = {}
        for schema in schemas:
            count = source.count(schema.name)
            found = tensors_of(schema, count, ids=count != schema.num_rows, steps=everything)
            self._suffixes[schema.name] = list(found)
            for suffix, tensor in found.items():
                if (key := key_of(schema) + suffix) in self.tensors or key == METADATA:
                    raise InvalidInputError(
                        f"the key {key!r} would be used twice; export those tables apart, or as "
                        "Parquet"
                    )
                self.tensors[key] = tensor

    def write_to(self, sinks: Mapping[str, Sink]) -> None:
        schemas = self.about.schemas
        for at, batch in self._source.read_all([Read(schema.name) for schema in schemas]):
            arrays = {VALUES: batch.rows, IDS: batch.ids, STEPS: batch.steps}
            arrays.update({STATE + name: values for name, values in batch.state.items()})
            if batch.raw_ids is not None:
                arrays[RAW_IDS] = batch.raw_ids
            for suffix in self._suffixes[schemas[at].name]:
                sinks[key_of(schemas[at]) + suffix].write(arrays[suffix])
            self._advance(len(batch))
