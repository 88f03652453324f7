"""Which tables of a sharded collection have `enable_raw_embedding_streaming`."""

import json
import warnings
from dataclasses import dataclass
from typing import Any

from ps_core.errors import InvalidInputError
from ps_core.torch_versions import private

_FLAG = "enable_raw_embedding_streaming"
_LIST = "res_enabled_tables"


@dataclass(frozen=True)
class Flags:
    """Read from all ranks' shards and not from this rank's kernels, so all ranks agree."""

    tables: frozenset[str]
    enabled: frozenset[str]
    listed: frozenset[str]
    """The names in `res_enabled_tables`, which may be another collection's."""
    given: bool
    """Some table has the flag, whether or not the list then leaves it out."""

    @staticmethod
    def of(collection: Any) -> "Flags":
        shardings = getattr(collection, "_embedding_shardings", None)
        if shardings is None:
            shardings = private(collection, "_sharding_type_to_sharding").values()
        enabled, listed, given = set(), set(), False
        everywhere = {
            table.name: table.fused_params or {}
            for sharding in shardings
            for groups in private(sharding, "_grouped_embedding_configs_per_rank")
            for group in groups
            for table in group.embedding_tables
        }
        for name, params in everywhere.items():
            key_value = collection.module_sharding_plan[name].key_value_params
            if params.get(_FLAG) or getattr(key_value, _FLAG, None):
                given = True
                names = _parse(params.get(_LIST) or getattr(key_value, _LIST, None))
                listed.update(names)
                if not names or name in names:
                    enabled.add(name)
        return Flags(frozenset(everywhere), frozenset(enabled), frozenset(listed), given)


def check(collections: list[Flags]) -> None:
    """A misspelt name must not leave a table unstreamed in silence."""
    tables = {name for flags in collections for name in flags.tables}
    unknown = sorted({name for flags in collections for name in flags.listed} - tables)
    if unknown:
        message = f"{_LIST} names {unknown}, but the model's tables are {sorted(tables)[:30]}"
        if not any(flags.enabled for flags in collections):
            raise InvalidInputError(f"{message}; correct it, since no table would be streamed")
        warnings.warn(message, stacklevel=2)


def _parse(text: str | None) -> list[str]:
    if not text:
        return []
    if not text.startswith("["):
        return [name.strip() for name in text.split(",") if name.strip()]
    try:
        return [str(name) for name in json.loads(text)]
    except ValueError as error:
        raise InvalidInputError(
            f"{_LIST} is neither names with commas nor a JSON list ({error}): {text!r}"
        ) from None
