"""Whether a folder has the files of all ranks, when each rank saved without regard to the others.

Such files record no count of ranks. So the first two files of a job of three ranks can equal, byte
for byte, the whole checkpoint of a smaller model, and only the user can rule that out.
"""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ps_core.errors import InvalidInputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankFiles:
    folder: Path
    pattern: str
    """What the files are named like."""
    places: Collection[tuple[int, int]]
    """Each file's rank, and which of the `parts` of the model it holds. Both count from 0."""
    parts: int
    shows_last_rank: bool
    """Some tensor is spread over all of these ranks, and visibly ends with the last."""

    def check(self, expected: int | None) -> None:
        """Raise if files may well be missing. `expected` is how many the user says were saved."""
        count, ranks = len(self.places), 1 + max(rank for rank, _ in self.places)
        found = f"{str(self.folder)!r} has {count} of the files {self.pattern}"
        cure = f"pass --files {count} if the save wrote no more, or else fetch the rest"
        if expected is not None:
            if expected != count:
                raise InvalidInputError(
                    f"{found}, but --files says {expected}; give exactly the files of one save"
                )
        elif count < ranks * self.parts:
            grid = ((rank, part) for rank in range(ranks) for part in range(self.parts))
            rank, part = next(place for place in grid if place not in self.places)
            which = f" for part {part + 1} of {self.parts}" * (self.parts > 1)
            raise InvalidInputError(
                f"{found}, and none of rank {rank}{which}, which is right only if that rank had "
                f"nothing to save; {cure}"
            )
        elif ranks % 2 and not self.shows_last_rank:
            # Nearly every job has an even number of ranks, and this is how it looks without one.
            raise InvalidInputError(
                f"{found}, and they do not show that rank {ranks - 1} was the job's last; {cure}"
            )
        else:
            logger.warning(
                "%s, which do not record how many ranks saved. If the job had more than %d, rows "
                "or tables are missing; --files N checks the count",
                found,
                ranks,
            )
