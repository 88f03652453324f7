"""The tensors in one safetensors file or in several. The library checks each header."""

import json
import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import safetensors

from ps_core.errors import InvalidInputError, NotFoundError
from ps_tools.formats import manifest
from ps_tools.formats.kinds import format_in, unknown_format
from ps_tools.formats.manifest import Manifest
from ps_tools.formats.tensors.blocks import Block
from ps_tools.formats.tensors.checkpoint import Checkpoint, Export, StoredTensor, file_beside
from ps_tools.formats.tensors.layout import LENGTH, METADATA, READABLE
from ps_tools.formats.tensors.rank_files import SafetensorsFiles

_SHARDING = "DCP_SHARDING_INFO"
"""The metadata in which torch.distributed.checkpoint says where in its tensor each block lies."""
_RANKS_FILE = re.compile(r"shard-(0*[1-9][0-9]*)-model-(0*[1-9][0-9]*)-of-([0-9]+)\.safetensors")
_PART = re.compile(r"(.+)-[0-9]+-of-([0-9]+)\.safetensors")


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
    files = {place: file_beside(path, str(place)) for place in set(places.values())}
    owners = {key: files[place] for key, place in places.items()}
    checkpoint = _open(sorted(set(owners.values())), path, owners, metadata)
    if lost := sorted(owners.keys() - checkpoint.entries.keys()):
        raise InvalidInputError(
            f"{str(path)!r} puts tensor {lost[0]!r} in {owners[lost[0]].name!r}, which lacks it; "
            "fetch the index and the shards of one version"
        )
    return checkpoint


def open_files(files: list[Path], path: Path) -> Checkpoint:
    if _RANKS_FILE.fullmatch(path.name):
        raise InvalidInputError(
            f"{str(path)!r} holds only one rank's share of a checkpoint; give its folder"
        )
    index = path.with_name("model.safetensors.index.json") if _PART.fullmatch(path.name) else None
    if index and index.is_file() and _SHARDING in _read_header(path)[1]:
        with suppress(NotFoundError):  # The user may have fetched only this part of the model.
            open_index(index)  # It raises if the ranks overwrote each other's files.
    return _open(files, path, {}, {})


def open_folder(files: list[Path], folder: Path) -> Checkpoint:
    """A folder with no index, where only the files' names can say that one is missing."""
    checkpoint = _open(files, folder, {}, {})
    others = (_PART.fullmatch(f.name) for f in files if not _RANKS_FILE.fullmatch(f.name))
    for (stem, total), count in Counter(part.groups() for part in others if part).items():
        if count < int(total):
            raise InvalidInputError(
                f"{str(folder)!r} has only {count} of the files {stem}-*-of-{total}.safetensors; "
                "fetch the rest, or give the path of one file to import just its tensors"
            )
    checkpoint.rank_files = _rank_files(checkpoint)
    return checkpoint


def _rank_files(checkpoint: Checkpoint) -> SafetensorsFiles | None:
    """Torch's names mark the ranks' files. If they were renamed, a tensor in several files does."""
    names = [name for file in checkpoint.files if (name := _RANKS_FILE.fullmatch(file.name))]
    if names:
        parts, *others = {int(name[3]) for name in names}
        if others or any(int(name[2]) > parts for name in names):
            raise InvalidInputError(
                f"the files in {str(checkpoint.path)!r} disagree on how many parts the model has; "
                "give the files of one save"
            )
        places = {(int(name[1]) - 1, int(name[2]) - 1) for name in names}
    elif any(len(entry.blocks()) > 1 for entry in checkpoint.entries.values()):
        parts, places = 1, {(rank, 0) for rank in range(len(checkpoint.files))}
    else:
        return None
    ranks = len({rank for rank, _ in places})
    shown = any(_ends_with_rank(entry, ranks) for entry in checkpoint.entries.values())
    return SafetensorsFiles(checkpoint.path, len(places), places, parts, shown)


def _ends_with_rank(entry: StoredTensor, ranks: int) -> bool:
    """Whether it is cut as for exactly so many ranks.

    Torch gives each rank an equal share, rounded up, and the last rank what is left.
    """
    blocks = sorted(entry.blocks(), key=lambda block: block.corner)
    return len(blocks) == ranks and any(
        last < share == math.ceil(size / ranks) != math.ceil(size / (ranks + 1))
        for size, share, last in zip(entry.shape, blocks[0].shape, blocks[-1].shape, strict=True)
    )


def _open(
    files: list[Path], path: Path, owners: dict[str, Path], metadata: dict[str, Any]
) -> Checkpoint:
    """`owners` says from which file to take a key."""
    checkpoint = Checkpoint(path, files)
    pieces = defaultdict(list)
    for file in files:
        found, more, export = _read_header(file)
        metadata = metadata | more
        if export and export not in checkpoint.exports:
            checkpoint.exports.append(export)
        for entry in found:
            if owners.get(entry.key, file) == file:
                pieces[entry.key].append((entry, _SHARDING in more))
    entries = {key: _joined(found, path) for key, found in pieces.items()}
    if _SHARDING in metadata and isinstance(total := metadata.get("total_size"), int):
        _check_size(entries.values(), total, path)
    # `save_model` stores a tied weight once, and notes each of its other keys as metadata.
    ties = {
        alias: entries[key]
        for alias, key in metadata.items()
        if isinstance(key, str) and key in entries and alias != "format"
    }
    checkpoint.entries = ties | entries
    return checkpoint


def _check_size(entries: Collection[StoredTensor], total: int, index: Path) -> None:
    """Without `save_distributed`, all ranks write to one name, but the index counts every share."""
    if any(entry.dtype == np.void for entry in entries):
        return  # Its size is unknown.
    blocks = (block for entry in entries for block in entry.blocks())
    if (found := sum(math.prod(block.shape) * block.dtype.itemsize for block in blocks)) < total:
        raise InvalidInputError(
            f"{str(index)!r} counts {total:,} bytes of tensors, but its files hold {found:,}, as "
            "when ranks overwrite each other's files; save it again with save_distributed=True"
        )


def _joined(pieces: list[tuple[StoredTensor, bool]], path: Path) -> StoredTensor:
    """Join a tensor's pieces. Each comes with True if torch saved it as one rank's share."""
    first, forms = pieces[0][0], {(entry.code, len(entry.shape)) for entry, _ in pieces}
    if not all(is_block for _, is_block in pieces) or len(forms) > 1:
        if len(pieces) == 1:
            return first
        raise InvalidInputError(
            f"{str(first.path)!r} and {str(pieces[-1][0].path)!r} both hold tensor "
            f"{first.key!r}; give the path of one"
        )
    blocks = [block for entry, _ in pieces for block in entry.blocks()]
    filled = [block for block in blocks if math.prod(block.shape)] or blocks
    ends = [map(operator.add, block.corner, block.shape) for block in filled]
    shape = tuple(map(max, zip(*ends, strict=True)))
    return replace(first, shape=shape, path=path, blocks=blocks.copy)


def _corner(sharding: Any, key: str, rank: int, path: Path) -> tuple[int, ...]:
    try:
        saved = [0] * rank if sharding is None else sharding[key]["saved_offsets"]
        if len(saved) == rank and all(0 <= operator.index(number) < 2**62 for number in saved):
            return tuple(saved)
    except (LookupError, TypeError):
        pass
    raise InvalidInputError(
        f"{str(path)!r} does not say where its share of tensor {key!r} belongs; save it again"
    )


def _read_header(path: Path) -> tuple[list[StoredTensor], dict[str, str], Export | None]:
    if path.is_file() and format_in(path) != "safetensors":
        raise unknown_format(path, "safetensors")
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
    try:
        sharding = json.loads(metadata.get(_SHARDING, "null"))
    except ValueError:
        sharding = {}
    entries = []
    for key, each in header.items():
        if key != METADATA:
            dtype, shape = READABLE.get(each["dtype"], np.dtype(np.void)), tuple(each["shape"])
            start = LENGTH.size + length + each["data_offsets"][0]
            block = Block(path, start, dtype, _corner(sharding, key, len(shape), path), shape)
            blocks = [block].copy
            entries.append(
                StoredTensor(key, each["dtype"], dtype, shape, path, blocks, checksums.get(key))
            )
    return entries, metadata, export
