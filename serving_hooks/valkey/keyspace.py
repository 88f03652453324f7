"""`Keyspace`: writes to Valkey in such a way that lost writes are noticed and can be repeated.

Valkey replicates asynchronously, so a failover loses the last writes of one primary. Each partition
therefore has a stamp, which changes atomically with every write to it, and a write is refused
unless the stamp is the one that we left. A partition also holds a cursor up to which it has all.
What survives a failover is an earlier state of both, so replaying from the oldest cursor mends it.

A stamp is `SESSION:COUNT`. Each recovery begins a later session, which fences an older process.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from ps_core.arrays import Array, Ids
from ps_core.errors import FencedError, PSError
from ps_core.keys import split_bytes
from serving_hooks.valkey.keys import KeyScheme

STATE, META, TABLES = "state", "meta", "tables"
"""Hashes other than rows. Each partition has the first; only partition 0 has the others."""

_DECIMAL_ID = "S20"
_FIELDS_PER_READ = 1 << 18

# KEYS[1] is the state. ARGV is the old stamp, the new one, and records as `Edits.records` makes
# them: in one string, since redis-py spends longer on an argument than Valkey does on a row.
_SCRIPT = """
local stamp = redis.call('HGET', KEYS[1], 'stamp') or ''
if stamp ~= ARGV[1] then return stamp end
local records, at = ARGV[3], 1
while at <= #records do
  local key, length, width, size, start = struct.unpack('<I4I4I4I4', records, at)
  local field = string.sub(records, start, start + length - 1)
  at = start + width + size
  if size > 0 then redis.call('HSET', KEYS[key], field, string.sub(records, start + width, at - 1))
  elseif length > 0 then redis.call('HDEL', KEYS[key], field)
  else redis.call('UNLINK', KEYS[key]) end
end
redis.call('HSET', KEYS[1], 'stamp', ARGV[2])
return ARGV[2]
"""


class LostWritesError(PSError):
    """A partition is not as we left it."""

    transient = True


@dataclass(frozen=True)
class Edits:
    """Edits to the hashes of one name. An empty value deletes a field, an empty field the hash."""

    name: str
    partitions: Ids
    fields: Array
    """A byte string for each partition given."""
    values: Array
    """A row of bytes for each."""

    @staticmethod
    def alike(name: str, partitions: Ids, field: str, value: str) -> "Edits":
        row = np.frombuffer(value.encode(), np.uint8)
        count = len(partitions)
        return Edits(name, partitions, np.full(count, field.encode()), np.tile(row, (count, 1)))

    def records(self, key: int) -> list[bytes]:
        """The key's number, the field's length and padded width, the value's size, then both."""
        header = np.empty((len(self.fields), 4), "<u4")
        header[:] = key, 0, self.fields.itemsize, self.values.shape[1]
        header[:, 1] = np.strings.str_len(self.fields)
        parts = (header.view(np.uint8), self.fields[:, None].view(np.uint8), self.values)
        return split_bytes(np.hstack(parts))


@dataclass(frozen=True)
class Resumption:
    cursor: str | None
    copy: bool
    """The cursor does not cover what Valkey holds. It only tells the server what we once had."""


class Keyspace:
    """One thread uses it. After `LostWritesError`, call `recover` before anything else."""

    def __init__(self, scheme: KeyScheme, selection: str, live: bool) -> None:
        """`selection` says what is followed. A cursor is good only for the same."""
        self.losses = 0
        self._live = live
        self.scheme = scheme
        self.valkey: Any = None
        self._selection = selection if live else f"{selection} at snapshots"
        self._all = np.arange(scheme.partitions)
        self._prefixes = [scheme.key(partition, "") for partition in range(scheme.partitions)]
        self._stamps: list[bytes] = []
        self._session = 0
        self._count = 0

    def recover(self) -> Resumption:
        """Begin a session, and say from where to follow so that every partition ends up exact."""
        if stored := self.valkey.hget(self._prefixes[0] + META, "layout"):
            self.scheme.check_stored(stored)
        states = self._each_partition("HMGET", STATE, "stamp", "saved", "cursor", "selection")
        self._stamps = [stamp or b"" for stamp, *_ in states]
        self._check_fence(self._stamps)
        sessions = {_session_of(stamp) for stamp in self._stamps}
        cursors = [(int(saved), cursor.decode()) for _, saved, cursor, _ in states if cursor]
        cursor = min(cursors)[1] if cursors else None
        # Counts of different sessions do not say which cursor is older.
        whole = len(sessions) == 1 and all(state[3] == self._selection.encode() for state in states)
        # A switch sends only the difference between two snapshots, so all must be at the first.
        whole &= self._live or len({cursor for _, cursor in cursors}) == 1

        self._session = max(time.time_ns() // 1000, max(sessions) + 1)
        # Replaying takes the other partitions back in time, so their cursors go back first.
        self.write(
            [
                self.entry(META, "layout", self.scheme.describe()),
                *self._saving(cursor or "", self._selection if whole else ""),
            ]
        )
        return Resumption(cursor, copy=not whole)

    def save(self, cursor: str | None, whole: bool) -> None:
        """Record that all up to `cursor` is written. This also checks every partition."""
        self.write(self._saving(cursor or "", self._selection if whole else ""))

    def entry(self, name: str, field: str, value: str) -> Edits:
        return Edits.alike(name, self._all[:1], field, value)

    def removal(self, name: str) -> Edits:
        return Edits.alike(name, self._all, "", "")

    def rows(self, name: str, ids: Ids, values: Array) -> Edits:
        return Edits(name, self.scheme.partition_of(ids), ids.astype(_DECIMAL_ID), values)

    def deletes(self, name: str, ids: Ids) -> Edits:
        return self.rows(name, ids, np.empty((len(ids), 0), np.uint8))

    def write(self, edits: Sequence[Edits]) -> None:
        """Apply edits in order, in one script call a partition. It may be repeated if it fails."""
        if not (edits := [edit for edit in edits if len(edit.partitions)]):
            return
        names = list(dict.fromkeys([STATE, *(edit.name for edit in edits)]))
        numbers = {name: number for number, name in enumerate(names, start=1)}
        partitions = np.concatenate([edit.partitions for edit in edits])
        records = chain.from_iterable(edit.records(numbers[edit.name]) for edit in edits)
        ordered = np.fromiter(records, object)[np.argsort(partitions, kind="stable")].tolist()
        sizes = np.bincount(partitions)
        touched, ends = np.flatnonzero(sizes).tolist(), np.cumsum(sizes).tolist()

        stamp = f"{self._session}:{self._count + 1}".encode()
        pipeline = self.valkey.pipeline(transaction=False)
        for at in touched:
            keys = [self._prefixes[at] + name for name in names]
            own = b"".join(ordered[ends[at] - sizes[at] : ends[at]])
            pipeline.execute_command(
                "EVAL", _SCRIPT, len(keys), *keys, self._stamps[at], stamp, own
            )
        answers = _execute(pipeline)
        # A partition that took this write in an earlier attempt answers with the new stamp too.
        if wrong := [at for at, answer in zip(touched, answers, strict=True) if answer != stamp]:
            self._check_fence(answers)
            self.losses += 1
            raise LostWritesError(
                f"Valkey has lost writes to {len(wrong)} of {self.scheme.partitions} partitions; "
                "sending them again"
            )
        self._count += 1
        for at in touched:
            self._stamps[at] = stamp

    def tables(self) -> list[str]:
        return [name.decode() for name in self.valkey.hkeys(self._prefixes[0] + TABLES)]

    def groups(self, name: str) -> list[list[int]]:
        """The partitions that have rows under `name`, in groups that are small enough to read."""
        lengths = np.array(self._each_partition("HLEN", name))
        filled = np.flatnonzero(lengths)
        group = np.cumsum(lengths[filled]) // _FIELDS_PER_READ
        return [filled[group == number].tolist() for number in np.unique(group)]

    def ids(self, name: str, partitions: list[int]) -> Ids:
        # Not HSCAN, which could skip fields if a failover came between two of its pages.
        pipeline = self.valkey.pipeline(transaction=False)
        for partition in partitions:
            pipeline.hkeys(self._prefixes[partition] + name)
        fields = [np.array(each, _DECIMAL_ID) for each in _execute(pipeline)]
        return np.concatenate(fields).astype(np.int64)

    def _saving(self, cursor: str, selection: str) -> list[Edits]:
        state = {"cursor": cursor, "selection": selection, "saved": str(self._count)}
        return [Edits.alike(STATE, self._all, field, value) for field, value in state.items()]

    def _each_partition(self, command: str, name: str, *arguments: str) -> list[Any]:
        pipeline = self.valkey.pipeline(transaction=False)
        for prefix in self._prefixes:
            pipeline.execute_command(command, prefix + name, *arguments)
        return _execute(pipeline)

    def _check_fence(self, stamps: Sequence[bytes]) -> None:
        if self._session and max(map(_session_of, stamps)) > self._session:
            raise FencedError(
                f"a newer ps-valkey now writes namespace {self.scheme.namespace!r}; "
                "run only one for each namespace"
            )


def _session_of(stamp: bytes) -> int:
    return int(stamp.partition(b":")[0] or 0)


def _execute(pipeline: Any) -> list[Any]:
    # Left to raise by itself, a pipeline would quote the command, rows and all.
    answers: list[Any] = pipeline.execute(raise_on_error=False)
    for answer in answers:
        if isinstance(answer, Exception):
            raise answer
    return answers
