"""Which of a label's earlier targets are kept, so that a bad release can be taken back."""

from collections.abc import Sequence

KEPT_TARGETS = 3


def recent_targets(targets: Sequence[str | None]) -> list[str]:
    """The last three distinct snapshots of a label's history, or none if the label was removed."""
    if not targets or not targets[-1]:
        return []
    return list(dict.fromkeys(filter(None, reversed(targets))))[:KEPT_TARGETS]
