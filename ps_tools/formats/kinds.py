"""Which format a file has, or is to have."""

from enum import StrEnum
from pathlib import Path
from typing import Literal

from numpy.lib.format import MAGIC_PREFIX

from ps_core.errors import InvalidInputError

_CURES = {
    **dict.fromkeys(
        [".bin", ".ckpt", ".pt", ".pth"],
        "if torch saved it, load it and save it with safetensors.torch.save_file or save_model",
    ),
    **dict.fromkeys(
        [".csv", ".tsv", ".txt"], "read it with pandas or DuckDB, and write it as Parquet"
    ),
    **dict.fromkeys([".gz", ".npz", ".tar", ".zip", ".zst"], "unpack it, and import what it holds"),
}


class Format(StrEnum):
    SAFETENSORS = "safetensors"
    PARQUET = "parquet"


def format_for(path: Path, asked: Format | None) -> Format:
    """Of a file to be written."""
    try:
        return asked or Format(path.suffix.lower().removeprefix("."))
    except ValueError:
        raise InvalidInputError(
            f"end {str(path)!r} in .safetensors or .parquet, or pass --format"
        ) from None


def format_in(path: Path) -> Format | Literal["npy"] | None:
    """By how the file begins, whatever its name."""
    start = _start_of(path) if path.is_file() else b""
    if start.startswith(b"PAR1"):
        return Format.PARQUET
    if start.startswith(MAGIC_PREFIX):
        return "npy"
    return Format.SAFETENSORS if start[8:9] == b"{" else None


def unknown_format(path: Path) -> InvalidInputError:
    """Its first bytes tell a reader more than we could: an error page, a Git LFS pointer, a zip."""
    start = _start_of(path)
    found = f"it begins with {start!r}" if start else "it is empty"
    cure = _CURES.get(path.suffix.lower(), "convert it or, if it should be one, fetch it again")
    return InvalidInputError(f"{str(path)!r} is not safetensors, Parquet or .npy ({found}); {cure}")


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)
