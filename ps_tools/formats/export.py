"""Exporting a model to a path. The file appears under its name only once it is whole."""

import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from ps_client.sources.contents import Contents, Meter
from ps_client.sources.download import Stored, download
from ps_core.errors import ConflictError, InvalidInputError, PSError
from ps_core.files import sync_path
from ps_tools.formats.kinds import Format


def export_model(
    source: Stored,
    wanted: Collection[str],
    path: Path,
    format_: Format,
    meter: Meter,
    *,
    overwrite: bool,
) -> Contents:
    """Returns what was written. Parquet is a folder of files, unless `path` ends in .parquet."""
    folder = format_ is Format.PARQUET and path.suffix.lower() != ".parquet"
    with drafting(path, folder=folder, overwrite=overwrite) as draft:
        contents, _ = download(source, wanted, meter)
        if format_ is Format.SAFETENSORS:
            from ps_tools.formats.safetensors.writer import write_safetensors

            write_safetensors(contents.metered(meter, "Writing rows"), draft, source.state)
        elif folder or len(contents.tables) == 1:
            from ps_tools.formats.parquet.writer import write_parquet  # PyArrow loads slowly

            write_parquet(contents.metered(meter, "Writing rows"), draft)
        else:
            raise InvalidInputError(
                f"a Parquet file holds one table, not {len(contents.tables)}; name one, or give a "
                "new folder and --format parquet"
            )
    return contents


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
        for written in (*(draft.iterdir() if folder else ()), draft):
            sync_path(written)
        check_free()
        draft.replace(path)
        sync_path(path.parent)
    except OSError as error:
        if isinstance(error, PSError):
            raise
        raise PSError(f"cannot write {str(path)!r}: {error.strerror or error}") from None
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        elif draft.exists():
            draft.unlink()
