"""Finding where a source and a server differ, by digests, without moving the rows."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ps_client.client import Client
from ps_client.source import RowSource
from ps_core import limits
from ps_core.arrays import MAX_ID, NO_IDS, Ids, is_among
from ps_core.digest import Hashes, IdRange, range_digests, row_hashes
from ps_core.v1 import service_pb2 as rpc

_ROWS_PER_RANGE = 256
_ROWS_PER_STRETCH = 1 << 16


def differing_ids(
    client: Client, source: RowSource, *, state: bool = False, snapshot: str | None = None
) -> Iterator[Ids]:
    """Yield the ids in the source's range whose rows differ, or that only one side has.

    Equal tables cost 24 bytes for each 256 rows, and a range that differs 16 bytes a row. Neither
    side should change meanwhile.
    """
    selection = client._selection(source.schema.name, source.columns, state, snapshot)
    whole = source.id_range
    first = whole.first
    while first <= whole.last:
        ids = source.ids_from(first, _ROWS_PER_STRETCH)
        last = int(ids[-1]) if len(ids) == _ROWS_PER_STRETCH else min(whole.last, MAX_ID)
        stretch = replace(whole, first=first, last=last)
        yield from _compare(client, selection, stretch, *_hash_source(source, ids, state))
        first = last + 1


def _hash_source(source: RowSource, ids: Ids, state: bool) -> tuple[Ids, Hashes]:
    step = max(limits.BATCH_BYTES // source.schema.row_bytes, 1)
    found, hashes = [NO_IDS], [np.empty(0, np.uint64)]
    for start in range(0, len(ids), step):
        batch = source.read(ids[start : start + step])
        found.append(batch.ids)
        hashes.append(row_hashes(batch if state else batch.without_state()))
    order = np.argsort(np.concatenate(found))
    return np.concatenate(found)[order], np.concatenate(hashes)[order]


def _compare(
    client: Client, selection: rpc.Selection, stretch: IdRange, ids: Ids, hashes: Hashes
) -> Iterator[Ids]:
    starts = np.append(np.int64(stretch.first), ids[_ROWS_PER_RANGE::_ROWS_PER_RANGE])
    our_sums, our_counts = range_digests(ids, hashes, starts)
    sums, counts = client._reader.digests(selection, starts, stretch)
    unequal = np.concatenate(([False], (sums != our_sums) | (counts != our_counts), [False]))
    # Neighbouring ranges that differ are looked into together.
    for low, high in np.flatnonzero(unequal[1:] != unequal[:-1]).reshape(-1, 2).tolist():
        last = int(starts[high]) - 1 if high < len(starts) else stretch.last
        ours = slice(low * _ROWS_PER_RANGE, high * _ROWS_PER_RANGE)
        our_ids, our_hashes = ids[ours], hashes[ours]
        matched = np.zeros(len(our_ids), bool)
        scope = replace(stretch, first=int(starts[low]), last=last)
        for their_ids, their_hashes in client._reader.row_hashes(selection, scope):
            shared = is_among(their_ids, our_ids)
            positions = np.searchsorted(our_ids, their_ids[shared])
            matched[positions] = our_hashes[positions] == their_hashes[shared]
            if not shared.all():
                yield their_ids[~shared]
        if not matched.all():
            yield our_ids[~matched]
