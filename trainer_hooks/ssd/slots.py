"""Which id is in which slot of a cache, and which slot to give up next. No rows are moved here.

A table's slots are numbered from 0, as its TBE wants them. A *place* numbers the slots of all
tables in one run, so that one compiled pass serves a whole batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ps_core.arrays import NO_IDS, Array, Ids, Mask
from ps_core.id_map import ABSENT, IdMap
from ps_core.jit import compiled

_MAX_HEAT = 3

# One record, not an array for each field, so that a hit touches one cache line.
_SLOT = np.dtype(
    [
        ("id", np.int64),
        ("seen_step", np.int64),
        ("seen_time", np.float64),
        ("filed", np.int64),  # the row's seen_step in the database, or NOT_FILED
        ("held", np.int64),  # the last turn that needed the slot
        ("heat", np.uint8),  # passes of the clock hand that it will survive
        ("live", np.bool_),  # it holds a row that exists, and is in the map
        ("dirty", np.bool_),  # the database lacks what it holds
    ],
    align=True,
)


@dataclass(frozen=True, eq=False)
class Batch:
    """The ids of a lookup: feature `f` has those from `edges[f]` on, and table `tables[f]`."""

    ids: Ids
    edges: Ids
    tables: Ids

    def spans(self) -> list[tuple[int, slice]]:
        edges = self.edges.tolist()
        return list(zip(self.tables.tolist(), map(slice, edges, edges[1:]), strict=True))

    def equals(self, other: "Batch") -> bool:
        pairs = (self.ids, other.ids), (self.edges, other.edges), (self.tables, other.tables)
        return all(np.array_equal(*pair) for pair in pairs)

    def positions_by_table(self, wanted: Mask) -> dict[int, Ids]:
        positions = np.flatnonzero(wanted)
        bounds = np.searchsorted(positions, self.edges)
        pieces: dict[int, list[Ids]] = {}
        for feature in np.flatnonzero(np.diff(bounds)):
            piece = positions[bounds[feature] : bounds[feature + 1]]
            pieces.setdefault(int(self.tables[feature]), []).append(piece)
        return {table: np.concatenate(parts) for table, parts in pieces.items()}


@dataclass(frozen=True, eq=False)
class Survey:
    """Where a batch's ids are."""

    batch: Batch
    slots: Ids
    """Each id's slot, or ABSENT."""
    positions: dict[int, Ids]
    """By table: where in the batch its absent ids are."""
    missing: dict[int, tuple[Ids, Ids, Ids]]
    """By table: those ids as `np.unique` gives them, with its inverse and counts."""


class Slots:
    """Evicts by a clock with counters, which keeps ids that come back. Not thread-safe."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.starts: Ids = np.cumsum([0, *sizes])
        self._records = np.zeros(self.starts[-1], _SLOT)
        self._unsent = np.zeros(self.starts[-1], bool)  # apart, since a stream scans it
        self.records = np.split(self._records, self.starts[1:-1])
        self.unsent = np.split(self._unsent, self.starts[1:-1])
        """By table: the slots that changed since a stream last took their ids."""
        self.maps = [IdMap(size) for size in sizes]
        self.turn = 0
        self._hands = np.zeros(len(sizes), np.int64)
        self._spare = [NO_IDS] * len(sizes)
        self._ahead: Survey | None = None  # dropped before a map changes

    def nbytes(self, table: int) -> int:
        return self.records[table].nbytes + self.maps[table].nbytes

    def survey(self, batch: Batch) -> Survey:
        """Find each id's slot. The caller may change the result."""
        ahead, self._ahead = self._ahead, None
        if ahead and ahead.batch.equals(batch):
            return ahead
        slots = np.concatenate([self.maps[t].get(batch.ids[span]) for t, span in batch.spans()])
        positions = batch.positions_by_table(slots == ABSENT)
        absent = {table: batch.ids[at] for table, at in positions.items()}
        missing = {table: _tally(ids, ids.argsort()) for table, ids in absent.items()}
        return Survey(batch, slots, positions, missing)

    def survey_ahead(self, batch: Batch) -> Survey:
        """Survey a coming batch, and keep the result for `survey` unless rows move first."""
        self._ahead = self.survey(Batch(batch.ids.copy(), batch.edges, batch.tables))
        return self._ahead

    def hold(self, batch: Batch, slots: Ids, seen: tuple[int, float] | None) -> tuple[Ids, int]:
        """Begin a turn, in which `choose` spares these slots. Gives their places and the misses."""
        self.turn += 1
        step, now = seen or (-1, 0.0)
        firsts = self.starts[batch.tables]
        return _hold(self._records, slots, batch.edges, firsts, self.turn, step, now)

    def hold_too(self, places: Ids) -> Ids:
        """Add distinct places to this turn. Gives those that were not in it."""
        added = places[self._records["held"][places] != self.turn]
        self._records["held"][added] = self.turn
        return np.asarray(added)

    def count_by_table(self, places: Ids) -> Ids:
        return np.diff(np.searchsorted(np.sort(places), self.starts))

    def mark_updated(self, places: Ids) -> None:
        _mark_updated(self._records, self._unsent, places)

    def choose(self, table: int, count: int) -> Ids:
        """Hold `count` more slots, which the caller has checked are there."""
        spare = self._spare[table]
        chosen, left, self._hands[table] = _choose(
            self.records[table], spare, self._hands[table], count, self.turn
        )
        self._spare[table] = spare[:left]
        return chosen

    def next_to_go(self, table: int, count: int) -> Ids:
        """A guess at the slots whose rows will be evicted for `count` others. None is held."""
        count = max(count - len(self._spare[table]), 0)
        return _cold(self.records[table], self._hands[table], count, self.turn)

    def occupy(
        self, table: int, slots: Ids, ids: Ids, seen_steps: Ids, seen_times: Array, filed: Ids
    ) -> None:
        self._ahead = None
        _occupy(self.records[table], slots, ids, seen_steps, seen_times, filed)
        self.maps[table].put(ids, slots)

    def vacate(self, table: int, slots: Ids) -> Ids:
        """Forget the rows in these slots. Gives the ids among them that were unsent."""
        self._ahead = None
        ids, unsent = _vacate(self.records[table], self.unsent[table], slots)
        self.maps[table].remove(ids)
        return ids[unsent]

    def empty(self, table: int) -> None:
        """Forget all of a table's rows, even if an interrupt has left its map wrong."""
        self.vacate(table, np.flatnonzero(self.records[table]["live"]))
        self.maps[table] = IdMap(len(self.records[table]))

    def offer(self, table: int, slots: Ids) -> None:
        """Have these empty slots taken before any row is evicted."""
        if len(slots):
            limit = len(self.records[table])
            self._spare[table] = np.concatenate((self._spare[table], slots))[-limit:]


@compiled
def _tally(ids: Ids, order: Ids) -> tuple[Ids, Ids, Ids]:
    found, inverse, counts, count = np.empty_like(ids), np.empty_like(ids), np.zeros_like(ids), 0
    for at in order:
        if not count or found[count - 1] != ids[at]:
            found[count] = ids[at]
            count += 1
        inverse[at] = count - 1
        counts[count - 1] += 1
    return found[:count], inverse, counts[:count]


@compiled
def _hold(
    records: Array, slots: Ids, edges: Ids, firsts: Ids, turn: int, step: int, now: float
) -> tuple[Ids, int]:
    places = np.empty(len(slots), np.int64)
    count = misses = 0
    for feature in range(len(firsts)):
        for i in range(edges[feature], edges[feature + 1]):
            if slots[i] == ABSENT:
                misses += 1
                continue
            place = firsts[feature] + slots[i]
            slot = records[place]
            if slot["held"] != turn:
                slot["held"] = turn
                slot["heat"] = min(slot["heat"] + 1, _MAX_HEAT)
                if step >= 0:
                    slot["seen_step"] = step
                    slot["seen_time"] = now
                    slot["dirty"] = True
                places[count] = place
                count += 1
    return places[:count], misses


@compiled
def _mark_updated(records: Array, unsent: Mask, places: Ids) -> None:
    for place in places:
        if records[place]["live"]:
            records[place]["dirty"] = True
            unsent[place] = True


@compiled
def _choose(records: Array, spare: Ids, hand: int, count: int, turn: int) -> tuple[Ids, int, int]:
    chosen = np.empty(count, np.int64)
    found, left = 0, len(spare)
    while found < count:
        if left:
            left -= 1
            candidate = spare[left]
            if records[candidate]["live"]:  # the hand has taken it meanwhile
                continue
        else:
            candidate, hand = hand, (hand + 1) % len(records)
        slot = records[candidate]
        if slot["held"] == turn:
            continue
        if slot["live"] and slot["heat"]:
            slot["heat"] -= 1
            continue
        slot["held"] = turn
        chosen[found] = candidate
        found += 1
    return chosen, left, hand


@compiled
def _cold(records: Array, hand: int, count: int, turn: int) -> Ids:
    cold, found = np.empty(count, np.int64), 0
    for passed in range((_MAX_HEAT + 1) * len(records)):
        if found == count:
            break
        laps, candidate = passed // len(records), (hand + passed) % len(records)
        slot = records[candidate]
        if slot["held"] != turn and slot["live"] * slot["heat"] == laps:
            cold[found] = candidate
            found += 1
    return cold[:found]


@compiled
def _occupy(records: Array, slots: Ids, ids: Ids, steps: Ids, times: Array, filed: Ids) -> None:
    for i in range(len(slots)):
        slot = records[slots[i]]
        slot["id"] = ids[i]
        slot["seen_step"] = steps[i]
        slot["seen_time"] = times[i]
        slot["filed"] = filed[i]
        slot["heat"] = 0
        slot["live"] = True


@compiled
def _vacate(records: Array, unsent: Mask, slots: Ids) -> tuple[Ids, Mask]:
    ids, was_unsent = np.empty(len(slots), np.int64), np.empty(len(slots), np.bool_)
    count = 0
    for i in slots:
        slot = records[i]
        if slot["live"]:
            ids[count], was_unsent[count] = slot["id"], unsent[i]
            count += 1
        slot["live"] = slot["dirty"] = unsent[i] = False
    return ids[:count], was_unsent[:count]
