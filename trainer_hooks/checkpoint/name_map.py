"""`Naming`: which stored table each of a model's tables comes from, and which ones are wanted.

Users give whole dotted parts of `state_dict` keys: `user` and `sparse.embedding_bags` are both in
`sparse.embedding_bags.user.weight`, and `use` is not.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ps_core.errors import InvalidInputError
from ps_core.module_names import table_name
from ps_core.names import matches
from ps_core.schema import TableInfo, TableSchema


def key_of(table: TableSchema) -> str:
    return table.state_key or table.name


@dataclass(frozen=True)
class Naming:
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    """From the server's names to the model's."""

    @staticmethod
    def of(include: Any, exclude: Any, rename: Any) -> "Naming":
        rename = {} if rename is None else rename
        if not isinstance(rename, Mapping):
            raise InvalidInputError(
                f"rename takes {{name on the server: name in this model}}, not {rename!r}"
            )
        old, new = _names(rename, "rename"), _names(rename.values(), "rename")
        return Naming(
            None if include is None else _names(include, "include"),
            () if exclude is None else _names(exclude, "exclude"),
            dict(zip(old, new, strict=True)),
        )

    def check(self, mine: Collection[TableSchema], stored: Collection[TableSchema]) -> None:
        """A misspelt name must not load too much or too little in silence."""
        here, there = [key_of(table) for table in mine], [key_of(table) for table in stored]
        wanted = [("include", name, here, "this model") for name in self.include or ()]
        wanted += [("exclude", name, here + there, "either model") for name in self.exclude]
        for old, new in self.rename.items():
            wanted += [("rename", old, there, "the server"), ("rename", new, here, "this model")]
        for option, name, keys, where in wanted:
            if keys and not any(_find(name, key, wild=option != "rename") for key in keys):
                order = "; it maps the server's names to this model's" * (option == "rename")
                raise InvalidInputError(
                    f"{option} names {name!r}, which is part of no name in {where}, such as "
                    f"{', '.join(map(repr, keys[:5]))}{order}. Nothing was restored"
                )

    def wants(self, table: TableSchema) -> bool:
        def among(names: Iterable[str]) -> bool:
            return any(_find(name, key_of(table), wild=True) for name in names)

        return (self.include is None or among(self.include)) and not among(self.exclude)

    def has_source(self, name: str, stored: Collection[TableInfo]) -> bool:
        """Whether some stored table has this table's name, once renamed or inside a submodule."""
        keys = (self._renamed(key) or key for key in map(key_of, stored))
        return any(matches(_plain(key), name) for key in keys)

    def pair(
        self, mine: Collection[TableSchema], stored: Collection[TableInfo]
    ) -> dict[str, TableInfo]:
        """For each of the model's tables that has one, its stored table."""
        renamed: dict[str, list[TableInfo]] = defaultdict(list)
        kept: dict[str, TableInfo] = {}
        for table in stored:
            if (key := self._renamed(key_of(table))) is None:
                kept[table.name] = table
            else:
                renamed[_plain(key)].append(table)
        by_key = {_plain(key_of(table)): table for table in kept.values()}
        pairs = {}
        for schema in mine:
            key = _plain(key_of(schema))
            if len(rivals := renamed.get(key, [])) > 1:
                raise InvalidInputError(
                    f"rename makes both {rivals[0].name!r} and {rivals[1].name!r} the source of "
                    f"{schema.name!r}; give more of their names. Nothing was restored"
                )
            same = kept.get(schema.name) or by_key.get(key)
            if found := rivals[0] if rivals else same or _by_suffix(schema, kept.values()):
                pairs[schema.name] = found
        return pairs

    def as_submodule(
        self, mine: Collection[TableSchema], stored: Collection[TableInfo]
    ) -> dict[str, "Naming"]:
        """By prefix, the ways in which the whole model could be a submodule of the stored one."""
        ours = {_plain(key_of(table)) for table in mine if table.kind != "optimizer"}
        theirs = {_plain(key_of(table)) for table in stored}
        if not ours or self.rename:
            return {}
        first = min(ours)
        prefixes = {
            key.removesuffix(first).removesuffix(".")
            for key in theirs
            if matches(key, first) or not first
        }
        return {
            prefix: replace(self, rename={prefix: ""})
            for prefix in sorted(prefixes)
            if prefix and all(_join(prefix, key) in theirs for key in ours)
        }

    def _renamed(self, key: str) -> str | None:
        for old in sorted(self.rename, key=len, reverse=True):
            if found := _find(old, key, wild=False):
                return _join(key[: found.start()], self.rename[old], key[found.end() :])
        return None


def _names(given: Any, option: str) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise InvalidInputError(f"{option} takes the names of tables or modules, not {given!r}")
    return tuple(name.strip(".") for name in names)


def _find(name: str, key: str, *, wild: bool) -> re.Match[str] | None:
    """The empty name is the model itself, at the start of every key."""
    pattern = ".*".join(map(re.escape, name.split("*"))) if wild else re.escape(name)
    return re.search(rf"(?<![^.]){pattern}(?![^.])" if name else "^", key)


def _join(*names: str) -> str:
    return ".".join(stripped for name in names if (stripped := name.strip(".")))


def _plain(key: str) -> str:
    """An imported table may have no `.weight`, and a stored name may show a wrapper."""
    return table_name(f".{key}").removeprefix(".")


def _by_suffix(schema: TableSchema, stored: Iterable[TableInfo]) -> TableInfo | None:
    """A module that streamed by itself did not know where in the model it sits."""
    if schema.state_key or schema.kind != "embedding":
        return None
    name = schema.name
    similar = [table for table in stored if matches(name, table.name) or matches(table.name, name)]
    return similar[0] if len(similar) == 1 and not similar[0].state_key else None
