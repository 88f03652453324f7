"""Pairs the parts of a model with the server's tables, and names what does not fit."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from ps_core import names
from ps_core.errors import ConflictError, NotFoundError
from ps_core.quantize import Encoding
from ps_core.schema import TableInfo
from serving_hooks.replica.tensors import Destination

_SHOWN = 5


def table_name(key: str) -> str:
    return key.removesuffix(".weight")


@dataclass
class Match:
    destinations: dict[str, list[Destination]] = field(default_factory=dict)
    """By the server's name. Several caches may share a table."""
    missing: list[str] = field(default_factory=list)
    different: list[str] = field(default_factory=list)
    encoding: Encoding = "exact"
    """The smallest in which every destination still gets the bytes that it keeps."""

    def error(self, model: str) -> ConflictError:
        problems = self.different + self.missing
        more = f"\n  and {len(problems) - _SHOWN} more" if len(problems) > _SHOWN else ""
        return ConflictError(
            f"the model does not match the server's model {model!r}:\n  "
            + "\n  ".join(problems[:_SHOWN])
            + f"{more}\nBuild it as the trainer does, or pass `exclude` for what is not streamed."
        )


def match(
    destinations: Sequence[Destination], tables: Sequence[TableInfo], model: str, prefix: str | None
) -> Match:
    """Tables that the model has no use for are no mismatch: it may be one tower of several."""
    by_name = {table_name(table.state_key or table.name): table for table in tables}
    by_name |= {table.name: table for table in tables}
    by_path = [destination.name for destination in destinations if not destination.named]
    strip, add = _wrappers(by_path, by_name) if prefix is None else ("", prefix)

    found = Match()
    encodings = set()
    for destination in destinations:
        wanted = (
            destination.name if destination.named else add + destination.name.removeprefix(strip)
        )
        try:
            table = by_name[names.resolve(wanted, by_name, model, exact=not destination.named)]
        except NotFoundError as error:
            hint = str(error).rpartition("; ")[2].replace("this call takes the exact name: ", "")
            found.missing.append(f"the server has no table {wanted!r}; {hint}")
            continue
        if problem := destination.difference(table):
            found.different.append(f"table {table.name!r}: {problem}")
        found.destinations.setdefault(table.name, []).append(destination)
        if table.kind == "embedding":
            encodings.add(destination.encoding)
    if len(encodings) == 1:
        found.encoding = encodings.pop()
    return found


def _wrappers(ours: list[str], theirs: Collection[str]) -> tuple[str, str]:
    """The one prefix to strip from all our names, or to add to them, that fits most tables.

    A trainer's model is often the serving one inside a wrapper such as `DLRMTrain`, or the reverse.
    """
    votes: Counter[tuple[str, str]] = Counter()
    known = set(ours)
    for name in theirs:
        votes.update(("", head) for head, tail in _splits(name) if tail in known)
    for name in ours:
        votes.update((head, "") for head, tail in _splits(name) if head and tail in theirs)
    most = max(votes.values(), default=0)
    best = sorted(choice for choice, count in votes.items() if count == most)
    if not best or best[0] == ("", ""):
        return "", ""
    added = [add for _, add in best if add]
    if len(added) > 1:
        raise ConflictError(
            "the model fits the server's tables in several places; pass `prefix` as one of "
            + ", ".join(map(repr, added[:_SHOWN]))
        )
    return best[0]


def _splits(name: str) -> list[tuple[str, str]]:
    cuts = [0, *(at + 1 for at, letter in enumerate(name) if letter == ".")]
    return [(name[:cut], name[cut:]) for cut in cuts]
