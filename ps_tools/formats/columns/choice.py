"""Which columns of a table hold its ids, its keys and its values. Where in doubt, the user says."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from ps_client.backup.arrow import ID, STATE, STEP, VALUES
from ps_core.errors import InvalidInputError
from ps_tools.formats.columns.cells import (
    element_type,
    is_integer,
    is_number,
    is_text,
    spells_integers,
)
from ps_tools.formats.columns.table_file import UNNAMED_INDEX, Header, TableFile
from ps_tools.formats.hints import SAYS_ID, Hints
from ps_tools.formats.messages import listed

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)", re.DOTALL)
_SAMPLE_ROWS = 256
_SHOWN = 20


def values_columns(part: TableFile, header: Header, hints: Hints) -> list[str]:
    """One column of vectors, or a column of numbers for each dimension."""
    types, asked = header.types, hints.values_column
    keys = [*header.index, *_named(hints.id_column or ID, types)]
    keys += _named(hints.key_column, types) if hints.key_column else []
    vectors = [name for name in types if element_type(types[name]) is not None]
    scalars = [name for name in types if name not in (*vectors, *keys)]
    # One stray cell makes a column text. It stays in its run, to be refused and not passed over.
    runs = [run for run in runs_of(scalars) if any(is_number(types[name]) for name in run)]
    in_runs = set(chain.from_iterable(runs))
    numbers = [name for name in scalars if is_number(types[name]) or name in in_runs]
    if asked is not None:
        if len(found := _named(asked, vectors)) == 1:
            return found
        matches = [_named(each, numbers) or _matching(each, numbers) for each in asked.split(",")]
        if not all(matches):
            raise _ask_for_values(
                part, header, f"has no column of vectors or numbers like {asked!r}"
            )
        return [name for match in matches for name in match]
    if len(found := _named(VALUES, vectors)) == 1:
        return found
    vectors = [name for name in vectors if not name.startswith(STATE)]
    floats = [name for name in vectors if pa.types.is_floating(element_type(types[name]))]
    # Lists of integers, such as tokens or genres, often stand beside the embedding.
    runs = [run for run in runs if any(_has_fractions(types[name]) for name in run)]
    choices = [[name] for name in floats] or [*([name] for name in vectors), *runs]
    if len(choices) != 1:
        raise _ask_for_values(part, header, "does not make plain which columns hold the values")
    (choice,) = choices
    if len(choice) > 1 and (missing := _gap_in(choice)) is not None:
        raise _ask_for_values(
            part, header, f"has columns {choice[0]!r} to {choice[-1]!r} without {missing}"
        )
    if len(choice) > 1 and (odd := [name for name in choice if is_integer(types[name])]):
        raise _ask_for_values(part, header, f"has integers, which may be ids, in column {odd[0]!r}")
    return choice


def key_column(part: TableFile, header: Header, asked: str) -> str:
    if len(found := _named(asked, header.types)) != 1:
        raise InvalidInputError(
            f"{str(part.path)!r} has no column {asked!r}; give --key-column one of "
            + _listed(header, header.shown)
        )
    return found[0]


def may_have_ids(header: Header, taken: Collection[str]) -> bool:
    """Beside keys, only a column that is named like an id is taken for one."""
    return any(SAYS_ID.search(name) for name in header.types if name not in taken)


def id_column(
    parts: list[TableFile], header: Header, asked: str | None, taken: Collection[str]
) -> str | None:
    """None if the rows have only their numbers. `header` is that of the first part."""
    part = parts[0]
    free = [name for name in header.types if asked or name not in taken]
    if len(found := _named(ID if asked is None else asked, free)) == 1:
        return found[0]
    if asked is not None:
        raise _ask_for_ids(part, header, taken, f"has no column {asked!r}")
    others = [
        name
        for name, kind in header.types.items()
        if name not in (*taken, STEP) and not pa.types.is_nested(kind)
    ]
    if header.numbers_rows(UNNAMED_INDEX):
        others.remove(UNNAMED_INDEX)
        if not others and not any(p.header().numbers_rows(UNNAMED_INDEX) for p in parts[1:]):
            return UNNAMED_INDEX if parts[1:] else None
    if only := _only_candidate(part, header, others):
        return only
    raise _ask_for_ids(part, header, taken, "does not make plain which column holds the ids")


def _only_candidate(part: TableFile, header: Header, names: list[str]) -> str | None:
    """The column of ids, or None if another could hold them. docs/files.md has the rules."""
    types = header.types
    called_ids = [name for name in names if SAYS_ID.search(name)]
    index = [name for name in header.index if not name.startswith("__index_level_")]
    declared = index[0] if len(header.index) == len(index) == 1 else None
    if called_ids and declared not in called_ids:
        declared = None
    if declared and (called_ids or not header.numbers_rows(declared)):
        return declared
    keys = [
        name
        for name in names
        if name in called_ids
        or ((is_integer(types[name]) or is_text(types[name])) and name not in part.partition)
    ]
    if not keys:
        return None
    head = part.head(keys, _SAMPLE_ROWS)
    unique = {name for name in keys if len(pc.unique(head.plain(name))) == len(head)}
    integers = [name for name in keys if is_integer(types[name]) and name != UNNAMED_INDEX]
    spelt = [name for name in keys if is_text(types[name]) and spells_integers(head.plain(name))]
    if declared:  # This index only numbers the rows, so the ids may be in another column.
        return None if unique & {*integers, *spelt} - {declared} else declared
    candidates = called_ids or integers or spelt or [n for n in keys if n == UNNAMED_INDEX]
    if len(candidates) != 1:
        return None
    (candidate,) = candidates
    rivals = unique - {candidate}
    if called_ids and candidate in unique:  # Then unique titles, or a sort's index, are no rivals.
        rivals &= {name for name in (*integers, *index) if not header.numbers_rows(name)}
    return candidate if not rivals and (called_ids or candidate in unique) else None


def _has_fractions(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.scale > 0))


def _named(wanted: str, names: Collection[str]) -> list[str]:
    """The exact name if it exists, or else the names that differ only in case or outer spaces."""
    if wanted in names:
        return [wanted]
    return [name for name in names if name.strip().casefold() == wanted.strip().casefold()]


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The matching names: in numeric order if they form one run, and else in the file's order."""
    found = [name for name in names if fnmatch.fnmatchcase(name, pattern.strip())]
    return next((run for run in runs_of(found) if len(run) == len(found)), found)


def runs_of(names: Iterable[str]) -> list[list[str]]:
    """Names that differ only in a number, such as e0, e1, ..., in the order of that number."""
    runs = defaultdict(list)
    for name in names:
        if match := _NUMBERED.fullmatch(name.strip().casefold()):
            runs[match[1], match[3]].append((int(match[2]), name))
    return [[name for _, name in sorted(run)] for run in runs.values() if len(run) > 1]


def _gap_in(run: list[str]) -> str | None:
    """The first number that the run lacks, counting from 0 or 1."""
    numbers = [int(re.findall(r"[0-9]+", name)[-1]) for name in run]
    for expected, number in enumerate(numbers, min(numbers[0], 1)):
        if number != expected:
            return f"number {expected}"
    return None


def _ask_for_values(part: TableFile, header: Header, cause: str) -> InvalidInputError:
    ids = "" if _named(ID, header.types) else ", and --id-column if need be"
    return InvalidInputError(
        f"{str(part.path)!r} {cause}; pass --values-column with a column of lists of numbers, or "
        f"with columns of numbers as 'e*' or x,y,z{ids}. It has {_listed(header, header.shown)}"
    )


def _ask_for_ids(
    part: TableFile, header: Header, values: Collection[str], cause: str
) -> InvalidInputError:
    others = [name for name in header.shown if name not in values]
    return InvalidInputError(
        f"{str(part.path)!r} {cause}; name it with --id-column, or one of names with "
        "--key-column, or pass --row-numbers if the rows of a single file are ids 0, 1, 2 and so "
        "on. Beside the values it has " + (_listed(header, others) or "no column")
    )


def _listed(header: Header, names: Collection[str]) -> str:
    return listed((f"{name!r} ({header.types[name]})" for name in names), _SHOWN)
