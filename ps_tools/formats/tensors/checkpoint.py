"""A `state_dict` in one file or in several: what each of its tensors is, and where it lies."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path, PurePosixPath

from ps_core.arrays import DType
from ps_core.errors import InvalidInputError, NotFoundError
from ps_tools.formats.manifest import Manifest
from ps_tools.formats.messages import listed
from ps_tools.formats.tensors.blocks import Block, BlockReader, Shape
from ps_tools.formats.tensors.rank_files import RankFiles

logger = logging.getLogger(__name__)

_MODEL_KEYS = ("model", "module", "state_dict", "model_state", "model_state_dict")
_SHOWN = 5


@dataclass(frozen=True)
class StoredTensor:
    key: str
    """The key under which the tensor is stored. A tied weight has other keys too."""
    code: str
    """Its type, as the format names it."""
    dtype: DType
    """`np.void` if it cannot be read."""
    shape: Shape
    path: Path
    blocks: Callable[[], Sequence[Block]]
    """Called only for the tensors that are wanted, since it may have to read them to check them."""
    checksum: str | None = None

    def __str__(self) -> str:
        return f"tensor {self.key!r} of {str(self.path)!r}"

    def reader(self) -> BlockReader:
        return BlockReader(self.blocks(), self.shape, self.dtype, str(self))


@dataclass(frozen=True)
class Export:
    """The metadata that `ps-inspect export` wrote into a file."""

    about: Manifest
    intact: bool
    """False if another program has saved the file again, perhaps with changes."""


@dataclass
class Checkpoint:
    path: Path
    """The file or folder that the user named."""
    files: list[Path]
    entries: dict[str, StoredTensor] = field(default_factory=dict)
    exports: list[Export] = field(default_factory=list)
    nesting: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The path of each value through nested dictionaries: "model.w" has ("model", "w")."""
    rank_files: RankFiles | None = None
    """Set if each rank saved its own files, and no index lists them."""

    def under(self, prefix: str) -> "Checkpoint":
        """The tensors under the prefix, without it. A warning names whatever else was saved."""
        kept = {k.removeprefix(prefix): v for k, v in self.entries.items() if k.startswith(prefix)}
        if prefix and not kept:
            raise InvalidInputError(
                f"{str(self.path)!r} has no tensor under {prefix!r}; give --prefix the start of "
                f"its keys, which are {_listed_keys(list(self.entries))}"
            )
        left = {
            self._branch(key, prefix)
            for key in (*self.nesting, *self.entries)
            if key not in self.entries or not key.startswith(prefix)
        }
        if left:
            taken = f"the tensors under {prefix!r} (see --prefix)" if prefix else "only tensors"
            logger.warning("took %s, and left out %s", taken, _listed_keys(sorted(left)))
        return replace(self, entries=kept)

    def _branch(self, key: str, prefix: str) -> str:
        """The outermost dictionary that holds the key and nothing under the prefix."""
        paths = accumulate(self.nesting.get(key, ()), "{}.{}".format)
        outside = (path for path in paths if not prefix.startswith(path + "."))
        return key if prefix and key.startswith(prefix) else next(outside, key)

    def model_prefix(self) -> str:
        """The prefix of the model in a job's state, such as `{"model": ..., "optimizer": ...}`."""
        if self.exports and self.nesting:  # Whatever nesting an export has is its prefix.
            return "".join(key + "." for key in next(iter(self.nesting.values()))[:-1])
        found = {
            next((keys[: n + 1] for n, key in enumerate(keys[:-1]) if key in _MODEL_KEYS), ())
            for name, keys in self.nesting.items()
            if name in self.entries
        } - {()}
        depth = min(map(len, found), default=0)
        prefixes = sorted(".".join(keys) + "." for keys in found if len(keys) == depth)
        if len(prefixes) > 1:
            raise InvalidInputError(
                f"{str(self.path)!r} holds several models, under {_listed_keys(prefixes)}; "
                "choose one with --prefix, or pass --prefix '' for all"
            )
        return prefixes[0] if prefixes else ""


def as_prefix(text: str) -> str:
    """The value of `--prefix`, ending in one dot unless it is empty."""
    return text and text.rstrip(".") + "."


def file_beside(index: Path, name: str) -> Path:
    """A file that an index names, which must be in the index's folder."""
    place = PurePosixPath(name)
    if place.is_absolute() or ".." in place.parts:
        raise InvalidInputError(
            f"{str(index)!r} names {name!r}, which is outside its folder; put the files beside it"
        )
    if not (index.parent / place).is_file():
        raise NotFoundError(f"{str(index)!r} names the file {name!r}, which is missing; fetch it")
    return index.parent / place


def _listed_keys(names: list[str]) -> str:
    return listed(map(repr, names), _SHOWN)
