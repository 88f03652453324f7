"""A source's tables as a safetensors file."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ps_client.sources.source import Source, metered
from ps_core.errors import InvalidInputError
from ps_tools.formats import manifest
from ps_tools.formats.manifest import Manifest
from ps_tools.formats.tensors.layout import (
    CODES,
    IDS,
    LENGTH,
    METADATA,
    RAW_IDS,
    STATE,
    STEPS,
    VALUES,
    Tensor,
    TensorCursor,
    key_of,
    tensors_of,
)


def write_safetensors(source: Source, path: Path, advance: Callable[[int], None]) -> None:
    """For a source without state, leave out all that a strict `load_state_dict` would refuse."""
    everything, tables = source.with_state, source.tables.values()
    schemas = [t.schema if everything else replace(t.schema, raw_ids=False) for t in tables]
    plans = [
        tensors_of(schema, count, ids=count != schema.num_rows, steps=everything)
        for schema, count in zip(schemas, map(source.count, source.tables), strict=True)
    ]
    tensors = _placed(
        (key_of(schema) + suffix, tensor)
        for schema, plan in zip(schemas, plans, strict=True)
        for suffix, tensor in plan.items()
    )
    # The header is written last, when the checksums are known. Its length does not depend on them.
    about = Manifest(schemas, source.progress, dict.fromkeys(tensors, "0" * 16))
    data_start = len(_header(tensors, about))
    with path.open("wb") as file:
        for schema, plan in zip(schemas, plans, strict=True):
            key = key_of(schema)
            cursors = {
                suffix: TensorCursor(file, data_start, tensors[key + suffix]) for suffix in plan
            }
            for batch in metered(source.rows(schema.name), advance):
                arrays = {VALUES: batch.rows, IDS: batch.ids, STEPS: batch.steps}
                arrays.update({STATE + name: values for name, values in batch.state.items()})
                if batch.raw_ids is not None:
                    arrays[RAW_IDS] = batch.raw_ids
                for suffix, cursor in cursors.items():
                    cursor.write(arrays[suffix])
            about.checksums.update({key + s: c.hash.hexdigest() for s, c in cursors.items()})
        file.seek(0)
        file.write(_header(tensors, about))


def _placed(tensors: Iterator[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Widest types first, which aligns every tensor though the format allows no gaps."""
    placed: dict[str, Tensor] = {}
    offset = 0
    for key, tensor in sorted(tensors, key=lambda item: -item[1].dtype.itemsize):
        if key in placed or key == METADATA:
            raise InvalidInputError(
                f"the key {key!r} would be used twice; export those tables apart, or as Parquet"
            )
        placed[key] = replace(tensor, offset=offset)
        offset += tensor.nbytes
    return placed


def _header(tensors: dict[str, Tensor], about: Manifest) -> bytes:
    entries: dict[str, object] = {METADATA: {"format": "pt", manifest.KEY: about.encode()}}
    for key, tensor in tensors.items():
        span = (tensor.offset, tensor.offset + tensor.nbytes)
        entries[key] = {"dtype": CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return LENGTH.pack(len(text)) + text
