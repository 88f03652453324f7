"""Which shard holds an id. This is part of the wire and stored formats, and never changes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ps_core.arrays import Ids, as_ids, mix
from ps_core.errors import InvalidInputError

_BUCKET_BITS = 14
BUCKETS = 1 << _BUCKET_BITS


@dataclass(frozen=True)
class Placement:
    """Ids hash to a fixed set of buckets, and each shard holds a consecutive range of those."""

    buckets: tuple[int, ...] = (BUCKETS,)
    """How many buckets each shard holds."""

    def __post_init__(self) -> None:
        if sum(self.buckets) != BUCKETS or min(self.buckets) < 1:
            raise InvalidInputError(
                f"shards must share {BUCKETS} buckets and hold at least one each; "
                "use fewer shards, or capacities that differ less"
            )

    @staticmethod
    def by_capacity(capacities: Sequence[float]) -> "Placement":
        if not capacities or not all(0 < capacity < math.inf for capacity in capacities):
            raise InvalidInputError(f"capacities must be positive numbers, not {capacities}")
        shares = np.cumsum([0, *capacities], dtype=np.float64)
        return Placement(
            tuple(np.diff(np.rint(shares / shares[-1] * BUCKETS)).astype(int).tolist())
        )

    def __len__(self) -> int:
        return len(self.buckets)

    def bucket_of(self, ids: Any) -> Ids:
        return (mix(as_ids(ids).view(np.uint64)) >> np.uint64(64 - _BUCKET_BITS)).view(np.int64)

    def shard_of(self, ids: Any) -> Ids:
        return self._shard_by_bucket[self.bucket_of(ids)]

    def split(self, ids: Ids) -> Sequence[Ids | slice]:
        """For each shard, the positions of its ids, in their order."""
        if len(self) == 1:
            return [slice(None)]
        shards = self.shard_of(ids).astype(np.uint16)  # which NumPy sorts by radix
        ends = np.cumsum(np.bincount(shards, minlength=len(self)))
        return np.split(np.argsort(shards, kind="stable"), ends[:-1])

    @cached_property
    def _shard_by_bucket(self) -> Ids:
        return np.repeat(np.arange(len(self)), self.buckets)
