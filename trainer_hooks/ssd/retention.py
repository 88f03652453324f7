"""When an id gets a row, and when it loses it."""

from collections.abc import Iterator

import numpy as np

from ps_core.arrays import Array, Ids, Mask
from trainer_hooks.ssd.keyspace import Keyspace, filed_under
from trainer_hooks.ssd.table import SSDTable


def admit(
    table: SSDTable, sightings: Keyspace, ids: Ids, occurrences: Ids, seen: tuple[int, float]
) -> Mask:
    """Count these distinct ids, which have no row, and say which of them now get one.

    The counts are exact and on disk. A sketch would be smaller, but would admit by chance, and
    differently under each world size.
    """
    if table.admit_after == 1 and not sightings.count:
        return np.ones(len(ids), bool)
    records, found = sightings.get(ids)
    filed = filed_under(records, found)
    records["count"] += occurrences
    records["seen_step"], records["seen_time"] = seen
    admitted: Mask = records["count"] >= table.admit_after
    sightings.put(ids[~admitted], records[~admitted], filed[~admitted])
    sightings.delete(ids[admitted & found], filed[admitted & found])
    return admitted


def overdue(
    table: SSDTable, keyspace: Keyspace, shards: int, step: int, now: float
) -> Iterator[Array]:
    """Pages of the `AGE` entries that have expired, from an indexed keyspace that is up to date."""
    excess = (keyspace.count or 0) - -(-table.max_rows // shards) if table.max_rows else 0
    for ages in keyspace.oldest():
        due = np.arange(len(ages)) < excess
        if table.expire_steps:
            due |= ages["seen_step"] <= step - table.expire_steps
        if table.expire_seconds:
            due |= ages["seen_time"] <= now - table.expire_seconds
        yield ages[due]
        if not due[-1]:
            return
        excess -= int(np.count_nonzero(due))
