"""From the cells of a text file to ids, numbers and vectors. Text has no types, only spellings."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ps_core.arrays import Array, Ids, Mask
from ps_tools.formats.columns.cells import MEND, NOT_STEPS, Cells

_SIGN, _EXPONENT = "[-+\N{MINUS SIGN}]?", "(?:[eE][-+]?[0-9]+)?"
_DOTTED = rf"{_SIGN}(?:[0-9]+\.?[0-9]*|\.[0-9]+){_EXPONENT}"
NUMBER = rf"(?i)^{_SIGN}(?:(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+){_EXPONENT}|nan|inf|infinity)$"
INTEGER = r"^[-+]?[0-9]+$"
WHOLE = r"^[-+]?[0-9]+(?:[.,]0*)?$|^[-+]?[0-9](?:[.,][0-9]*)?[eE]\+[0-9]+$"
"""How a program spells an id that it has held as a float. Not all such numbers are whole."""
_ITEM = rf"(?:{_DOTTED}|nan|inf|\.\.\.)"
_MORE = rf"(?:[\s,;|]+{_ITEM})"
VECTOR = rf"^(?:{_ITEM}{_MORE}+|[\[({{]\s*{_ITEM}{_MORE}*[\s,]*[\])}}])$"
_PLAINLY_GROUPED = {
    rf"^{_SIGN}[1-9][0-9]{{0,2}}(?:{mark}[0-9]{{3}})+{fraction}$": mark
    for mark, fraction in [
        (",", r"\.[0-9]+"),
        (r"\.", ",[0-9]+"),
        ("['\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]", "(?:[.,][0-9]+)?"),
    ]
}
"""Numbers such as 1,234.5, each with the mark that can only set off thousands."""


def grouped(mark: str) -> str:
    """The pattern of a number in which this mark may well set off thousands."""
    return rf"^{_SIGN}[1-9][0-9]{{0,2}}(?:[{mark}][0-9]{{3}})+(?:[^0-9{mark}eE][0-9]+)?$"


def matching(cells: pa.Array, pattern: str) -> Mask:
    return np.asarray(pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False))


def ungrouped(cells: pa.Array) -> pa.Array:
    """Trim the cells, and remove the marks that can only be thousands separators."""
    cells = pc.utf8_trim_whitespace(cells)
    for pattern, mark in _PLAINLY_GROUPED.items():
        if (found := matching(cells, pattern)).any():
            cells = pc.if_else(found, pc.replace_substring_regex(cells, mark, ""), cells)
    return cells


@dataclass(frozen=True)
class TextCells(Cells):
    lines: Ids
    decimal_mark: str
    """A point or a comma, whichever the file's first rows use."""

    def take(self, places: Ids) -> Self:
        return replace(super().take(places), lines=self.lines[places])

    def ids(self, name: str) -> Ids:
        column = ungrouped(self.plain(name))
        doubtful = matching(column, grouped(".")) | matching(column, grouped(","))
        cure = "write ids as plain integers"
        self._refuse(name, doubtful, "has {}, whose mark may set off thousands,", cure)
        if (floats := matching(column, WHOLE) & ~matching(column, INTEGER)).any():
            spelt = [_as_integer(text) for text in column.filter(floats).to_pylist()]
            column = pc.replace_with_mask(column, floats, pa.array(spelt, column.type))
        return self._text_ids(name, column)

    def steps(self, name: str) -> Ids:
        flawed = ~matching(self.plain(name), r"^[0-9]{1,18}$")
        self._refuse(name, flawed, "has {}, which is no step,", NOT_STEPS)
        return self.ids(name)

    def numbers(self, name: str) -> Array:
        return self._parsed(name, self.plain(name), np.arange(len(self)))

    def widths(self, name: str) -> Array:
        return np.asarray(pc.list_value_length(self._items(name)))

    def vectors(self, name: str, width: int) -> Array:
        items = self._items(name)
        flaw = f"does not have {width} values, as the first row does,"
        self._refuse(name, np.asarray(pc.list_value_length(items)) != width, flaw, MEND)
        owners = np.repeat(np.arange(len(self)), width)
        return self._parsed(name, items.flatten(), owners).reshape(-1, width)

    def _items(self, name: str) -> pa.Array:
        """A comma is a decimal mark if anything else stands between the values."""
        bare = pc.utf8_trim(self.plain(name), "[](){}, \t\n")
        spaced = pc.replace_substring_regex(bare, r",?\s+|[;|]\s*", " ")
        by_comma = pc.replace_substring(bare, ",", " ")
        return pc.split_pattern(pc.if_else(pc.match_substring(spaced, " "), spaced, by_comma), " ")

    def _parsed(self, name: str, text: pa.Array, owners: Ids) -> Array:
        """`owners` has the row of each number."""

        def refuse(flawed: Mask, flaw: str, cure: str) -> None:
            self._refuse(name, np.isin(np.arange(len(self)), owners[flawed]), flaw, cure)

        if self.decimal_mark == ".":
            with suppress(pa.ArrowInvalid):
                return np.asarray(text.cast(pa.float64()))
        given, text = pc.utf8_trim_whitespace(text), ungrouped(text)
        refuse(
            matching(given, NUMBER)
            & matching(text, grouped("," if self.decimal_mark == "." else ".")),
            "has {}, whose mark may set off thousands or decimals,",
            "write numbers with a decimal point and no other mark",
        )
        refuse(matching(text, "^$"), "has nothing", MEND)
        refuse(~matching(text, NUMBER), "has {}, where numbers belong,", MEND)
        text = pc.replace_substring(pc.replace_substring(text, ",", "."), "\N{MINUS SIGN}", "-")
        return np.asarray(text.cast(pa.float64()))

    def place_of(self, row: int) -> str:
        return f"line {self.lines[row]} of {str(self.path)!r}"


def _as_integer(text: str) -> str:
    """1.30e+01 as 13. A spreadsheet's 1.23457E+15 has lost digits, so it stays, to be refused."""
    if re.search("[eE]", text) is None:
        return re.split("[.,]", text)[0]
    if len(text) < 40 and len(text.rpartition("+")[2]) < 4:
        number = Decimal(text.replace(",", "."))
        has_all_digits = int(number.as_tuple().exponent) <= 0
        if has_all_digits and abs(number) < 2**53 and number == int(number):
            return str(int(number))
    return text
