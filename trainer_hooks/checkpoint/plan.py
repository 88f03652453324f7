"""What `restore` will load and leave, from the schemas alone, so that all ranks decide alike."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from ps_core.errors import ConflictError, NotFoundError, NotReadyError
from ps_core.schema import TableInfo, TableSchema
from trainer_hooks.checkpoint.name_map import Naming, key_of
from trainer_hooks.stream.verify import same_shape

_PROBLEMS_SHOWN = 10
_EXCLUDED = "excluded"


class Restored(int):
    """The step, with what a warm start did to each table. Every rank gets the same.

    It is an `int`, but convert it with `int()` before saving it in a checkpoint.
    """

    loaded: dict[str, str]
    """The model's tables that were loaded, each with the name that it has on the server."""
    partial: dict[str, str]
    """The loaded tables that kept some of their own rows or their optimizer state, and why."""
    left: dict[str, str]
    """The model's tables that kept their values, and why."""
    unused: list[str]
    """The server's tables that nothing was loaded from."""

    @property
    def report(self) -> str:
        """The same facts as text, with a line for each table that was not simply loaded."""
        count = len(self.loaded) + len(self.left)
        lines = [f"loaded {len(self.loaded)} of the model's {count} tables, at step {int(self)}"]
        lines += [f"  {new!r} from {old!r}" for new, old in self.loaded.items() if new != old]
        lines += [f"loaded {name!r} in part: {why}" for name, why in self.partial.items()]
        lines += [f"left {name!r} as it was: {why}" for name, why in self.left.items()]
        lines += [f"did not use the server's {name!r}" for name in self.unused]
        return "\n".join(lines)


@dataclass
class Plan:
    """Each field is keyed by the names of the model's tables."""

    sources: dict[str, TableInfo] = field(default_factory=dict)
    with_state: set[str] = field(default_factory=set)
    partial: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    @property
    def is_as_asked(self) -> bool:
        return not self.partial and set(self.left.values()) <= {_EXCLUDED}

    def leave(self, name: str, why: str) -> None:
        self.sources.pop(name, None)
        self.partial.pop(name, None)
        self.left.setdefault(name, why)

    def note(self, name: str, why: str) -> None:
        self.partial[name] = f"{self.partial[name]}; {why}" if name in self.partial else why

    def result(self, step: int, stored: Iterable[TableInfo]) -> Restored:
        result, used = Restored(step), {table.name for table in self.sources.values()}
        result.loaded = {name: table.name for name, table in self.sources.items()}
        result.partial, result.left = self.partial, self.left
        result.unused = [t.name for t in stored if t.name not in used and t.kind != "optimizer"]
        return result


@dataclass(frozen=True)
class Request:
    source: str
    """The stored model, for messages."""
    naming: Naming
    strict: bool
    needs_state: bool


def make_plan(
    mine: Mapping[str, TableSchema],
    bundles: Iterable[Collection[str]],
    stored: Collection[TableInfo],
    request: Request,
    edited: Collection[str] = (),
) -> Plan:
    """Decide which stored table each of `mine` loads from. Raises unless some table can.

    The tables of a bundle load only together.
    Tables that were `edited` from outside, as by an import, may lack their optimizer state.
    """
    request.naming.check(mine.values(), stored)
    pairs = _pair(mine.values(), stored, request)
    plan, missing, different = Plan(), [], []
    for name, schema in mine.items():
        table = pairs.get(name)
        if not request.naming.wants(schema):
            plan.leave(name, _EXCLUDED)
        elif table is None:
            plan.leave(name, "the server lacks it")
            missing.append(repr(name))
        elif table.loading:
            raise NotReadyError(
                f"table {table.name!r} is loading: a trainer's full send has not ended, so rows "
                "may be missing or old; wait for it, or restore a snapshot"
            )
        else:
            different += _compare(
                plan, schema, table, request.needs_state and table.name not in edited
            )
    for bundle in bundles:
        different += _keep_together(plan, bundle)
    _keep_state_with_parameters(plan, mine)

    lacks = f"{request.source} has {len(stored)} tables, and lacks {shortlist(missing)}"
    if missing and not plan.sources and not different:
        raise NotFoundError(
            f"{lacks}; check the address and the model name, or pass rename={{OLD: NEW}} if they "
            "have other names there. Nothing was restored"
        )
    if missing and request.strict:
        unused = [repr(name) for name in plan.result(0, stored).unused]
        renaming = f"rename={{OLD: NEW}} to load from {shortlist(unused)}, or " * bool(unused)
        raise NotFoundError(
            f"{lacks}; pass {renaming}exclude=[...] or strict=False to leave what is new as it "
            "is. Nothing was restored"
        )
    if different and (request.strict or not plan.sources):
        cure = "; pass strict=False to load what fits, or exclude=[...]" * bool(plan.sources)
        raise ConflictError(
            f"{request.source} differs: {shortlist(different)}{cure}. Nothing was restored"
        )
    if not plan.sources:
        raise NotFoundError("include and exclude leave no table to restore")
    return plan


def _pair(
    mine: Collection[TableSchema], stored: Collection[TableInfo], request: Request
) -> dict[str, TableInfo]:
    if pairs := request.naming.pair(mine, stored):
        return pairs
    fitting = {}
    for prefix, naming in request.naming.as_submodule(mine, stored).items():
        pairs = naming.pair(mine, stored)
        if all(_fits(table, pairs[table.name]) for table in mine if table.name in pairs):
            fitting[prefix] = pairs
    if len(fitting) > 1:
        raise ConflictError(
            f"this module could be {shortlist(map(repr, fitting))} of {request.source}; say "
            f"which, as in rename={ {min(fitting): ''} }. Nothing was restored"
        )
    return next(iter(fitting.values()), {})


def _fits(mine: TableSchema, stored: TableSchema) -> bool:
    """A table may have grown or shrunk, unless its rows' places depend on its size."""
    resizable = mine.shape is None and stored.shape is None and not (mine.raw_ids or stored.raw_ids)
    same_rows = (mine.dim, mine.dtype) == (stored.dim, stored.dtype)
    return same_shape(mine, stored) or (resizable and same_rows)


def _compare(plan: Plan, mine: TableSchema, table: TableInfo, needs_state: bool) -> list[str]:
    """Plan what can be loaded. Gives the differences."""
    name, differences = mine.name, []
    if not same_shape(mine, table):
        sizes = f"{_describe(mine)} here, {_describe(table)} there"
        differences.append(f"{name!r} is {sizes}")
        if not _fits(mine, table):
            plan.leave(name, f"it is {sizes}")
            return differences
        plan.note(name, f"it is {sizes}, and has the rows that are in both")
    plan.sources[name] = table
    if mine.state and set(mine.state) == set(table.state):
        plan.with_state.add(name)
    elif mine.state and (needs_state or table.state):
        need = f"needs the optimizer state {_fields(mine)}, but has {_fields(table)} there"
        plan.note(name, f"it {need}")
        differences.append(
            f"{name!r} {need} (stream with optimizer_state=True, or restore with "
            "optimizer_state=False)"
        )
    return differences


def _keep_together(plan: Plan, bundle: Collection[str]) -> list[str]:
    absent = next((name for name in bundle if name in plan.left), None)
    present = [name for name in bundle if name in plan.sources] if absent else []
    for name in present:
        plan.leave(name, f"it goes only with {absent!r}")
    return [f"{name!r} goes only with {absent!r}" for name in present[:1]]


def _keep_state_with_parameters(plan: Plan, mine: Mapping[str, TableSchema]) -> None:
    """Half a parameter's optimizer state, such as Adam's count of steps, is worse than none."""
    owners = {key_of(schema): schema for schema in mine.values() if schema.kind != "optimizer"}
    states: dict[str, list[str]] = {}
    for name, schema in mine.items():
        if schema.kind == "optimizer" and (key := name.rpartition(".optimizer.")[0]) in owners:
            states.setdefault(key, []).append(name)
    for key, names in states.items():
        owner = owners[key].name
        has_rows = owner in plan.sources and (not owners[key].state or owner in plan.with_state)
        if not has_rows or any(name in plan.left for name in names):
            plan.with_state.discard(owner)
            why = next((plan.left[name] for name in (owner, *names) if name in plan.left), None)
            for name in names:
                plan.leave(name, _EXCLUDED if why == _EXCLUDED else f"it goes with {owner!r}")


def _describe(schema: TableSchema) -> str:
    shape = (schema.num_rows, schema.dim) if schema.shape is None else schema.shape
    return f"{schema.dtype} {shape}{' with raw ids' * schema.raw_ids}"


def _fields(schema: TableSchema) -> str:
    return ", ".join(f"{f.name!r}{' per row' * f.per_row}" for f in schema.state) or "none"


def shortlist(problems: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(problems))
    more = len(distinct) - _PROBLEMS_SHOWN
    return "; ".join(distinct[:_PROBLEMS_SHOWN]) + (f"; and {more} more" if more > 0 else "")
