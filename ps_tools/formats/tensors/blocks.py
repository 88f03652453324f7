"""A tensor that is stored as rectangular blocks, and how to read it from its start to its end."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import xxhash

from ps_core.arrays import Array, DType
from ps_core.errors import CorruptionError, InvalidInputError

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Block:
    """The share of a tensor that one rank saved, or all of the tensor."""

    file: Path | IO[bytes]
    start: int
    """The byte at which its first element lies."""
    dtype: DType
    corner: Shape
    """The index of that element in the tensor."""
    shape: Shape
    strides: Shape | None = None
    """In bytes. None means row after row."""

    def mapped(self) -> Array:
        """Map the block anew for each batch. A lasting mapping would keep every page resident."""
        try:
            data = np.memmap(self.file, np.uint8, "r", self.start)
            return np.ndarray(self.shape, self.dtype, data, strides=self.strides)
        except (ValueError, TypeError):
            raise CorruptionError(
                f"{str(self.file)!r} is too short for its tensors; fetch or write it again"
            ) from None


def boxes(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The corners and shapes of the boxes that hold elements `start` to `stop`, in their order."""
    if not shape and start < stop:
        yield (), ()
        return
    inner = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, inner)
        if not within and (rows := (stop - start) // inner):
            yield (row, *(0 for _ in shape[1:])), (rows, *shape[1:])
            start += rows * inner
        else:
            end = min(stop - row * inner, inner)
            for corner, box in boxes(shape[1:], within, end):
                yield (row, *corner), (1, *box)
            start += end - within


class BlockReader:
    """Gives the elements of a tensor in row-major order, and hashes them as they pass."""

    def __init__(self, blocks: Sequence[Block], shape: Shape, dtype: DType, where: str) -> None:
        self._blocks, self._shape, self._dtype, self._where = blocks, shape, dtype, where
        self._at, self._size = 0, math.prod(shape)
        self.hash = xxhash.xxh3_64()
        stored = sum(math.prod(block.shape) for block in blocks)
        if stored != self._size or any(len(block.shape) != len(shape) for block in blocks):
            raise self._misfit()
        form = (len(blocks), len(shape))
        self._starts = np.array([block.corner for block in blocks], np.int64).reshape(form)
        self._ends = self._starts + np.array([b.shape for b in blocks], np.int64).reshape(form)

    def read(self, *shape: int) -> Array:
        """The next elements. Past the tensor's end, zeros pad the table's last row."""
        result = np.zeros(math.prod(shape), self._dtype)
        stop, done = min(self._at + len(result), self._size), 0
        for corner, box in boxes(self._shape, self._at, stop):
            self._fill(result[done : done + math.prod(box)].reshape(box), corner)
            done += math.prod(box)
        self._at = stop
        self.hash.update(result[:done].view(np.uint8).data)
        return result.reshape(shape)

    def _fill(self, box: Array, corner: Shape) -> None:
        first = np.array(corner, np.int64)
        lows = np.maximum(self._starts, first)
        highs = np.minimum(self._ends, first + np.array(box.shape, np.int64))
        # The blocks' sizes add up to the tensor's, so if they leave no gap, none overlap either.
        filled = np.zeros(box.shape, bool)
        for n in np.flatnonzero((lows < highs).all(axis=1)).tolist():
            target = tuple(map(slice, lows[n] - first, highs[n] - first))
            source = tuple(map(slice, lows[n] - self._starts[n], highs[n] - self._starts[n]))
            box[target], filled[target] = self._blocks[n].mapped()[source], True
        if not filled.all():
            raise self._misfit()

    def _misfit(self) -> InvalidInputError:
        return InvalidInputError(
            f"the pieces of {self._where} do not fill its shape {self._shape} exactly once; give a "
            "folder with the files of all ranks, and with none from another save"
        )
