"""Merging streams of batches that ascend by id, as those of shards or of a backup's layers do."""

from collections.abc import Iterable, Iterator

import numpy as np

from ps_core.arrays import is_among
from ps_core.batch import RowBatch


def merge(streams: Iterable[Iterator[RowBatch]]) -> Iterator[RowBatch]:
    """One ascending stream with each id once. The last stream that has a row or a delete wins."""
    sources = [filter(_size, stream) for stream in streams]
    held = {source: batch for source in sources if (batch := next(source, None)) is not None}
    while held:
        # Streams ascend, so no later batch has an id up to the lowest of the held batches' last.
        bound = min(max((*batch.ids[-1:], *batch.deleted[-1:])) for batch in held.values())
        heads = []
        for source, batch in list(held.items()):
            rows, gone = (
                np.searchsorted(ids, bound, "right") for ids in (batch.ids, batch.deleted)
            )
            heads.append(batch.take(slice(rows), batch.deleted[:gone]))
            held[source] = batch.take(slice(rows, None), batch.deleted[gone:])
        yield _net(list(filter(_size, heads)))
        for source in [source for source, rest in held.items() if not _size(rest)]:
            if (following := next(source, None)) is None:
                del held[source]
            else:
                held[source] = following


def without_deletes(batches: Iterable[RowBatch]) -> Iterator[RowBatch]:
    """Only the rows. A batch that has none is left out."""
    return (batch.take(slice(None)) for batch in batches if len(batch))


def _size(batch: RowBatch) -> int:
    return len(batch) + len(batch.deleted)


def _net(batches: list[RowBatch]) -> RowBatch:
    if len(batches) == 1:
        return batches[0]
    if patched := _patched(*batches):
        return patched
    net = RowBatch.coalesce(batches)
    ascends = (net.ids[1:] > net.ids[:-1]).all()
    return net.take(slice(None) if ascends else np.argsort(net.ids), np.sort(net.deleted))


def _patched(base: RowBatch, *changes: RowBatch) -> RowBatch | None:
    """The net effect without sorting, if the changes only replace rows, as training's mostly do."""
    if any(len(each.deleted) or not is_among(each.ids, base.ids).all() for each in changes):
        return None
    net = base.copy()
    for each in changes:
        at = np.searchsorted(base.ids, each.ids)
        net.rows[at], net.steps[at] = each.rows, each.steps
        for name, values in net.state.items():
            values[at] = each.state[name]
        if net.raw_ids is not None and each.raw_ids is not None:
            net.raw_ids[at] = each.raw_ids
    return net
