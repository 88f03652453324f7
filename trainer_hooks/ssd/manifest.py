"""The JSON files that describe a KV-DB or a checkpoint: versioned, and replaced atomically."""

import json
from pathlib import Path
from typing import Any

from ps_core.errors import ConflictError, CorruptionError
from ps_core.files import write_durably
from ps_core.schema import TableSchema

FORMAT = 1


def describe(schema: TableSchema) -> dict[str, Any]:
    """What decides the layout of a table's stored rows."""
    state = [{"name": f.name, "dtype": str(f.dtype), "per_row": f.per_row} for f in schema.state]
    return {"dim": int(schema.dim), "dtype": str(schema.dtype), "state": state}


def read_manifest(path: Path, *required: str) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        if manifest["format"] > FORMAT:
            raise ConflictError(
                f"{str(path)!r} is of format {manifest['format']}, and this version reads format "
                f"{FORMAT}; upgrade raw-embedding-streaming"
            )
        if missing := [key for key in required if key not in manifest]:
            raise KeyError(missing[0])
    except ConflictError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise CorruptionError(f"{str(path)!r} is damaged: {error!r}") from None
    return manifest


def write_manifest(path: Path, manifest: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT} | manifest, indent=1) + "\n"
    write_durably(path, text, draft=path.with_suffix(".tmp"))
