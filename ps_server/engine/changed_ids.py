"""Changed ids: which rows were written or deleted between two log positions, kept for long.

Each write-back leaves a file for each model that it changed: the ids of each table in order, and
how many log records before the end each was last changed. That is 12 bytes an id. A model's files
form a chain, and a question that reaches past its start has no answer. When the files outgrow their
bound, the model that has most loses its oldest, so a busy model never costs an idle one its past.
"""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from ps_core.arrays import NO_IDS, Array, Ids, distinct
from ps_core.files import sync_path
from ps_server.state.catalog import Catalog
from ps_server.v1 import store_pb2 as pb

logger = logging.getLogger(__name__)

MAX_FILES = 4096
_NAME = re.compile(r"([0-9a-f]{32})-(\d{20})-(\d{20})-(\d{20})\.ids")
_PREFIX_BYTES = 16  # the head's length and its XXH3
_BLOCK_BYTES = 4096  # what even a small file takes


class OutOfReachError(Exception):
    """The changed ids do not go back that far, or a file of them is damaged."""


class Window(NamedTuple):
    """The lowest ids of one source from some id on, and the log record that last changed each."""

    ids: Ids
    positions: Ids
    more: bool


def merge(windows: list[Window], since: int, last: int) -> tuple[Ids, int | None]:
    """The ids up to `last` that changed after `since`, as far as all windows go, and the next."""
    end = min([last, *(int(window.ids[-1]) for window in windows if window.more)])
    ids = (window.ids[(window.ids <= end) & (window.positions > since)] for window in windows)
    return distinct(np.concatenate((NO_IDS, *ids))), end + 1 if end < last else None


def _key(model: str) -> str:
    """A hash, so that nothing a client sends becomes part of a path."""
    return hashlib.sha256(model.encode()).hexdigest()[:32]


@dataclass(eq=False)
class IdFile:
    path: Path
    model: str
    after: int
    """The model's last change before this file's: where the file before it ends."""
    start: int
    """Where the write-back before this file's ended."""
    last: int
    """The model's last change in this file."""
    size: int
    _checked: set[int] = field(default_factory=set)

    @staticmethod
    def at(path: Path) -> "IdFile | None":
        if not (match := _NAME.fullmatch(path.name)):
            return None
        after, start, last = map(int, match.groups()[1:])
        return IdFile(path, match[1], after, start, last, max(path.stat().st_size, _BLOCK_BYTES))

    def window(self, table: int, first: int, limit: int) -> Window:
        try:
            ids, ages = self._section(table)
        except (OSError, ValueError) as error:
            if not isinstance(error, FileNotFoundError):  # which it is if it has just been trimmed
                logger.error("%r is damaged (%s), so readers do without", str(self.path), error)
            raise OutOfReachError from None
        start = int(np.searchsorted(ids, first))
        chosen = slice(start, start + limit)
        positions = self.last - ages[chosen].astype(np.int64)
        return Window(ids[chosen].copy(), positions, chosen.stop < len(ids))

    def _section(self, table: int) -> tuple[Ids, Array]:
        if table not in self._sections:
            return NO_IDS, NO_IDS
        offset, count, checksum = self._sections[table]
        data = np.asarray(np.memmap(self.path, np.uint8, "r", offset, (12 * count,)))
        if table not in self._checked and xxhash.xxh3_64_intdigest(data.data) != checksum:
            raise ValueError("a table's ids fail their checksum")
        self._checked.add(table)
        return data[: 8 * count].view(np.int64), data[8 * count :].view(np.uint32)

    @cached_property
    def _sections(self) -> dict[int, tuple[int, int, int]]:
        with self.path.open("rb") as file:
            length, checksum = np.frombuffer(file.read(_PREFIX_BYTES), np.uint64, 2).tolist()
            head = file.read(min(length, self.size))
        if xxhash.xxh3_64_intdigest(head) != checksum:
            raise ValueError("its head fails its checksum")
        sections, offset = {}, _aligned(_PREFIX_BYTES + length)
        for section in pb.ChangedIds.FromString(head).sections:
            sections[section.table] = (offset, section.count, section.checksum)
            offset += _aligned(12 * section.count)
        return sections


def _aligned(size: int) -> int:
    return size + -size % 8


def _encode(tables: Mapping[int, tuple[Ids, Ids]], last: int) -> Iterator[bytes]:
    head, sections = pb.ChangedIds(), []
    for table, (ids, positions) in tables.items():
        sections.append(b"".join((ids.data, (last - positions).astype(np.uint32).data)))
        checksum = xxhash.xxh3_64_intdigest(sections[-1])
        head.sections.add(table=table, count=len(ids), checksum=checksum)
    encoded = head.SerializeToString()
    prefix = np.array([len(encoded), xxhash.xxh3_64_intdigest(encoded)], np.uint64).tobytes()
    for part in (prefix + encoded, *sections):
        yield from (part, bytes(-len(part) % 8))


class ChangedIds:
    """The write-back's thread adds and trims. Any thread may ask for `files`."""

    def __init__(self, folder: Path, retention: int, written: Catalog) -> None:
        """Keeps the files whose chain ends at what RocksDB holds."""
        self._folder = folder
        self._retention = retention
        found = list(filter(None, map(IdFile.at, folder.iterdir())))
        by_end = {(file.model, file.last): file for file in found if file.start < written.position}
        chains = defaultdict(list)
        for name, model in written.models.items():
            end = model.changed
            while file := by_end.pop((_key(name), end), None):
                chains[name].append(file)
                end = file.after
        self._state = (written, {name: tuple(reversed(chain)) for name, chain in chains.items()})
        """Replaced whole, so that a reader needs no lock."""
        for file in set(found) - set(self._all()):
            file.path.unlink()

    @property
    def size(self) -> int:
        return sum(file.size for file in self._all())

    def files(self, model: str, since: int, until: int) -> list[IdFile]:
        """Those with changes after `since`, up to `until`. Later changes are in the hot rows."""
        written, chains = self._state
        chain = chains.get(model, ())
        if since < (chain[0].after if chain else written.model(model).changed):
            raise OutOfReachError
        return [file for file in chain if since < file.last and file.start < until]

    def write(self, catalog: Catalog, tables: Mapping[int, tuple[Ids, Ids]]) -> dict[str, IdFile]:
        """Store, by model, the ids and positions of a write-back that ends at `catalog`."""
        written, files = self._state[0], {}
        by_model: defaultdict[str, dict[int, tuple[Ids, Ids]]] = defaultdict(dict)
        for table, changes in tables.items():
            by_model[catalog.tables[table].entry.model][table] = changes
        for name, model in catalog.models.items():
            if model.changed > written.position:
                numbers = (written.model(name).changed, written.position, model.changed)
                path = self._folder / ("{}-{:020}-{:020}-{:020}.ids".format(_key(name), *numbers))
                with path.open("wb") as file:
                    file.writelines(_encode(by_model[name], model.changed))
                sync_path(path)
                files[name] = IdFile.at(path)
        sync_path(self._folder)
        return {name: file for name, file in files.items() if file}

    def add(self, catalog: Catalog, files: Mapping[str, IdFile]) -> None:
        """RocksDB has taken the write-back, so its files join the chains."""
        before = {*self._all(), *files.values()}
        chains = {name: chain for name, chain in self._state[1].items() if name in catalog.models}
        for name, file in files.items():
            chain = chains.get(name, ())
            chains[name] = (*chain, file) if chain and chain[-1].last == file.after else (file,)
        sizes = {name: sum(file.size for file in chain) for name, chain in chains.items()}
        while True:
            if sum(sizes.values()) > self._retention:
                name = max(sizes, key=sizes.__getitem__)
            elif sum(map(len, chains.values())) > MAX_FILES:
                name = max(chains, key=lambda name: len(chains[name]))
            else:
                break
            sizes[name] -= chains[name][0].size
            chains[name] = chains[name][1:]
        self._state = (catalog, chains)
        for file in before - set(self._all()):
            file.path.unlink(missing_ok=True)

    def _all(self) -> Iterator[IdFile]:
        return (file for chain in self._state[1].values() for file in chain)
