"""Sizes as people write them."""

import re

from ps_core.errors import InvalidInputError

_SIZE = re.compile(
    r"\s*(\d{1,20}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII
)


def parse_size(text: str) -> int:
    """Bytes from "4096", "500MB" (powers of 1000), or "1.5GiB" or "2Gi" (powers of 1024)."""
    match = _SIZE.fullmatch(text)
    if not match:
        raise InvalidInputError(f"{text!r} is not a size; write it like 512MiB or 2GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
