"""Finding where a source and some shards differ, by digests, without moving the rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ps_client.connection import Endpoint
from ps_client.row_source import RowSource
from ps_core import limits
from ps_core.arrays import MAX_ID, NO_IDS, Ids, is_among
from ps_core.digest import Hashes, IdRange, range_digests, row_hashes
from ps_core.v1 import service_pb2 as rpc

_ROWS_PER_RANGE = 256
_ROWS_PER_STRETCH = 1 << 16


class Digests:
    def __init__(
        self,
        shards: Sequence[Endpoint],
        timeout: float,
        each: Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]] = map,
    ) -> None:
        """`each` is like `map`, and may ask the shards side by side."""
        self._shards = shards
        self._timeout = timeout
        self._each = each

    def of_ranges(
        self, selection: rpc.Selection, starts: Ids, scope: IdRange
    ) -> tuple[Hashes, Ids]:
        """The digest and row count of each range. The last range ends with `scope`."""
        sums, counts = np.zeros(len(starts), np.uint64), np.zeros(len(starts), np.int64)
        for skipped, answer in self._calls(selection, starts, scope):
            sums[skipped:] += np.frombuffer(answer.hashes, np.uint64)
            counts[skipped:] += np.frombuffer(answer.counts, np.int64)
        return sums, counts

    def count(self, selection: rpc.Selection, scope: IdRange) -> int:
        calls = self._calls(selection, np.array([scope.first]), scope, only_counts=True)
        return sum(int(np.frombuffer(answer.counts, np.int64)[0]) for _, answer in calls)

    def compare(
        self,
        selection: rpc.Selection,
        source: RowSource,
        scope: IdRange,
        own: Callable[[Ids], Ids | slice] = lambda ids: slice(None),
    ) -> Iterator[tuple[IdRange, Iterator[Ids]]]:
        """Stretch by stretch, the ids whose rows differ, or that only one side has.

        `own` gives the positions of the ids that belong on these shards.
        """
        first = scope.first
        while first <= scope.last:
            ids = source.ids_from(first, _ROWS_PER_STRETCH)
            last = int(ids[-1]) if len(ids) == _ROWS_PER_STRETCH else min(scope.last, MAX_ID)
            stretch = replace(scope, first=first, last=last)
            ours = _hash_source(source, ids[own(ids)], selection.with_state)
            yield stretch, self._differing(selection, stretch, *ours)
            first = last + 1

    def _differing(
        self, selection: rpc.Selection, stretch: IdRange, ids: Ids, hashes: Hashes
    ) -> Iterator[Ids]:
        starts = np.append(np.int64(stretch.first), ids[_ROWS_PER_RANGE::_ROWS_PER_RANGE])
        our_sums, our_counts = range_digests(ids, hashes, starts)
        sums, counts = self.of_ranges(selection, starts, stretch)
        unequal = np.concatenate(([False], (sums != our_sums) | (counts != our_counts), [False]))
        # Neighbouring ranges that differ are looked into together.
        for low, high in np.flatnonzero(unequal[1:] != unequal[:-1]).reshape(-1, 2).tolist():
            last = int(starts[high]) - 1 if high < len(starts) else stretch.last
            ours = slice(low * _ROWS_PER_RANGE, high * _ROWS_PER_RANGE)
            our_ids, our_hashes = ids[ours], hashes[ours]
            matched = np.zeros(len(our_ids), bool)
            scope = replace(stretch, first=int(starts[low]), last=last)
            for their_ids, their_hashes in self._of_rows(selection, scope):
                shared = is_among(their_ids, our_ids)
                positions = np.searchsorted(our_ids, their_ids[shared])
                matched[positions] = our_hashes[positions] == their_hashes[shared]
                if not shared.all():
                    yield their_ids[~shared]
            if not matched.all():
                yield our_ids[~matched]

    def _of_rows(self, selection: rpc.Selection, scope: IdRange) -> Iterator[tuple[Ids, Hashes]]:
        """The id and hash of each row, in pieces and in no order."""
        starts = np.array([scope.first], np.int64)
        for _, answer in self._calls(selection, starts, scope, each_row=True):
            yield np.frombuffer(answer.ids, np.int64), np.frombuffer(answer.hashes, np.uint64)

    def _calls(
        self,
        selection: rpc.Selection,
        starts: Ids,
        scope: IdRange,
        *,
        each_row: bool = False,
        only_counts: bool = False,
    ) -> Iterator[tuple[int, rpc.DigestResponse]]:
        """Yield each answer, with the index in `starts` of the first range that it covers."""

        def ask(job: tuple[Endpoint, int]) -> tuple[int, rpc.DigestResponse]:
            shard, first = job
            skipped = int(np.searchsorted(starts, first, side="right")) - 1
            request = rpc.DigestRequest(
                selection=selection,
                starts=np.append(np.int64(first), starts[skipped + 1 :]).tobytes(),
                last=min(scope.last, MAX_ID),
                modulus=scope.modulus,
                remainder=scope.remainder,
                each_row=each_row,
                only_counts=only_counts,
            )
            return skipped, shard.call("Digest", request, self._timeout)

        jobs = [(shard, int(starts[0])) for shard in self._shards]
        while jobs:
            answers = list(self._each(ask, jobs))
            yield from answers
            pairs = zip(jobs, answers, strict=True)
            jobs = [(shard, a.next) for (shard, _), (_, a) in pairs if a.HasField("next")]


def _hash_source(source: RowSource, ids: Ids, state: bool) -> tuple[Ids, Hashes]:
    step = max(limits.BATCH_BYTES // source.schema.row_bytes, 1)
    found, hashes = [NO_IDS], [np.empty(0, np.uint64)]
    for start in range(0, len(ids), step):
        batch = source.read(ids[start : start + step])
        found.append(batch.ids)
        hashes.append(row_hashes(batch if state else batch.without_state()))
    order = np.argsort(np.concatenate(found))
    return np.concatenate(found)[order], np.concatenate(hashes)[order]
