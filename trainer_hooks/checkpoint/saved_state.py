"""`SavedState`: reads what the ranks of a run saved besides the model."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ps_client.sources.source import Source
from ps_core.arrays import Array
from ps_core.digest import IdRange
from ps_core.errors import ConflictError, CorruptionError
from trainer_hooks.base.part import TRAINER_STATE
from trainer_hooks.stream import state_codec, state_rows
from trainer_hooks.stream.state_rows import FORMAT, RANK_BITS, WIDTH, Header, rows_for


@dataclass(frozen=True)
class SavedState:
    """The state of all the ranks of a run at one step, in a snapshot or in the live model."""

    source: Source
    world_size: int

    @staticmethod
    def is_kept(source: Source) -> bool:
        return TRAINER_STATE in source.tables and not source.tables[TRAINER_STATE].leftover

    @staticmethod
    def find(source: Source, step: int) -> "SavedState | None":
        """None unless every rank saved its state at just this step."""
        (first,) = _headers(source, [0])
        if first.format > FORMAT:
            raise ConflictError(
                f"the trainer's state is of format {first.format}, and this version reads up to "
                f"format {FORMAT}; upgrade raw-embedding-streaming"
            )
        found = {header[:3] for header in _headers(source, list(range(first.world_size or 1)))}
        if first.format and found == {(first.format, step, first.world_size)}:
            return SavedState(source, first.world_size)
        return None

    def differs_from(self, other: Source) -> bool:
        ranks = list(range(self.world_size))
        return _headers(self.source, ranks) != _headers(other, ranks)

    def of_rank(self, rank: int) -> dict[str, Any]:
        (header,) = _headers(self.source, [rank])
        small = self._read(rank, 1, header.length)
        sizes = state_codec.large_sizes(small) if header.format > 1 else []
        places = zip(state_rows.first_rows(sizes), sizes, strict=True)
        large = [self._read(rank, row, size) for row, size in places]
        if state_rows.checksum([small, *large]) != header.checksum:
            raise CorruptionError(f"the stored state of rank {rank} is damaged or has changed")
        return state_codec.decode(small, large)

    def _read(self, rank: int, row: int, size: int) -> Array:
        first, rows = (rank << RANK_BITS) + row, np.zeros((rows_for(size), WIDTH), np.uint8)
        scope = IdRange(first, first + len(rows) - 1)
        for batch in self.source.rows(TRAINER_STATE, scope) if size else ():
            rows[batch.ids - first] = batch.rows
        return rows.reshape(-1)[:size]


def _headers(source: Source, ranks: list[int]) -> list[Header]:
    got = source.get(TRAINER_STATE, np.array(ranks, np.int64) << RANK_BITS)
    return [*map(Header.of, got.rows), *[Header()] * len(got.deleted)]
