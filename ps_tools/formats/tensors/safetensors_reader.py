"""A `state_dict` in one safetensors file or in several: where each of its tensors is."""

import json
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import safetensors

from ps_core.errors import InvalidInputError, NotFoundError
from ps_tools.formats import manifest
from ps_tools.formats.kinds import format_in, unknown_format
from ps_tools.formats.manifest import Manifest
from ps_tools.formats.tensors.layout import DTYPES, LENGTH, METADATA, Tensor

_READABLE = DTYPES | {f"U{bits}": np.dtype(f"uint{bits}") for bits in (16, 32, 64)}
"""No table has these further types, but ids may."""


@dataclass(frozen=True)
class StoredTensor:
    key: str
    """Under which it is stored. A tied weight has other keys too."""
    code: str
    """Its type, as the format names it."""
    tensor: Tensor
    path: Path
    data_start: int
    checksum: str | None


@dataclass(frozen=True)
class Export:
    """Our metadata, as some file has it."""

    about: Manifest
    intact: bool
    """We wrote that very file. If not, another program saved it again, perhaps with changes."""


@dataclass
class Checkpoint:
    path: Path
    """As the user gave it."""
    files: list[Path]
    entries: dict[str, StoredTensor] = field(default_factory=dict)
    exports: list[Export] = field(default_factory=list)


def open_index(path: Path) -> Checkpoint:
    """The shards that a `model.safetensors.index.json` names."""
    try:
        index = json.loads(path.read_bytes())
        places = {key: PurePosixPath(name) for key, name in index["weight_map"].items()}
        metadata = dict(index.get("metadata") or {})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else 'no "weight_map" from keys to files'
        raise InvalidInputError(
            f"{str(path)!r} is not an index of safetensors files ({cause}); mend it, or give the "
            "path of a folder with the shards and no index"
        ) from None
    for place in set(places.values()):
        if place.is_absolute() or ".." in place.parts:
            raise InvalidInputError(
                f"{str(path)!r} names {str(place)!r}, which is outside its folder; put the shards "
                "beside it"
            )
        if not (path.parent / place).is_file():
            raise NotFoundError(
                f"{str(path)!r} names the shard {str(place)!r}, which is missing; fetch it"
            )
    owners = {key: path.parent / place for key, place in places.items()}
    checkpoint = _open(sorted(set(owners.values())), path, owners, metadata)
    if lost := sorted(owners.keys() - checkpoint.entries.keys()):
        raise InvalidInputError(
            f"{str(path)!r} puts tensor {lost[0]!r} in {owners[lost[0]].name!r}, which lacks it; "
            "fetch the index and the shards of one version"
        )
    return checkpoint


def open_files(files: list[Path], path: Path) -> Checkpoint:
    return _open(files, path, {}, {})


def _open(
    files: list[Path], path: Path, owners: dict[str, Path], metadata: dict[str, Any]
) -> Checkpoint:
    """`owners` says from which file to take a key."""
    checkpoint = Checkpoint(path, files)
    entries = checkpoint.entries
    for file in files:
        found, more, export = _read_header(file)
        metadata = metadata | more
        if export and export not in checkpoint.exports:
            checkpoint.exports.append(export)
        for entry in found:
            if (
                owners.get(entry.key, file) == file
                and entries.setdefault(entry.key, entry) != entry
            ):
                raise InvalidInputError(
                    f"{str(entries[entry.key].path)!r} and {str(file)!r} both hold tensor "
                    f"{entry.key!r}; give the path of one"
                )
    # `save_model` stores a tied weight once, and notes each of its other keys as metadata.
    ties = {
        alias: entries[key]
        for alias, key in metadata.items()
        if isinstance(key, str) and key in entries and alias != "format"
    }
    checkpoint.entries = ties | entries
    return checkpoint


def _read_header(path: Path) -> tuple[list[StoredTensor], dict[str, str], Export | None]:
    if path.is_file() and format_in(path) is None:
        raise unknown_format(path)
    try:
        with safetensors.safe_open(path, "numpy") as checked:
            metadata = checked.metadata() or {}
    except safetensors.SafetensorError as error:
        raise InvalidInputError(
            f"{str(path)!r} is not a whole safetensors file ({error}); fetch or write it again"
        ) from None
    with path.open("rb") as file:
        (length,) = LENGTH.unpack(file.read(LENGTH.size))
        header = json.loads(text := file.read(length))
    export = None
    if manifest.KEY in metadata:
        # The library writes a header without spaces, and we with. So a checksum that fails tells
        # of damage in a file of ours, and of no more than an edit in one that it has saved again.
        intact = text.rstrip() == json.dumps(header).encode()
        export = Export(Manifest.decode(metadata[manifest.KEY], path), intact)
    checksums = export.about.checksums if export and export.intact else {}
    entries = []
    for key, each in header.items():
        if key != METADATA:
            dtype = _READABLE.get(each["dtype"], np.dtype(np.void))
            tensor = Tensor(dtype, tuple(each["shape"]), each["data_offsets"][0])
            start = LENGTH.size + length
            entries.append(
                StoredTensor(key, each["dtype"], tensor, path, start, checksums.get(key))
            )
    return entries, metadata, export
