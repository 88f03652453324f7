"""What a name may be, and how a reader's short name finds its table."""

import difflib
from collections.abc import Collection

from ps_core import limits
from ps_core.errors import InvalidInputError, NotFoundError

DEFAULT_MODEL = "default"


def check_name(name: str, what: str) -> str:
    """Return `name` if it is fit to store and to print. Names never become paths."""
    if not isinstance(name, str) or not name:
        raise InvalidInputError(f"a {what} name must be a non-empty string, not {name!r}")
    if len(name.encode(errors="replace")) > limits.NAME_BYTES:
        raise InvalidInputError(
            f"the {what} name {name[:40]!r}... is over {limits.NAME_BYTES} bytes; shorten it"
        )
    if not name.isprintable() or name != name.strip():
        raise InvalidInputError(
            f"the {what} name {name!r} has control characters or outer spaces; remove them"
        )
    return name


def check_snapshot_or_label(snapshot: str | None, label: str | None) -> None:
    """Raise if both are given, or if the given one is not a valid name."""
    if snapshot is not None and label is not None:
        raise InvalidInputError("give a snapshot or a label, not both")
    if snapshot is not None:
        check_name(snapshot, "snapshot")
    if label is not None:
        check_name(label, "label")


def matches(name: str, suffix: str) -> bool:
    """Whether `suffix` is `name`, or its last dotted parts."""
    return name == suffix or name.endswith("." + suffix)


def resolve(wanted: str, names: Collection[str], model: str, *, exact: bool = False) -> str:
    """Find the one table that `wanted` names, or raise an error that suggests the nearest."""
    if wanted in names:
        return wanted
    check_name(wanted, "table")
    found = sorted(name for name in names if matches(name, wanted))
    if found and not exact:
        if len(found) == 1:
            return found[0]
        raise InvalidInputError(
            f"{wanted!r} matches {len(found)} tables; give more of the name: "
            + ", ".join(map(repr, found[:4]))
        )
    if found:
        hint = f"this call takes the exact name: did you mean {found[0]!r}?"
    elif names:
        hint = f"did you mean {_nearest(wanted, names)!r}?"
    else:
        hint = "it has no tables at all, so check the address and the model name"
    raise NotFoundError(f"model {model!r} has no table {wanted!r}; {hint}")


def _nearest(wanted: str, names: Collection[str]) -> str:
    parts = wanted.count(".") + 1
    by_suffix = {".".join(name.split(".")[-parts:]): name for name in names}
    return by_suffix[difflib.get_close_matches(wanted, by_suffix, n=1, cutoff=0)[0]]
