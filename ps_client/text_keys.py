"""Text keys: from keys to ids, from ids to keys, and setting them.

`ps_core.key_tables` describes the two companion tables. Those are written one after the other, so
a key counts only while both agree on it. A write that was cut short then names no wrong row.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ps_client.lookup.results import Lookup
from ps_client.writer.writer import Writer
from ps_core import key_tables
from ps_core.arrays import NO_IDS, Array, Ids, Mask
from ps_core.errors import ConflictError, InvalidInputError, NotFoundError
from ps_core.key_tables import PIECE_BYTES, as_pieces
from ps_core.schema import NO_RAW_ID

_PUT_ROWS = 1 << 16

ReadRows = Callable[[str, Ids], tuple[Mask, Array]]
"""Which ids of a table have a row, and the rows, in the order asked and all of one version."""


@dataclass(frozen=True)
class KeyReader:
    """The keys of one table, which is given by its exact name."""

    read: ReadRows
    table: str

    def ids_of(self, keys: Iterable[str]) -> tuple[Ids, Mask]:
        """The id of each key, and which keys have one."""
        encoded = key_tables.encode(keys)
        slots, owners, expected = key_tables.pieces(np.zeros(len(encoded), np.int64), encoded)
        found, stored = self.pieces_at(slots)
        ids = stored["id"][np.searchsorted(owners, np.arange(len(encoded)))]
        expected["id"] = ids[owners]
        known = np.ones(len(encoded), bool)
        known[owners[~found | (stored != expected)]] = False
        found, hashes = self.hashes_of(ids[known])
        known[known] = found & (hashes == key_tables.hashes(encoded)[known])
        return ids, known

    def keys_of(self, ids: Ids) -> list[str | None]:
        """None for an id that has no key."""
        found, hashes = self.hashes_of(ids)
        places = np.flatnonzero(found)
        _, first = self.pieces_at(hashes[places])
        slots, owners = key_tables.slots(hashes[places], first["length"])
        further = slots != hashes[places][owners]
        pieces = first[owners]
        pieces[further] = self.pieces_at(slots[further])[1]
        text = pieces["text"].tobytes()
        starts = np.searchsorted(owners, np.arange(len(places))) * PIECE_BYTES
        spans = zip(starts.tolist(), first["length"].tolist(), strict=True)
        encoded = [text[start : start + length] for start, length in spans]
        sound = (key_tables.hashes(encoded) == hashes[places]) & (first["id"] == ids[places])
        keys: list[str | None] = [None] * len(ids)
        for n in np.flatnonzero(sound).tolist():
            keys[places[n]] = encoded[n].decode(errors="replace")
        return keys

    def hashes_of(self, ids: Ids) -> tuple[Mask, Ids]:
        found, rows = self.read(key_tables.names_for(self.table)[0], ids)
        return found, rows[:, 0]

    def pieces_at(self, slots: Ids) -> tuple[Mask, Array]:
        found, rows = self.read(key_tables.names_for(self.table)[1], slots)
        return found, as_pieces(rows)


class KeyLookups:
    """The keys of the live model or of one snapshot, through a client's lookups by id."""

    def __init__(self, get_many: Callable[[Mapping[str, Any]], dict[str, Lookup]]) -> None:
        self._get_many = get_many

    def reader(self, table: str) -> KeyReader:
        """For a table's name or suffix. Its reads raise `NoKeysError` if the table has no keys."""
        name = self._get_many({table: NO_IDS})[table].table.name
        return KeyReader(partial(self._read, name), name)

    def keys_of(self, table: str, ids: Ids) -> list[str | None]:
        try:
            return self.reader(table).keys_of(ids)
        except NoKeysError:
            return [None] * len(ids)

    def look_up(
        self, keys: Mapping[str, Iterable[str]], get: Callable[[dict[str, Ids]], dict[str, Lookup]]
    ) -> dict[str, Lookup]:
        """`get` is given each table's ids. It may answer for further tables."""
        found = {table: self.reader(table).ids_of(asked) for table, asked in keys.items()}
        got = get({table: ids[known] for table, (ids, known) in found.items()})
        return got | {table: _spread(got[table], known) for table, (_, known) in found.items()}

    def _read(self, table: str, companion: str, ids: Ids) -> tuple[Mask, Array]:
        try:
            got = self._get_many({companion: ids})[companion]
        except (InvalidInputError, NotFoundError):
            self._get_many({table: NO_IDS})  # which raises if it is the snapshot that has gone
            raise NoKeysError(table) from None
        if got.table.name != companion:  # It was taken for a suffix of another table's.
            raise NoKeysError(table)
        return got.found, got.rows


class NoKeysError(NotFoundError):
    def __str__(self) -> str:
        return (
            f"table {self.args[0]!r} has no text keys; give it some with set_keys, or import it "
            "with --key-column"
        )


def _spread(lookup: Lookup, known: Mask) -> Lookup:
    """Expand a lookup of the known keys to all keys, with a missing row for each unknown key."""
    if known.all():
        return lookup

    def filled(values: Array, missing: int = 0) -> Array:
        result = np.full((len(known), *values.shape[1:]), missing, values.dtype)
        result[known] = values
        return result

    return replace(
        lookup,
        ids=filled(lookup.ids, -1),
        rows=filled(lookup.rows),
        steps=filled(lookup.steps, -1),
        state={name: filled(values) for name, values in lookup.state.items()},
        raw_ids=None if lookup.raw_ids is None else filled(lookup.raw_ids, NO_RAW_ID),
        found=filled(lookup.found),
        overflowed=np.flatnonzero(known)[lookup.overflowed],
    )


def paired(ids: Ids, keys: Iterable[str | None]) -> dict[int, str | None]:
    """Each id's key, once the pairs are known not to contradict each other."""
    if isinstance(keys, str) or len(keys := list(keys)) != len(ids):
        raise InvalidInputError(f"give a list with one key for each of the {len(ids):,} ids")
    key_tables.encode(key for key in keys if key is not None)
    by_id: dict[int, str | None] = {}
    by_key: dict[str, int] = {}
    for id_, key in zip(ids.tolist(), keys, strict=True):
        if by_id.setdefault(id_, key) != key:
            raise InvalidInputError(
                f"the keys {by_id[id_]!r} and {key!r} would share the row with id {id_}; give "
                "them different ids, or leave one out"
            )
        if key is not None and by_key.setdefault(key, id_) != id_:
            raise InvalidInputError(
                f"the key {key!r} would name two rows, with the ids {by_key[key]} and {id_}; "
                "leave one of them out"
            )
    return by_id


def set_keys(
    writer: Writer, reader: KeyReader, pairs: Mapping[int, str | None], *, overwrite: bool
) -> None:
    """The writer's claim on the companion tables keeps other calls out until it closes."""
    by_id, by_hash = key_tables.schemas_for(reader.table)
    writer.declare(by_id)
    writer.declare(by_hash)
    writer.flush()

    named = {id_: key for id_, key in pairs.items() if key is not None}
    ids, keys = np.fromiter(named, np.int64, len(named)), key_tables.encode(named.values())
    slots, owners, pieces = key_tables.pieces(ids, keys)
    displaced = _displaced(reader, pairs, slots, pieces, [keys[n] for n in owners.tolist()])
    if displaced and not overwrite:
        id_, old = next(iter(displaced.items()))
        new = pairs.get(id_) or next((i for i, key in named.items() if key == old), None)
        outcome = f"id {new} would get it too" if isinstance(new, int) else f"not {new!r}"
        raise ConflictError(
            f"the row with id {id_} of table {reader.table!r} has the key {old!r}, and {outcome}; "
            "use another id, or pass replace=True. No key was changed"
        )

    for rows in _stretches(len(slots)):
        writer.put(by_hash.name, slots[rows], key_tables.as_rows(pieces[rows]), wait=True)
    writer.flush()
    hashes = key_tables.hashes(keys)[:, None]
    for rows in _stretches(len(ids)):
        writer.put(by_id.name, ids[rows], hashes[rows], wait=True)
    if displaced:
        old_ids = np.fromiter(displaced, np.int64, len(displaced))
        old_slots, _, _ = key_tables.pieces(old_ids, key_tables.encode(displaced.values()))
        writer.delete(by_id.name, np.setdiff1d(old_ids, ids))
        writer.delete(by_hash.name, np.setdiff1d(old_slots, slots))


def _displaced(
    reader: KeyReader,
    pairs: Mapping[int, str | None],
    slots: Ids,
    pieces: Array,
    keys: Sequence[bytes],
) -> dict[int, str]:
    """The present keys, by id, that cannot stay beside the pairs. `keys` has each slot's key."""
    asked = np.fromiter(pairs, np.int64, len(pairs))
    present = zip(pairs, reader.keys_of(asked), strict=True)
    displaced = {id_: old for id_, old in present if old is not None and old != pairs[id_]}

    order = np.argsort(slots)
    for at in np.flatnonzero(np.diff(slots[order]) == 0)[:1]:
        raise _same_hash(keys[order[at]].decode(), keys[order[at + 1]].decode())
    found, stored = reader.pieces_at(slots)
    taken = np.flatnonzero(found & (stored != pieces))
    holders = stored["id"][taken]
    for place, id_, old in zip(
        taken.tolist(), holders.tolist(), reader.keys_of(holders), strict=True
    ):
        if old is None:
            continue  # An interrupted call left this piece, and no row has its key.
        if old.encode() == keys[place]:
            displaced[id_] = old
        elif (
            id_ not in displaced
            and slots[place] in key_tables.pieces(holders[:1], [old.encode()])[0]
        ):
            raise _same_hash(old, keys[place].decode())
    return displaced


def _same_hash(first: str, second: str) -> ConflictError:
    return ConflictError(f"the keys {first!r} and {second!r} have the same hash; change one")


def _stretches(count: int) -> Iterator[slice]:
    return (slice(start, start + _PUT_ROWS) for start in range(0, count, _PUT_ROWS))
