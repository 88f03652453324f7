"""The tensors in what `torch.save` wrote.

torch loads the file with `weights_only`, which runs no code, and onto the meta device, which reads
no values. Each tensor then tells where its bytes lie.
"""

import pickle
import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any
from zipfile import ZIP_STORED, ZipInfo

import numpy as np
import torch

from ps_core.errors import InvalidInputError
from ps_tools.formats.tensors.archive import Archive
from ps_tools.formats.tensors.blocks import Block
from ps_tools.formats.tensors.checkpoint import Checkpoint, StoredTensor
from ps_tools.formats.tensors.layout import TORCH_DTYPES

_DEPTH = 32


def open_saved(path: Path) -> Checkpoint:
    """Keys of nested dictionaries are joined by dots. A lone tensor is named after the file."""
    archive, checkpoint = Archive(path), Checkpoint(path, [path])
    saved, members = _load(archive)
    for keys, value in _leaves(saved, (), set()):
        key = ".".join(keys) or path.stem
        if key in checkpoint.nesting:
            raise InvalidInputError(f"{str(path)!r} holds {key!r} twice; rename one of them")
        checkpoint.nesting[key] = keys or (key,)
        if isinstance(value, torch.Tensor):
            checkpoint.entries[key] = _describe(key, value, archive, members)
    return checkpoint


def lone_tensor(archive: Archive, key: str) -> StoredTensor:
    """What a distributed checkpoint stores for one block."""
    saved, members = _load(archive)
    if not isinstance(saved, torch.Tensor):
        raise InvalidInputError(f"{str(archive.path)!r} has no tensor for {key!r}; save it again")
    return _describe(key, saved, archive, members)


def _load(archive: Archive) -> tuple[Any, dict[int, ZipInfo]]:
    where, members = repr(str(archive.path)), archive.members()
    with archive.opened() as opened:
        marks = [m for m in members.values() if m.filename.endswith("/byteorder")]
        if marks and opened.open(marks[0]).read(8) != b"little":
            raise InvalidInputError(f"{where} is big-endian; load it and save it on this machine")
    with archive.stream() as stream:
        try:
            return torch.load(stream, map_location="meta", weights_only=True), members
        except pickle.UnpicklingError as error:
            named = re.search(r"GLOBAL (\S+)", str(error))
            what = f"a pickled {named[1]!r}" if named else "more than tensors and plain values"
            raise InvalidInputError(
                f"{where} holds {what}, and loading that could run code; save only the "
                "state_dict, and use torch.distributed.checkpoint if it is sharded"
            ) from None
        except Exception as error:  # A damaged pickle can make torch raise anything.
            cause = str(error).partition("\n")[0][:200]
            raise InvalidInputError(
                f"torch cannot read {where} ({cause}); save a state_dict of plain tensors"
            ) from None


def _leaves(
    value: Any, keys: tuple[str, ...], within: set[int]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value with its path. `within` has the enclosing containers, to stop at cycles."""
    is_list = isinstance(value, list | tuple) and any(
        isinstance(v, torch.Tensor | Mapping) for v in value
    )
    if not (is_list or isinstance(value, Mapping)) or id(value) in within or len(keys) == _DEPTH:
        yield keys, value
        return
    for key, each in enumerate(value) if is_list else value.items():
        yield from _leaves(each, (*keys, str(key)), within | {id(value)})


def _describe(
    key: str, tensor: torch.Tensor, archive: Archive, members: dict[int, ZipInfo]
) -> StoredTensor:
    code = str(tensor.dtype).removeprefix("torch.")
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        code = f"a {type(tensor).__name__}"
    elif tensor.layout != torch.strided or tensor.is_neg():
        code = "sparse or a lazy view"
    dtype = TORCH_DTYPES.get(code, np.dtype(np.void))
    blocks = cache(partial(_locate, key, tensor, archive, members))
    return StoredTensor(key, code, dtype, tuple(tensor.shape), archive.path, blocks)


def _locate(
    key: str, tensor: torch.Tensor, archive: Archive, members: dict[int, ZipInfo]
) -> list[Block]:
    if not tensor.numel():
        return []
    storage, size = tensor.untyped_storage(), tensor.element_size()
    # torch works this out from how it lays out archives, so check it against the archive itself.
    start = storage._checkpoint_offset or 0
    member = members.get(start)
    if not member or (member.compress_type, member.file_size) != (ZIP_STORED, storage.nbytes()):
        raise InvalidInputError(
            f"the values of tensor {key!r} are not in {str(archive.path)!r} as torch.save leaves "
            "them; if it was on the meta device or was zipped anew, save it again"
        )
    archive.verify(member)
    start += archive.start + int(tensor.storage_offset()) * size
    dtype = TORCH_DTYPES[str(tensor.dtype).removeprefix("torch.")]
    strides = tuple(stride * size for stride in tensor.stride())
    return [Block(archive.path, start, dtype, (0,) * tensor.dim(), tuple(tensor.shape), strides)]
