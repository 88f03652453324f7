"""The arrays of a `.npz` file. NumPy reads their headers, and nothing is unpickled."""

import shutil
import tempfile
import weakref
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from tokenize import TokenError
from typing import IO
from zipfile import ZIP_STORED, ZipInfo

import numpy as np
from numpy.lib import format as npy

from ps_core import limits
from ps_core.errors import InvalidInputError
from ps_tools.formats.tensors.archive import Archive
from ps_tools.formats.tensors.blocks import Block
from ps_tools.formats.tensors.checkpoint import Checkpoint, StoredTensor


def open_npz(path: Path) -> Checkpoint:
    arrays, checkpoint = _Arrays(path), Checkpoint(path, [path])
    for start, member in arrays.archive.members().items():
        if member.filename.endswith(".npy"):
            entry = arrays.describe(member, start)
            checkpoint.entries[entry.key] = entry
    return checkpoint


class _Arrays:
    def __init__(self, path: Path) -> None:
        self.archive = Archive(path)

    def describe(self, member: ZipInfo, start: int) -> StoredTensor:
        path, key = self.archive.path, member.filename.removesuffix(".npy")
        with self.archive.opened() as archive, archive.open(member) as data:
            try:
                is_first = npy.read_magic(data) == (1, 0)
                read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
                shape, by_column, stored = read_header(data)
                steps = np.cumprod((stored.itemsize, *shape)).tolist()
                if not stored.hasobject and not 0 <= steps[-1] <= member.file_size - data.tell():
                    raise ValueError("it is shorter than its shape")
            except (ValueError, OverflowError, SyntaxError, TokenError) as error:
                raise InvalidInputError(
                    f"cannot read array {key!r} of {str(path)!r} ({error}); save it again"
                ) from None
            strides = tuple(steps[:-1]) if by_column else None
            block = Block(path, data.tell(), stored, (0,) * len(shape), shape, strides)
        dtype = stored.newbyteorder("=") if stored.kind in "biufSU" else np.dtype(np.void)
        blocks = cache(partial(self._locate, member, start, block))
        return StoredTensor(key, stored.name, dtype, shape, path, blocks)

    def _locate(self, member: ZipInfo, start: int, block: Block) -> list[Block]:
        """Move `block`, whose start is relative to the member, to where its bytes can be mapped."""
        if member.compress_type == ZIP_STORED:
            self.archive.verify(member)
        else:
            start = self._scratch.seek(0, 2)
            with self.archive.opened() as archive, archive.open(member) as data:
                shutil.copyfileobj(data, self._scratch, limits.MIB)
            self._scratch.flush()
            block = replace(block, file=self._scratch)
        return [replace(block, start=start + block.start)]

    @cached_property
    def _scratch(self) -> IO[bytes]:
        """Compressed arrays are unpacked here, since some are not read in the order stored."""
        file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the arrays do
        weakref.finalize(self, file.close)
        return file
