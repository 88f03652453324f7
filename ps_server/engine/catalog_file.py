"""The catalog as a file: a checksum, and then a `Checkpoint` message."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import xxhash

from ps_core.errors import CorruptionError
from ps_server.engine.cold import ColdRows, database_options
from ps_server.engine.directory import CATALOG, DataDirectory
from ps_server.engine.errors import damage_error
from ps_server.v1 import store_pb2 as pb

_CHECKSUM_BYTES = 8


def _checksum(message: bytes) -> bytes:
    return xxhash.xxh3_64_intdigest(message).to_bytes(_CHECKSUM_BYTES, "little")


def write_catalog(path: Path, checkpoint: pb.Checkpoint) -> None:
    """Write a draft, which the caller makes durable as it renames the file or its folder."""
    message = checkpoint.SerializeToString()
    path.write_bytes(_checksum(message) + message)


def read_catalog(
    path: Path, damaged: Callable[[object], CorruptionError] = damage_error
) -> pb.Checkpoint:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise damaged(f"{str(path)!r} is missing") from None
    if data[:_CHECKSUM_BYTES] != _checksum(message := data[_CHECKSUM_BYTES:]):
        raise damaged(f"{str(path)!r} fails its checksum")
    return pb.Checkpoint.FromString(message)


def written_checkpoint(directory: DataDirectory) -> pb.Checkpoint:
    """The catalog of the last write-back that was committed, in any format. It changes nothing."""
    if (directory.incoming / CATALOG).exists():
        return read_catalog(directory.incoming / CATALOG)
    if directory.catalog.exists() or any(directory.rows.glob("*/CURRENT")):
        return read_catalog(directory.catalog)
    if not (directory.rows / "CURRENT").exists():
        return pb.Checkpoint()
    rows = ColdRows(directory.rows, database_options(1 << 20), read_only=True)
    with contextlib.closing(rows):
        return rows.load_checkpoint()


def of_model(checkpoint: pb.Checkpoint, model: str) -> pb.Checkpoint:
    """A copy without the entries of other models. An entry that names no model is the shard's."""
    writers = {writer.id for writer in checkpoint.entries.writers if writer.model == model}

    def is_kept(entry: object) -> bool:
        if isinstance(entry, pb.Model):
            return entry.name == model
        if isinstance(entry, pb.Claim):
            return entry.writer in writers
        return getattr(entry, "model", model) == model

    own = pb.Checkpoint()
    own.CopyFrom(checkpoint)
    for field, entries in checkpoint.entries.ListFields():
        own.entries.ClearField(field.name)
        getattr(own.entries, field.name).extend(filter(is_kept, entries))
    for other in set(own.changed) - {model}:
        del own.changed[other]
    return own


def last_changes(checkpoint: pb.Checkpoint) -> dict[str, int]:
    """For each model that has tables, the log record that its RocksDB must have reached."""
    models = {table.model for table in checkpoint.entries.tables}
    return {model: checkpoint.changed.get(model, checkpoint.position) for model in models}
