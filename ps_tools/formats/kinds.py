"""Which format a file has, or is to have."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Literal

from numpy.lib.format import MAGIC_PREFIX

from ps_core.errors import InvalidInputError

_LEGACY_TORCH = b"\x80\x02\x8a\x0a"
_CURES = {
    **dict.fromkeys(
        [".bz2", ".tar", ".tgz", ".xz", ".zip", ".zst"], "unpack it, and import what it holds"
    ),
    **dict.fromkeys([".ods", ".xls", ".xlsx"], "save its sheet as CSV in UTF-8"),
    **dict.fromkeys(
        [".pickle", ".pkl"], "a pickle is never loaded, so save its arrays with numpy.savez"
    ),
    ".bin": "if it holds word vectors, save them as text",
}


class Format(StrEnum):
    SAFETENSORS = "safetensors"
    PARQUET = "parquet"
    DCP = "dcp"


def format_for(path: Path, asked: Format | None) -> Format:
    """The format to write: the one that was asked for, or else that of the path's suffix."""
    try:
        return asked or Format(path.suffix.lower().removeprefix("."))
    except ValueError:
        raise InvalidInputError(
            f"end {str(path)!r} in .safetensors or .parquet, or pass --format"
        ) from None


def format_in(path: Path) -> Format | Literal["npy", "zip"] | None:
    """The format that the file's first bytes show, whatever its name."""
    start = _start_of(path) if path.is_file() else b""
    if start.startswith(b"PAR1"):
        return Format.PARQUET
    if start.startswith(MAGIC_PREFIX):
        return "npy"
    if start.startswith(b"PK\x03\x04"):
        return "zip"
    return Format.SAFETENSORS if start[7:9] == b"\0{" else None


def unknown_format(
    path: Path,
    expected: str = "a file of vectors that import knows",
    cure: str = "convert it or, if it should be one, fetch it again",
) -> InvalidInputError:
    """The error quotes the first bytes, which may show an error page or a Git LFS pointer."""
    start = _start_of(path)
    found = f"it begins with {start!r}" if start else "it is empty"
    cure = _CURES.get(path.suffix.lower(), cure)
    if start.startswith(_LEGACY_TORCH):
        cure = "it has the format of torch before 1.6, so load it and save it again with torch.save"
    return InvalidInputError(f"{str(path)!r} is not {expected} ({found}); {cure}")


@contextmanager
def needing_torch(purpose: str) -> Iterator[None]:
    """Goes around the import of a module that imports torch."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "torch":
            raise
        raise InvalidInputError(
            f"{purpose} needs torch; pip install 'raw-embedding-streaming[cpu]', or [cuda]"
        ) from None


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)
