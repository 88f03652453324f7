"""How a row is named on the command line: by its id, its raw id or its text key."""

import re
from itertools import compress
from typing import Annotated, Any

from typer import Argument, Option

from ps_client import Client, Lookup
from ps_client.sources.fleet import FleetSource
from ps_core.arrays import MAX_UNSIGNED_ID, MIN_ID, Ids, as_ids
from ps_core.errors import InvalidInputError

ROW_HELP = "An id such as 7, -7 or 0x1f, or a text key."
RowName = Annotated[str, Argument(metavar="ID", help=ROW_HELP)]
Raw = Annotated[bool, Option("--raw", help="Look up by the raw id of a managed-collision table.")]
ByKey = Annotated[
    bool | None, Option("--key/--id", help="Whether a number is a key or an id, if it is both.")
]

_ID = re.compile(r"([+-]?)(?:0x([0-9a-f]{1,32})|([0-9]{1,32}))", re.IGNORECASE)


def parse_id(text: str) -> int:
    """Decimal or hex, and signed or unsigned, as it was typed."""
    match = _ID.fullmatch(text)
    if not match:
        what = "an option of this command" if text.startswith("--") else "an id like 7, -7 or 0x1f"
        raise InvalidInputError(f"{text!r} is not {what}; see --help")
    sign, hexadecimal, decimal = match.groups()
    value = int(sign + hexadecimal, 16) if hexadecimal else int(sign + decimal)
    if not MIN_ID <= value <= MAX_UNSIGNED_ID:
        raise InvalidInputError(f"{text} does not fit an id, which is from -2^63 to 2^64-1")
    return value


def ids_or_keys(
    source: FleetSource | None, table: str, texts: list[str], *, by_key: bool | None, raw: bool
) -> Ids | list[str]:
    """The texts as ids, or else as keys. They are keys if the table has any and one is no id."""
    if by_key and raw:
        raise InvalidInputError("a row is named by its key or by its raw id; leave one option out")
    if by_key is None and not raw and source and source.has_keys(table):
        options = [text for text in texts if re.match("--[a-z]", text)]
        by_key = not options and not all(map(_ID.fullmatch, texts))
        if not (by_key or options):
            _refuse_numerals(source, table, texts)
    return texts if by_key else as_ids([parse_id(text) for text in texts])


def _refuse_numerals(source: FleetSource, table: str, texts: list[str]) -> None:
    """A vocabulary may have the word "1990" as well as a row 1990."""
    ids, known = source.key_reader(table).ids_of(texts)
    for text, row_id in zip(compress(texts, known), ids[known].tolist(), strict=True):
        if text != str(row_id):
            raise InvalidInputError(
                f"{text} is an id, and also the key of row {row_id}; pass --id or --key"
            )


def naming_field(asked: Ids | list[str], *, raw: bool) -> str:
    """The field of a row that holds what the user named it by."""
    return "key" if isinstance(asked, list) else "raw_id" if raw else "id"


def look_up(client: Client, table: str, asked: Ids | list[str], **options: Any) -> Lookup:
    """`options` are those of `Client.get`."""
    if isinstance(asked, list):
        return client.get(table, keys=asked, **options)
    return client.get(table, asked, **options)
