"""Pairs the parts of a model with the server's tables, and names what does not fit."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from ps_client import Client
from ps_core import key_tables, names
from ps_core.errors import ConflictError, NotFoundError, PSError
from ps_core.module_names import table_name
from ps_core.quantize import Encoding
from ps_core.schema import Progress, TableInfo
from serving_hooks.follower.destination import Destination
from serving_hooks.follower.status import Status
from serving_hooks.replica.binding import Binding

_SHOWN = 5
_EXACT_HINT = "this call takes the exact name: "


@dataclass
class Match:
    destinations: dict[str, list[Destination]] = field(default_factory=dict)
    """By the server's name for the table. Several caches may share a table."""
    tables: dict[str, TableInfo] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    different: list[str] = field(default_factory=list)
    encoding: Encoding = "exact"
    """The smallest wire encoding that gives every destination the bytes that it keeps."""

    def error(self, model: str) -> ConflictError:
        problems = self.different + self.missing
        more = f"\n  and {len(problems) - _SHOWN} more" if len(problems) > _SHOWN else ""
        return ConflictError(
            f"the model does not match the server's model {model!r}:\n  "
            + "\n  ".join(problems[:_SHOWN])
            + f"{more}\nBuild it as the trainer does, or pass `exclude` for what is not streamed."
        )


class Matcher:
    """Asks the server for its tables, and decides whether a mismatch is one to wait out."""

    def __init__(
        self, client: Client, status: Status, binding: Binding, prefix: str | None
    ) -> None:
        self._binding = binding
        self.client, self._status, self._prefix = client, status, prefix
        self._found: Match | None = None
        self._last_reason = ""

    def forget(self) -> None:
        """The binding was renewed, so the last match names tensors that the model has let go."""
        self._found = None

    def check_now(self, label: str | None, snapshot: str | None) -> None:
        """Raise for a mismatch that shows already."""
        if label is None and snapshot is None:
            self.live()
            return
        try:
            self.fit(self.client.tables(label=label, snapshot=snapshot), resized=False)
        except PSError as error:
            if not error.transient and not isinstance(error, NotFoundError):
                raise
            self._status.waiting_for = str(error)

    def live(self) -> Match | None:
        """Match the live tables. Returns None if the server may be yet to get them."""
        self._found = self._found or self._try_live()
        return self._found

    def _try_live(self) -> Match | None:
        try:
            tables = self.client.tables()
        except PSError as error:
            if not error.transient:
                raise
            self._status.waiting_for = self._last_reason = str(error)
            self._status.count_error(error)
            return None
        found = self._match(tables, resized=False)
        if not found.missing and not found.different:
            return found
        # The ranks of a run create their tables one after another.
        progress = Progress.of_tables(table.progress for table in tables)
        starting = any(table.loading for table in tables) or (
            progress.epoch > 0 and progress.step is None
        )
        if found.different or (tables and not starting and not self._last_reason):
            raise found.error(self.client.model)
        reason = str(found.error(self.client.model)) if tables else "the server has no tables yet"
        if tables and not starting and reason != self._last_reason:
            self._status.count_error(reason)
        self._status.waiting_for = self._last_reason = reason
        return None

    def fit(self, tables: Collection[TableInfo], *, resized: bool) -> Match:
        """Raises `ConflictError` unless these tables have all that the model needs."""
        found = self._match(tables, resized)
        if found.missing or found.different:
            raise found.error(self.client.model)
        return found

    def _match(self, tables: Collection[TableInfo], resized: bool) -> Match:
        """Prefer current tables to an earlier run's leftovers, which nobody updates."""
        found = self._match_among([table for table in tables if not table.leftover], resized)
        if found.missing and any(table.leftover for table in tables):
            return self._match_among(tables, resized)
        return found

    def _match_among(self, tables: Collection[TableInfo], resized: bool) -> Match:
        """Tables that the model has no use for are no mismatch: it may be one tower of several."""
        by_name = {table_name(table.state_key or table.name): table for table in tables}
        by_name |= {table.name: table for table in tables}
        by_path = [each.name for each in self._binding.destinations if not each.named]
        strip, add = (
            _best_prefixes(by_path, by_name) if self._prefix is None else ("", self._prefix)
        )

        found = Match()
        encodings = set()
        for each in self._binding.destinations:
            wanted = each.name if each.named else add + each.name.removeprefix(strip)
            if wanted not in by_name:  # a bare `nn.Embedding` has only "weight" for its own name
                wanted = table_name(wanted)
            try:
                name = names.resolve(wanted, by_name, self.client.model, exact=not each.named)
            except NotFoundError as error:
                hint = str(error).rpartition("; ")[2].removeprefix(_EXACT_HINT)
                found.missing.append(f"the server has no table {wanted!r}; {hint}")
                continue
            table = found.tables[by_name[name].name] = by_name[name]
            if problem := each.difference(table, resized=resized):
                found.different.append(f"table {table.name!r}: {problem}")
            found.destinations.setdefault(table.name, []).append(each)
            if table.kind == "embedding":
                encodings.add(each.encoding)
        found.different += self._frozen_buffers(tables, strip, add)
        if len(encodings) == 1:
            found.encoding = encodings.pop()
        return found

    def _frozen_buffers(self, tables: Collection[TableInfo], strip: str, add: str) -> Iterator[str]:
        for table in tables:
            if table.kind == "buffer" and not key_tables.holds_keys(table.name):
                # A buffer may itself be named "weight", and must keep that.
                key = table_name((table.state_key or table.name) + ".weight")
                ours = strip + key.removeprefix(add)
                if key.startswith(add) and (problem := self._binding.traces.problem_with(ours)):
                    yield f"table {table.name!r}: {problem}"


def _best_prefixes(ours: list[str], theirs: Collection[str]) -> tuple[str, str]:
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
    starts = [0, *(at + 1 for at, letter in enumerate(name) if letter == ".")]
    return [(name[:start], name[start:]) for start in starts]
