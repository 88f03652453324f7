"""Whether a folder has the files of all ranks, when no index lists those files.

No such file records the number of ranks. So the first two files of a job of three ranks can equal,
byte for byte, the whole checkpoint of a smaller model, and only the user can rule that out. A short
last share proves nothing either, since TorchRec can cut ten rows into shares of 3, 3, 2 and 2.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ps_core.errors import InvalidInputError


@dataclass(frozen=True)
class RankFiles:
    folder: Path
    pattern: str
    """The files are named like this."""
    count: int
    cure: str
    """How to save a checkpoint that lists its own files."""
    keys_by_rank: Mapping[int, Collection[str]] = field(default_factory=dict)
    """The keys of each rank's `state_dict`, including tensors of which that rank has no share.

    Only `__*.metadata` files record these keys. They also record each tensor's full shape, which
    exposes a lost share when the tensor is read.
    """
    saved_keys: Collection[str] = ()

    def check(self, expected: int | None, prefix: str) -> None:
        """Raise unless the files, or the count that the user expects, show that none is missing.

        Only the keys under `prefix` matter, because each rank has its own optimizer state.
        """
        found = f"{str(self.folder)!r} has {self.count} of the files {self.pattern}"
        if expected not in (None, self.count):
            raise InvalidInputError(
                f"{found}, but --files says {expected}; give exactly the files of one save"
            )
        if expected is None and (doubt := self._doubt(prefix)):
            raise InvalidInputError(
                f"{found}, and {doubt}; pass --files with the number that the save wrote, usually "
                f"one for each rank of the job, or save it again {self.cure}"
            )

    def _doubt(self, prefix: str) -> str | None:
        """Why files may be missing, or None if the model is provably all there."""
        if not self.keys_by_rank:
            return (
                "they record neither the number of ranks nor the full shapes, so without the "
                "files of the last ranks the tables would be imported short"
            )
        models = [
            {key for key in self.keys_by_rank.get(rank, ()) if key.startswith(prefix)}
            for rank in range(max(self.keys_by_rank) + 1)
        ]
        if lost := set[str]().union(*models).difference(self.saved_keys):
            return f"none of them holds the model's {min(lost)!r}, so a rank's files are missing"
        if len(models) == 1 or any(model != models[0] for model in models):
            return "another rank may have saved further tensors"
        return None
