"""`SSDTable`: what a user says about one SSD-backed table."""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real

import numpy as np
import xxhash

from ps_core import limits
from ps_core.arrays import Array, Ids, mix
from ps_core.errors import InvalidInputError
from ps_core.names import check_name

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class SSDTable:
    """One SSD-backed table. If it is sharded, the ranks divide `cache_rows` and `max_rows`."""

    name: str
    dim: int
    cache_rows: int
    """How many rows stay in memory. It must hold the distinct ids of a batch."""
    _: KW_ONLY
    init_range: tuple[float, float] = (-0.01, 0.01)
    """New rows are uniform in this range."""
    admit_after: int = 1
    """An id gets a row once training has looked it up this many times."""
    expire_steps: int | None = None
    """A row is deleted once training has not seen it for this many steps."""
    expire_seconds: float | None = None
    """A row is deleted once training has not seen it for this long, by the wall clock."""
    max_rows: int | None = None
    """Past this, the rows that have gone unseen for longest are deleted."""

    def __post_init__(self) -> None:
        check_name(self.name, "table")
        counts = {"dim": self.dim, "cache_rows": self.cache_rows, "admit_after": self.admit_after}
        optional = {"expire_steps": self.expire_steps, "max_rows": self.max_rows}
        counts |= {name: value for name, value in optional.items() if value is not None}
        for name, value in counts.items():
            self._require(isinstance(value, Integral) and value > 0, name, "a positive integer")
        self._require(self.dim <= limits.DIM, "dim", f"at most {limits.DIM}")
        seconds = 1 if self.expire_seconds is None else self.expire_seconds
        self._require(isinstance(seconds, Real) and seconds > 0, "expire_seconds", "positive")
        ends = tuple(self.init_range) if np.iterable(self.init_range) else ()
        ordered = len(ends) == 2 and -math.inf < ends[0] <= ends[1] < math.inf
        self._require(ordered, "init_range", "a finite (low, high)")

    def _require(self, holds: bool, name: str, rule: str) -> None:
        if not holds:
            raise InvalidInputError(
                f"table {self.name!r}: {name} must be {rule}, not {getattr(self, name)!r}"
            )

    @property
    def expires(self) -> bool:
        return bool(self.expire_steps or self.expire_seconds or self.max_rows)

    def initial_rows(self, ids: Ids, seed: int = 0) -> Array:
        """What new rows hold, in float32: a function of the seed, the name and the id alone."""
        salt = np.uint64(xxhash.xxh3_64_intdigest(self.name.encode(), seed % 2**64))
        # One SplitMix64 stream a row, of which each word gives two values of 24 bits.
        counters = np.arange(1, (self.dim + 1) // 2 + 1, dtype=np.uint64) * _GOLDEN
        words = mix(mix(ids.view(np.uint64) ^ salt)[:, None] + counters)
        fractions = (words.view(np.uint32)[:, : self.dim] >> 8).astype(np.float32)
        low, high = self.init_range
        fractions *= np.float32((high - low) / 2**24)
        fractions += np.float32(low)
        return fractions
