"""Changed ids: which rows were written or deleted between two log positions, kept for long.

Each write-back leaves a file for each model that it changed: the ids of each table in order, and
how many log records before the end each was last changed. That is 12 bytes an id. A model's files
form a chain, and a question that reaches past its start has no answer. When the files outgrow their
bound, the model that has most loses its oldest, so a busy model never costs an idle one its past.

Every snapshot makes a write-back, and hot rows are in each one. So runs of 4, 16, 64... small files
are also merged into one file each, and a question about hundreds of write-backs reads about ten.
"""

import logging
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from ps_core.arrays import MIN_ID, NO_IDS, Array, Ids, distinct, last_of_each
from ps_core.files import rename_durably, sync_path
from ps_server.engine.directory import model_key
from ps_server.state.catalog import Catalog
from ps_server.v1 import store_pb2 as pb

logger = logging.getLogger(__name__)

MAX_FILES = 4096
_RUN_FILES = 4
_RUN_BYTES = 8 << 20
"""Larger runs are not merged. They come of writing at full rate, which merging would slow."""
_MERGED_SHARE = 8
"""Merged files may take the bound on all files divided by this number."""
_NAME = re.compile(r"([0-9a-f]{32})-(\d{20})-(\d{20})-(\d{20})\.(?:ids|merged)")
_DRAFT = "merging"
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
    """The ids changed after `since`, up to `last` or a window's end, and the next page's start."""
    end = min([last, *(int(window.ids[-1]) for window in windows if window.more)])
    ids = (window.ids[(window.ids <= end) & (window.positions > since)] for window in windows)
    return distinct(np.concatenate((NO_IDS, *ids))), end + 1 if end < last else None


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
        with self._reading():
            ids, ages = self._section(table)
        start = int(np.searchsorted(ids, first))
        chosen = slice(start, start + limit)
        positions = self.last - ages[chosen].astype(np.int64)
        return Window(ids[chosen].copy(), positions, chosen.stop < len(ids))

    def whole(self) -> dict[int, Window]:
        """All its ids, by table."""
        with self._reading():
            return {table: self.window(table, MIN_ID, self.size) for table in self._sections}

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if not isinstance(error, FileNotFoundError):  # which it is if it has just been trimmed
                logger.error("%r is damaged (%s), so readers do without", str(self.path), error)
            raise OutOfReachError from None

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


def _name(key: str, after: int, start: int, last: int, suffix: str) -> str:
    return f"{key}-{after:020}-{start:020}-{last:020}.{suffix}"


def _size(files: Iterable[IdFile]) -> int:
    return sum(file.size for file in files)


@dataclass(frozen=True)
class _Chain:
    """One model's files."""

    links: tuple[IdFile, ...] = ()
    """A file for each write-back, oldest first."""
    merged: tuple[IdFile, ...] = ()
    """Each of these files holds the ids of some consecutive links."""

    def cover(self, since: int, until: int) -> list[IdFile]:
        """The fewest files that stand for just the links with changes in that span."""
        wanted = [file for file in self.links if since < file.last and file.start < until]
        if not wanted:
            return []
        inside = [file for file in self.merged if file.after >= wanted[0].after]
        longest = {file.last: file for file in sorted(inside, key=lambda file: -file.after)}
        found, left = [], len(wanted)
        while left:
            found.append(longest.get(wanted[left - 1].last, wanted[left - 1]))
            left = bisect_left(wanted, found[-1].after, key=attrgetter("after"))
        return found[::-1]

    def run_to_merge(self) -> list[IdFile]:
        """The newest four files if each covers equally many links, like the carry of a counter."""
        run = self.cover(0, self.links[-1].last)[-_RUN_FILES:]
        edges = [bisect_left(self.links, file.after, key=attrgetter("after")) for file in run]
        lengths = {stop - start for start, stop in pairwise((*edges, len(self.links)))}
        due = len(run) == _RUN_FILES and len(lengths) == 1 and _size(run) <= _RUN_BYTES
        return run if due else []

    def with_merged(self, files: Iterable[IdFile]) -> "_Chain":
        """The chain with those merged files that begin and end where one of its links does."""
        starts, ends = {link.after for link in self.links}, {link.last for link in self.links}
        return _Chain(self.links, tuple(f for f in files if f.after in starts and f.last in ends))


class ChangedIds:
    """The write-back's thread adds and trims. Any thread may ask for `files`."""

    def __init__(self, folder: Path, retention: int, written: Catalog) -> None:
        """Keeps the files whose chain ends at what RocksDB holds."""
        self._folder = folder
        self._retention = retention
        found = list(filter(None, map(IdFile.at, folder.iterdir())))
        merged = {file for file in found if file.path.suffix == ".merged"}
        by_end = {
            (file.model, file.last): file
            for file in found
            if file.start < written.position and file not in merged
        }
        chains = {}
        for name, model in written.models.items():
            key, end, links = model_key(name), model.changed, []
            while file := by_end.pop((key, end), None):
                links.append(file)
                end = file.after
            own = (file for file in merged if file.model == key)
            chains[name] = _Chain(tuple(reversed(links))).with_merged(own)
        self._state = (written, chains)
        """Replaced whole, so that a reader needs no lock."""
        for file in set(found) - set(self._all()):
            file.path.unlink()
        (folder / _DRAFT).unlink(missing_ok=True)

    @property
    def size(self) -> int:
        return _size(self._all())

    def files(self, model: str, since: int, until: int) -> list[IdFile]:
        """The files with changes after `since`, up to `until`. The hot rows have newer changes."""
        written, chains = self._state
        chain = chains.get(model, _Chain())
        if since < (chain.links[0].after if chain.links else written.model(model).changed):
            raise OutOfReachError
        return chain.cover(since, until)

    def write(self, catalog: Catalog, tables: Mapping[int, tuple[Ids, Ids]]) -> dict[str, IdFile]:
        """Store, by model, the ids and positions of a write-back that ends at `catalog`."""
        written, files = self._state[0], {}
        by_model: defaultdict[str, dict[int, tuple[Ids, Ids]]] = defaultdict(dict)
        for table, changes in tables.items():
            by_model[catalog.tables[table].entry.model][table] = changes
        for name, model in catalog.models.items():
            if model.changed > written.position:
                numbers = (written.model(name).changed, written.position, model.changed)
                path = self._folder / _name(model_key(name), *numbers, "ids")
                with path.open("wb") as file:
                    file.writelines(_encode(by_model[name], model.changed))
                sync_path(path)
                files[name] = IdFile.at(path)
        sync_path(self._folder)
        return {name: file for name, file in files.items() if file}

    def add(self, catalog: Catalog, files: Mapping[str, IdFile]) -> None:
        """RocksDB has taken the write-back, so its files join the chains.

        A model that has no table left loses its chain, and so gives back all of its disk.
        """
        before = {*self._all(), *files.values()}
        chains = dict(self._state[1])
        for name, file in files.items():
            chain = chains.get(name, _Chain())
            if not chain.links or chain.links[-1].last != file.after:
                chain = _Chain()
            chain = _Chain((*chain.links, file), chain.merged)
            while (run := chain.run_to_merge()) and (merged := self._merge(run)):
                chain = _Chain(chain.links, (*chain.merged, merged))
                before.add(merged)
            chains[name] = chain
        chains = {name: chain for name, chain in chains.items() if catalog.model(name).tables}
        self._state = (catalog, self._trimmed(chains))
        for file in before - set(self._all()):
            file.path.unlink(missing_ok=True)

    def _merge(self, run: Sequence[IdFile]) -> IdFile | None:
        """Merge the files into one. A failure only gives None, since readers can do without it."""
        first, last, draft = run[0], run[-1].last, self._folder / _DRAFT
        path = self._folder / _name(first.model, first.after, first.start, last, "merged")
        try:
            contents, tables = [file.whole() for file in run], {}
            for table in set().union(*contents):
                windows = [each[table] for each in contents if table in each]
                ids = np.concatenate([window.ids for window in windows])
                positions = np.concatenate([window.positions for window in windows])
                newest = last_of_each(ids)
                tables[table] = ids[newest], positions[newest]
            draft.write_bytes(b"".join(_encode(tables, last)))
            rename_durably(draft, path)
            return IdFile.at(path)
        except (OSError, OutOfReachError) as error:
            logger.warning("cannot merge changed ids (%r), so long switches are slower", error)
            return None

    def _trimmed(self, chains: Mapping[str, _Chain]) -> dict[str, _Chain]:
        merged, taken = set(), 0
        candidates = (file for chain in chains.values() for file in chain.merged)
        for file in sorted(candidates, key=attrgetter("after"), reverse=True):
            if taken + file.size <= self._retention // _MERGED_SHARE:
                merged.add(file)
                taken += file.size
        links = {name: chain.links for name, chain in chains.items()}
        sizes = {name: _size(files) for name, files in links.items()}
        while True:
            if sum(sizes.values()) + taken > self._retention:
                name = max(sizes, key=sizes.__getitem__)
            elif sum(map(len, links.values())) > MAX_FILES:
                name = max(links, key=lambda name: len(links[name]))
            else:
                break
            sizes[name] -= links[name][0].size
            links[name] = links[name][1:]
        return {
            name: _Chain(links[name]).with_merged(file for file in chain.merged if file in merged)
            for name, chain in chains.items()
        }

    def _all(self) -> Iterator[IdFile]:
        return (file for chain in self._state[1].values() for file in chain.links + chain.merged)
