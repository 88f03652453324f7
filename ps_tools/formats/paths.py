"""From the path that a user gives to a source: which files it means, in which format."""

import logging
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from ps_client.backup.archive import holds_backups, models_at
from ps_client.backup.source import BackupSource
from ps_client.backup.stores import local_path
from ps_client.sources.source import Source
from ps_core import key_tables, names
from ps_core.errors import InvalidInputError, NotFoundError
from ps_tools.formats.hints import Hints
from ps_tools.formats.kinds import Format, format_in, needing_torch, unknown_format
from ps_tools.formats.messages import listed
from ps_tools.formats.npy import list_npy
from ps_tools.formats.source import FileSource, Listing, TableRows
from ps_tools.formats.tensors.archive import Archive
from ps_tools.formats.tensors.dcp_reader import metadata_files, open_dcp
from ps_tools.formats.tensors.npz import open_npz
from ps_tools.formats.tensors.reader import list_tensors
from ps_tools.formats.tensors.safetensors_reader import open_files, open_folder, open_index

logger = logging.getLogger(__name__)

_INDEX = ".safetensors.index.json"
_DELTA_LOG = "_delta_log"
_SHOWN = 3


def open_path(
    url: str,
    hints: Hints,
    wanted: Collection[str] = (),
    patience: float = 60.0,
    model: str | None = None,
) -> Source:
    """The wanted tables, or all. Nothing is kept open, and no row is held.

    Of a backup that holds several models, `model` chooses one.
    """
    path = local_path(url)
    if path is not None and holds_backups(path.parent) and path.name in ("manifests", "parts"):
        raise InvalidInputError(f"{url!r} is a piece of a backup; give {str(path.parent)!r}")
    if path is None or holds_backups(path):
        hints.allow_only("backup", "snapshot")
        model = model if model in models_at(url, patience) else None
        backup = BackupSource.open(url, model, hints.snapshot, patience=patience)
        # Imported, a leftover would pass for a table of the backup's step.
        return backup.select(wanted, leftovers=False)
    if not path.exists():
        raise NotFoundError(f"there is no file or folder {str(path)!r}")
    listing = _list_folder(path, hints) if path.is_dir() else _list_file(path, hints)
    tables: dict[str, Callable[[], TableRows]] = {}
    for name, read in listing.tables:
        if name in tables:
            raise InvalidInputError(f"{url!r} holds table {name!r} twice; remove or rename one")
        tables[name] = read
    if not tables:
        raise InvalidInputError(f"{url!r} holds no tables")
    visible = [name for name in tables if not key_tables.holds_keys(name)]
    named = {_resolve(name, visible, url) for name in wanted}
    chosen = [name for name in tables if not named or {name, key_tables.owner_of(name)} & named]
    return FileSource.of(url, [tables[name]() for name in chosen], listing.progress)


def _resolve(name: str, tables: Collection[str], url: str) -> str:
    try:
        return names.resolve(name, tables, url)
    except NotFoundError:
        if not os.path.isfile(name):  # noqa: PTH113 - Path.is_file raises for a long name
            raise
    raise InvalidInputError(  # as after a shell's *
        f"import takes one path and then names of tables, but {name!r} is a second file; give "
        "their folder, or import each on its own"
    )


def _list_file(path: Path, hints: Hints) -> Listing:
    if not path.is_file():
        raise InvalidInputError(
            f"{str(path)!r} is not a plain file, and import reads twice; save it to one"
        )
    if path.suffix in (".distcp", ".metadata") or path.name == ".metadata":
        raise InvalidInputError(f"{str(path)!r} is a piece of a checkpoint; give its folder")
    if path.suffix.lower() == ".json":
        return list_tensors(open_index(path), hints, "safetensors")
    match format_in(path):
        case Format.SAFETENSORS:
            return list_tensors(open_files([path], path), hints, "safetensors")
        case Format.PARQUET:
            return _list_parquet([path], path, hints)
        case "npy":
            return list_npy(path, hints)
        case "zip":
            return _list_archive(path, hints)
    from ps_tools.formats.columns.text import list_text  # PyArrow loads slowly

    return list_text(path, hints)


def _list_archive(path: Path, hints: Hints) -> Listing:
    with Archive(path).opened() as archive:
        members = archive.namelist()
    if any(name.endswith("/data.pkl") for name in members):
        with needing_torch("reading what torch.save wrote"):
            from ps_tools.formats.tensors.torch_reader import open_saved

        return list_tensors(open_saved(path), hints, "torch.save")
    if all(name.endswith(".npy") for name in members):
        return list_tensors(open_npz(path), hints, ".npz")
    raise unknown_format(path, cure="unpack it, and import what it holds")


def _list_folder(folder: Path, hints: Hints) -> Listing:
    """A distributed checkpoint, a Delta Lake table, a model's weights, or Parquet parts."""
    if metadata_files(folder):
        return list_tensors(open_dcp(folder), hints, "checkpoint")
    if (folder / _DELTA_LOG).is_dir():
        from ps_tools.formats.columns.delta import list_delta  # PyArrow loads slowly

        return list_delta(folder, hints)
    found = list(_files_under(folder))
    top = [path for path in found if path.parent == folder]
    indexes = [path for path in top if path.name.lower().endswith(_INDEX)]
    weights = [path for path in top if path.suffix.lower() == ".safetensors"]
    # Hive and Trino give parts no suffix. A damaged part may be known by nothing else.
    parts = [p for p in found if p.suffix.lower() == ".parquet" or format_in(p) is Format.PARQUET]
    if len(indexes) > 1:
        raise InvalidInputError(
            f"{str(folder)!r} has several indexes, {_listed_paths(indexes, folder)}; give the "
            "path of one"
        )
    if indexes:
        listing = list_tensors(open_index(indexes[0]), hints, "safetensors")
    elif folder / "model.safetensors" in weights or (weights and not parts):
        listing = list_tensors(open_folder(weights, folder), hints, "safetensors")
    elif any(folder.glob("*.distcp")):
        raise InvalidInputError(
            f"{str(folder)!r} has no .metadata, which a checkpoint gets when its save ends; give "
            "one that was saved in full, and copy it with its hidden files"
        )
    elif parts:
        listing = _list_parquet(parts, folder, hints)
    else:
        raise InvalidInputError(
            f"{str(folder)!r} has no safetensors files and no Parquet parts; "
            + (
                f"give the path of a file, such as {_listed_paths(found, folder)}"
                if found
                else "check it"
            )
        )
    data = {path for path in found if path.suffix.lower() in (".safetensors", ".parquet", ".npy")}
    if left := sorted(data.difference(listing.files)):
        logger.warning(
            "left out %s; to import such a file, give its path", _listed_paths(left, folder)
        )
    return listing


def _list_parquet(parts: list[Path], path: Path, hints: Hints) -> Listing:
    from ps_tools.formats.columns.parquet_reader import list_parquet  # PyArrow loads slowly

    table = path.resolve().parent
    while "=" in table.name:
        table = table.parent
    if (table / _DELTA_LOG).is_dir() and (path.is_file() or "=" in path.resolve().name):
        raise InvalidInputError(
            f"{str(path)!r} is a piece of a Delta Lake table, and may hold rows that were "
            f"deleted; give {str(table)!r}"
        )
    return list_parquet(parts, path, hints)


def _files_under(folder: Path) -> Iterator[Path]:
    """The files in order of name, except those that Hadoop and Spark treat as hidden."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or (path.name.startswith("_") and "=" not in path.name):
            continue
        yield from _files_under(path) if path.is_dir() else [path]


def _listed_paths(paths: list[Path], folder: Path) -> str:
    return listed((repr(str(path.relative_to(folder))) for path in paths), _SHOWN)
