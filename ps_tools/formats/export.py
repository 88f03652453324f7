"""Exporting a model to a path. The file appears under its name only once it is whole."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ps_client.sources.fleet import FleetSource
from ps_client.sources.source import Meter
from ps_core.errors import ConflictError, InvalidInputError, PSError
from ps_core.files import rename_durably
from ps_tools.formats.kinds import Format, needing_torch
from ps_tools.formats.tensors.checkpoint import as_prefix
from ps_tools.formats.tensors.plan import Plan
from ps_tools.formats.tensors.safetensors_writer import write_safetensors


def export_model(
    source: FleetSource,
    path: Path,
    format_: Format,
    meter: Meter,
    *,
    overwrite: bool,
    prefix: str = "",
) -> FleetSource:
    """Returns what was written. Parquet is a folder of files, unless `path` ends in .parquet."""
    is_parquet = format_ is Format.PARQUET
    folder = path.suffix.lower() != ".parquet" if is_parquet else format_ is Format.DCP
    if prefix and format_ is not Format.DCP:
        raise InvalidInputError("--prefix is for --format dcp; leave it out")
    # Parquet has the keys as a column. As extra tensors they would fail a strict load.
    chosen, has_key_tensors = source.tables, source.with_state and not is_parquet
    with (
        drafting(path, folder=folder, overwrite=overwrite) as draft,
        (source.with_key_tables() if has_key_tensors else source).unchanging(meter) as source,
    ):
        advance = meter("Writing rows", sum(map(source.count, source.tables)))
        if format_ is Format.SAFETENSORS:
            write_safetensors(Plan(source, advance), draft)
        elif format_ is Format.DCP:
            with needing_torch("writing a distributed checkpoint"):
                from ps_tools.formats.tensors.dcp_writer import write_dcp

            write_dcp(Plan(source, advance), draft, as_prefix(prefix))
        elif folder or len(source.tables) == 1:
            # PyArrow loads slowly.
            from ps_tools.formats.columns.parquet_writer import write_parquet

            write_parquet(source, draft, advance)
        else:
            raise InvalidInputError(
                f"a Parquet file holds one table, not {len(source.tables)}; name one, or give a "
                "new folder and --format parquet"
            )
    return replace(source, tables={name: source.tables[name] for name in chosen})


@contextmanager
def drafting(path: Path, *, folder: bool, overwrite: bool) -> Iterator[Path]:
    """An empty file or folder beside `path`, which takes its name if the block succeeds."""
    path = path.resolve()

    def check_free() -> None:
        if folder and path.is_dir() and not any(path.iterdir()):
            return
        if path.exists() and (folder or not path.is_file()):
            raise ConflictError(f"{str(path)!r} exists; remove it or choose another name")
        if path.exists() and not overwrite:
            raise ConflictError(f"{str(path)!r} exists; pass --force to replace it")

    check_free()
    draft = path.with_name(f".{path.name[:40]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        draft.mkdir() if folder else draft.touch(exist_ok=False)
        yield draft
        check_free()
        rename_durably(draft, path)
    except OSError as error:
        if isinstance(error, PSError):
            raise
        raise PSError(f"cannot write {str(path)!r}: {error.strerror or error}") from None
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        elif draft.exists():
            draft.unlink()
