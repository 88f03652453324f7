"""What the readers' errors and warnings share."""

from collections.abc import Iterable


def listed(items: Iterable[str], most: int) -> str:
    """As in "a, b and 7 more"."""
    texts = list(items)
    return ", ".join(texts[:most]) + f" and {len(texts) - most:,} more" * (len(texts) > most)
