"""The tensors in a folder that `torch.distributed.checkpoint` saved, under any plan.

Its metadata is a pickle, which torch would load without any check. Here the classes that belong in
it become inert records, and any other is refused.
"""

import operator
import pickle
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ps_core.errors import InvalidInputError, PSError
from ps_tools.formats import manifest
from ps_tools.formats.kinds import format_in, needing_torch
from ps_tools.formats.manifest import Manifest
from ps_tools.formats.tensors.archive import Archive
from ps_tools.formats.tensors.blocks import Block, Shape
from ps_tools.formats.tensors.checkpoint import Checkpoint, Export, StoredTensor, file_beside
from ps_tools.formats.tensors.layout import TORCH_DTYPES
from ps_tools.formats.tensors.rank_files import MetadataFiles
from ps_tools.formats.tensors.safetensors_reader import open_files

_PACKAGE = "torch.distributed.checkpoint"
_RECORDS = {
    f"{_PACKAGE}.filesystem._StorageInfo",
    f"{_PACKAGE}.metadata.BytesStorageMetadata",
    f"{_PACKAGE}.metadata.ChunkStorageMetadata",
    f"{_PACKAGE}.metadata.Metadata",
    f"{_PACKAGE}.metadata.MetadataIndex",
    f"{_PACKAGE}.metadata.StorageMeta",
    f"{_PACKAGE}.metadata.TensorProperties",
    f"{_PACKAGE}.metadata.TensorStorageMetadata",
    f"{_PACKAGE}.metadata._MEM_FORMAT_ENCODING",
    "torch.distributed._shard.sharded_tensor.metadata.MEM_FORMAT_ENCODING",
    "torch.distributed._shard.sharded_tensor.metadata.TensorProperties",
    "torch.serialization._get_layout",
    "pathlib.PosixPath",
    "pathlib._local.PosixPath",
}
_RANKS_FILE = re.compile(r"__([0-9]{1,6})[._]")
"""Matches the start of `__3.metadata` and of `__3_0.distcp`."""
_TYPE_NAMES = ("bfloat", "bool", "complex", "float", "int", "qint", "quint", "uint")


class _Record:
    """Stands in for an object of a known class, and only keeps that object's state."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _RECORDS:
            return _Record
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "torch" and name.startswith(_TYPE_NAMES):
            return name
        raise InvalidInputError(f"holds a pickled {f'{module}.{name}'!r}")


def metadata_files(folder: Path) -> list[Path]:
    """The checkpoint's `.metadata` or, if it was saved without collectives, that of each rank."""
    whole = folder / ".metadata"
    return [whole] if whole.is_file() else sorted(folder.glob("__*.metadata"))


def open_dcp(folder: Path) -> Checkpoint:
    checkpoint = Checkpoint(folder, [])
    pieces: dict[str, dict[Shape, Archive]] = defaultdict(dict)
    keys_by_rank: dict[int, Collection[str]] = {}
    for path in metadata_files(folder):
        try:
            with path.open("rb") as file:
                metadata = _Unpickler(file).load().state
        except InvalidInputError as error:
            raise InvalidInputError(
                f"{str(path)!r} {error}, and loading that could run code; save the checkpoint "
                "with the default planner and FileSystemWriter"
            ) from None
        except Exception as error:  # A damaged pickle can raise anything.
            raise _damaged(path, error) from None
        try:
            keys = _add(checkpoint, pieces, metadata, path)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise error if isinstance(error, PSError) else _damaged(path, error) from None
        if name := _RANKS_FILE.match(path.name):
            keys_by_rank[int(name[1])] = keys
    checkpoint.files = sorted({each.path for places in pieces.values() for each in places.values()})
    if keys_by_rank:
        count = len(keys_by_rank)
        # A rank that was killed during the save leaves its data without its metadata.
        for name in filter(None, (_RANKS_FILE.match(path.name) for path in folder.iterdir())):
            keys_by_rank.setdefault(int(name[1]), ())
        saved = set(checkpoint.nesting)
        checkpoint.rank_files = MetadataFiles(folder, count, keys_by_rank, saved)
    if checkpoint.files and all(format_in(path) == "safetensors" for path in checkpoint.files):
        stored = open_files(checkpoint.files, folder).entries
        # Only the metadata knows the shapes, and so can expose a missing last share.
        for key, entry in checkpoint.entries.items():
            blocks = stored[key].blocks if key in stored else list
            checkpoint.entries[key] = replace(entry, blocks=blocks)
    return checkpoint


def _add(
    checkpoint: Checkpoint, pieces: dict[str, dict[Shape, Archive]], metadata: Any, path: Path
) -> set[str]:
    """Add the tensors of one metadata file. Returns all the keys of the saver's `state_dict`."""
    plan = metadata.get("planner_data")
    plan = plan if isinstance(plan, dict) else {}
    if manifest.KEY in plan:
        checkpoint.exports = [Export(Manifest.decode(plan[manifest.KEY], path), intact=True)]
    places = {
        (index.state["fqn"], index.state.get("offset")): place.state
        for index, place in metadata["storage_data"].items()
    }
    locate = cache(partial(file_beside, path))
    for key, saved in metadata["state_dict_metadata"].items():
        checkpoint.nesting[str(key)] = tuple(map(str, plan.get(key, (key,))))
        if saved.state is None:
            continue  # It is a pickled object, which is never loaded.
        for chunk in (each.state for each in saved.state["chunks"] if all(each.state["sizes"])):
            corner = _shape(chunk["offsets"])
            place = places[key, corner]
            if place.get("transform_descriptors"):
                raise InvalidInputError(
                    f"{str(path.parent)!r} was saved with the extensions "
                    f"{place['transform_descriptors']}; save it without them"
                )
            start, size = _shape((place["offset"], place["length"]))
            pieces[key].setdefault(corner, Archive(locate(place["relative_path"]), start, size))
        code, shape = str(saved.state["properties"].state[0]), _shape(saved.state["size"])
        dtype = TORCH_DTYPES.get(code, np.dtype(np.void))
        blocks = cache(partial(_blocks, key, code, pieces[key]))
        checkpoint.entries[str(key)] = StoredTensor(key, code, dtype, shape, path.parent, blocks)
    return set(map(str, (*plan, *metadata["state_dict_metadata"])))


def _blocks(key: str, code: str, pieces: dict[Shape, Archive]) -> list[Block]:
    with needing_torch("reading a distributed checkpoint"):
        from ps_tools.formats.tensors.torch_reader import lone_tensor

    blocks = []
    for corner, archive in pieces.items():
        stored = lone_tensor(archive, key)
        if (stored.code, len(stored.shape)) != (code, len(corner)):
            raise InvalidInputError(
                f"{stored} is not what the metadata describes; give the files of one save"
            )
        blocks += [replace(block, corner=corner) for block in stored.blocks()]
    return blocks


def _shape(numbers: Any) -> Shape:
    shape = tuple(map(operator.index, numbers))
    if not all(0 <= number < 2**63 for number in shape):
        raise ValueError(f"{shape} is out of range")
    return shape


def _damaged(path: Path, error: Exception) -> InvalidInputError:
    return InvalidInputError(
        f"{str(path)!r} is not the metadata of a whole checkpoint ({error!r}); fetch or save the "
        "checkpoint again"
    )
