"""Whether a folder has the files of all ranks, when no index lists those files.

No such file records the number of ranks. So the first two files of a job of three ranks can equal,
byte for byte, the whole checkpoint of a smaller model, and only the user can rule that out.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ps_core.errors import InvalidInputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankFiles(ABC):
    folder: Path
    count: int
    pattern: ClassVar[str]
    cure: ClassVar[str]
    """How to save a checkpoint that lists its own files."""

    def check(self, expected: int | None, prefix: str) -> None:
        """Raise if files may well be missing. `expected` is how many the user says were saved.

        Only the keys under `prefix` matter, because each rank has its own optimizer state.
        """
        if expected not in (None, self.count):
            raise InvalidInputError(
                f"{self}, but --files says {expected}; give exactly the files of one save"
            )
        if expected is None and (doubt := self._doubt(prefix)):
            raise InvalidInputError(
                f"{self}, and {doubt}; pass --files with the number that the save wrote, usually "
                f"one for each rank of the job, or save it again {self.cure}"
            )

    def __str__(self) -> str:
        return f"{str(self.folder)!r} has {self.count} of the ranks' files {self.pattern}"

    @abstractmethod
    def _doubt(self, prefix: str) -> str | None:
        """Why files seem to be missing, or None if they do not."""


@dataclass(frozen=True)
class MetadataFiles(RankFiles):
    """These record each tensor's full shape, which exposes a lost share when the tensor is read."""

    keys_by_rank: Mapping[int, Collection[str]]
    """The keys of each rank's `state_dict`, including tensors of which that rank has no share."""
    saved_keys: Collection[str]
    pattern = "__*.metadata"
    cure = "with use_collectives=True"

    def _doubt(self, prefix: str) -> str | None:
        models = [
            {key for key in self.keys_by_rank.get(rank, ()) if key.startswith(prefix)}
            for rank in range(max(self.keys_by_rank) + 1)
        ]
        if lost := set[str]().union(*models).difference(self.saved_keys):
            return f"none of them holds the model's {min(lost)!r}, so a rank's files are missing"
        if len(models) == 1 or any(model != models[0] for model in models):
            return "another rank may have saved further tensors"
        return None


@dataclass(frozen=True)
class SafetensorsFiles(RankFiles):
    """These record no full shapes, so they can show that files are lost, but not that none are."""

    places: Collection[tuple[int, int]]
    """Each file's rank, and which of the `parts` of the model it holds. Both count from 0."""
    parts: int
    shows_last_rank: bool
    """Some tensor is spread over all of these ranks, and seems to end with the last."""
    pattern = "*.safetensors"
    cure = "with enable_consolidation=True"

    def check(self, expected: int | None, prefix: str) -> None:
        super().check(expected, prefix)
        if expected is None:
            logger.warning(
                "%s, which do not record how many ranks saved. If the job had more than %d, rows "
                "or tables are missing; --files N checks the count",
                self,
                self._ranks,
            )

    @property
    def _ranks(self) -> int:
        return 1 + max(rank for rank, _ in self.places)

    def _doubt(self, prefix: str) -> str | None:
        for rank, part in ((r, p) for r in range(self._ranks) for p in range(self.parts)):
            if (rank, part) not in self.places:
                which = f" for part {part + 1} of {self.parts}" * (self.parts > 1)
                return f"none of rank {rank}{which}, which is right only if it had nothing to save"
        # Nearly every job has an even number of ranks, and this is how it looks without one.
        if self._ranks % 2 and not self.shows_last_rank:
            return f"they do not show that rank {self._ranks - 1} was the job's last"
        return None
