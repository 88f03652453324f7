"""`TableFile`: what the reader needs of any file of columns."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from ps_core.arrays import NO_IDS
from ps_tools.formats.columns.cells import Cells

UNNAMED_INDEX = "__index_level_0__"
_HEAD_ROWS = 64


@dataclass(frozen=True)
class Header:
    types: dict[str, pa.DataType]
    index: list[str] = field(default_factory=list)
    """The columns that were a pandas index."""
    ranges: dict[str, range] = field(default_factory=dict)
    """The index columns that pandas kept as a range, and did not store."""

    @property
    def shown(self) -> list[str]:
        """The columns that a user would say it has."""
        return [n for n in self.types if not (n == UNNAMED_INDEX and self.numbers_rows(n))]

    def numbers_rows(self, name: str) -> bool:
        """Whether the column is an index of 0, 1, 2 and so on, as pandas gives to every frame."""
        return name in self.ranges and self.ranges[name] == range(len(self.ranges[name]))


class TableFile(ABC):
    """One file of a table. It keeps little in memory, since there may be many thousands."""

    count: int
    manifest: bytes | None = None
    """Our metadata, if the file is an export."""
    partition: Collection[str] = ()
    """The columns that have one value for the whole file."""
    ordered: bool = True
    """Whether its rows come in the same order each time."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def header(self) -> Header: ...

    @abstractmethod
    def read(self, names: Collection[str], most: int) -> Iterator[Cells]:
        """The named columns, in batches of at most `most` rows."""

    def head(self, names: Collection[str], count: int) -> Cells:
        """The first rows that are not empty in the named columns."""
        for cells in self.read(names, max(count, _HEAD_ROWS)):
            if filled := cells.without_empty(names):
                return filled.take(np.arange(min(count, len(filled))))
        types = self.header().types
        return Cells({name: pa.nulls(0, types[name]) for name in names}, self.path, NO_IDS)
