"""Which format a file has, or is to have."""

from enum import StrEnum
from pathlib import Path

from ps_core.errors import InvalidInputError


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


def format_in(path: Path) -> Format | None:
    """By how the file begins, whatever its name."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"PAR1"):
        return Format.PARQUET
    return Format.SAFETENSORS if start[8:] == b"{" else None
